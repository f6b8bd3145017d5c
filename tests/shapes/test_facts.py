"""Inputs that break what an exporter declared get the original's answer, even without verification."""

import numpy as np
import onnx
import pytest

import untranspose
from untranspose import ir
from untranspose.interface import change_edges
from untranspose.ir.sizes import lowest
from untranspose.passes import Context
from untranspose.shapes import prove_sizes

from support import assert_same, ops, parse, random_feed, run


def optimized(text, **keywords):
    before = parse(text)
    result = untranspose.optimize(before, verify=False, **keywords)
    return before, result.model, [str(each) for each in result.report.assumptions]


@pytest.mark.parametrize(
    "question", ["Equal(n, zero)", "Greater(n, zero)", "Less(n, one)", "Cast<to=9>(n)", "Min(n, one)", "Max(n, one)"]
)
def test_no_question_about_emptiness_is_answered_ahead_of_time(question):
    before, after, _ = optimized(f"""g (float[N,3] x) => (float[?,3] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{ n = Shape<end=1>(x)  q = {question}  k = Cast<to=7>(q)
        s = Concat<axis=0>(k, zero, zero, zero)  y = Pad(x, s) }}""")
    for size in (0, 1, 4):
        assert_same(before, after, N=size)


def test_a_cache_and_the_new_tokens_may_be_empty():
    before, after, assumed = optimized("""g (float[2,P,8] past, float[4,S,4] new) => (float[4,?,4] y)
        <int64[1] two = {2}, int64[1] four = {4}> {
        p = Shape<start=1, end=2>(past)  s = Concat<axis=0>(two, p, two, four)  a = Reshape<allowzero=1>(past, s)
        b = Transpose<perm=[0,2,1,3]>(a)  t = Concat<axis=0>(four, p, four)  c = Reshape<allowzero=1>(b, t)
        y = Concat<axis=1>(c, new) }""")
    assert not assumed
    for past, new in ((0, 5), (3, 0), (0, 0), (3, 5)):
        assert_same(before, after, P=past, S=new)


@pytest.mark.parametrize(
    ("body", "positive"),
    [
        ("y = Relu(x)", []),
        ("y = Conv(x, w)", [2]),
        ("y = Conv<pads=[1,1]>(x, w)", []),
        ("s = Constant<value_ints=[0, -1]>()  y = Reshape(x, s)", [0]),
        ("s = Constant<value_ints=[0, -1]>()  y = Reshape<allowzero=1>(x, s)", []),
        ("s = Constant<value_ints=[0, -1]>()  unread = Reshape(x, s)  y = Relu(x)", []),
        ("s = Constant<value_ints=[2, 3]>()  y = Reshape(x, s)", [0, 2]),
        ("i = Constant<value_int=0>()  y = Gather<axis=-1>(x, i)", [2]),
        ("a = Constant<value_ints=[0]>()  y = Squeeze(x, a)", [0]),
        ("y = Add(x, w)", [2]),
        ("t = Transpose(w)  y = MatMul(x, t)", [2]),
    ],
)
def test_a_dim_is_positive_where_the_original_fails_without_it(body, positive):
    model = parse(f"g (float[N,1,L] x) => (float[] y) <float[1,1,2] w = {{1,2}}> {{ {body} }}")
    assert prove_sizes(ir.load(model)) == {("x", axis) for axis in positive}
    for axis in positive:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(model, {"x": np.zeros((0, 1, 2) if axis == 0 else (1, 1, 0), np.float32)})


def test_attention_answers_no_rows_and_no_tokens():
    text = """g (float[B,S,4] q) => (float[B,S,4] y) {
        t = Transpose<perm=[0,2,1]>(q)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, q) }"""
    before, after, _ = optimized(text, **({"opset": 23} if onnx.defs.onnx_opset_version() >= 23 else {}))
    for rows, tokens in ((0, 3), (2, 0), (2, 3)):
        assert_same(before, after, B=rows, S=tokens)


def test_dims_of_one_name_may_differ():
    before, after, assumed = optimized("""g (int64[B,S] ids, int64[B,S] mask) => (int64[B,S] y) {
        new = Shape<start=1>(ids)  total = Shape<start=1>(mask)  offset = Sub(total, new)  y = Add(ids, offset) }""")
    assert not any("equal" in each for each in assumed)
    assert_same(before, after, {"ids": np.ones((1, 1), np.int64), "mask": np.ones((1, 6), np.int64)})


def test_dims_that_the_model_takes_for_one_another_may_differ():
    before, after, _ = optimized("""g (float[B,6] x, float[B,4] other) => (float[?,?,3] y) <int64[2] rest = {-1, 3}> {
        b = Shape<end=1>(other)  s = Concat<axis=0>(b, rest)  y = Reshape(x, s) }""")
    assert_same(before, after, {"x": np.ones((4, 6), np.float32), "other": np.ones((2, 4), np.float32)})


def test_a_decoder_whose_caches_agree_copies_none_of_them_at_any_size():
    layer = """all{n} = Concat<axis=2>(past{n}, new)  u{n} = Unsqueeze(all{n}, axis)  e{n} = Expand(u{n}, spread)
        h{n} = Reshape<allowzero=1>(e{n}, heads)  y{n} = MatMul(shares, h{n})"""
    before, after, assumed = optimized(f"""
        g (float[B,2,P,4] past0, float[B,2,P,4] past1, float[B,2,S,4] new, float[B,6,5,T] a)
        => (float[] all0, float[] all1, float[] y0, float[] y1)
        <int64[1] axis = {{2}}, int64[2] copies = {{2,3}}, int64[1] six = {{6}}, int64[1] depth = {{4}}> {{
        b = Shape<end=1>(past0)  p = Shape<start=2, end=3>(past0)  s = Shape<start=2, end=3>(new)  t = Add(p, s)
        spread = Concat<axis=0>(b, copies, t, depth)  heads = Concat<axis=0>(b, six, t, depth)
        rows = Concat<axis=0>(b, six, s, t)  shares = Reshape<allowzero=1>(a, rows)
        {layer.format(n=0)} {layer.format(n=1)} }}""")
    assert "past1[2] equals past0[2]" in assumed
    assert "Expand" not in ops(after)
    for batch, past in ((2, 3), (2, 0), (0, 3)):
        assert_same(before, after, B=batch, P=past, S=5, T=past + 5)


def test_a_sum_is_positive_where_a_reshape_has_nothing_to_copy_for_it():
    model = ir.load(
        parse("""g (float[P] a, float[S] b) => (float[] y) <int64[1] one = {1}> {
        c = Concat<axis=0>(a, b)  n = Shape(c)  s = Concat<axis=0>(one, n)  y = Reshape(c, s) }""")
    )
    assert not prove_sizes(model)
    assert list(map(str, model.positive_sizes)) == ["S+P"]
    assert lowest(model.graph.outputs[0].shape[1]) == 1


@pytest.mark.parametrize("factors", [(160, 441), (3, 7)])
def test_a_product_in_float32_rounds_as_it_did(factors):
    before, after, _ = optimized(
        "g (float[n] x) => (int64[1] y) <float a = {{{}}}, float b = {{{}}}> ".format(*factors)
        + "{ n = Shape(x)  f = Cast<to=1>(n)  m = Mul(f, a)  d = Div(m, b)  c = Ceil(d)  y = Cast<to=7>(c) }"
    )
    for size in (180697, 5600003):
        assert_same(before, after, random_feed(before, n=size))


@pytest.mark.parametrize(
    ("body", "length"),
    [
        ("f = Cast<to=1>(n)  c = Cast<to=7>(f)  y = Sub(c, n)", 2**24 + 1),
        ("i = Cast<to=6>(n)  m = Mul(i, rate)  d = Div(m, rate)  y = Cast<to=7>(d)", 50_000),
        ("i = Cast<to=6>(n)  m = Mul(i, i)  y = Cast<to=7>(m)", 50_000),
        ("r = Resize(x, , triple)  y = Shape(r)", 5_592_407),
        ("s = Mul(n, three)  r = Resize(x, , , s)  m = Max(r, r)  z = NonZero(m)  y = Shape(z)", 5_592_407),
    ],
)
def test_a_long_signal_passes_through_narrow_types_as_it_did(body, length):
    before, after, _ = optimized(f"""g (uint8[L] x) => (int64[?] y)
        <int32 rate = {{44100}}, float[1] triple = {{3}}, int64[1] three = {{3}}> {{ n = Shape(x)  {body} }}""")
    assert_same(before, after, {"x": np.ones(length, np.uint8)})


@pytest.mark.parametrize(("use", "claims"), [("Reshape(x, s)", 0), ("Add(s, s)", 1)])
def test_int32_is_listed_only_where_an_overflow_would_go_unnoticed(use, claims, cli, workdir):
    text = f"""g (int64[N,3] x) => (int64[] y) <int32[2] k = {{1, 1}}> {{
        n = Shape(x)  i = Cast<to=6>(n)  m = Mul(i, k)  s = Cast<to=7>(m)  y = {use} }}"""
    onnx.save(parse(text), "sized.onnx")
    summary = cli("optimize", "sized.onnx", "out.onnx", "--no-verify").out
    assert summary.count("Assumed: sizes computed in int32 are below 2^31.") == claims


@pytest.mark.parametrize("is_inferred", [False, True])
def test_a_loop_of_no_rounds_keeps_the_declared_size_of_what_it_stacks(is_inferred):
    output, inner = ("float[] h", "<float[4] r>") if is_inferred else ("float[4] h", "")
    before, after, _ = optimized(f"""g (float[N,K] x) => (float[?,1] y)
        <int64 z = {{0}}, float[4,1] w = {{1,2,3,4}}> {{ s = Shape(x)  n = Gather(s, z)  v = Identity(w)
        rows = Loop(n, "") <body = b (int64 i, bool c) => (bool d, {output}) {inner} {{
            d = Identity(c)  r = Gather(x, i)  h = Tanh(r) }}>
        y = MatMul(rows, v) }}""")
    for rows in (0, 2):
        assert_same(before, after, N=rows, K=4)


def test_a_dense_layer_becomes_a_conv_on_any_batch_but_not_on_any_image():
    for declared, shape, expected in (("N,8,3,5", (0, 8, 3, 5), ["Conv"]), ("2,8,H,5", (2, 8, 0, 5), None)):
        weights = ",".join(map(str, range(64)))
        before, after, _ = optimized(f"""g (float[{declared}] x) => (float[?,?,?,?] y) <float[8,8] w = {{{weights}}}> {{
            t = Transpose<perm=[0,2,3,1]>(x)  m = MatMul(t, w)  y = Transpose<perm=[0,3,1,2]>(m) }}""")
        assert expected in (None, ops(after))
        assert_same(before, after, {"x": np.zeros(shape, np.float32)})


def test_an_input_declared_as_a_scalar_may_have_any_rank():
    before, after, assumed = optimized("g (float x) => (float[] y) { r = Relu(x)  y = Transpose(r) }")
    assert assumed == []
    assert_same(before, after, {"x": np.arange(6, dtype=np.float32).reshape(2, 3)})


def test_a_scalar_that_is_used_as_one_may_have_any_rank_too():
    before, after, _ = optimized("""g (float[2,3] x, float k) => (float[] y) {
        t = Transpose<perm=[1,0]>(x)  m = Mul(t, k)  y = Transpose<perm=[1,0]>(m) }""")
    assert_same(before, after, {"x": np.ones((2, 3), np.float32), "k": np.array([1, 2], np.float32)})


def test_what_is_proved_follows_a_change_of_layout():
    text = """g (float[?,?,4] x) => (float[?,?] y) <int64[2] s = {0, -1}> { y = Reshape(x, s) }"""
    prove_sizes(model := ir.load(parse(text)))
    change_edges(model, Context(), ["order=1,0,2"], [])
    assert [lowest(size) for size in model.graph.inputs[0].shape] == [0, 1, 4]
