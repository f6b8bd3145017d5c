"""The HTML pages in a real browser."""

import hashlib
import os
import re
import shlex
import shutil
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path

import onnx
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

import untranspose
from untranspose import zoo
from untranspose.report import Figures
from untranspose.zoo import views

from support import parse

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
DRIVER = shutil.which("chromedriver")

WRONG_PASS = """
from dataclasses import dataclass
from untranspose.passes import Pass

@dataclass
class Wrong(Pass):
    name = "wrong"

    def run(self, model, context):
        for node in model.graph:
            if node.op == "Relu":
                node.op = "Neg"
"""

pytestmark = pytest.mark.skipif(not (BROWSER and DRIVER), reason="needs chromium and chromedriver on PATH")


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    switches = ["headless", "disable-gpu", "disable-dev-shm-usage", "window-size=1200,900", "no-first-run"]
    switches += ["disable-quic", "disable-background-networking", "disable-component-update", "disable-sync"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        switches.append("no-sandbox")
    for switch in switches:
        options.add_argument(f"--{switch}")
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    return [element.text for element in find(browser, selector) if element.is_displayed()]


def visit(browser, page):
    browser.get(Path(page).resolve().as_uri())


def commands(browser, selector):
    """The arguments of each command under `selector`, as a shell reads them."""
    lines = [shlex.split(line) for line in texts(browser, f"{selector} .command pre")]
    assert all(line[0] == "untranspose" for line in lines)
    return [line[1:] for line in lines]


@pytest.fixture(autouse=True)
def _no_requests_or_errors(browser):
    yield
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


@pytest.fixture
def page(browser, wrapped, tmp_path):
    untranspose.optimize(wrapped, verify=False, html=tmp_path / "page.html")
    visit(browser, tmp_path / "page.html")


@pytest.fixture
def phone(browser):
    screen = {"width": 390, "height": 844, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    yield
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


@pytest.fixture
def zoo_page(tmp_path):
    def row(name, status, moved, message=""):
        before, after = Figures(9, 10_000_000, 900, 9_000_000, 0, {"Constant": 400}), Figures(2, moved, 400, 8_000_000)
        return zoo.Row(name, status, message, before=before, after=after, relative_error=3e-7)

    rows = (
        row("a_small_gain", "ok", 9_000_000),
        row("big_gain", "ok", 200_000),
        zoo.Row("cut_off", "failed", "the file is cut off"),
        row("middling", "worse", 5_000_000, "nodes rose from 300 to 400"),
    )
    (tmp_path / "zoo.html").write_text(views.page(zoo.ZooReport(rows)), encoding="utf-8")
    return tmp_path / "zoo.html"


def test_the_first_screen_says_whether_it_is_right_and_faster_and_what_changed(browser, workdir, cli):
    model = parse("""g (float[2,3,4] x) => (float[2,3,4] y) {
        a = Transpose<perm=[1,2,0]>(x)
        b = Relu(a)
        c = Relu(b)
        y = Transpose<perm=[2,0,1]>(c)
    }""")
    onnx.save(model, "my model.onnx")
    given = ["optimize", "my model.onnx", "out.onnx", "--target", "ort-cpu", "--seed", "3", "--html", "page.html"]
    assert cli(*given).code == 0
    visit(browser, "page.html")
    assert texts(browser, "#proof h2") == ["Verified"]
    assert re.search(r"One inference: .*s → .*s", texts(browser, "#speed")[0])
    assert texts(browser, "#operators tr")[1:] == ["Relu 2 1 -1", "Transpose 2 0 -2"]
    assert any(rule.endswith("×1") for rule in texts(browser, "#rules .rule"))
    assert "Relu" in texts(browser, "#time table")[0] and "profiler" in texts(browser, "#time p")[0]
    made, checksum = re.fullmatch(
        r"Made (.*) UTC from my model.onnx, SHA-256 (.*)", texts(browser, "#origin")[0]
    ).groups()
    assert abs((datetime.fromisoformat(f"{made}+00:00") - datetime.now(timezone.utc)).total_seconds()) < 600
    assert checksum == hashlib.sha256(Path("my model.onnx").read_bytes()).hexdigest()
    assert version("untranspose") in texts(browser, "#version")[0]
    assert commands(browser, "#command") == [given]
    changes = find(browser, "#changes")[0].rect
    assert changes["y"] + changes["height"] < browser.execute_script("return innerHeight")
    assert not re.search(r"\d ms", texts(browser, "#passes")[0])  # a pass's own time reads like latency


def test_figures_chart_and_diffs(browser, page):
    assert texts(browser, ".verdict h2") == ["Not verified", "Not timed"]
    assert texts(browser, ".tile p")[:3] == ["4 → 2", "1.56 kB → 600 B", "7 → 5"]
    widths = [bar.rect["width"] for bar in find(browser, ".bar")]
    assert widths[-1] / widths[0] == pytest.approx(600 / 1560, abs=0.01)
    assert not texts(browser, "del")
    find(browser, ".step summary")[0].click()
    assert any("from_stem" in line for line in texts(browser, "del"))


def test_a_cause_has_its_sentence_and_opens_on_its_nodes(browser, page):
    first = find(browser, ".cause")[0]
    assert texts(first, ".rule") == ["normalize-permutations"] and texts(first, ".gist")[0].endswith(".")
    first.click()
    assert " = Transpose(" in texts(first, "del")[0] and texts(first, "del b")[0] == "Transpose"
    assert texts(browser, "#time p") == ["Estimated from arithmetic and bytes, as the model was not timed."]


def test_cards_and_drawings(browser, page):
    assert texts(browser, "#kept .bytes") == ["360 B", "240 B"]
    assert "stem" in texts(browser, "#kept .reason")[0]
    assert texts(browser, "#kept [open] .order")[:3] == ["NCHW", "NHWC", "NCHW"]
    port, focus = (find(browser, f"#kept [open] .{kind} rect")[0] for kind in ("port", "focus"))
    assert port.rect["y"] + port.rect["height"] < focus.rect["y"]
    assert port.value_of_css_property("fill") != find(browser, "#kept .operator rect")[0].value_of_css_property("fill")
    assert min(label.rect["height"] for label in find(browser, "[open] svg .name")) >= 12

    assert texts(browser, "#removed .label") == ["from_stem", "to_head"]
    assert texts(browser, "#removed figcaption") == ["Before", "After"]
    assert texts(browser, "#removed .event") == ["Removed by normalize-permutations."]


def test_a_rewritten_transpose_is_changed_and_the_counts_add_up(browser, tmp_path):
    model = parse("""g (float[2,3,4] x, float[5,6] p, float[7,8] q) => (float[4,3,2] y, float[6,5] k, float[7,8] z) {
        [first] a = Transpose<perm=[1,0,2]>(x)
        [second] y = Transpose<perm=[2,0,1]>(a)
        [stays] k = Transpose(p)
        z = Relu(q)
    }""")
    untranspose.optimize(model, verify=False, input_layout="q:order=1,0", html=tmp_path / "page.html")
    visit(browser, tmp_path / "page.html")
    assert texts(browser, ".tile p")[0] == "3 → 3"
    assert texts(browser, "#sums span") == [
        "3 before = 1 kept + 1 changed + 1 removed",
        "3 after = 1 kept + 1 changed + 1 added",
    ]
    assert [len(find(browser, f"#{kind} .card")) for kind in ("kept", "changed", "added", "removed")] == [1] * 4
    assert texts(browser, "#kept .label") == ["stays"]
    assert texts(browser, "#changed .event")[0].endswith("It has another permutation.")


def test_the_filter_finds_what_a_card_shows_and_counts(browser, page, zoo_page):
    find(browser, "#filter")[0].send_keys("MASK")  # which is the name of no Transpose
    assert texts(browser, "#kept .label") == ["from_head"] and texts(browser, "#matches") != ["0 of 4 shown"]
    shown = texts(browser, ".card .label")
    browser.execute_script("addEventListener('unload', () => {})")  # so that Back loads the page anew
    visit(browser, zoo_page)
    browser.back()
    WebDriverWait(browser, 10).until(lambda _: texts(browser, ".card .label") == shown)
    field = find(browser, "#filter")[0]
    assert not texts(browser, "#no-match")
    field.send_keys("q")
    assert (texts(browser, ".card"), texts(browser, "#matches")) == ([], ["0 of 4 shown"])
    assert texts(browser, "#no-match")
    field.send_keys(Keys.BACKSPACE * 8)
    assert (len(texts(browser, ".card")), texts(browser, "#no-match")) == (4, [])


def test_a_failure_takes_the_place_of_an_older_page(browser, workdir, cli):
    Path("wrong.py").write_text(WRONG_PASS)
    Path("page.html").write_text("<!doctype html><h2>Verified</h2>")
    assert cli("optimize", "in.onnx", "out.onnx", "--plugin", "wrong.py", "--html", "page.html").code == 1
    visit(browser, "page.html")
    assert texts(browser, "#failure h2") == ["This run failed in the pass wrong"]
    assert "Verified" not in texts(browser, "body")[0]
    assert "in.onnx, SHA-256" in texts(browser, "#origin")[0]
    assert commands(browser, "#replay") and texts(browser, "#replay button") == ["Copy"]
    (without_the_pass,) = commands(browser, "#sequel")
    assert cli(*without_the_pass, "--no-time").code == 0
    assert "Verified" in Path("page.html").read_text(encoding="utf-8")

    assert cli("explain", "missing.onnx", "--html", "page.html").code == 2
    visit(browser, "page.html")
    assert texts(browser, "h1") == ["missing.onnx"] and "no such file" in texts(browser, "#failure")[0]


def test_the_commands_of_the_pages_run_as_they_are_copied(browser, workdir, wrapped, cli):
    wrapped.graph.input[0].name = wrapped.graph.node[0].input[0] = "it's an $image:0"
    onnx.save(wrapped, "my model's.onnx")
    cli("optimize", "my model's.onnx", "out.onnx", "--dim", "batch=2", "--no-verify", "--html", "page.html")
    visit(browser, "page.html")
    (explain,) = commands(browser, "#sequel")
    assert cli(*explain).code == 0

    visit(browser, explain[-1])
    assert "verified" not in texts(browser, "#verdicts")[0].lower() and not find(browser, ".verdict.warning")
    (remedy,) = commands(browser, "#kept [open] .remedy")
    assert cli(*remedy, "--no-verify").code == 0
    assert [dim.dim_value for dim in onnx.load(remedy[2]).graph.input[0].type.tensor_type.shape.dim] == [2, 3, 6, 5]
    button = find(browser, "#sequel button")[0]
    button.click()
    assert button.text == "Copied"


def test_the_zoo_lists_failures_then_gains_and_sorts(browser, zoo_page):
    visit(browser, zoo_page)
    assert texts(browser, "#verdict h2") == ["2 of 4 models failed"]
    assert texts(browser, ".model") == ["middling", "cut_off", "big_gain", "a_small_gain"]
    assert texts(browser, ".failed .remarks") == ["nodes rose from 300 to 400", "the file is cut off"]
    assert texts(browser, '[data-heading^="Gain"] b') == ["50% less", "98% less", "10% less"]
    assert texts(browser, '[data-heading="Nodes"] small')[0] == "500 → 400"
    assert "Speed was not measured" in texts(browser, "#verdict")[0]
    assert "Error" not in texts(browser, "thead")[0]
    name, _, gain, *_ = find(browser, "thead button")
    gain.click()
    assert texts(browser, ".model") == ["big_gain", "middling", "a_small_gain", "cut_off"]
    gain.click()
    assert texts(browser, ".model") == ["a_small_gain", "middling", "big_gain", "cut_off"]
    name.click()
    assert texts(browser, ".model") == ["a_small_gain", "big_gain", "cut_off", "middling"]


def test_the_zoo_gives_its_command_and_checksums(browser, workdir, cli):
    given = ["zoo", ".", "--only", "i*", "--no-resume", "--html", "zoo.html", "--dim", "batch=2", "--no-verify"]
    assert cli(*given).code == 0
    visit(browser, "zoo.html")
    assert sorted(commands(browser, "#command")[0]) == sorted(given)
    assert hashlib.sha256(Path("in.onnx").read_bytes()).hexdigest()[:12] in texts(browser, "tbody th")[0]


def test_nothing_runs_off_a_narrow_screen(browser, phone, page, zoo_page):
    def right_edge(selector):
        script = "return Math.max(...[...arguments[0]].map((each) => each.getBoundingClientRect().right))"
        return browser.execute_script(script, find(browser, selector))

    for summary in find(browser, ".step summary, .cause summary"):
        browser.execute_script("arguments[0].click()", summary)
    assert browser.execute_script(
        "return arguments[0].every((e) => e.scrollWidth <= e.clientWidth)", find(browser, ".diff")
    )
    assert right_edge("#time *, #origin *, .cause *") <= 390
    assert right_edge("html, .row > *, .tile *, .command *, figure") <= 390
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
    visit(browser, zoo_page)
    assert right_edge("html, .sortable *") <= 390
    assert max(name.rect["height"] for name in find(browser, ".model")) < 30  # on one line


def test_a_wide_drawing_starts_at_its_transpose(browser, phone, tmp_path):
    model = parse("""g (float[2,3] x) => (float[3,2] a, float[3,2] b, float[3,2] c) {
        t = Transpose(x)
        a = Relu(t)
        b = Abs(t)
        c = Exp(t)
    }""")
    untranspose.optimize(model, verify=False, html=tmp_path / "page.html")
    visit(browser, tmp_path / "page.html")
    focus = find(browser, "[open] .focus rect")[0].rect
    assert find(browser, "[open] svg")[0].rect["width"] > 390 > focus["x"] + focus["width"] > focus["width"]


def test_names_stay_text(browser, wrapped, tmp_path):
    name = "\"'></title></svg></script><img src=x>&amp;{{7*7}}\x1b"
    graph = wrapped.graph
    graph.input[0].name = graph.node[0].input[0] = name
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    for number, node in enumerate(graph.node):
        node.name = f"{name}{number}"
    untranspose.explain(wrapped, html=tmp_path / "page.html")
    visit(browser, tmp_path / "page.html")
    assert (len(find(browser, "img")), len(find(browser, "script"))) == (0, 1)
    assert name.replace("\x1b", r"\x1b") in texts(browser, "#kept .reason")[0]
    assert "--input-layout" in texts(browser, "#kept .remedy")[0]
