"""Computations that a target's compiler takes in one spelling and not in another."""

from __future__ import annotations

import math

from onnx import TensorProto

from untranspose.ops.operands import DEFAULT_ACTIVATIONS
from untranspose.ops.types import INDEX_TYPES
from untranspose.rewrite import Builder, Match, Replacement, op, require, rule, scalar
from untranspose.rewrite.idioms.activations import GELU
from untranspose.rewrite.patterns import is_close


@rule(
    GELU,
    """float[N,3] x: n = Neg(x)  a = Mul(n, 0.70710678)  b = Erf(a)  c = Sub(1.0, b)  h = Mul(x, 0.5)  y = Mul(h, c)""",
    keeps_spelling=True,
    is_on=False,
)
def respell_mirrored_gelu(m: Match, build: Builder) -> Replacement:
    """A Gelu written with 1 - erf(-x) gets the usual spelling, the only one in which the compiler accepts Erf."""
    require(not build.has("Gelu"), "there is a Gelu to fuse it into")
    require(any(node.op == "Sub" for node in m.nodes), "it is not mirrored")
    require(is_close(m.number("gain"), 0.5, m["x"].dtype), "it is scaled")
    gate = build.Add(build.Erf(build.Div(m["x"], math.sqrt(2))), 1.0)
    return build.Mul(build.Mul(m["x"], gate), 0.5)


@rule(
    op.Min(op.Max("x", scalar("low")), scalar("high")),
    "int64[N,30] x: a = Max(x, 10)  y = Min(a, 40)",
    exact=True,
    is_on=False,
)
def bound_integers_by_clip(m: Match, build: Builder) -> Replacement:
    """A Min of a Max of integers is a Clip, for which a compiler has a kernel."""
    dtype, low, high = m["x"].dtype, m.tensor("low").numpy().item(), m.tensor("high").numpy().item()
    require(dtype in INDEX_TYPES and low <= high, "it is no range of integers")
    if dtype == TensorProto.INT64:
        return build.Clip(m["x"], min=low, max=high)
    # Not every onnxruntime has a Clip of int32.
    return build.Cast(build.Clip(build.Cast(m["x"], to=TensorProto.INT64), min=low, max=high), to=dtype)


@rule(
    op(DEFAULT_ACTIVATIONS)(...),
    'float[5,N,3] x, weight[1,6,3] w, weight[1,6,2] r: y = GRU<hidden_size=2, activations=["Sigmoid","Tanh"]>(x, w, r)',
    exact=True,
    is_on=False,
)
def drop_default_activations(m: Match, build: Builder) -> Replacement:
    """An LSTM or GRU that lists its default activations leaves them out, as a compiler refuses any list."""
    node, default = m.root, DEFAULT_ACTIVATIONS[m.root.op]
    require(node.attributes.get("activations") in (default, default * 2), "it does not list the default activations")
    return build.node(node.op, node.inputs, len(node.outputs), **{**node.attributes, "activations": None}).outputs
