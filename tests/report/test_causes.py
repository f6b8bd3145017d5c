"""Where the time goes, and which rule saved it."""

from dataclasses import replace
from pathlib import Path

import pytest

import untranspose
from untranspose.report import times, wording
from untranspose.runtime.profile import read_profile
from untranspose.runtime.timing import Timing

from support import parse

RUN = {"name": "model_run"}


def event(name, op, start, length):
    return {"name": f"{name}_kernel_time", "ts": start, "dur": length, "args": {"op_name": op, "provider": "CPU"}}


def test_a_profile_has_the_least_time_of_each_node_and_counts_a_loops_body_once():
    def run(start, slow):
        rounds = [event("body", "Add", start + 20, 30), event("body", "Add", start + 60, 30)]
        return [event("first", "Add", start, 9), *rounds, event("loop", "Loop", start + 10, 100 + slow), RUN]

    profile = read_profile([*run(0, 900), *run(2000, 7), *run(4000, 2), *run(6000, 500)])
    assert [(node.name, round(node.seconds * 1e6)) for node in profile.nodes] == [
        ("body", 60),
        ("loop", 42),
        ("first", 9),
    ]
    assert profile.operators[0] == ("Add", 2, pytest.approx(69e-6))


def test_explain_measures_before_and_after():
    model = parse("""g (float[1,8,64,64] x) => (float[1,8,512,512] y) <float[4] s = {1,1,8,8}> {
        a = Transpose<perm=[0,1,3,2]>(x)  b = Transpose<perm=[0,1,3,2]>(a)  n = Neg(b)  m = Neg(n)
        y = Resize<mode="linear">(m, , s)
    }""")
    explanation = untranspose.explain(model)
    found = explanation.to_dict()["profile"]
    assert {each["op"] for each in found["before"]["operators"]} >= {"Neg", "Resize"}
    assert "Neg" not in {each["op"] for each in found["after"]["operators"]}
    assert found["after"]["slowest_nodes"][0]["op"] == times.tables(explanation)[0].rows[0][0] == "Resize"


def test_a_model_that_cannot_run_gets_the_estimate_and_says_so():
    explanation = untranspose.explain(parse("g (float[4] x) => (float[4] y) { r = Relu(x) y = com.example.Odd(r) }"))
    assert explanation.report.profile is None
    assert times.source(explanation).startswith("Estimated from arithmetic and bytes, as onnxruntime cannot run")


def test_only_a_page_makes_optimize_profile(wrapped, tmp_path):
    assert untranspose.optimize(wrapped).report.profile is None
    assert untranspose.optimize(wrapped, html=tmp_path / "page.html").report.profile.before.nodes


def test_the_rule_that_saves_time_ranks_above_one_that_removes_more_nodes():
    model = parse("""g (float[512,512] x, float[2] p) => (float[512,512] y, float[2] q) {
        a = Relu(x)  y = Relu(a)
        b = Neg(p)  c = Neg(b)  d = Neg(c)  e = Neg(d)  q = Exp(e)
    }""")
    report = untranspose.optimize(model, verify=False).report
    relus, negations = report.gains
    assert 0.45 < relus.share < 0.5 and 0.01 < negations.share < 0.03
    assert {relus.name, negations.name} <= {name for step in report.steps for name in step.rules}
    assert wording.gained(report).startswith(f"Most time saved, by estimate: {relus.name} 4")
    assert wording.gained(replace(report, inference=Timing(2, 1, {}))) == wording.gained(report)
    assert not wording.gained(replace(report, inference=Timing(1, 1, {})))


def test_written_shapes_are_named_as_the_cause_of_a_larger_file():
    report = untranspose.optimize(Path(__file__).parents[2] / "models/tflite_int8_kws.onnx", verify=False).report
    assert report.shape_bytes == pytest.approx(report.after.file_size - report.before.file_size, rel=0.05)
    assert "because the shapes of its values" in wording.growth(report)
