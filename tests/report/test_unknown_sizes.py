"""Where the size of a move is not known before run time, no guess is shown as a figure."""

import json
from pathlib import Path

import onnx
import pytest

from untranspose import explain, optimize, zoo
from untranspose.report import Figures, wording
from untranspose.zoo import views

from support import parse

# The first Transpose moves 96 bytes at batch 1. The size of the second depends on the data.
MIXED = """g (float[batch,2,3,4] x) => (float[batch,3,4,2] y, int64[found,4] z) {
    [known] y = Transpose<perm=[0,2,3,1]>(x)
    indices = NonZero(x)
    [selected] z = Transpose<perm=[1,0]>(indices)
}"""


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (MIXED, ">= 96 B"),
        ("g (float[] x) => (y) { y = Transpose(x) }", "unknown"),
        ("g (float[9,4] x, bool[9] c) => (y) { k = Compress<axis=0>(x, c) y = Transpose(k) }", "unknown"),
        ("g (float[batch,2,3] x) => (y) { k = Concat<axis=0>(x, x) y = Transpose(k) }", "48 B"),
    ],
)
def test_the_table(text, shown):
    report = optimize(parse(text), verify=False, passes="remove-dead").report
    assert wording.rows(report)[1] == ("Bytes moved", shown, shown, "")


def test_explain_in_the_terminal_the_json_and_the_page(workdir, cli):
    onnx.save(parse(MIXED), "in.onnx")
    ended = cli("explain", "in.onnx", "--json", "r.json", "--html", "r.html")
    lines = [" ".join(line.split()) for line in ended.out.splitlines()]
    assert "Bytes moved >= 96 B >= 96 B" in lines
    assert "not counted: 1 before, 1 after" in ended.out
    assert any(line.startswith("unknown selected") for line in lines)

    document = json.loads(Path("r.json").read_text())
    for figures in (document["before"], document["after"], *document["steps"]):
        assert (figures["bytes_moved"], figures["unsized_moves"]) == (96, 1)
    assert [(each["bytes"], each["size_known"]) for each in document["transposes"]] == [(96, True), (0, False)]

    page = Path("r.html").read_text(encoding="utf-8")
    assert '<b class="bytes">unknown</b>' in page
    assert page.count("&gt;= 96 B") == 3  # before, after, and the chart's first row


def test_a_flag_that_removes_a_move_of_unknown_size_is_offered():
    model = parse("""g (float[9,2,3,4] x, bool[9] c) => (float[n,3,4,2] y) {
        k = Compress<axis=0>(x, c)
        y = Transpose<perm=[0,2,3,1]>(k)
    }""")
    savings = [wording.saving(remedy) for remedy in explain(model).remedies]
    assert "saves an unknown amount and leaves no Transpose" in savings


def test_the_zoo():
    rows = (
        zoo.Row("detector", "ok", before=Figures(3, 500, 9, 9, 2), after=Figures(1, 0, 9, 9, 1)),
        zoo.Row("plain", "ok", before=Figures(2, 100, 9, 9), after=Figures(1, 50, 9, 9)),
    )
    page = views.page(zoo.ZooReport(rows))
    for shown in (">= 500 B → unknown", "100 B → 50 B", "2 models: >= 600 B → >= 50 B"):
        assert shown.replace(">", "&gt;") in page
    assert page.count('class="bar"') == 1
