"""Scales, shifts and padding that go into layers, and the near misses that must stay."""

import os

import numpy as np
import onnx
import pytest
from layer_graphs import LayerGraph
from onnx import numpy_helper

import untranspose
from untranspose.ir import Tensor, load
from untranspose.passes import Context
from untranspose.passes.fuse.weights import FoldIntoWeights
from untranspose.rewrite.examples import example_model
from untranspose.shapes import infer_shapes

from support import assert_same, ops

IMAGE = "float[N,4,4,4] x, weight[4,4,3,3] w, weight[4,1,1] s, positive[4,1,1] p, weight[4] v"
ROWS = "float[N,T,16] x, weight[16,16] w, weight[16,16] u, weight[16] v"
PADDED = "Conv<pads=[1,1,1,1]>"
GELU = "a = Div(x, 1.4142135)  e = Erf(a)  f = Add(e, 1.0)  g = Mul(x, f)  h = Mul(g, 0.5)"
NORM = """m = ReduceMean(x, [-1])  c = Sub(x, m)  q = Pow(c, 2.0)  r = ReduceMean(q, [-1])  e = Add(r, 0.1)  d = Sqrt(e)
    n = Div(c, d)  g = Mul(n, v)  b = Add(g, v)"""
PROJECTIONS = "q = MatMul(x, w)  k = MatMul(x, u)  t = Transpose<perm=[0,2,1]>(k)"
ATTEND = "p = Softmax(z)  y = MatMul(p, x)"


def folded(model):
    return untranspose.optimize(model, verify=False, passes="fold-into-weights,spell-scales").model


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"{IMAGE}: a = Mul(x, s)  b = Add(a, p)  c = Conv(b, w)  d = Sub(s, c)  y = Div(d, p)", "Conv"),
        (f"{IMAGE}: a = Mul(x, s)  y = {PADDED}(a, w)", "Conv"),
        (f"{IMAGE}: a = Mul(x, 0.5)  b = Add(a, 0.25)  y = {PADDED}(b, w)", "BatchNormalization Conv"),
        (
            f"{IMAGE}: c = Conv(x, w)  r = Relu(c)  m = MaxPool<kernel_shape=[2,2]>(r)  y = Mul(m, p)",
            "Conv Relu MaxPool",
        ),
        (f"{ROWS}: a = MatMul(x, w)  b = MatMul(x, u)  c = Add(a, b)  y = Mul(c, v)", "MatMul MatMul Add"),
        (f"{ROWS}: a = Mul(x, v)  b = MatMul(a, w)  c = MatMul(a, u)  y = Max(b, c)", "MatMul MatMul Max"),
        (
            f"{ROWS}: a = MatMul(x, w)  b = MatMul(x, u)  c = Concat<axis=1>(a, b)  y = Mul(c, v)",
            "MatMul MatMul Concat",
        ),
        (f"{ROWS}: a = MatMul(x, w)  r = Reshape(a, [0, 0, 8, 2])  y = Mul(r, [0.5, 3.0])", "MatMul Reshape"),
        (
            "float[N,4] x, weight[4,6] w, weight[6] b: a = MatMul(x, w)  r = Reshape(a, [-1, 2, 6])  y = Add(r, b)",
            "Gemm Reshape",
        ),
        ("weight[200,3] w, int64[N] i: e = Gather(w, i)  y = Mul(e, 8.0)", "Gather"),
        ("weight[200,3] w, int64[N] i, weight[3] s: e = Gather(w, i)  y = Mul(e, s)", "Gather"),
        (f"{IMAGE}: c = Conv(x, w)  t = Tile(c, [1, 1, 2, 3])  y = Mul(t, s)", "Conv Tile"),
        (f"{IMAGE}: a = Mul(x, s)  r = Resize(a, , [1.0, 1.0, 2.0, 3.0])  y = Conv(r, w)", "Resize Conv"),
        (
            "float[N,2,3,5] x, weight[4,6,3] w: p = Pad(x, [0,0,0,1,0,0,0,2])  r = Reshape(p, [0,6,8])  y = Conv(r, w)",
            "Reshape Conv",
        ),
        (
            f"{ROWS}: {PROJECTIONS}  a = Mul(q, 0.5)  b = Mul(t, 0.5)  z = MatMul(a, b)  {ATTEND}",
            "MatMul MatMul Transpose MatMul Softmax MatMul",
        ),
    ],
)
def test_it_folds(text, left):
    after = folded(before := example_model(text))
    assert sorted(ops(after)) == sorted(left.split())
    assert_same(before, after, N=2)


NEAR_MISSES = {
    "a shift before padding": f"{IMAGE}: a = Add(x, s)  y = {PADDED}(a, w)",
    "a shift before SAME": f'{IMAGE}: a = Add(x, s)  y = Conv<auto_pad="SAME_UPPER">(a, w)',
    "a shift before ConvTranspose": f"{IMAGE}: a = Add(x, s)  y = ConvTranspose(a, w)",
    "a shift that costs digits": f"{IMAGE}: a = Sub(x, 5000.0)  y = Conv(a, w)",
    "a constant along the width": f"{IMAGE}: c = {PADDED}(x, w)  y = Mul(c, v)",
    "a constant that raises the rank": "float[N,4] x, weight[4,4] w, weight[1,1,4] s: c = MatMul(x, w)  y = Mul(c, s)",
    "a constant that adds channels": "float[N,4] x, weight[4,1] w, weight[3] s: c = MatMul(x, w)  y = Mul(c, s)",
    "a constant over the value": f"{IMAGE}: c = Conv(x, w)  y = Div(s, c)",
    "a negative scale after Relu": f"{IMAGE}: c = Conv(x, w)  r = Relu(c)  y = Mul(r, -2.0)",
    "a shift after Relu": f"{IMAGE}: c = Conv(x, w)  r = Relu(c)  y = Add(r, p)",
    "a negative scale after a maximum": f"{IMAGE}: c = Conv(x, w)  r = GlobalMaxPool(c)  y = Neg(r)",
    "a scale after a Pad by ones": f"{IMAGE}: c = Conv(x, w)  r = Pad(c, [0,0,1,1,0,0,1,1], 1.0)  y = Mul(r, p)",
    "a scale along the indices": "weight[9,3] w, int64[3] i, weight[3,1] s: e = Gather(w, i)  y = Mul(e, s)",
    "a Gather of channels": f"{IMAGE}: c = Conv(x, w)  r = Gather<axis=1>(c, [3, 0, 1, 2])  y = Mul(r, s)",
    "a Resize that shifts the channels": f"""opset 11; {IMAGE}: c = Conv(x, w)  r = Resize<nearest_mode="ceil",
        coordinate_transformation_mode="tf_half_pixel_for_nn">(c, [0.0], [1.0, 1.0, 2.0, 2.0])  y = Mul(r, s)""",
    "a Pad of an axis that is merged": """float[N,2,3,5] x, weight[4,2,3] w: p = Pad(x, [0,0,0,1,0,0,0,2])
        r = Reshape(p, [0,2,24])  y = Conv(r, w)""",
    "rounding by a large number": f"{IMAGE}: c = Conv(x, w)  r = Add(c, 12582912.0)  y = Sub(r, 12582912.0)",
    "shared weights": f"{ROWS}: a = MatMul(x, w)  b = Mul(a, v)  c = Tanh(b)  y = MatMul(c, w)",
    "a quantizer": f"{IMAGE}: c = Conv(x, w)  a = Mul(c, s)  y = QuantizeLinear(a, 0.5)",
    "Gelu": f"{ROWS}: {GELU}  y = MatMul(h, w)",
    "a layer normalization": f"{ROWS}: {NORM}  p = MatMul(b, w)  y = Add(p, v)",
    "attention's only scale": f"{ROWS}: {PROJECTIONS}  a = Div(q, 4.0)  z = MatMul(a, t)  {ATTEND}",
    "a Pad by ones": f"{IMAGE}: a = Pad(x, [0,0,1,1,0,0,1,1], 1.0)  y = Conv(a, w)",
    "a Pad that reflects": f'{IMAGE}: a = Pad<mode="reflect">(x, [0,0,1,1,0,0,1,1])  y = Conv(a, w)',
    "a Pad that crops": f"{IMAGE}: a = Pad(x, [0,0,-1,1,0,0,1,1])  y = Conv(a, w)",
    "zeros around negative numbers": f"{IMAGE}: a = Pad(x, [0,0,1,1,0,0,1,1])  y = MaxPool<kernel_shape=[3,3]>(a)",
    "a strided Conv of blocks": """float[4,N,8,8] x, weight[4,4,1,1] w: s = SpaceToDepth<blocksize=2>(x)
        t = Transpose<perm=[1,0,2,3]>(s)  c = Conv<strides=[2,2]>(t, w)  u = Transpose<perm=[1,0,2,3]>(c)
        y = DepthToSpace<blocksize=2>(u)""",
    "blocks in the channels": """float[N,1,8,8] x, weight[4,4,1,1] w: s = SpaceToDepth<blocksize=2>(x)  c = Conv(s, w)
        y = DepthToSpace<blocksize=2>(c)""",
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays(name):
    before = example_model(NEAR_MISSES[name])
    assert ops(folded(before)) == ops(before)


@pytest.mark.parametrize(("op", "left"), [("Add", ["Conv", "MaxPool"]), ("Mul", ["Conv", "MaxPool", "Mul"])])
def test_in_float16_a_shift_crosses_other_nodes_and_a_scale_does_not(op, left):
    nodes = f"c = Conv(x, w)  pooled = MaxPool<kernel_shape=[1,1]>(c)  y = {op}(pooled, s)"
    model = example_model(f"{IMAGE.replace('float', 'float16').replace('weight', 'positive')}: {nodes}")
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    assert ops(folded(model)) == left


def test_weights_are_rounded_once():
    before = example_model(f"{ROWS}: a = Mul(x, v)  b = MatMul(a, w)  c = Div(b, 3.0)  y = Div(c, v)")
    given = {each.name: numpy_helper.to_array(each).astype(np.float64) for each in before.graph.initializer}
    after = folded(before).graph
    (weights,) = (each for each in after.initializer if each.name == after.node[0].input[1])
    expected = given["v"][:, None] * given["w"] / 3 / given["v"]
    np.testing.assert_array_equal(numpy_helper.to_array(weights), expected.astype(np.float32))


def test_weights_are_not_read_before_they_are_written():
    model = load(example_model(f"{ROWS}: a = Mul(x, v)  b = MatMul(a, w)  y = Div(b, v)"))
    infer_shapes(model)
    weights = next(value for value in model.graph.initializers if value.name == "w")
    weights.tensor = Tensor(onnx.TensorProto.FLOAT, (16, 16), lambda: pytest.fail("the weights were read"))
    FoldIntoWeights().run(model, Context())
    assert [node.op for node in model.graph] == ["MatMul"]


def test_random_graphs_keep_their_results_and_shrink():
    nodes_before = nodes_after = 0
    for seed in range(int(os.environ.get("UNTRANSPOSE_RANDOM_GRAPHS", "150"))):
        graph = LayerGraph(seed)
        after = folded(before := graph.model())
        assert_same(before, after, graph.feed())
        assert len(after.graph.node) <= len(before.graph.node), seed
        nodes_before, nodes_after = nodes_before + len(before.graph.node), nodes_after + len(after.graph.node)
    assert nodes_after < 0.9 * nodes_before
