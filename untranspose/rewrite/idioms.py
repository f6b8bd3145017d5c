"""Recognizers for computations that exporters spell out and runtimes fuse.

The layout solver keeps these whole. A rule that replaces one by its standard operator starts from the same pattern.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from untranspose.ir import Model, Value
from untranspose.rewrite.match import Match
from untranspose.rewrite.patterns import ANY, Pattern, const, either, find, op, var

_AROUND_SOFTMAX = ("Add", "Cast", "Div", "Mul", "Where")  # scales, masks and conversions


def _through(ops: Collection[str], inner: Pattern, most: int) -> Pattern:
    """`inner` behind up to `most` of these operators, at any of their inputs."""
    if not most:
        return inner
    nearer = _through(ops, inner, most - 1)
    return either(inner, *(op(ops)(*[ANY] * position, nearer, ...).shared() for position in range(3)))


def _is_along_last_axis(result: Value) -> bool:
    axis = result.producer and result.producer.attributes.get("axis", -1)
    return result.shape is not None and axis in (-1, len(result.shape) - 1)


def _reduces_last_axes(result: Value) -> bool:
    whole, reduced = result.producer and result.producer.operand().shape, result.shape
    if not whole or not reduced or len(whole) != len(reduced):
        return False
    kept = next((axis for axis, size in enumerate(whole) if size != reduced[axis]), len(whole))
    return all(size == 1 for size in reduced[kept:])


_SCORES = _through(_AROUND_SOFTMAX, op.MatMul("query", "key").shared(), 3)
_WEIGHTS = op.Softmax(_SCORES).where(_is_along_last_axis, "is not normalized along its last axis")
_MASKED_WEIGHTS = either(_WEIGHTS, *(op(_AROUND_SOFTMAX)(*[ANY] * at, _WEIGHTS, ...) for at in range(3)))
ATTENTION = op.MatMul(_MASKED_WEIGHTS, "value") | op.MatMul("value", _MASKED_WEIGHTS)

_CENTRED = (op.Sub("x", op.ReduceMean("x", ...).shared()).shared() | var("x")).named("centred")
_VARIANCE = op.ReduceMean(op.Pow(_CENTRED, ANY), ...).where(_reduces_last_axes, "is no mean over the last axes")
_UNIT = op.Div(ANY, op.Sqrt(_VARIANCE + "epsilon"))
# LayerNormalization, or without the centring RMSNormalization, with its scale and bias if it has them.
NORMALIZATION = either(_UNIT * "scale" + const("bias"), _UNIT * "scale", _UNIT)


def occurrences(model: Model, pattern: Pattern) -> Iterator[Match]:
    """The first match at each node. One may lie within another that ends further on."""
    roots = pattern.roots
    return filter(None, (next(find(pattern, node), None) for node in model.graph.walk() if node.op in roots))
