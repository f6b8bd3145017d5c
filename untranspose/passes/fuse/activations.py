"""Standard operators for spelled-out activation functions."""

from __future__ import annotations

import math

import numpy as np

from untranspose.ir import Value
from untranspose.ops.traits import MULTIPLICATIVE
from untranspose.passes.fuse.standard import require_operator
from untranspose.rewrite import Builder, Match, Replacement, const, find, op, parameter, require, rule
from untranspose.rewrite.idioms import activations as spelled
from untranspose.rewrite.idioms.normalizations import LOG_SOFTMAX, SOFTMAX, reduced_axes
from untranspose.rewrite.patterns import is_close, number_in
from untranspose.shapes.rules import broadcast_shapes


def _scaled(m: Match, build: Builder, value: Value, gain: float) -> Value:
    """`value` times `gain`. Declines if another constant factor follows, so that the rule fires there instead."""
    if is_close(gain, 1, value.dtype):
        return value
    reader = m.root.output.only_reader
    goes_on = reader and reader.op in MULTIPLICATIVE and any(number_in(each, reader) for each in reader.inputs)
    require(not goes_on and math.isfinite(gain), "the product goes on")
    return build.Mul(value, gain)


def _require_no_fused_clip(m: Match, build: Builder) -> None:
    gates_itself = any(node.op == "Mul" and m["x"] in node.inputs for node in (*m.nodes, *m.root.output.readers))
    require(not gates_itself or m.number("slope") != 1 or build.has("HardSwish"), "some runtimes fuse only its Clip")


def _hard_sigmoid(m: Match, build: Builder) -> tuple[Value, float]:
    """The ramp of a match as a HardSigmoid, and the ramp's height."""
    require_operator(m, build, "HardSigmoid")
    if m.get("clip") is None:
        top = m.number("top")
    else:
        require(parameter(m.node("clip"), "min", -math.inf) == 0, "its lower bound is not 0")
        top = np.ravel(parameter(m.node("clip"), "max", math.inf))[0].item()
    require(2**-10 <= top <= 2**10, "its upper bound is out of range")
    shift = 0.0 if m.get("shift") is None else m.number("shift")
    return build.HardSigmoid(m["x"], alpha=m.number("slope") / top, beta=shift / top), top


@rule(
    spelled.GATED_BY_RAMP,
    "opset 12; float[N,3] x: a = Add(x, 3.0)  b = Clip(a, 0.0, 6.0)  c = Mul(x, b)  y = Div(c, 6.0)",
    "float[N,3] x: a = Add(x, 3.0)  b = Clip(a, 0.0, 6.0)  c = Mul(b, 0.16666667)  y = Mul(x, c)",
)
def hard_swish_without_hard_sigmoid(m: Match, build: Builder) -> Replacement:
    """Where HardSigmoid is slow, a hard-swish becomes HardSwish, or the Clip form that compilers fuse."""
    require("HardSigmoid" in build.target.slow_operators, "the target reaches it by way of HardSigmoid")
    require(m.get("clip") and m.get("shift"), "it is no shifted Clip")
    bounds = [np.ravel(parameter(m.node("clip"), name, math.nan))[0] for name in ("min", "max")]
    is_sixth = is_close(m.number("gain"), 1 / 6, m["x"].dtype)
    require(is_sixth and (m.number("slope"), m.number("shift"), *bounds) == (1, 3, 0, 6), "it has other constants")
    if build.has("HardSwish"):
        require_operator(m, build, "HardSwish")
        return build.HardSwish(m["x"])
    require_operator(m, build, "Clip")
    require(m.root.operand() is not m["x"] or not any(find(spelled.SIXTH_OF_CLIP, m.root)), "it is spelled so already")
    return build.Mul(m["x"], build.Mul(build.Clip(build.Add(m["x"], 3.0), min=0.0, max=6.0), 1 / 6))


@rule(
    spelled.GATED_BY_RAMP,
    "float[N,3] x: a = Add(x, 3.0)  b = Relu(a)  c = Min(b, 6.0)  d = Mul(x, c)  y = Mul(d, 0.3)",
)
def gate_by_hard_sigmoid(m: Match, build: Builder) -> Replacement:
    """x * Clip(a * x + b) becomes x * HardSigmoid(x), which can then become a HardSwish."""
    _require_no_fused_clip(m, build)
    return hard_swish_by_hard_sigmoid.function(m, build)


@rule(
    spelled.GATED_BY_RAMP,
    "opset 12; float[N,3] x: a = Add(x, 3.0)  b = Clip(a, 0.0, 6.0)  c = Mul(x, b)  y = Div(c, 6.0)",
    is_on=False,
)
def hard_swish_by_hard_sigmoid(m: Match, build: Builder) -> Replacement:
    """Before opset 14, a hard-swish becomes x * HardSigmoid(x), which onnxruntime fuses into a Conv."""
    require(m.get("shift") is not None, "the line has no shift")
    gate, top = _hard_sigmoid(m, build)
    return _scaled(m, build, build.Mul(m["x"], gate), m.number("gain") * top)


@rule(
    spelled.HARD_SIGMOID,
    "float[N,3] x: a = Add(x, 3.0)  b = Clip(a, 0.0, 6.0)  y = Div(b, 6.0)",
    "float[N,3] x: a = Mul(x, 0.2)  b = Add(a, 0.5)  c = Min(b, 1.0)  y = Max(c, 0.0)",
)
def fuse_hard_sigmoid(m: Match, build: Builder) -> Replacement:
    """a * x + b, clipped to [0, 1] or clipped and then scaled to that range, is a HardSigmoid."""
    require(len(m.nodes) > 1, "it is a lone Clip")
    _require_no_fused_clip(m, build)
    result, top = _hard_sigmoid(m, build)
    gain = 1.0 if m.get("gain") is None else m.number("gain")
    return result if is_close(gain * top, 1, result.dtype) else None


@rule(spelled.HARD_SWISH, "float[N,3] x: a = HardSigmoid<alpha=0.16666667>(x)  y = Mul(a, x)")
def fuse_hard_swish(m: Match, build: Builder) -> Replacement:
    """x * HardSigmoid(x) with a slope of 1/6 is a HardSwish."""
    require_operator(m, build, "HardSwish")
    alpha, beta = (parameter(m.node("gate"), name) for name in ("alpha", "beta"))
    require(is_close(alpha, 1 / 6, m["x"].dtype) and beta == 0.5, "its slope is not 1/6, or its offset not 1/2")
    return build.HardSwish(m["x"])


@rule(
    spelled.RECTIFIER | op.PRelu("x", const("slope")),
    "float[N,3] x: a = Mul(x, 0.1)  y = Max(a, x)",
    "float[N,3] x: a = Mul(x, 1.5)  b = GreaterOrEqual(x, 0.0)  y = Where(b, x, a)",
    "float[N,3] x: a = Relu(x)  b = Neg(x)  c = Relu(b)  d = Mul(c, 0.2)  y = Sub(a, d)",
    "float[N,3] x, weight[3] w: a = Relu(x)  b = Neg(x)  c = Relu(b)  d = Mul(c, w)  y = Add(a, d)",
    "float[N,3] x, weight[3] w: a = Relu(x)  b = Abs(x)  c = Sub(x, b)  d = Mul(c, w)  e = Mul(d, 0.5)  y = Add(a, e)",
    "float[N,3] x: y = PRelu(x, [0.25])",
)
def fuse_rectifier(m: Match, build: Builder) -> Replacement:
    """A value whose negative part is scaled is a LeakyRelu, or with several slopes a PRelu."""
    slopes = m.tensor("slope").numpy()
    require(broadcast_shapes([m.shape("x"), slopes.shape]) == m.shape("x"), "the slopes enlarge the result")
    require(slopes.size and np.isfinite(slopes).all(), "a slope is not finite")
    require(m.get("larger") is None or ((slopes > 0) & (slopes <= 1)).all(), "a slope is not between 0 and 1")
    if m.get("negated") is not None and m.root.op == "Add":
        slopes = -slopes
    if (slopes == slopes.flat[0]).all():
        require_operator(m, build, "LeakyRelu")
        return build.LeakyRelu(m["x"], alpha=float(slopes.flat[0]))
    require_operator(m, build, "PRelu")
    return build.PRelu(m["x"], slopes) if m.root.op != "PRelu" and build.opset >= 7 else None


@rule(
    spelled.GELU,
    "opset 20; float[N,3] x: a = Div(x, 1.4142135)  b = Erf(a)  c = Add(b, 1.0)  d = Mul(x, c)  y = Mul(d, 0.5)",
    "opset 20; float[N,3] x: a = Mul(x, 0.70710678)  b = Erf(a)  c = Mul(b, 0.5)  d = Add(c, 0.5)  y = Mul(d, x)",
    "opset 20; float[N,3] x: n = Neg(x)  a = Mul(n, 0.70710678)  b = Erf(a)  c = Sub(1.0, b)  y = Mul(x, c)",
    """opset 20; float[N,3] x: a = Pow(x, 3.0)  b = Mul(a, 0.044715)  c = Add(x, b)  d = Mul(c, 0.7978846)  e = Tanh(d)
    f = Add(e, 1.0)  g = Mul(x, 0.5)  y = Mul(g, f)""",
)
def fuse_gelu(m: Match, build: Builder) -> Replacement:
    """Gelu, spelled with Erf or with its Tanh approximation, is one operator from opset 20."""
    require_operator(m, build, "Gelu")
    result = build.Gelu(m["x"], approximate=m.get("tanh") and "tanh")
    return _scaled(m, build, result, m.number("gain") * (1 if m.get("halved") else 2))


@rule(spelled.MISH, "float[N,3] x: a = Softplus(x)  b = Tanh(a)  y = Mul(x, b)")
def fuse_mish(m: Match, build: Builder) -> Replacement:
    """x * tanh(softplus(x)) is a Mish from opset 18."""
    require_operator(m, build, "Mish")
    return build.Mish(m["x"])


@rule(spelled.SWISH, "opset 24; float[N,3] x: a = Mul(x, 1.702)  b = Sigmoid(a)  y = Mul(x, b)")
def fuse_swish(m: Match, build: Builder) -> Replacement:
    """x * sigmoid(alpha * x) is a Swish from opset 24."""
    require_operator(m, build, "Swish")
    return build.Swish(m["x"], alpha=m.number("slope"))


_SHIFTED = "float[N,3] x: a = ReduceMax(x, [1])  b = Sub(x, a)  c = Exp(b)  d = ReduceSum(c, [-1])"


@rule(SOFTMAX | LOG_SOFTMAX, f"{_SHIFTED}  y = Div(c, d)", f"{_SHIFTED}  e = Log(d)  y = Sub(b, e)")
def fuse_softmax(m: Match, build: Builder) -> Replacement:
    """A softmax along the last axis, or its logarithm, is one operator if it first subtracts the maximum."""
    require_operator(m, build, name := "LogSoftmax" if m.root.op == "Sub" else "Softmax")
    last = len(m.shape()) - 1
    require(reduced_axes(m) == (last,), "it is not along the last axis")
    return build.op(name, m["x"], axis=last)
