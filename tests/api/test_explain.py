import json
import shlex
from pathlib import Path

import pytest

import untranspose
from untranspose.report import wording
from untranspose.rewrite.examples import example_model

from support import parse


def test_transposes_come_largest_first_with_reasons_in_the_models_names(wrapped):
    first, second = untranspose.explain(wrapped).transposes
    assert (first.bytes, second.bytes) == (360, 240)
    assert "`stem`" in first.reason and "`image`" in first.reason
    assert "`head`" in second.reason and "`mask`" in second.reason


def test_each_edge_has_its_own_flag(wrapped):
    explanation = untranspose.explain(wrapped)
    first, second = (explanation.remedies_for(kept)[0] for kept in explanation.transposes)
    assert (first.flags, first.bytes_saved) == ("--input-layout image:NHWC-to-NCHW", 360)
    assert (second.flags, second.bytes_saved) == ("--output-layout mask:NHWC-to-NCHW", 240)
    assert [len(remedy.removes) for remedy in explanation.remedies] == [1, 1, 2]


def test_a_remedy_says_what_it_asks_of_callers(wrapped):
    assert [remedy.demand.partition(": ")[2] for remedy in untranspose.explain(wrapped).remedies] == [
        "feed `image` as [batch,3,6,5].",
        "read `mask` as [batch,2,6,5].",
        "feed `image` as [batch,3,6,5], read `mask` as [batch,2,6,5].",
    ]


def test_a_transpose_that_gives_way_to_a_smaller_one_is_replaced():
    conformer = untranspose.explain(Path(__file__).parents[2] / "models/torch_conformer.onnx")
    remedy = conformer.remedies_for(conformer.transposes[0])[0]
    assert remedy.transposes_left == conformer.report.after.transposes
    assert wording.effect(remedy) == "replaces it with another Transpose"


def test_a_remedy_saves_what_it_says(workdir, cli):
    explanation = untranspose.explain("in.onnx")
    after = explanation.report.after
    assert explanation.remedies
    for remedy in explanation.remedies:
        assert cli("optimize", "in.onnx", "out.onnx", "--json", "r.json", *shlex.split(remedy.flags)).code == 0
        figures = json.loads((workdir / "r.json").read_text())["after"]
        assert figures["bytes_moved"] == after.bytes_moved - remedy.bytes_saved
        assert figures["transposes"] == remedy.transposes_left == after.transposes - len(remedy.removes)


def test_flags_that_were_given_are_not_proposed(wrapped):
    explanation = untranspose.explain(wrapped, input_layout="auto")
    assert [remedy.flags for remedy in explanation.remedies] == ["--output-layout mask:NHWC-to-NCHW"]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (
            "g (float[4,2] x, float[3,2] w) => (float[4,3] y) <float[3,2] w = {1,2,3,4,5,6}>"
            "{ t = Transpose(w) y = com.example.Dense(x, t) }",
            "--freeze-initializers",
        ),
        ("g (float[n,5] x) => (float[5,n] y) { y = Transpose(x) }", "--dim n=1"),
    ],
)
def test_other_flags_are_tried(text, flags):
    explanation = untranspose.explain(parse(text))
    remedy = next(remedy for remedy in explanation.remedies if remedy.flags == flags)
    assert remedy.bytes_saved == explanation.report.after.bytes_moved > 0
    assert remedy.removes == tuple(kept.output for kept in explanation.transposes)


def test_a_trial_that_fails_is_a_note():
    model = parse("g (float[n,5] x) => (float[5,2] y) <int64[2] s = {2,5}> { r = Reshape(x, s) y = Transpose(r) }")
    (note,) = untranspose.explain(model).report.notes
    assert note.startswith("--dim n=1 could not be tried")


def test_why_not_names_the_nearest_miss(tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text("""from untranspose.rewrite import op, require, rule, scalar

@rule(op.Relu(op.Min("x", scalar("top"))))
def bounded(m, build):
    require(m.number("top") >= 0, "the bound is negative")
    return build.Clip(m["x"], min=0.0, max=m.number("top"))
""")
    model = example_model("float[N,3] x: r = Relu(x)  s = Sin(r)  a = Min(s, -6.0)  y = Relu(a)")
    keywords = {"plugin": plugin, "passes": "bounded", "why_not": "Bounded"}
    notes = untranspose.explain(model, **keywords).report.notes
    assert notes[0] == "bounded fired 0 times, and fails at 2 nodes of the result"
    assert notes[1] == "bounded does not fire at Relu 'y': the bound is negative"
    assert untranspose.optimize(model, verify=False, **keywords).report.notes == notes
    with pytest.raises(untranspose.BadInputError, match="did you mean bounded"):
        untranspose.explain(model, plugin=plugin, why_not="bonded")
