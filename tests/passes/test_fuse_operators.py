"""Standard operators for their spelled-out forms: random spellings, near misses, and when the rules hold back."""

import numpy as np
import onnx
import pytest
from spelled_graphs import LOWEST, check

import untranspose
from untranspose.rewrite.examples import example_model

from support import assert_same, ops, random_feed


def optimized(text, feed=None, **options):
    before = onnx.shape_inference.infer_shapes(example_model(text))
    after = untranspose.optimize(before, verify=False, **options).model
    assert_same(before, after, feed and random_feed(before) | feed)
    return after


@pytest.mark.parametrize("seed", range(90))
def test_random_spellings_are_fused_and_near_misses_stay_right(seed):
    check(seed)


HARD_SWISH = "float[N,9] x: a = Add(x, 3.0)  b = Clip(a, 0.0, 6.0)  c = Mul(x, b)  y = Div(c, 6.0)"
PRELU = "float[N,3] x, weight[3] w: a = Relu(x)  b = Neg(x)  c = Relu(b)  d = Mul(c, w)  y = Add(a, d)"


def test_the_opset_and_the_target_decide(tmp_path):
    assert ops(optimized(f"opset 14; {HARD_SWISH}")) == ["HardSwish"]
    assert ops(optimized(f"opset 13; {HARD_SWISH}", target="ort-cpu")) == ["HardSigmoid", "Mul"]
    assert "Clip" in ops(optimized(f"opset 13; {HARD_SWISH}"))
    (lacking := tmp_path / "mine.toml").write_text('format_version = 1\nlacks = ["HardSigmoid", "HardSwish"]')
    assert "Clip" in ops(optimized(HARD_SWISH, target=lacking))
    assert "PRelu" not in ops(optimized(PRELU))
    assert ops(optimized(PRELU, target="npu")) == ["PRelu"]


def test_what_reaches_a_quantizer_keeps_its_roundings():
    text = HARD_SWISH.replace("y =", "d =") + "  q = QuantizeLinear(d, 0.01)  y = DequantizeLinear(q, 0.01)"
    assert "Clip" in ops(optimized(text))


def test_a_softmax_that_may_overflow_stays():
    text = "float[2,3] x: e = Exp(x)  s = ReduceSum(e, [1])  y = Div(e, s)"
    assert "Softmax" not in ops(optimized(text, {"x": np.float32([[1, 2, 100], [1, 2, 3]])}))


def test_a_normalization_that_others_read_midway_stays_right():
    text = """float[N,4] x: m = ReduceMean(x, [1])  c = Sub(x, m)  q = Mul(c, c)  v = ReduceMean(q, [1])
    e = Add(v, 0.1)  d = Sqrt(e)  u = Div(c, d)  y = Add(u, v)"""
    assert "LayerNormalization" not in ops(optimized(text))


def attention(mask, inputs, is_guarded):
    guard = "n = IsNaN(p)  g = Where(n, 0.0, p)" if is_guarded else "g = Identity(p)"
    return f"""opset 23; float[1,2,3,4] x, weight[4,4] u, weight[4,4] w, {inputs}:
    q = MatMul(x, u)  v = MatMul(x, w)  t = Transpose<perm=[0,1,3,2]>(v)  s = MatMul(q, t)
    {mask}  a = Add(s, m)  p = Softmax(a)  {guard}
    y = MatMul(g, v)"""


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_row_that_is_masked_whole_gives_what_it_gave(is_guarded):
    allowed = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 1]], bool)
    chosen = optimized(attention(f"m = Where(c, 0.0, {LOWEST})", "bool[3,3] c", is_guarded), {"c": allowed})
    assert "Attention" in ops(chosen)
    given = np.float32([[-np.inf] * 3, [float(LOWEST)] * 3, [0, -np.inf, float(LOWEST)]])
    negative = optimized(attention("m = Min(z, 0.0)", "float[3,3] z", is_guarded), {"z": given})
    assert ("Attention" in ops(negative)) == is_guarded
    given[2, 0] = np.inf
    assert "Attention" not in ops(optimized(attention("", "float[3,3] m", is_guarded), {"m": given}))


DECODER = """opset 23; float[2,3,16] x, float[2,2,5,4] a, float[2,2,5,4] b, weight[16,8] w, weight[16,8] u:
    i = Reshape(x, [0, 0, 4, 4])  q = Transpose<perm=[0,2,1,3]>(i)
    j = MatMul(x, w)  l = Reshape(j, [0, 0, 2, 4])  k = Transpose<perm=[0,2,1,3]>(l)  c = Concat<axis=2>(a, k)
    m = MatMul(x, u)  n = Reshape(m, [0, 0, 2, 4])  v = Transpose<perm=[0,2,1,3]>(n)  d = Concat<axis=2>(b, v)
    c1 = Unsqueeze(c, [2])  c2 = Expand(c1, [1, 1, 2, 1, 1])  c3 = Reshape(c2, [2, 4, -1, 4])
    d1 = Unsqueeze(d, [2])  d2 = Expand(d1, [1, 1, 2, 1, 1])  d3 = Reshape(d2, [2, 4, -1, 4])
    t = Transpose<perm=[0,1,3,2]>(c3)  s = MatMul(q, t)  p = Softmax(s)  o = MatMul(p, d3)
    r = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(r, [0, 0, 16])"""


def test_grouped_heads_a_cache_and_packed_heads_go_into_one_operator():
    before = example_model(DECODER)
    before.graph.output.extend(onnx.ValueInfoProto(name=name) for name in "cd")
    before = onnx.shape_inference.infer_shapes(before)
    after = untranspose.optimize(before, verify=False).model
    assert_same(before, after)
    assert set(ops(after)) <= {"MatMul", "Split", "Attention"}


def test_attention_that_may_get_no_new_tokens_stays():
    before = example_model(DECODER.replace("[2,3,16]", "[2,S,16]"))
    before.graph.output.extend(onnx.ValueInfoProto(name=name) for name in "cd")
    before = onnx.shape_inference.infer_shapes(before)
    after = untranspose.optimize(before, verify=False).model
    assert_same(before, after, random_feed(before, S=0))
