"""Attention, as exporters spell it."""

from __future__ import annotations

from collections.abc import Collection

from untranspose.ir import Value
from untranspose.rewrite.patterns import ANY, Pattern, either, op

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


_SCORES = _through(_AROUND_SOFTMAX, op.MatMul("query", "key").shared(), 3)
_WEIGHTS = op.Softmax(_SCORES).where(_is_along_last_axis, "is not normalized along its last axis")
_MASKED_WEIGHTS = either(_WEIGHTS, *(op(_AROUND_SOFTMAX)(*[ANY] * at, _WEIGHTS, ...) for at in range(3)))
ATTENTION = op.MatMul(_MASKED_WEIGHTS, "value") | op.MatMul("value", _MASKED_WEIGHTS)
