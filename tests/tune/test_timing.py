"""The time in the summary. Clocks are made up here; real ones are only required to run."""

import json
import re
from dataclasses import replace

import onnx
import pytest

import untranspose
from untranspose.report import wording
from untranspose.runtime import available_providers
from untranspose.runtime.timing import Effort, Timing, summarize, take_turns, time_until_settled

from support import parse


def timing(before, after):
    return summarize(before, after, {"x": [1, 3]}, 1, "CPUExecutionProvider")


def test_turns_alternate_and_end_with_the_rounds():
    order = []
    series = take_turns([lambda: order.append("a") or 1, lambda: order.append("b") or 2], Effort(60, 3))
    assert ("".join(order), series) == ("ababab", [[1] * 3, [2] * 3])


def test_a_slow_model_gets_two_rounds():
    assert take_turns([lambda: 1], Effort(-1, 100)) == [[1, 1]]


def test_load_that_falls_on_both_models_cancels():
    load = [1, 3, 1, 2, 5, 1, 4]
    found = timing([0.2 * each for each in load], [0.1 * each for each in load])
    assert (found.speedup, found.noise, found.verdict) == (pytest.approx(2), 0.03, "faster")
    assert wording.inference(found) == "Inference: 400 ms before, 200 ms after: 2.00x as fast (noise 3%)."
    assert wording.how_timed(found) == "Timed in onnxruntime on CPU with 1 thread, at x [1,3]."


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ([1] * 5, [0.98] * 5, "no measurable change (noise 3%)"),
        ([1] * 5, [0.7, 0.8, 0.9, 1.1, 1.3], "too noisy to tell (noise 36%)"),
        ([4e-6] * 5, [8e-6] * 5, "no measurable change (noise 125%)"),
    ],
    ids=["small", "scattered", "microseconds"],
)
def test_a_difference_within_the_noise_is_no_change(before, after, words):
    assert timing(before, after).verdict == "same"
    assert wording.inference(timing(before, after)).endswith(f"after: {words}.")


@pytest.mark.parametrize(
    ("after", "verdict", "rounds"),
    [
        ([0.5, 1.4, *[0.8] * 98], "faster", 10),
        ([0.5, 1.4, *[0.99] * 98], "same", 5),
        ([0.5, 0.9, 1.4] * 33, "same", 20),
    ],
    ids=["settles", "too small to matter", "never settles"],
)
def test_timing_goes_on_while_that_can_settle_it(after, verdict, rounds):
    left = iter(after)
    found = time_until_settled([lambda: 1, lambda: next(left)], Effort(60, 5), {}, 1, "CPUExecutionProvider")
    assert (found.verdict, len(after) - len(list(left))) == (verdict, rounds)


def test_a_decoder_is_timed_for_one_token_too(workdir, cli):
    model = parse("""g (float[1,seq] x, float[1,past] k, float[1,total] m) => (float[1,?] y) {
        c = Concat<axis=1>(k, x)  y = Mul(c, m)
    }""")
    onnx.save(model, "in.onnx")
    out = cli("optimize", "in.onnx", "out.onnx").out
    assert re.search(r"A prompt: .*\n.* x \[1,128\].*\nOne token: .*\n.* x \[1,1\], k \[1,128\], m \[1,129\]", out)


def test_a_provider_that_takes_no_node_is_not_named_as_if_it_ran(wrapped):
    if "AzureExecutionProvider" not in available_providers():  # it has no kernels of its own
        pytest.skip("needs a second provider")
    found = untranspose.optimize(wrapped, provider="azure").report.inference
    assert found.nodes_on_provider == 0 < found.nodes_on_cpu
    assert wording.how_timed(found).startswith("Azure took none of the result's nodes, so it ran in onnxruntime on CPU")
    assert "3 nodes of the result fell back" in wording.how_timed(replace(found, nodes_on_provider=1, nodes_on_cpu=3))


def test_a_slower_result_says_so_and_names_the_remedy():
    assert "slower, at 0.50x the speed (noise 3%). --tune" in wording.inference(Timing(1, 2, {}))


def test_summary_and_json_carry_the_same_figures(workdir, cli):
    ended = cli("optimize", "in.onnx", "out.onnx", "--json", "r.json", "--test-input-shape", "3,6,5,3", "--threads", 2)
    found = json.loads((workdir / "r.json").read_text())["inference"]
    assert (found["input_shapes"], found["threads"]) == ({"image": [3, 6, 5, 3]}, 2)
    assert f"Inference: {wording.duration(found['before'])} before, {wording.duration(found['after'])}" in ended.out
    assert "on CPU with 2 threads, at image [3,6,5,3]." in ended.out


def test_when_it_is_timed(wrapped, monkeypatch):
    monkeypatch.setattr("untranspose.tune.stopwatch.LONG", Effort(1, 3))
    assert untranspose.optimize(wrapped, time=False).report.inference is None
    assert untranspose.optimize(wrapped, verify=False).report.inference is None
    monkeypatch.setattr("untranspose.api.timing.LARGEST_TIMED_UNASKED", 10)
    report = untranspose.optimize(wrapped).report
    assert (report.inference, "--time does it" in report.notes[-1]) == (None, True)
    assert untranspose.optimize(wrapped, verify=False, time=True).report.inference.before > 0


def test_sizes_are_nominal_unless_the_model_refuses_them():
    report = untranspose.optimize(parse("g (float[batch,?] x) => (float[batch,?] y) { y = Relu(x) }")).report
    assert report.inference.input_shapes == {"x": [report.sizes["batch"], report.sizes["x[1]"]]}
    fussy = parse("g (float[batch,n] x) => (float[batch,2] y) <float[3,2] w = {1,2,3,4,5,6}> { y = MatMul(x, w) }")
    assert untranspose.optimize(fussy).report.inference.input_shapes["x"][1] == 3


def test_nominal_sizes_that_would_take_long_are_not_run(monkeypatch):
    monkeypatch.setattr("untranspose.tune.stopwatch._LONGEST_RUN", 0)
    model = parse("g (float[1,4,height,width] x) => (float[1,4,height,width] y) { y = Relu(x) }")
    report = untranspose.optimize(model).report
    assert report.inference.input_shapes["x"][2] < report.sizes["height"]


def test_a_result_is_not_called_slower_at_the_least_sizes_alone(monkeypatch):
    monkeypatch.setattr("untranspose.verify.inputs.workload.Workload.seconds", lambda _, shapes: shapes["x"][1] / 8)
    monkeypatch.setattr(
        "untranspose.tune.stopwatch.time_until_settled",
        lambda runs, effort, shapes, *_: Timing(1, 2 if shapes["x"][1] < 20 else 1, shapes),
    )
    model = parse("g (float[1,tokens] x) => (float[1,tokens] y) { y = Relu(x) }")
    found = untranspose.optimize(model, verify=False, time=True).report.inference
    assert (found.input_shapes, found.verdict) == ({"x": [1, 32]}, "same")


def test_a_model_that_does_not_load_is_noted(wrapped):
    wrapped.graph.node[3].op_type, wrapped.graph.node[3].domain = "Mystery", "mine"
    wrapped.opset_import.add(domain="mine", version=1)
    report = untranspose.optimize(wrapped, verify=False, time=True).report
    assert (report.inference, report.notes[-1].startswith("not timed: onnxruntime:")) == (None, True)


@pytest.mark.parametrize(
    ("keywords", "message"), [({"threads": -1}, "--threads -1"), ({"provider": "abacus"}, "named 'abacus'.*CPU")]
)
def test_bad_settings(wrapped, keywords, message):
    with pytest.raises(untranspose.BadInputError, match=message):
        untranspose.optimize(wrapped, **keywords)


def test_explain_estimates_where_the_time_goes(workdir):
    operators = untranspose.explain("in.onnx").operators
    assert sum(each.share for each in operators) == pytest.approx(1)
    conv = next(each for each in operators if each.op == "Conv")
    assert (conv.nodes, conv.multiply_adds) == (2, 30 * (24 + 16))
