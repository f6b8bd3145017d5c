"""By default each layer stays a layer with stored weights, and no table becomes a weight."""

import numpy as np
import pytest

import untranspose
from untranspose.rewrite.examples import example_model

from support import assert_same, ops, random_feed

SWAP = "Transpose<perm=[0,2,1]>"
UPSAMPLING = """float[1,32,20,24] x, weight[4,32,3,3] w: r = Resize(x, , [1.0, 1.0, 2.0, 2.0])
    y = Conv<pads=[1,1,1,1]>(r, w)"""
SIGNAL = "float[1,4,401] s, weight[256,4,1] u, weight[256,256,5] w: c = Conv(s, u)  x = Relu(c)  y = Conv(x, w)"


def optimized(text, **options):
    before = example_model(text)
    result = untranspose.optimize(before, verify=False, **options)
    assert_same(before, result.model)
    return result


def stored_weights(model):
    """For each layer, whether its second operand is in the file."""
    stored = {tensor.name for tensor in model.graph.initializer}
    layers = (node for node in model.graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"))
    return [node.input[1] in stored for node in layers]


@pytest.mark.parametrize(("text", "rule"), [(UPSAMPLING, "upsample-by-conv-transpose"), (SIGNAL, "conv-in-tiles")])
def test_what_a_quantizer_suffers_from_is_for_onnxruntime_alone_and_is_named(text, rule):
    plain, fast = optimized(text), optimized(text, target="ort-cpu")
    assert (ops(plain.model), plain.report.notes) == (ops(example_model(text)), ())
    assert any(rule in step.rules for step in fast.report.steps)
    (note,) = fast.report.notes
    assert f"To avoid that, add --skip {rule}." in note
    assert not optimized(text, target="ort-cpu", skip=rule).report.notes


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
@pytest.mark.parametrize(
    "text",
    [
        f"float[2,1,40] p, weight[1,8,1] t: a = MatMul(t, p)  y = {SWAP}(a)",
        f"float[2,40,6] x, weight[8,6] t: s = {SWAP}(x)  a = MatMul(t, s)  y = {SWAP}(a)",
        f"float[2,40,6] x, weight[6] t: s = {SWAP}(x)  y = MatMul(t, s)",
        "float[6,40] x, weight[8,6] t: a = Gemm(t, x)  y = Transpose(a)",
        "float[2,40] a, weight[40,3] t, float[3,50] c: p = MatMul(t, c)  y = MatMul(a, p)",
        "float[N,40,1] p, weight[1,1,8] t: s = Shape<end=1>(p)  c = Concat<axis=0>(s, [1, 1])  e = Expand(t, c)"
        "  y = MatMul(p, e)",
        'float[4,900] p: y = Einsum<equation="bi,j->bij">(p, [1.0, 0.1, 0.01, 0.001])',
    ],
)
def test_no_table_becomes_a_weight(text, target):
    assert not any(stored_weights(optimized(text, target=target).model))


@pytest.mark.parametrize(
    "text",
    [
        "float[1,128] x, float[1,128] z, weight[128,900] w: a = MatMul(x, w)  s = Slice(a, [0], [400], [1])"
        "  b = MatMul(z, w)  y = Concat<axis=1>(s, b)",
        "float[1,128,9,9] x, float[1,9,9,128] z, weight[128,128] w: f = Transpose<perm=[0,2,3,1]>(x)  a = MatMul(f, w)"
        "  t = Transpose<perm=[0,3,1,2]>(a)  b = MatMul(z, w)  r = Reshape(b, [1, 128, 9, 9])  y = Add(t, r)",
    ],
)
def test_shared_weights_stay_stored(text):
    assert stored_weights(optimized(text).model) == [True, True]


@pytest.mark.parametrize(
    ("target", "layer"),
    [
        ("ort-cpu", "float[1,192,256] x, weight[192,192,3] w: y = Conv<pads=[2,0]>(x, w)"),
        ("npu", "float[1,3,32,32] x, weight[8,3,7,7] w: y = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w)"),
        (
            "npu",
            "float[1,3,32,32] x, weight[8,3,7,7] w: c = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w)"
            "  s = Slice(c, [12], [16], [3])  y = GlobalAveragePool(s)",
        ),
    ],
)
def test_an_infinity_reaches_no_further_results(target, layer):
    before = example_model(layer)
    feed = random_feed(before)
    feed["x"][..., 10:21] = -np.inf
    assert_same(before, untranspose.optimize(before, verify=False, target=target).model, feed)
