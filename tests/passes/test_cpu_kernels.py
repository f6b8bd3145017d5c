"""What onnxruntime makes of the spellings of `suit-cpu-kernels`, and what that pass leaves alone."""

import numpy as np
import pytest

import untranspose
from untranspose.rewrite.examples import example_model

from support import assert_same, operators_in_onnxruntime, ops, random_feed, run

ATTENTION = """float[N,3,8] x, float[N,3,8] z, float[3,3] mask, weight[8,8] u, weight[8,8] w: q = MatMul({}, u)
    v = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(v)  {}  p = Softmax(s)  n = IsNaN(p)  g = Where(n, 0.0, p)
    y = MatMul(g, v)"""
RESIZED = """float[N,3,4,16] x, weight[16,16] w: p = MatMul(x, w)  t = Transpose<perm=[0,3,1,2]>(p)
    y = Resize<mode="linear"{}>(t, , [1.0, 1.0, 1.0, {}])"""
SCORES = "s = MatMul(q, k)"
TURNED = """float[4,4,8] x, weight[8,8] u, weight[8,8] w: a = MatMul(x, u)  b = MatMul(x, w)  q = Transpose<perm={}>(a)
    k = Transpose<perm={}>(b)  v = Transpose<perm={}>(b)  s = MatMul(q, k)  p = Softmax<axis={}>(s)  n = IsNaN(p)
    g = Where(n, 0.0, p)  y = MatMul(g, v)"""


def suited(text):
    before = example_model(text)
    return before, untranspose.optimize(before, verify=False, target="ort-cpu", passes="suit-cpu-kernels").model


def test_a_sum_is_not_fused_with_the_normalization(tmp_path):
    _, after = suited("float[2,3,4] a, float[2,3,4] b, weight[4] s: c = Add(a, b)  y = LayerNormalization(c, s)")
    assert operators_in_onnxruntime(after, tmp_path) == ["Sum", "LayerNormalization"]


def test_an_oddly_written_mean_becomes_a_pool():
    before, after = suited("float[2,3,4,5] x: y = ReduceMean<keepdims=2>(x, [-1, 2])")
    feed = random_feed(before)
    assert "GlobalAveragePool" in ops(after)
    np.testing.assert_allclose(run(after, feed)[0], feed["x"].mean((2, 3)), atol=1e-6)


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_without_its_guard_self_attention_spreads_an_odd_token_as_before(odd):
    before, after = suited(ATTENTION.format("x", SCORES))
    (feed := random_feed(before, N=2))["x"][0, 1, 2] = odd
    (old,), (new,) = run(before, feed), run(after, feed)
    assert "Where" not in ops(after) and not np.isfinite(old[0]).any() and not np.isfinite(new[0]).any()
    assert np.array_equal(old[1], new[1])


@pytest.mark.parametrize(
    "text",
    [
        ATTENTION.format("z", SCORES),
        ATTENTION.format("x", "t = MatMul(q, k)  s = Add(t, mask)"),
        TURNED.format([0, 1, 2], [0, 2, 1], [0, 1, 2], 0),  # a Softmax across the batch
        TURNED.format([0, 2, 1], [0, 1, 2], [0, 2, 1], -1),  # attention between channels
        TURNED.format([1, 0, 2], [0, 2, 1], [0, 1, 2], -1),  # queries of a column, and values of a row
        "float[N,2,2,3,2,2] x: y = ReduceMean(x, [2, 3, 4, 5])",
        "float[N,3] x, bool[N,3] c: w = Where(c, 0.0, -1e9)  y = Add(x, w)",
        "float[N,3,H,5] x: y = ReduceMean(x, [2, 3])",
        """float[N,3,4,5] x: s = Mul(x, x)  a = ReduceMean(s, [2, 3])  m = ReduceMean(x, [2, 3])  b = Mul(m, m)
        y = Sub(a, b)""",
        "float[N,3,8] x: s = Pow(x, 2.0)  m = ReduceMean(s, [2])  e = Add(m, 1e-6)  r = Sqrt(e)  y = Div(x, r)",
        "float[N,3,4,5] x: y = ReduceMean(x, [1, 2])",
        'float[N,3,4,16] x: t = Transpose<perm=[0,3,1,2]>(x)  y = Resize<mode="linear">(t, , [1.0, 1.0, 2.0, 2.0])',
        RESIZED.format("", 1.5),
        RESIZED.format(", antialias=1", 4.0),
    ],
)
def test_it_leaves_alone(text):
    before, after = suited(text)
    assert ops(after) == ops(before)
    assert_same(before, after)


@pytest.mark.parametrize("window", ["pads=[1,1,1,1]", "pads=[0,1,2,0], output_padding=[0,1]", "pads=[0,0,0,0]"])
@pytest.mark.parametrize("batch", [0, 2])
def test_a_large_conv_transpose_becomes_a_conv(window, batch):
    before = example_model(
        f"float[N,32,16,17] x, weight[32,16,4,4] w: y = ConvTranspose<strides=[2,2], {window}>(x, w)"
    )
    result = untranspose.optimize(before, verify=False, target="ort-cpu", passes="restructure-linear")
    assert "ConvTranspose" not in ops(result.model) or "output_padding" in window
    assert_same(before, result.model, random_feed(before, N=batch))
