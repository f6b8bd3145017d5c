"""The HTML page in a real browser."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

import untranspose

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
DRIVER = shutil.which("chromedriver")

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


def test_figures_chart_diffs_and_drawings(browser, wrapped, tmp_path):
    untranspose.optimize(wrapped, html=tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    assert texts(browser, ".tile p")[:3] == ["4 → 2", "1.56 kB → 600 B", "7 → 5"]

    widths = [bar.rect["width"] for bar in find(browser, ".bar")]
    assert widths[-1] / widths[0] == pytest.approx(600 / 1560, abs=0.01)
    assert not texts(browser, "del")
    find(browser, ".step summary")[0].click()
    assert any("from_stem" in line for line in texts(browser, "del"))

    assert texts(browser, "#kept .bytes") == ["360 B", "240 B"]
    assert "stem" in texts(browser, "#kept .reason")[0]
    assert texts(browser, "#kept [open] .order")[:3] == ["NCHW", "NHWC", "NCHW"]
    port, focus = (find(browser, f"#kept [open] .{kind} rect")[0] for kind in ("port", "focus"))
    assert port.rect["y"] + port.rect["height"] < focus.rect["y"]
    assert port.value_of_css_property("fill") != find(browser, "#kept .operator rect")[0].value_of_css_property("fill")

    assert texts(browser, "#removed .label") == ["from_stem", "to_head"]
    assert texts(browser, "#removed figcaption") == ["Before", "After"]
    assert texts(browser, "#removed .reason") == ["Removed by normalize-permutations."]

    find(browser, "#filter")[0].send_keys("240 B")
    assert texts(browser, ".card .bytes") == ["240 B"]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_names_stay_text(browser, wrapped, tmp_path):
    name = "\"'></title></svg></script><img src=x>&amp;{{7*7}}\x1b"
    graph = wrapped.graph
    graph.input[0].name = graph.node[0].input[0] = name
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    for number, node in enumerate(graph.node):
        node.name = f"{name}{number}"
    untranspose.explain(wrapped, html=tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    assert (len(find(browser, "img")), len(find(browser, "script"))) == (0, 1)
    assert name.replace("\x1b", r"\x1b") in texts(browser, "#kept .reason")[0]
    assert "--input-layout" in texts(browser, "#kept .remedy")[0]
    assert browser.get_log("browser") == []
