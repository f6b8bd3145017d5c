"""A malformed node has an unknown shape, and an error of our own is logged, which fails the test that meets it."""

import pytest

import untranspose
from untranspose import ir
from untranspose.passes.canonicalize import evaluate
from untranspose.shapes import infer_shapes
from untranspose.shapes.rules import RULES

from support import ops, parse


def model_of(body):
    constants = "int64[1] far = {9}, int64[4] zeros = {0,0,0,0}, float[1] two = {2}, float[1,3,1,1] w = {1,2,3}"
    return parse(f"g (float[2,3,4] x) => (float[] y) <{constants}> {{ {body} }}")


@pytest.mark.parametrize(
    "body",
    [
        *("y = Conv(x, w)", "y = MaxPool<kernel_shape=[1], strides=[0]>(x)", "y = Resize(x, , two)"),
        *("y = Slice(x, far, far, far)", "y = Slice(x, far, zeros)", "y = Pad(x, zeros)", "y = Tile(x, far)"),
        *("y = Reshape(x, zeros)", "y = Unsqueeze(x, far)", "y = ReduceSum(x, far)", "y = Gather(zeros, far)"),
        *("y, z = Split<axis=5, num_outputs=2>(x)", "y, z = TopK<axis=5>(x, far)"),
    ],
)
def test_a_malformed_node_is_foreseen(body, caplog):
    model = ir.load(model_of(body))
    infer_shapes(model)
    assert (model.graph.outputs[0].shape, caplog.records) == (None, [])


@pytest.mark.parametrize("rules", [RULES, evaluate._BY_NUMPY], ids=["shape rule", "evaluator"])
def test_an_error_of_ours_is_logged_and_the_run_goes_on(rules, monkeypatch, caplog):
    monkeypatch.setitem(rules, "Sin", lambda *arguments: [][0])
    result = untranspose.optimize(model_of("s = Sin(w) y = Mul(x, s)"), verify=False)
    assert "Sin" in ops(result.model)
    assert {record.exc_info[0] for record in caplog.records} == {IndexError}
    caplog.clear()
