"""What the driver checks of every rule."""

import numpy as np
import pytest

from untranspose.ir import load
from untranspose.rewrite import RuleError, apply_rules, op, rule, why_not
from untranspose.rewrite.examples import example_model
from untranspose.shapes import infer_shapes
from untranspose.targets import PORTABLE

from support import parse


def halving(m, build):
    return build.Mul(m["x"], 0.5)


HALVE = rule(op.Div("x", 2.0))(halving)
INPUTS = "float[N,4] x, float[N,4] z, weight[4,4] w, weight[4] b, positive[4,4] bank"
QUANTIZED = "q = QuantizeLinear(l, 0.1)  y = DequantizeLinear(q, 0.1)"
VARIANCE = "m = ReduceMean(a, [1])  c = Sub(a, m)  q = Mul(c, c)  v = ReduceMean(q, [1])"


def inferred(text):
    model = load(parse(text) if "=>" in text else example_model(f"{INPUTS}: {text}"))
    infer_shapes(model)
    return model


@pytest.mark.parametrize(
    "rest",
    [
        *(
            f"y = {name}(a)"
            for name in ("Floor", "Sqrt", "Log", "Acos", "NonZero", "ArgMax", "Sin", "Tan", "Cast<to=7>")
        ),
        "y = Div(z, a)",
        "y = Div(a, z)",
        "y = Div(a, 1e-9)",
        "r = Reciprocal(z)  y = Mul(r, a)",
        "y = Sub(a, 1e9)",
        "c = Sub(1.0, a)  u = Unsqueeze(c, [0])  y = Mul(u, [-1e9, -1e9, -1e9, -1e9])",
        "y = LayerNormalization(a, b)",
        f"{VARIANCE}  e = Add(v, 1e-12)  d = Sqrt(e)  y = Div(c, d)",
        "n = ReduceL2(a, [1])  d = Max(n, 1e-12)  y = Div(a, d)",
        "l = MatMul(a, w)  y = Sign(l)",
        "p = MatMul(a, w)  l = Add(p, 0.5)  y = Round(l)",
        "y = Pow(a, 0.5)",
        "y = Less(a, z)",
        "y, i = TopK(a, [2])",
        "y = my.domain.Unknown(a)",
        "r = Relu(a)  e = Add(r, 1e-8)  y = Log(e)",
        "l = MatMul(a, bank)  y = Log(l)",
        "c = Sub(1.0, a)  y = Mul(c, -1e9)",
        f"{VARIANCE}  d = Sqrt(v)  y = Div(c, d)",
        f"l = MatMul(a, w)  {QUANTIZED}",
        "l = MatMul(a, w)  r = Round(l)  s = Mul(r, 0.1)  y = MatMul(s, w)",
    ],
)
def test_a_rule_rounds_unless_it_says_otherwise(rest):
    text = f"a = Div(x, 2.0)  {rest}"
    assert not apply_rules(inferred(text), [HALVE])
    assert "would magnify a rounding error in 'a'" in next(why_not(inferred(text), HALVE, PORTABLE, {}))[1]
    assert apply_rules(inferred(text), [rule(op.Div("x", 2.0), exact=True)(halving)])


@pytest.mark.parametrize(
    "text",
    [
        "a = Div(x, 2.0)  e = Exp(z)  d = Add(e, 1.0)  y = Div(a, d)",
        "a = Div(x, 2.0)  y = Div(a, b)",
        "a = Div(x, 2.0)  y = Pow(a, 2.0)",
        "a = Div(x, 2.0)  s = Shape(a)  y = Cast<to=1>(s)",
        "a = Div(x, 2.0)  r = Relu(a)  e = Add(r, 1.0)  y = Log(e)",
        f"l = Gemm(x, w, b)  a = Div(l, 2.0)  {VARIANCE}  e = Add(v, 1e-12)  d = Sqrt(e)  y = Div(c, d)",
        "a = Div(x, 2.0)  l = Gemm(a, w, b)  y = Round(l)",
        "a = Div(x, 2.0)  j = MatMul(a, w)  k = MatMul(j, w)  l = MatMul(k, w)  y = Sign(l)",
        "p = MatMul(x, w)  l = Add(p, b)  a = Div(l, 2.0)  y = Greater(a, 0.5)",
    ],
)
def test_rounding_is_allowed_where_nothing_magnifies_it(text):
    assert apply_rules(inferred(text), [HALVE])


@pytest.mark.parametrize("clipped", ["Relu(l)", "Sigmoid(l)", "Mul(l, z)", "Sub(l, m)"])
def test_a_layer_scatters_nothing_that_is_clipped_masked_or_cancelled(clipped):
    text = f"l = MatMul(x, w)  m = ReduceMax(l)  c = {clipped}  a = Div(c, 2.0)  y = Floor(a)"
    assert not apply_rules(inferred(text), [HALVE])


def test_an_edge_is_seen_through_a_branch_and_in_the_next_round_of_a_loop():
    branch = """g (float[2] x, bool c) => (float[2] y) <float two = {2}> { a = Div(x, two)
    i = If(c) <then_branch = t () => (float[2] p) { p = Neg(a) }, else_branch = e () => (float[2] q) { q = Neg(x) }>
    y = Floor(i) }"""
    loop = """g (float[2] x, int64 n) => (float[2] y, float[n,2] z) <float two = {2}> {
    y, z = Loop(n, , x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] f) {
    d = Identity(c)  f = Floor(s)  t = Div(s, two) }> }"""
    assert not apply_rules(inferred(branch), [HALVE]) and not apply_rules(inferred(loop), [HALVE])


def test_a_value_that_an_exact_rule_has_just_made_is_guarded_too():
    @rule(op.Mul("x", 0.25), exact=True)
    def quarter(m, build):
        return build.Div(build.Div(m["x"], 2.0), 2.0)

    model = inferred("e = Div(z, 2.0)  a = Mul(x, 0.25)  f = Floor(a)  y = Add(e, f)")
    assert apply_rules(model, [HALVE, quarter]) == {"halving": 1, "quarter": 1}


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda m, build: build.Cast(m["x"], to=11), "has the type double, not float"),
        (lambda m, build: build.Unsqueeze(m["x"], axes=[0]), r"has the shape \[1, N, 4\], not \[N, 4\]"),
        (lambda m, build: build.Concat(m["x"], m["x"], axis=1), r"has the shape \[N, 8\], not \[N, 4\]"),
    ],
)
def test_a_replacement_must_have_the_shape_and_type_of_what_it_replaces(replacement, message):
    with pytest.raises(RuleError, match=message):
        apply_rules(inferred("y = Relu(x)"), [rule(op.Relu("x"))(replacement)])


def test_a_rule_that_needs_finite_values_gets_them():
    @rule(op.Sub("x", "x"), finite="x")
    def cancel(m, build):
        return build.Expand(np.float32(0), build.Shape(m["x"]))

    assert not apply_rules(inferred("y = Sub(x, x)"), [cancel])
    assert not apply_rules(inferred("l = MatMul(x, w)  g = Log(l)  y = Sub(g, g)"), [cancel])
    assert apply_rules(inferred("l = MatMul(x, w)  r = Relu(l)  y = Sub(r, r)"), [cancel])
