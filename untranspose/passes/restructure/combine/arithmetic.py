"""Arithmetic in fewer steps."""

from __future__ import annotations

import numpy as np

from untranspose.ir.sizes import nominal, product
from untranspose.ops.types import INDEX_TYPES, WIDE_FLOATS
from untranspose.passes.canonicalize.algebra.shapes import reduced_axes
from untranspose.passes.fuse.weights.affine import require_both_terms
from untranspose.passes.growth import replaceable
from untranspose.rewrite import Builder, Match, Replacement, const, find, op, parameter, require, rule
from untranspose.rewrite import product as scaled

_SPARE_BYTES = 1024  # a constant of this size may be copied
_MOST_ELEMENTS = 1 << 16
_FEW_DIVISIONS = 1024  # so many take less time than starting a node
_LARGEST = 1e12  # a larger constant may be there to overflow

_ROOT_MEAN_SQUARE = op.Sqrt(op.ReduceMean(op.Pow("x", 2.0), ...) + const("epsilon"))


def _require_wide_float(m: Match) -> None:
    require(m.root.output.dtype in WIDE_FLOATS, "its type rounds too much")


_FIRST, _SECOND = const("first"), const("second")


@rule(
    ("x" * _FIRST).named("inner") * _SECOND | op("Add", "Sub")(op("Add", "Sub")("x", _FIRST).named("inner"), _SECOND),
    "float[N,2,3] x, weight[2,3] v, weight[2,3] w: a = Add(v, x)  y = Sub(a, w)",
    "int64[N] x: a = Mul(x, 3)  y = Mul(7, a)",
)
def merge_constant_operands(m: Match, build: Builder) -> Replacement:
    """`x + a + b` is `x + (a + b)` for constant integers and tables, and likewise for products."""
    inner, dtype = m.node("inner"), m["x"].dtype
    require(not m.root.output.contents and m["x"].tensor is None, "it computes sizes, or constants")
    for name in ("first", "second"):
        require(0 < replaceable(m[name], build, _SPARE_BYTES).size <= _MOST_ELEMENTS, "a constant is empty or large")
    first, second = m.tensor("first").numpy(), m.tensor("second").numpy()
    if dtype not in INDEX_TYPES:
        _require_wide_float(m)
        # Runtimes fuse a bias or a normalization's scale only in the shape that it has.
        require(first.shape == second.shape and first.squeeze().ndim > 1, "the constants are no tables of one shape")
        require(max(abs(first).max(), abs(second).max()) < _LARGEST, "a constant is huge")
    require(first.size == 1 or second.size == 1 or first.shape == second.shape, "the constants differ in shape")
    combine = np.multiply if inner.op == "Mul" else np.add if inner.op == m.root.op else np.subtract
    merged = np.asarray(combine(first, second))
    if inner.op != "Mul" and merged.dtype.kind == "f":
        require_both_terms(first, second if combine is np.add else -second)
    return build.like(inner, m["x"], merged)


_INVERSE = op.Reciprocal("divisor") | op.Div(1.0, "divisor")


@rule(
    "x" * _INVERSE,
    "float[N,3] x, float[N,3] z: e = Exp(z)  r = Reciprocal(e)  y = Mul(x, r)",
    """float[N,8] x: p = Pow(x, 2.0)  v = ReduceMean(p, [-1])  e = Add(v, 1e-5)  s = Sqrt(e)  r = Reciprocal(s)
    y = Mul(x, r)""",
)
def reciprocal_as_div(m: Match, build: Builder) -> Replacement:
    """A product with a reciprocal is a Div, where that divides no more often or makes a normalization fusable."""
    source = m["divisor"].producer
    is_normalization = source is not None and any(each["x"] is m["x"] for each in find(_ROOT_MEAN_SQUARE, source))
    is_small = nominal(product(m.shape()), build.sizes) <= _FEW_DIVISIONS
    require(is_normalization or is_small or m.shape() == m.shape("divisor"), "it would divide more often")
    _require_wide_float(m)
    return build.Div(m["x"], m["divisor"])


@rule(
    scaled(op.ReduceSum("x", ...).named("sum"), coefficient="share"),
    "float[N,4,3] x: s = ReduceSum(x, [1, 2])  y = Div(s, 12.0)",
)
def sum_as_mean(m: Match, build: Builder) -> Replacement:
    """A ReduceSum divided by its number of terms is a ReduceMean."""
    node = m.node("sum")
    axes = sorted(reduced_axes(node))
    count = product(m.shape("x")[axis] for axis in axes)
    require(isinstance(count, int) and abs(m.number("share") * count - 1) < 2e-7, "it is scaled by something else")
    _require_wide_float(m)
    return build.ReduceMean(m["x"], axes=axes, keepdims=node.attributes.get("keepdims"))


_REDUCTION = op("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")


@rule(
    _REDUCTION(_REDUCTION("x", ...).named("inner"), ...),
    "float[N,3,4] x: s = ReduceSum(x, [2])  y = ReduceSum(s, [1])",
    "float[N,3,4,2] x: s = ReduceMean<keepdims=0>(x, [1])  y = ReduceMean<keepdims=0>(s, [1])",
)
def merge_reductions(m: Match, build: Builder) -> Replacement:
    """Two sums, means or extremes over neighbouring axes are one."""
    inner, keeps = m.node("inner"), parameter(m.root, "keepdims")
    require((inner.op, parameter(inner, "keepdims")) == (m.root.op, keeps), "they differ in more than their axes")
    first = reduced_axes(inner)
    left = [axis for axis in range(len(m.shape("x"))) if keeps or axis not in first]
    axes = sorted(first | {left[axis] for axis in reduced_axes(m.root)})
    require(axes[-1] - axes[0] < len(axes), "runtimes are slow to reduce axes that lie apart")
    _require_wide_float(m)
    return build.op(m.root.op, m["x"], axes=axes, keepdims=keeps)
