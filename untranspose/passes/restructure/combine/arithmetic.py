"""Arithmetic in fewer steps. These rules change roundings, so they hold back wherever the last digit counts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorProto as Type

from untranspose.ir import Node, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.sizes import nominal, product
from untranspose.ir.tensor import Array
from untranspose.layout.fusions import feeding_quantizers
from untranspose.passes.canonicalize.algebra.shapes import reduced_axes
from untranspose.passes.canonicalize.fold_constants import is_magnified
from untranspose.rewrite import ANY, Builder, Match, Pattern, Replacement, const, find, op, require, rule, var
from untranspose.rewrite import product as scaled

_FREE_ELEMENTS = 256  # a constant of this size may be copied
_MOST_ELEMENTS = 1 << 16
_FEW_DIVISIONS = 1024  # take less time than starting a node
_WIDEST_SCALE = 1e12  # beyond it, or its inverse, a step may be there to overflow
_MOST_CANCELLED = 64  # how much larger one shift may be than the next, or than their sum

_HALF_OF_GELU = op.Mul(op.Mul(ANY, op("Erf", "Tanh")(ANY) + 1.0) | op("Erf", "Tanh")(ANY) + 1.0, 0.5)
_ROOT_MEAN_SQUARE = op.Sqrt(op.ReduceMean(op.Pow("x", 2.0), ...) + const("epsilon"))


class _Affine(NamedTuple):
    """x * scale + shift"""

    scale: Array
    shift: Array

    def then(self, other: _Affine) -> _Affine:
        carried = self.shift * other.scale
        merged = _Affine(self.scale * other.scale, carried + other.shift)
        if carried.dtype.kind == "f" and carried.any() and other.shift.any():
            # In `1 - x + 1e-8` the last term must not be lost, and `x + 2**23 - 2**23` is there to round.
            least = min(abs(other.shift).max(), abs(merged.shift).max())
            require(abs(carried).max() <= _MOST_CANCELLED * least, "one shift would swallow the other")
        return merged


def _require_tolerant(m: Match, build: Builder) -> None:
    result = m.root.output
    require(result.dtype in (Type.FLOAT, Type.DOUBLE), "its type rounds too much")
    require(m.root not in build.once(feeding_quantizers) and not is_magnified(result), "its last digit counts")


def _step(inner: Pattern, name: str) -> Pattern:
    constant = const(f"{name} constant")
    return (op("Add", "Sub", "Mul", "Div")(inner, constant) | op.Sub(constant, inner) | -inner).named(name)


def _affine(node: Node, constant: Value | None) -> _Affine:
    kind = np.float64 if node.output.dtype in (Type.FLOAT, Type.DOUBLE) else np.int64
    zero, one = np.zeros((), kind), np.ones((), kind)
    if constant is None or constant.tensor is None:
        return _Affine(-one, zero)
    room = _MOST_ELEMENTS if len(constant.uses) == 1 else _FREE_ELEMENTS
    require(0 < constant.tensor.size <= room, "the file would grow")
    array: Array = constant.tensor.numpy().astype(kind)
    require((abs(array) < _WIDEST_SCALE).all(), "a constant is huge")
    if node.op == "Add":
        return _Affine(one, array)
    if node.op == "Sub":
        return _Affine(-one, array) if constant is node.inputs[0] else _Affine(one, -array)
    require((abs(array) > 1 / _WIDEST_SCALE).all(), "a scale is tiny")
    require(node.op == "Mul" or kind is np.float64, "a division of integers rounds")
    return _Affine(array if node.op == "Mul" else 1 / array, zero)


_TWO_STEPS = _step(_step(var("x"), "first"), "second")


@rule(
    _TWO_STEPS | _step(_step(_step(var("x"), "first"), "second"), "third"),
    "float[N,3] x, weight[3] w: a = Div(x, 3.0)  y = Mul(w, a)",
    "float[N,3] x, weight[3] w: a = Mul(x, w)  b = Sub(0.5, a)  y = Mul(b, 3.0)",
    "int64[N] x: a = Add(x, 3)  y = Sub(7, a)",
)
def merge_constant_steps(m: Match, build: Builder) -> Replacement:
    """A chain of scales and shifts by constants is one Mul and one Add at most."""
    names = [name for name in ("first", "second", "third") if name in m.bound]
    dtype, constants = m["x"].dtype, [m.get(f"{name} constant") for name in names]
    require(not m.root.output.contents and m["x"].tensor is None, "it computes sizes, or constants")
    # Runtimes fuse a bias or a normalization's scale only in the shape that it has.
    shapes = {each.tensor.shape for each in constants if each and each.tensor and each.tensor.size > 1}
    require(len(shapes) <= 1, "the constants lie along different axes")
    total = _affine(m.node(names[0]), constants[0])
    for name, constant in zip(names[1:], constants[1:], strict=True):
        total = total.then(_affine(m.node(name), constant))
    is_negated, is_shifted = bool((total.scale == -1).all()), bool(total.shift.any())
    is_scaled = not (total.scale == 1).all() and not (is_negated and is_shifted)
    require(is_scaled + is_shifted < len(names), "it would take as many nodes")
    if dtype not in (Type.INT32, Type.INT64):
        _require_tolerant(m, build)
        require(not any(find(_HALF_OF_GELU, m.node("first"))), "runtimes would no longer find the Gelu")
    scale, shift = (np.asarray(each, numpy_dtype(dtype)) for each in total)
    result = build.Mul(m["x"], scale) if is_scaled else m["x"]
    if is_shifted:
        result = build.Sub(shift, result) if is_negated else build.Add(result, shift)
    are_scalars = all(each.shape == () for each in constants if each)
    return result if are_scalars or result.shape == m.shape() else None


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
    _require_tolerant(m, build)
    return build.Div(m["x"], m["divisor"])


@rule(
    scaled(op.ReduceSum("x", ...).named("sum"), coefficient="share"),
    "float[N,4,3] x: s = ReduceSum(x, [1, 2])  y = Div(s, 12.0)",
)
def sum_as_mean(m: Match, build: Builder) -> Replacement:
    """A sum over its number of terms is a ReduceMean."""
    node = m.node("sum")
    axes = sorted(reduced_axes(node))
    count = product(m.shape("x")[axis] for axis in axes)
    require(isinstance(count, int) and abs(m.number("share") * count - 1) < 2e-7, "it is scaled by something else")
    _require_tolerant(m, build)
    return build.ReduceMean(m["x"], axes=axes, keepdims=node.attributes.get("keepdims"))
