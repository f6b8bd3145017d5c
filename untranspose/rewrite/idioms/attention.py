"""Attention, as exporters spell it."""

from __future__ import annotations

from collections.abc import Collection

from untranspose.ir import Value
from untranspose.ops.runtimes import AROUND_SOFTMAX
from untranspose.ops.traits import RESHAPES
from untranspose.rewrite.patterns import ANY, Pattern, either, op, product, scalar, var


def _through(ops: Collection[str], inner: Pattern, most: int) -> Pattern:
    """`inner` behind up to `most` of these operators, at any of their inputs."""
    if not most:
        return inner
    nearer = _through(ops, inner, most - 1)
    return either(inner, *(op(ops)(*[ANY] * position, nearer, ...).shared() for position in range(3)))


def _is_along_last_axis(result: Value) -> bool:
    axis = result.producer and result.producer.attributes.get("axis", -1)
    return result.shape is not None and axis in (-1, len(result.shape) - 1)


_SCORES = _through(AROUND_SOFTMAX, op.MatMul("query", "key").shared(), 3)
_WEIGHTS = op.Softmax(_SCORES).where(_is_along_last_axis, "is not normalized along its last axis")
_MASKED_WEIGHTS = either(_WEIGHTS, *(op(AROUND_SOFTMAX)(*[ANY] * at, _WEIGHTS, ...) for at in range(3)))
ATTENTION = op.MatMul(_MASKED_WEIGHTS, "value") | op.MatMul("value", _MASKED_WEIGHTS)

# The exact arithmetic, with every operand named, for rules that replace it. `key` is transposed already.
_PRODUCT = op.MatMul(product("query", coefficient="query scale"), product("key", coefficient="key scale"))
_SCALED = product(_PRODUCT, coefficient="scale")
_BIASED = either(_SCALED, _SCALED + "mask", _SCALED + "bias" + "mask")
_FILLED = either(_BIASED, op.Where("allowed", _BIASED, scalar("fill")), op.Where("barred", scalar("fill"), _BIASED))
_SHARES = op.Softmax(_FILLED).where(_is_along_last_axis, "is not normalized along its last axis").named("shares")
SCALED_ATTENTION = op.MatMul(_SHARES | op.Where(op.IsNaN(_SHARES), 0.0, _SHARES).named("guard"), "value")

# x * cos + [-x₂, x₁] * sin, which is a rotary embedding if `lower` and `upper` are the halves of x.
ROTATION = var("x") * "cos" + op.Concat(-var("upper"), "lower").named("turned") * "sin"


def swapped(inner: Pattern) -> Pattern:
    """`inner` with its last two axes swapped."""
    spellings = op.Transpose(inner) | op.Reshape(op.Transpose(op.Reshape(inner, ...)), ...)
    return spellings.where(before_swap, "is no swap of the last two axes")


def before_swap(value: Value) -> Value | None:
    """What `value` is made from by swapping the last two axes. The dynamo exporter merges the others around that."""
    node, shape = value.producer, value.shape or ()
    if node is None or len(shape) < 2:
        return None
    if node.op == "Transpose":
        is_swap = node.attributes.get("perm") == (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
        return node.operand() if is_swap else None
    if node.op != "Reshape" or (move := node.operand().producer) is None or move.op != "Transpose":
        return None
    merged = before_swap(move.output)
    if merged is None or merged.producer is None or merged.producer.op != "Reshape":
        return None
    whole = merged.producer.operand()
    keeps_matrices = whole.shape == (*shape[:-2], shape[-1], shape[-2]) and (move.output.shape or ())[-2:] == shape[-2:]
    return whole if keeps_matrices else None


def repeated_heads(name: str) -> Pattern:
    """A value whose heads, on axis 1, each stand several times in a row."""
    spread = op(RESHAPES)(name, ...).shared().where(_has_room_after_heads, "has no new axis after its heads")
    return op.Reshape(op.Expand(spread, ...).shared(), ...).shared().where(_merges_copies, "repeats more than heads")


def _has_room_after_heads(value: Value) -> bool:
    source = value.producer.operand().shape if value.producer else None
    return source is not None and len(source) == 4 and value.shape == (*source[:2], 1, *source[2:])


def _merges_copies(value: Value) -> bool:
    expand = value.producer and value.producer.operand().producer
    source, copies = (expand.operand().shape, expand.output.shape) if expand else (None, None)
    if not source or not copies or copies != (*source[:2], copies[2], *source[3:]):
        return False
    return value.shape == (source[0], source[1] * copies[2], *source[3:])
