"""The compiler as judge. The tests that compile need the extra `qnn`; `.ci/run` has a step that installs it."""

import onnx
import pytest

import untranspose
from untranspose.report import wording
from untranspose.rewrite.examples import example_model
from untranspose.runtime import HangError, qnn
from untranspose.runtime.qnn import Compilation, Estimate
from untranspose.tune.compiler import cost_of

from support import ops

needs_compiler = pytest.mark.skipif(not qnn.is_installed(), reason="the extra qnn is not installed")

HIGH_RANK = "float[N,2,3,4,8] x: a = Relu(x)  b = Sqrt(a)  y = Sigmoid(b)"
DENSE = "float[1,1024,32] x, weight[32,64] w, weight[64,32] u: p = MatMul(x, w)  q = Tanh(p)  y = MatMul(q, u)"


@needs_compiler
def test_the_summary_has_both_models_at_the_pinned_shape():
    report = untranspose.optimize(example_model(HIGH_RANK), target="npu", dim="N=1").report
    compilation = report.to_dict()["compilation"]
    assert (compilation["before"]["cpu_operators"], compilation["before"]["is_complete"]) == ({"Sqrt": 1}, False)
    assert (compilation["after"]["nodes_on_cpu"], report.inference) == (0, None)
    assert compilation["after"]["cycles"] > 0


def test_without_fixed_shapes_or_the_extra_a_note_says_why(monkeypatch):
    for is_installed, words in (True, "needs fixed shapes (--input-shape"), (False, "is not installed (pip install"):
        monkeypatch.setattr(qnn, "is_installed", lambda answer=is_installed: answer)
        report = untranspose.optimize(example_model(HIGH_RANK), target="npu", tune=True).report
        assert (report.compilation, report.tuning) == (None, None)
        assert sum(words in note for note in report.notes) == 2  # for the summary and for tuning


def test_a_model_that_does_not_compile_fails_nothing(monkeypatch):
    def hang(path, limit):
        raise HangError("it gave no answer")

    monkeypatch.setattr(qnn, "is_installed", lambda: True)
    monkeypatch.setattr(qnn, "estimate", hang)
    report = untranspose.optimize(example_model(DENSE), target="npu", tune=True).report
    assert report.compilation == Compilation(None, None)
    assert "the original does not compile: it gave no answer; --time waits longer" in report.notes
    assert any(note.startswith("nothing was tuned") for note in report.notes)


def test_tuning_follows_the_compiler(monkeypatch):
    def dislikes_reshapes(path, limit):
        return Estimate(1000 * len(ops(onnx.load(path))), True)

    monkeypatch.setattr(qnn, "is_installed", lambda: True)
    monkeypatch.setattr(qnn, "estimate", dislikes_reshapes)
    assert "Reshape" in ops(untranspose.optimize(example_model(DENSE), target="npu", verify=False).model)
    result = untranspose.optimize(example_model(DENSE), target="npu", tune=True)
    assert ops(result.model) == ["MatMul", "Tanh", "MatMul"]
    assert [str(choice) for choice in result.report.tuning.choices.items] == ["fold-rows off"]


def test_a_node_on_the_cpu_outweighs_cycles():
    assert cost_of(Estimate(100, True, {"Sqrt": 1})) > cost_of(Estimate(1000, True))


def test_incomplete_cycles_are_not_compared():
    whole, part = Estimate(2000, True), Estimate(1000, True, {"LSTM": 2})
    assert wording.compiled(Compilation(whole, part))[:2] == [
        "Nodes on the CPU: 0 before, 2 after (2 LSTM).",
        "Cycles: 2,000 before, at least 1,000 after.",
    ]
    assert wording.compiled(Compilation(whole, Estimate(1000, True)))[1].endswith("0.50x as many.")
