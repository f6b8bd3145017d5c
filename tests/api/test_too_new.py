"""A model that is newer than a library gets a message that names the library."""

import onnx
import pytest

import untranspose
from untranspose.passes import available_passes
from untranspose.rewrite.examples import example_model

from support import parse

TEXT = "g (float[2,3] x) => (float[3,2] y) { y = Transpose(x) }"


@pytest.mark.parametrize(
    ("versions", "cause"),
    [({"opset": 90}, "opset 90 of ai.onnx is past"), ({"ir_version": 90}, "IR version 90 is past")],
)
def test_too_new_for_onnxruntime(versions, cause):
    with pytest.raises(untranspose.CannotVerifyError, match=f"(?s){cause}.*upgrade onnxruntime"):
        untranspose.optimize(parse(TEXT, **versions))


def test_too_new_for_onnx():
    opset = onnx.defs.onnx_opset_version()
    assert not untranspose.optimize(parse(TEXT, opset), verify=False).report.notes
    [note] = untranspose.optimize(parse(TEXT, opset + 1), verify=False).report.notes
    assert f"opset {opset + 1} is too new for onnx {onnx.__version__}" in note
    assert note.endswith("upgrade onnx")


@pytest.mark.parametrize("target", ["portable", "npu"])
def test_no_rule_guesses_at_an_opset_that_onnx_does_not_know(target):
    rules = [rule for kind in available_passes().values() for rule in kind.rules]
    for model in (example_model(rule.examples[0]) for rule in rules):
        model.opset_import[0].version = onnx.defs.onnx_opset_version() + 1
        steps = untranspose.optimize(model, verify=False, target=target).report.steps
        assert not any(step.rules for step in steps)


def test_a_type_too_new_for_onnx():
    model = parse(TEXT)
    model.graph.initializer.add(name="w", data_type=90, dims=[1], raw_data=b"\0")
    with pytest.raises(untranspose.BadInputError, match="upgrade the onnx package"):
        untranspose.optimize(model)
