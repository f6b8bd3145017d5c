"""What a model is held to: figures, tolerances and limits."""

import json
import re
from dataclasses import replace

import onnx
import pytest
from markdown_it import MarkdownIt

from untranspose import BadInputError, zoo
from untranspose.options import ZooOptions
from untranspose.report import Figures
from untranspose.runtime.timing import Timing
from untranspose.zoo import views
from untranspose.zoo.baseline import Record, updated, write_baseline
from untranspose.zoo.plan import make_plan
from untranspose.zoo.result import Census

from support import parse

ROW = zoo.Row(
    "m",
    "ok",
    before=Figures(9, 9000, 99, 9000),
    after=Figures(transposes=2, bytes_moved=1000, nodes=10, file_size=2000),
    census=Census(5000, {"Conv": 7, "Transpose": 2, "lab::Odd": 1}, 5, "wide", 0),
)


def judged(folder, checks="", own="", row=ROW, time=False, least=None, **recorded):
    """`row` against a baseline that differs from it by `recorded`."""
    text = f"format_version = 1\n[checks]\n{checks}\n[models.m]\npath = 'm.onnx'\n[models.m.checks]\n{own}"
    (folder / "zoo.toml").write_text(text)
    write_baseline(folder / "base", {"m": Record.of(ROW).model_copy(update=recorded)})
    return make_plan(folder / "zoo.toml", ZooOptions(baseline=folder / "base", time=time, min_speedup=least), {}).judge(
        row
    )


@pytest.mark.parametrize(
    ("recorded", "status", "message"),
    [
        ({}, "ok", ""),
        ({"bytes_moved": 999}, "worse", "bytes moved rose from 999 to 1,000"),
        ({"work": 4999}, "worse", "work rose from 4,999 to 5,000"),
        ({"file_size": 2001}, "improved", "file size fell from 2,001 to 2,000"),
        ({"transposes": 1, "operators": {"Conv": 10}}, "ok", ""),
        (
            {"bytes_moved": 1001, "nodes": 9, "operators": {"Add": 1, "Conv": 5, "Transpose": 2, "lab::Odd": 1}},
            "worse",
            "nodes rose from 9 to 10 (Conv +2, Add -1); bytes moved fell from 1,001 to 1,000",
        ),
    ],
)
def test_the_row_says_which_figure_moved(folder, recorded, status, message):
    row = judged(folder, **recorded)
    assert (row.status, row.message) == (status, message)


def test_bytes_cannot_hide_in_a_move_of_unknown_size(folder):
    row = judged(folder, row=replace(ROW, after=replace(ROW.after, bytes_moved=0, unsized_moves=1)))
    assert (row.status, row.worse_figures) == ("worse", ("unsized_moves",))


@pytest.mark.parametrize(
    ("checks", "own", "worse"),
    [
        ("", "", ("nodes", "work")),
        ("figures = ['Bytes moved', 'file-size']", "", ()),
        ("figures = 'work'", "figures = ['transposes', 'operators']", ("transposes", "operators")),
        ("tolerance = '25%'", "", ()),
        ("tolerance = '24.9 %'", "", ("nodes", "work")),
        ("tolerance = { nodes = 2, work = 999 }", "", ("work",)),
        ("tolerance = '25%'", "tolerance.nodes = 1", ("nodes",)),
    ],
)
def test_a_manifest_chooses_figures_and_tolerances(folder, checks, own, worse):
    row = judged(folder, checks, own, nodes=8, work=4000, transposes=1, operators={"Conv": 7, "Transpose": 1})
    assert (row.worse_figures, row.status) == (worse, "worse" if worse else "ok")


@pytest.mark.parametrize(
    ("checks", "own", "message"),
    [
        ("forbid = ['Einsum', 'conv']", "", "has 7 Conv nodes, which the manifest forbids"),
        ("forbid = 'lab::Odd'", "", "has 1 lab::Odd node, which the manifest forbids"),
        ("forbid = 'Conv'", "forbid = []", ""),
        ("max_rank = 5", "", ""),
        ("max_rank = 5", "max_rank = 4", "'wide' has rank 5, and the manifest allows 4"),
    ],
)
def test_what_is_forbidden_is_never_recorded(folder, checks, own, message):
    row = judged(folder, checks, own)
    assert (row.status, row.message) == ("forbidden" if message else "ok", message)
    assert zoo.ZooReport((row,), updated=True).passed == bool(updated({}, [row])) == (not message)


def test_an_unknown_rank_is_not_passed_in_silence(folder):
    row = judged(folder, "max_rank = 5", row=replace(ROW, census=replace(ROW.census, unknown_ranks=2)))
    assert row.notes == ("max_rank was not checked on 2 values of unknown rank",)


@pytest.mark.parametrize(
    ("checks", "time", "least", "inference", "status"),
    [
        ("", True, None, Timing(9, 10, {}), "ok"),
        ("", True, 0.95, Timing(9, 10, {}), "slower"),
        ("min_speedup = 0.95", True, None, Timing(9, 10, {}), "slower"),
        ("min_speedup = 0.95", True, 0.9, Timing(9, 10, {}), "ok"),
        ("min_speedup = 0.95", False, None, None, "ok"),
        ("min_speedup = 0.95", True, None, None, "failed"),
    ],
)
def test_the_limit_on_speed(folder, checks, time, least, inference, status):
    row = judged(folder, checks, row=replace(ROW, inference=inference), time=time, least=least)
    assert (row.status, row.is_regression) == (status, status != "ok")


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ("figures = ['node']", "did you mean 'nodes'?"),
        ("tolerance = 0.05", 'a percentage such as "1.5%"'),
        ("tolerance = 5", "a count needs a figure's name"),
        ("tolerance.nodes = '1,5%'", "at checks.tolerance.nodes"),
        ("tolerance.work = -1", "at checks.tolerance.work"),
        ("tolerance.size = 1", "'size' is no figure"),
        ("forbid = ['Einsun']", "did you mean 'Einsum'?"),
        ("forbid = 'lab.Odd'", "write any other as DOMAIN::NAME"),
        ("min_speedup = 0", "at checks.min_speedup"),
    ],
)
def test_a_bad_check_is_named(folder, checks, message):
    with pytest.raises(BadInputError, match=re.escape(message)):
        judged(folder, checks)


def test_skipping_a_pass_that_moves_no_bytes_fails(folder, cli):
    text = "g (float[2,3] x) => (float[2,3] y) { a = Erf(x) b = Erf(x) y = Pow(a, b) }"
    onnx.save(parse(text), folder / "a.onnx")
    command = ["zoo", folder, "--baseline", folder / "base", "--no-verify"]
    assert cli(*command, "--update").code == 0
    run = cli(*command, "--skip", "merge-duplicates", "--json", folder / "r.json", "--markdown", folder / "r.md")
    assert run.code == 1
    assert "a: nodes rose from 2 to 3 (Erf +1); work rose" in run.out
    assert "- **worse** `a`: `nodes rose from 2 to 3" in (folder / "r.md").read_text()
    [row] = json.loads((folder / "r.json").read_text())["models"]
    assert row["worse_figures"] == ["nodes", "work", "file_size"]
    assert (row["census"]["operators"], row["census"]["rank"]) == ({"Erf": 2, "Pow": 1}, 2)


@pytest.mark.parametrize("name", ["a|b", "`a``", "<img src=x>", "[a](b) @c *d*", "a\\|b", "</details>"])
def test_names_stay_text_in_markdown(name):
    text = views.markdown(zoo.ZooReport((replace(ROW, name=name, status="worse", message=f"{name}\n# {name}"),)))
    tokens = MarkdownIt().enable("table").parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    assert [each.content for each in inline if each.type == "code_inline"] == [name, f"{name} # {name}", name]
    assert {each.type for each in inline} == {"text", "code_inline", "strong_open", "strong_close"}


def test_the_markdown_fits_a_comment_and_puts_regressions_first():
    rows = [replace(ROW, name=f"m{index}", status="improved", message="x" * 5000) for index in range(2000)]
    text = views.markdown(zoo.ZooReport((*rows, zoo.Row("z", "failed", "broke"))))
    assert len(text) < 65_536
    assert text.index("`z`") < text.index("`m0`")
    assert re.search(r"And 1,\d+ more", text)
