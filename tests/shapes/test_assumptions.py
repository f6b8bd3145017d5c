"""Inputs that break what an exporter declared get the original's answer, even without verification."""

import numpy as np
import pytest

import untranspose

from support import assert_same, parse, random_feed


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


def test_a_cache_may_be_empty_but_not_with_the_new_tokens_too():
    before, after, assumed = optimized("""g (float[2,P,8] past, float[4,S,4] new) => (float[4,?,4] y)
        <int64[1] two = {2}, int64[1] four = {4}> {
        p = Shape<start=1, end=2>(past)  s = Concat<axis=0>(two, p, two, four)  a = Reshape<allowzero=1>(past, s)
        b = Transpose<perm=[0,2,1,3]>(a)  t = Concat<axis=0>(four, p, four)  c = Reshape<allowzero=1>(b, t)
        y = Concat<axis=1>(c, new) }""")
    assert set(assumed) <= {"P + S is at least 1"}
    for past, new in ((0, 5), (3, 0), (3, 5)):
        assert_same(before, after, P=past, S=new)


def test_what_is_assumed_is_said_and_what_a_conv_proves_is_not(cli, workdir):
    text = """g (float[N,H,W,1] x) => (float[N,1,?,?] y) <float[1,1,2,2] w = {1,2,3,4}> {
        i = Identity(x)  t = Transpose<perm=[0,3,1,2]>(i)  y = Conv(t, w) }"""
    assert optimized(text)[2] == ["N is at least 1"]
    assert "Assumed: batch is at least 1." in cli("optimize", "in.onnx", "out.onnx", "--no-verify").out


def test_dims_of_one_name_may_differ():
    before, after, assumed = optimized("""g (int64[B,S] ids, int64[B,S] mask) => (int64[B,S] y) {
        new = Shape<start=1>(ids)  total = Shape<start=1>(mask)  offset = Sub(total, new)  y = Add(ids, offset) }""")
    assert not any("equal" in each for each in assumed)
    assert_same(before, after, {"ids": np.ones((1, 1), np.int64), "mask": np.ones((1, 6), np.int64)})


def test_dims_that_the_model_takes_for_one_another_are_assumed_equal():
    _, after, assumed = optimized("""g (float[B,6] x, float[B,4] other) => (float[B,?,3] y) <int64[2] rest = {-1, 3}> {
        b = Shape<end=1>(other)  s = Concat<axis=0>(b, rest)  y = Reshape(x, s) }""")
    assert "other[0] equals x[0]" in assumed
    assert len(after.graph.node) == 1


@pytest.mark.parametrize("factors", [(160, 441), (3, 7)])
def test_a_product_in_float32_rounds_as_it_did(factors):
    before, after, _ = optimized(
        "g (float[n] x) => (int64[1] y) <float a = {{{}}}, float b = {{{}}}> ".format(*factors)
        + "{ n = Shape(x)  f = Cast<to=1>(n)  m = Mul(f, a)  d = Div(m, b)  c = Ceil(d)  y = Cast<to=7>(c) }"
    )
    for size in (180697, 5600003):
        assert_same(before, after, random_feed(before, n=size))


def test_an_input_declared_as_a_scalar_may_have_any_rank():
    before, after, assumed = optimized("g (float x) => (float[] y) { r = Relu(x)  y = Transpose(r) }")
    assert assumed == []
    assert_same(before, after, {"x": np.arange(6, dtype=np.float32).reshape(2, 3)})


def test_assumptions_follow_a_change_of_layout():
    text = """g (float[?,?,4] x) => (float[?,?,?] y) { t = Transpose<perm=[1,0,2]>(x)  y = Concat<axis=0>(t, t) }"""
    _, after, assumed = optimized(text, input_layout="order=1,0,2")
    assert assumed == ["x[0] is at least 1", "x[1] is at least 1"]
    assert [node.op_type for node in after.graph.node] == ["Concat"]


@pytest.mark.parametrize(
    ("text", "false"),
    [
        (
            """g (float[B,6] x, float[B,4] other) => (float[?,?,3] y) <int64[2] rest = {-1, 3}> {
            b = Shape<end=1>(other)  s = Concat<axis=0>(b, rest)  r = Reshape(x, s)  y = Identity(r) }""",
            "other[0] equals x[0]",
        ),
        ("g (float x, float k) => (float[] y) { m = Mul(x, k)  y = Identity(m) }", "the input x is a scalar"),
    ],
)
def test_verification_drops_what_the_original_does_without(text, false):
    assert false in optimized(text)[2]
    assert false not in map(str, untranspose.optimize(parse(text)).report.assumptions)


def test_verification_grants_what_the_original_cannot_do_without():
    text = """g (float[N] x) => (float[1] y) <int64[1] k = {1}> { i = Identity(x)  y, place = TopK(i, k) }"""
    assert optimized(text)[2] == []
    assert list(map(str, untranspose.optimize(parse(text)).report.assumptions)) == ["N is at least 1"]
