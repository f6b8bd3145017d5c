"""Relu, Clip, and Min or Max with a number, which all keep a value between two bounds."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto as Type

from untranspose.ir import Node
from untranspose.rewrite import Builder, Match, Pattern, Replacement, op, parameter, require, rule, scalar, var
from untranspose.rewrite.patterns import number_in

_LARGEST = float(np.finfo(np.float32).max)  # a bound that Clip leaves out is this, and not infinity


def bounded(inner: Pattern, bound: str) -> Pattern:
    return op("Relu", "Clip")(inner, ...) | op("Min", "Max")(inner, scalar(bound))


def bounds_of(node: Node, m: Match, bound: str) -> tuple[float, float]:
    if node.op == "Relu":
        return 0, math.inf
    if node.op == "Clip":
        low, high = parameter(node, "min", -_LARGEST), parameter(node, "max", _LARGEST)
        return np.asarray(low).item(), np.asarray(high).item()
    number = number_in(m[bound], node)
    assert number is not None
    return (number, math.inf) if node.op == "Max" else (-math.inf, number)


_TWICE_BOUNDED = bounded(bounded(var("x"), "first").named("inner"), "second")


@rule(
    _TWICE_BOUNDED,
    "float[N,3] x: a = Relu(x)  y = Min(a, 0.5)",
    "float[N,3] x: a = Clip(x, -1.0, 0.5)  y = Clip(a, -0.25, 2.0)",
    "float[N,3] x: a = Max(x, -1.0)  y = Relu(a)",
    exact=True,
)
def merge_bounds(m: Match, build: Builder) -> Replacement:
    """Two of Relu, Clip, and Min or Max with a number in a row are one."""
    require(not any(m.get(name) and m.number(name) == 0 for name in ("first", "second")), "it chooses between zeros")
    return merge_bounds_at_zero.function(m, build)


@rule(_TWICE_BOUNDED, "float[N,3] x: a = Max(x, 0.0)  y = Min(a, 0.5)")
def merge_bounds_at_zero(m: Match, build: Builder) -> Replacement:
    """Two bounds also merge if one is a Min or Max with 0, though the sign of a zero may then change."""
    first, (floor, ceiling) = bounds_of(m.node("inner"), m, "first"), bounds_of(m.root, m, "second")
    require(first[0] <= first[1] and floor <= ceiling, "a lower bound is above the upper one")
    low, high = (min(max(bound, floor), ceiling) for bound in first)
    has_defaults = _LARGEST in map(abs, (*first, floor, ceiling))
    require(m["x"].dtype == Type.FLOAT or (m["x"].dtype == Type.FLOAT16 and not has_defaults), "it is no float32")
    if (low, high) == first:
        return m["inner"]
    if high == math.inf:
        return build.Relu(m["x"]) if low == 0 else build.Max(m["x"], low)
    if low == -math.inf:
        return build.Min(m["x"], high)
    return build.Clip(m["x"], min=float(low), max=float(high))
