"""Activations, comparisons and other functions of each element, spelled as exporters and compilers know them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from untranspose.ir import Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ops.types import INDEX_TYPES, KERNEL_FLOATS
from untranspose.ops.values import FLOAT16_FORMULAS, INTEGER_FORMULAS, ONE_STEP_FORMULAS
from untranspose.passes.lower.spell_out.shared import cast, magnitude, require_lacking, widened
from untranspose.rewrite import Builder, Match, Replacement, op, parameter, require, rule

Given = Callable[[str], Any]  # an attribute by its name


def _gelu(x: Value, given: Given, build: Builder) -> Value:
    if given("approximate") == "tanh":
        cubic = build.Add(x, build.Mul(build.Pow(x, 3.0), 0.044715))
        gate = build.Tanh(build.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        gate = build.Erf(build.Div(x, math.sqrt(2)))
    return build.Mul(build.Mul(x, 0.5), build.Add(gate, 1.0))  # halved first, or it might overflow


def _hard_swish(x: Value, given: Given, build: Builder) -> Value:
    return build.Mul(x, build.Mul(build.Clip(build.Add(x, 3.0), min=0.0, max=6.0), 1 / 6))


def _hard_sigmoid(x: Value, given: Given, build: Builder) -> Value:
    return build.Clip(build.Add(build.Mul(x, given("alpha")), given("beta")), min=0.0, max=1.0)


def _softplus(x: Value, given: Given, build: Builder) -> Value:
    """In this form the exponential cannot overflow. Where 1 + t would lose t, log(1 + t) is taken as 2t / (2 + t)."""
    t = build.Exp(build.Mul(magnitude(x, build), -1.0))
    small = build.Div(t, build.Add(build.Mul(t, 0.5), 1.0))
    return build.Add(build.Relu(x), build.Where(build.Less(t, 0.01), small, build.Log(build.Add(t, 1.0))))


def _mish(x: Value, given: Given, build: Builder) -> Value:
    return build.Mul(x, build.Tanh(build.Softplus(x) if build.has("Softplus") else _softplus(x, given, build)))


def _elu(x: Value, alpha: float, build: Builder) -> Value:
    if build.has("Elu"):
        return build.Elu(x, alpha=alpha)
    return build.Add(build.Relu(x), build.Mul(build.Sub(build.Exp(build.Min(x, 0.0)), 1.0), alpha))


def _celu(x: Value, given: Given, build: Builder) -> Value:
    require(given("alpha") > 0, "its alpha is not positive")
    return build.Add(build.Relu(x), _elu(build.Div(build.Min(x, 0.0), given("alpha")), given("alpha"), build))


def _shrink(x: Value, given: Given, build: Builder) -> Value:
    above = build.Where(build.Greater(x, given("lambd")), build.Sub(x, given("bias")), 0.0)
    return build.Where(build.Less(x, -given("lambd")), build.Add(x, given("bias")), above)


def _rectifier(x: Value, slope: Value | float, build: Builder) -> Value:
    """The Where picks a factor, not the result, since it could turn a result of -0 into 0: quirk where-clears-sign."""
    one = build.constant(np.ones((), numpy_dtype(x.dtype)))
    return build.Mul(x, build.Where(build.Less(x, 0), slope, one))


def _thresholded(x: Value, given: Given, build: Builder) -> Value:
    """A negative threshold lets -0 pass, which only the second branch of a Where keeps."""
    is_kept = build.Greater(x, given("alpha"))
    if given("alpha") >= 0:
        return build.Where(is_kept, x, 0.0)
    return build.Where(build.Less(cast(is_kept, x.dtype, build), 1.0), 0.0, x)  # onnxruntime would fuse a Not away


_FORMULAS: dict[str, Callable[[Value, Given, Builder], Value]] = {
    "Abs": lambda x, given, build: magnitude(x, build),
    "Celu": _celu,
    "Elu": lambda x, given, build: _elu(x, given("alpha"), build),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "LeakyRelu": lambda x, given, build: _rectifier(x, given("alpha"), build),
    "Mish": _mish,
    "Neg": lambda x, given, build: build.Mul(x, -1.0),
    "Reciprocal": lambda x, given, build: build.Div(1.0, x),
    "Selu": lambda x, given, build: build.Mul(_elu(x, given("alpha"), build), given("gamma")),
    "Shrink": _shrink,
    "Softplus": _softplus,
    "Softsign": lambda x, given, build: build.Div(x, build.Add(magnitude(x, build), 1.0)),
    "Swish": lambda x, given, build: build.Mul(x, build.Sigmoid(build.Mul(x, given("alpha")))),
    "Tan": lambda x, given, build: build.Div(build.Sin(x), build.Cos(x)),
    "ThresholdedRelu": _thresholded,
}


@rule(
    op(_FORMULAS.keys() - ONE_STEP_FORMULAS)("x"),
    "float[N,3] x: y = Softsign(x)",
    "opset 20; float[N,3] x: y = Gelu(x)",
)
def spell_activation(m: Match, build: Builder) -> Replacement:
    """An activation, or another function of one float, becomes its formula."""
    return _by_formula(m, build)


@rule(op(ONE_STEP_FORMULAS)("x"), "float[N,3] x: y = Abs(x)", "float[N,3] x: y = LeakyRelu(x)", exact=True)
def spell_in_one_step(m: Match, build: Builder) -> Replacement:
    """Abs, Neg, Reciprocal and the like become a single product, quotient or selection."""
    return _by_formula(m, build)


def _by_formula(m: Match, build: Builder) -> Value:
    require_lacking(m, build)
    x, name = m["x"], m.root.op
    has_kernels = x.dtype in KERNEL_FLOATS or (x.dtype in INDEX_TYPES and name in INTEGER_FORMULAS)
    require(has_kernels, "runtimes may have no kernels for its formula in this type")
    operand = x if name in FLOAT16_FORMULAS else widened(x, build)
    return cast(_FORMULAS[name](operand, partial(parameter, m.root), build), x.dtype, build)


@rule(op.PRelu("x", "slope"), "float[N,3] x, weight[3] w: y = PRelu(x, w)", exact=True)
def spell_prelu(m: Match, build: Builder) -> Replacement:
    """A PRelu becomes a product with a Where between its slope and 1."""
    require_lacking(m, build)
    require(m["x"].dtype, "the type of its input is unknown")
    return _rectifier(m["x"], m["slope"], build)


@rule(op("Sum", "Mean")(...), "float[N,3] x, float[3] u, float[N,1] v: y = Mean(x, u, v)")
def spell_sum(m: Match, build: Builder) -> Replacement:
    """A Sum or a Mean becomes a chain of Adds."""
    require_lacking(m, build)
    total = reduce(build.Add, (widened(value, build) for value in m.root.inputs if value))
    return cast(build.Div(total, len(m.root.inputs)) if m.root.op == "Mean" else total, m.root.output.dtype, build)


@rule(
    op("GreaterOrEqual", "LessOrEqual")("a", "b"),
    "float[N,3] x: r = Round(x)  y = GreaterOrEqual(r, 0.0)",
    "int64[N,3] x: y = LessOrEqual(x, 1)",
    exact=True,
)
def spell_comparison(m: Match, build: Builder) -> Replacement:
    """GreaterOrEqual and LessOrEqual become two comparisons, since negating the opposite one is wrong for NaN."""
    require_lacking(m, build)
    return build.Or(build.op(m.root.op.removesuffix("OrEqual"), m["a"], m["b"]), build.Equal(m["a"], m["b"]))


@rule(op.CastLike("x", "like"), "int64[N,3] x, float[2] u: y = CastLike(x, u)", exact=True)
def spell_cast_like(m: Match, build: Builder) -> Replacement:
    """A CastLike is a Cast once the type is known."""
    require_lacking(m, build)
    require(m["like"].dtype, "the type that it converts to is unknown")
    return build.Cast(m["x"], to=m["like"].dtype, **m.root.attributes)
