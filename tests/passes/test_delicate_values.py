"""Graphs on which algebra that holds for real numbers goes wrong, with the inputs that show it."""

import numpy as np
import onnx
import pytest

import untranspose
from untranspose.rewrite.examples import example_model

from support import assert_same, random_feed

MULTIPLES = np.arange(200)[:, None] * [41, 47]
LOWEST = float(np.finfo(np.float32).min)
SCORES = """opset 23; float[2,4,3,6] q, float[2,4,7,6] k, float[2,4,7,5] v, bool[3,7] c, float[3,7] m:
    t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)"""
CACHE = """float[2,4,3,6] q, float[2,2,3,6] k, float[2,2,3,6] v, float[B,2,P,6] a, float[B,2,P,6] b:
    c = Concat<axis=2>(a, k)  d = Concat<axis=2>(b, v)"""
POOL = "AveragePool<kernel_shape=[2,2], strides=[2,2], count_include_pad=1>"

CASES = {
    "a quotient that is cast": ("float[N,2] x: a = Mul(x, 2.0)  b = Div(a, 82.0)  y = Cast<to=7>(b)", MULTIPLES),
    "a quotient that is floored": (
        "float[N,2] x: a = Add(x, [41.0, 47.0])  b = Div(a, [41.0, 47.0])  y = Floor(b)",
        MULTIPLES,
    ),
    "a quotient that is compared": (
        "float[N,2] x: a = Mul(x, 2.0)  b = Div(a, 82.0)  y = GreaterOrEqual(b, 1.0)",
        MULTIPLES,
    ),
    "a layer of whole numbers that is floored": (
        "float[N,2] x: w = Reshape([1.0, 0.0, 0.0, 1.0], [2, 2])  a = MatMul(x, w)  b = Div(a, 41.0)  y = Floor(b)",
        MULTIPLES,
    ),
    "a ramp that is floored": ("float[N,2] x: a = Clip(x, 0.0, 41.0)  b = Div(a, 41.0)  y = Floor(b)", MULTIPLES),
    "an epsilon after a shift": ("float[N] x: a = Sub(x, 1.0)  b = Add(a, 1e-8)  y = Log(b)", [1, 2]),
    "an epsilon after an Add": ("float[N] x: a = Add(x, 1.0)  b = Add(a, 1e-8)  y = Log(b)", [-1, 2]),
    "an epsilon after a scale and a shift": (
        "float[N,2] x: a = Sub([1.0, 2.0], x)  b = Add(a, 1e-8)  y = Reciprocal(b)",
        [[1, 2]],
    ),
    "an epsilon for each channel": (
        "float[N,2] x: a = Sub(1.0, x)  b = Add(a, [1e-8, 1e-8])  y = Log(b)",
        [[1, 0.5]],
    ),
    "an epsilon behind a saturated layer": (
        """float[N,4] x, weight[4,4] w: l = MatMul(x, w)  p = Sigmoid(l)  a = Sub(1.0, p)  b = Add(a, 1e-4)
        c = Sub(b, 1e-4)  y = Sqrt(c)""",
        [[900, -900, 900, 0]],
    ),
    "the minimum of a scaling": (
        "float[N,3] x: a = Sub(x, [51.2, 95.0, 14.4])  b = Div(a, [55.4, 3.7, 75.6])  y = Sqrt(b)",
        [[51.2, 95, 14.4]],
    ),
    "the maximum of a scaling": (
        "float[N,3] x: a = Sub(x, [1.0, 2.0, 3.0])  b = Div(a, [41.0, 47.0, 55.0])  y = Acos(b)",
        [[42, 49, 58]],
    ),
    "a scale behind an edge, which would be carried through it": (
        """float[N,3] x: a = Mul(x, [3.0, 0.7, 41.0])  b = Sub(a, [123.0, 7.0, 82.0])  z = Sub(x, x)  e = Add(z, 1e-8)
        r = Reciprocal(e)  m = Mul(r, b)  y = Mul(m, 0.3)""",
        [[41, 10, 2]],
    ),
    "two ways from one layer": (
        """float[N,4] x, weight[4,6] w, weight[6] k: l = Gemm(x, w, k)  a = Div(l, 41.0)  b = Mul(a, 3.0)
        m = ReduceMin(l, [1])  c = Div(m, 41.0)  d = Mul(c, 3.0)  e = Sub(b, d)  y = Sign(e)""",
        np.arange(80).reshape(20, 4),
    ),
    **{
        f"a white image and an epsilon of {epsilon}": (
            f"""float[1,3,4,4] x, weight[3,1,1] b: m = ReduceMean(x, [2, 3])  c = Sub(x, m)  q = Mul(c, c)
            v = ReduceMean(q, [2, 3])  e = Add(v, {epsilon})  d = Sqrt(e)  u = Div(c, d)  y = Add(u, b)""",
            np.full((1, 3, 4, 4), 255),
        )
        for epsilon in ("1e-5", "1e-12")
    },
    "a white image that is normalized along a layer's rows": (
        """opset 17; float[1,4,6,6] x, weight[64,4,1,1] w, weight[64] b: h = Conv(x, w, b)  m = ReduceMean<axes=[3]>(h)
        c = Sub(h, m)  q = Mul(c, c)  v = ReduceMean<axes=[3]>(q)  e = Add(v, 1e-12)  d = Sqrt(e)  y = Div(c, d)""",
        np.full((1, 4, 6, 6), 255),
    ),
    "the direction of their difference": (
        """float[N,4] x, weight[4,6] w, weight[6] k: l = Gemm(x, w, k)  a = Div(l, 41.0)  b = Mul(a, 3.0)
        m = ReduceMin(l, [0])  c = Div(m, 41.0)  d = Mul(c, 3.0)  g = Sub(b, d)  e = Mul(g, 2.0)
        n = ReduceL2(e, [1])  f = Max(n, 1e-12)  y = Div(e, f)""",
        np.full((2, 4), 255),
    ),
    "zeros that a layer without a bias hands to a normalization": (
        """float[N,4] x, weight[4,6] w, weight[6] g: a = Sub(x, [51.2, 95.0, 14.4, 128.0])  l = Gemm(a, w)
        y = LayerNormalization(l, g)""",
        [[51.2, 95, 14.4, 128]],
    ),
    "a constant selection of -0": (
        "float[2] x: c = Less([0.0, 1.0], 0.5)  z = Neg([0.0, 0.0])  k = Where(c, z, z)  y = Div(x, k)",
        [1, 1],
    ),
    "a constant cube": (
        "float[4] x: c = Pow([0.1, 0.7, 1.3, 2.3], 3.0)  p = Pow(x, 3.0)  y = Equal(c, p)",
        [0.1, 0.7, 1.3, 2.3],
    ),
    **{
        f"the sign of a zero from {nodes}": (f"float[N] x: {nodes}  r = Div(1.0, b)  y = Atan(r)", [-0.0, 0, -1])
        for nodes in (
            "a = Relu(x)  b = Abs(a)",
            "b = Relu([-0.0, 1.0])",
            "b = Pow([-0.0, 1.0], 0.5)",
            "a = Max(x, 0.0)  b = Min(a, 6.0)",
            "a = Pad(x, [0, 1], -0.0)  b = Pad(a, [1, 0])",
        )
    },
    "a pixel at a threshold": ("float[N] x: a = Clip(x, 0.0, 255.0)  b = Div(a, 255.0)  y = Greater(b, 0.2)", [51, 52]),
    "a threshold behind a filter bank": (
        "float[N,4] x, positive[4,4] w: a = Sub(x, [0.1, 0.7, 0.3, 0.9])  b = Gemm(a, w)  y = Sqrt(b)",
        [[0.1, 0.7, 0.3, 0.9]],
    ),
    "a negative zero in a divisor": ("float[N] x: a = Add(x, 0.0)  b = Div(1.0, a)  y = Atan(b)", [-0.0, 0.0]),
    "a mask that is scaled first": (
        "float[N] x: a = Div(x, 41.0)  b = Mul(a, 0.5)  c = Sub(1.0, b)  d = Mul(c, -1e9)  y = Softmax(d)",
        [82, 82.0, 0],
    ),
    "a term beside a large mean": (
        "float[N,2] x: a = Sub(x, [500000.3, 1.0])  y = Add(a, [0.01, 900.0])",
        [[500000.3, -899]],
    ),
    "a large mean that is scaled down": ("float[N] x: a = Sub(x, 500000.3)  y = Mul(a, 1e-4)", [500000.5, 500000]),
    "a value of unknown type": (
        """float[2,L] x, int64 i: s = SplitToSequence<axis=1>(x, 2)  z = Mul(i, 0)  e = SequenceAt(s, z)
        a = Div(e, 255.0)  y = Mul(a, 2.0)""",
        [[1, 2], [3, 4]],
    ),
    "a large mean": (
        "float[N,2] x: a = Sub(x, [101325.0, 2000.0])  b = Div(a, [3.0, 0.7])  y = Tanh(b)",
        [[101325.5, 2000.1], [101324.3, 1999.9]],
    ),
    "a small deviation": (
        "float[N,2] x, weight[2,3] w: a = Sub(x, [200.0, 100.0])  b = Div(a, [0.01, 0.02])  y = Gemm(b, w)",
        [[200.01, 100.03], [199.98, 99.99]],
    ),
    "slopes that raise the rank": ("float[N] x: s = Reshape([0.25], [1, 1])  y = PRelu(x, s)", [-1, 2]),
    "a pool that is larger than its input": (
        f"float[N,16,H,900] x, weight[12,16,1,1] w, weight[12] b: c = Conv(x, w, b)  y = {POOL}(c)",
        np.ones((1, 16, 1, 900)),
    ),
    "a shift after such a pool": (
        f"float[N,2,H,4] x, weight[3,2,1,1] w: c = Conv(x, w)  p = {POOL}(c)  y = Add(p, 1.0)",
        np.ones((1, 2, 1, 4)),
    ),
    "a Max before it could broadcast": ("opset 7; float[N] x: a = Relu(x)  y = Clip<min=1.0, max=inf>(a)", [0, 2]),
}


def optimized(model):
    return untranspose.optimize(model, verify=False).model


def assert_kept(text, **given):
    model = example_model(text)
    feed = random_feed(model, B=2)
    feed |= {name: np.asarray(array, feed[name].dtype) for name, array in given.items()}
    assert_same(model, optimized(model), feed)


@pytest.mark.parametrize("name", CASES)
def test_the_result_stays(name):
    text, x = CASES[name]
    assert_kept(text, x=x)


def test_a_mean_in_another_layout_still_centres_a_flat_input():
    model = example_model(
        """float[8,123,64] x: m = ReduceMean(x, [1])  c = Sub(x, m)  q = Mul(c, c)  v = ReduceMean(q, [1])
        e = Add(v, 1e-12)  d = Sqrt(e)  y = Div(c, d)"""
    )
    result = untranspose.optimize(model, verify=False, target="ort-cpu").model
    assert_same(model, result, {"x": np.full((8, 123, 64), 255, np.float32)})


def test_a_float16_scale_does_not_move_to_where_it_overflows():
    assert_kept(
        """float16[1,6,2,4] q, float16[1,2,4,3] k: u = Unsqueeze(k, [2])  e = Expand(u, [1, 2, 3, 4, 3])
        r = Reshape(e, [1, 6, 4, 3])  h = Cast<to=10>(1024.0)  s = Mul(r, h)  y = MatMul(q, s)""",
        q=np.full((1, 6, 2, 4), 256),
        k=np.full((1, 2, 4, 3), 2**-10),
    )


def test_a_score_that_is_masked_twice_is_masked_no_more_than_once():
    assert_kept(
        f"""{SCORES}  a = Add(s, m)  w = Where(c, a, {repr(LOWEST).replace("+", "")})  p = Softmax(w)  n = IsNaN(p)
        g = Where(n, 0.0, p)  y = MatMul(g, v)""",
        m=np.full((3, 7), LOWEST),
    )


PADDED = np.float32([[[1, 2, 3, 4], [4, 1, 2, 2], [0, 0, 0, 0]]])
UNIT = "n = ReduceL2(x, [-1])  u = Div(x, n)"


@pytest.mark.parametrize(
    "text",
    [
        f"""bool[1,1,3] m: {UNIT}  t = Transpose<perm=[0,2,1]>(u)  s = MatMul(x, t)  f = Where(m, s, -1e30)
        p = Softmax(f)  y = MatMul(p, x)""",
        f"""bool[1,1,3] m, weight[4,4] w: {UNIT}  q = MatMul(u, w)  v = MatMul(x, w)  t = Transpose<perm=[0,2,1]>(v)
        s = MatMul(q, t)  p = Softmax(s)  i = IsNaN(p)  g = Where(i, 0.0, p)  y = MatMul(g, v)""",
        """bool[1,1,3] m: t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  b = Where(m, 1e9, 0.0)  a = Add(s, b)
        c = Add(a, [-1e9, -1e9, -1e9])  p = Softmax(c)  y = MatMul(p, x)""",
    ],
    ids=["a Where hides NaN", "a guard hides NaN", "two masks cancel"],
)
def test_attention_keeps_what_its_masks_hide(text):
    assert_kept(f"opset 23; float[1,3,4] x, {text}", x=PADDED, m=[[[1, 1, 0]]])


@pytest.mark.parametrize("pick", ["Gather(s, [5])", "Slice(s, [3], [6], [0])"])
def test_a_scatter_into_the_first_row_reaches_no_other(pick):
    assert_kept(
        f"""float[40,256] x, weight[256,256] w, int64[1,2] i, float[1,2] u: m = MatMul(x, w)
        s = ScatterElements<axis=1>(m, i, u)  y = {pick}""",
        i=[[0, 1]],
        u=[[50, 60]],
    )


def test_a_product_that_is_floored_keeps_its_kernel():
    assert_kept(
        """float[64,1,300] a, float[1,300,40] b: e = Tile(b, [64, 1, 1])  p = MatMul(a, e)  q = Mul(p, 1e6)
        r = Floor(q)  y = Mod<fmod=1>(r, 2.0)"""
    )


@pytest.mark.parametrize(("use", "is_tiled"), [("Equal(h, p)", False), ("Add(h, p)", True)])
def test_neighbours_on_a_flat_image_still_tie(use, is_tiled):
    model = example_model(
        f"""float[1,4,16,16] s, weight[8,4,1,1] u, weight[8,8,3,3] w, weight[8] b: x = Conv(s, u)
        h = Conv(x, w, b)  p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(h)  y = {use}"""
    )
    result = untranspose.optimize(model, verify=False, passes="winograd-4x4").model
    assert_same(model, result, {"s": np.ones((1, 4, 16, 16), np.float32)})
    assert (len(result.graph.node) > len(model.graph.node)) == is_tiled


def test_neighbours_that_a_shift_has_made_equal_still_tie():
    model = example_model(
        """float[1,4,6,6] x, weight[4,4,1,1] w, weight[4] b: t = Tanh(x)  a = Add(t, 1.0)  h = Conv(a, w, b)
        p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(h)  y = Equal(h, p)"""
    )
    faint = np.random.default_rng(0).uniform(-2e-8, 2e-8, (1, 4, 6, 6)).astype(np.float32)
    assert_same(model, untranspose.optimize(model, verify=False).model, {"x": faint})


def test_a_cache_does_not_move_a_window():
    assert_kept(f"opset 25; {CACHE.replace('B', '2')}  y = Attention<left_window_size=1>(q, c, d)")


def test_an_empty_cache_may_have_another_batch():
    assert_kept(f"opset 23; {CACHE}  y = Attention(q, c, d)", a=np.zeros((1, 2, 0, 6)), b=np.zeros((1, 2, 0, 6)))


@pytest.mark.parametrize(
    "text",
    [
        "float[N,30000] x, weight[3,1,1] s: a = Div(x, 255.0)  r = Reshape(a, [-1, 3, 100, 100])  y = Mul(r, s)",
        "float[N,30000] x, weight[3,1,1] s: a = Add(x, 255.0)  r = Reshape(a, [-1, 3, 100, 100])  y = Add(r, s)",
        "int64[N] i, int64[N] j, weight[30000] s: a = Gather(s, i)  b = Gather(s, j)  c = Mul(a, 2.0)  y = Max(b, c)",
        "float[N,30000] x, weight[30000] s: a = LayerNormalization(x, s)  b = Mul(a, 2.0)  y = Max(b, s)",
        "float[N,30000] x, weight[30000] s: a = LayerNormalization(x, s)  y = Add(a, 2.0)",
        "float[N,30000] x, weight[30000] s: a = Mul(x, s)  y = Add(a, 2.0)",
    ],
)
def test_no_long_vector_is_added_to_the_file(text):
    model = example_model(text)
    assert optimized(model).ByteSize() < model.ByteSize() + 1000


@pytest.mark.parametrize(
    "text",
    [
        """float[N,32,9] x, weight[64,32,3,1] w: u = Unsqueeze<axes=[3]>(x)  c = Conv(u, w)
        y = Squeeze<axes=[3]>(c)""",
        "float[N,60,70] x, weight[60,70] v, weight[60,70] w: a = Add(v, x)  y = Sub(a, w)",
    ],
)
def test_weights_that_are_inputs_below_ir_version_4_are_not_stored_again(text):
    model = example_model(f"opset 8; {text}")
    model.ir_version = 3
    for tensor in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    assert optimized(model).ByteSize() < model.ByteSize() + 1000
