"""The masks of spelled-out attention, as the one mask that the Attention operator takes."""

from __future__ import annotations

import math
from itertools import islice

import numpy as np

from untranspose.analysis import Range, is_trained_layer, range_of
from untranspose.ir import Value
from untranspose.ir.sizes import Size
from untranspose.ir.walks import reachable
from untranspose.rewrite import Builder, DeclinedError, Match, require, shape_of
from untranspose.rewrite.patterns import number_in

_LOWEST = np.finfo(np.float32).min
_NEXT_LOWEST = float(np.nextafter(_LOWEST, np.float32(0)))
_FLAGS = Range(0, 1, is_finite=True)  # the integers that a mask is made from
_MODERATE = 256.0  # adding this to a score keeps its digits
_MOST_VALUES = 64  # how far the search for a projection goes
_ABSORBING = -1e20  # adding a score to this changes nothing


def attention_mask(m: Match, build: Builder, queries: Size, keys: Size) -> Value | None:
    """What a match of `SCALED_ATTENTION` adds to its scores, with a row for each query and a column for each key."""
    if m.get("fill") or m.get("guard"):
        require(_has_nan_in_values_too(m), "a score may be NaN, which a Where hides and the operator does not")
    mask = _joined(m["bias"], m["mask"], build) if m.get("bias") else m.get("mask")
    if m.get("fill") is not None:
        require(m.number("fill") <= _ABSORBING, "a masked score is replaced by a number that would not absorb it")
        if allowed := m.get("allowed"):
            mask = build.Where(allowed, mask or 0.0, m["fill"])
        else:
            mask = build.Where(m["barred"], m["fill"], mask or 0.0)
    if mask is None:
        return None
    held = range_of(mask, _FLAGS)
    require(not m.get("guard") or held.high < math.inf, "the mask may hold NaN or +inf, whose rows the guard clears")
    # A row of -inf gives zeros in the operator, and NaN in a Softmax unless that is guarded.
    require(m.get("guard") or held.low > -math.inf or _leaves_each_row_open(mask), "a row may be masked with -inf")
    if held.low <= _LOWEST:
        mask = _above_lowest(build, mask, held)
    if len(shape_of(mask)) == len(m.shape()) == 3:
        mask = build.Unsqueeze(mask, axes=[1])
    if (mask.shape or ())[-2:] != (queries, keys):  # quirk attention-mask-rows
        mask = build.Expand(mask, _sizes(build, (queries, keys), m))
    return mask


def _has_nan_in_values_too(m: Match) -> bool:
    """Whether a NaN score implies a NaN in the values, which makes every result NaN with or without a mask."""
    operands = [m[name] for name in ("query", "key", "value")]
    of_query, of_key, of_value = map(_projected_from, operands)
    return of_query | of_key <= of_value and all(range_of(value, _FLAGS).is_finite for value in operands)


def _projected_from(value: Value) -> set[Value]:
    """The inputs of the nearest trained layers."""

    def step(each: Value) -> list[Value]:
        operands = each.producer.inputs if each.producer and not is_trained_layer(each.producer) else ()
        return [operand for operand in operands if operand and operand.dtype == value.dtype]

    values = list(islice(reachable([value], step), _MOST_VALUES))
    require(len(values) < _MOST_VALUES, "its projections are too far away to tell where a NaN may be")
    return {node.operand() for each in values if (node := each.producer) and is_trained_layer(node)}


def _joined(first: Value, second: Value, build: Builder) -> Value:
    """The sum of two masks. Declines if they may cancel, since a large first one has rounded the scores away."""
    a, b = range_of(first, _FLAGS), range_of(second, _FLAGS)
    require(a.magnitude <= _MODERATE or max(a.high, b.high) <= _MODERATE, "its two masks may cancel")
    return build.Add(first, second)


def _sizes(build: Builder, sizes: tuple[Size, Size], m: Match) -> Value:
    try:
        return build.vector(sizes)
    except DeclinedError:
        return build.Concat(build.vector(sizes[:1], m["query"]), build.vector(sizes[1:], m["value"]), axis=0)


def _above_lowest(build: Builder, mask: Value, held: Range) -> Value:
    """Quirk attention-lowest-mask: a row of the lowest float must still attend evenly."""
    node = mask.producer
    if node is not None and node.op == "Where" and all(number_in(each, node) is not None for each in node.inputs[1:]):
        numbers = (number_in(each, node) for each in node.inputs[1:])
        return build.Where(node.operand(), *(np.float32(_NEXT_LOWEST if each == _LOWEST else each) for each in numbers))
    if held.low == -math.inf:
        return build.Where(build.Equal(mask, float(_LOWEST)), _NEXT_LOWEST, mask)
    return build.Max(mask, _NEXT_LOWEST)


def _leaves_each_row_open(mask: Value) -> bool:
    return mask.tensor is not None and bool(np.isfinite(np.atleast_1d(mask.tensor.numpy())).any(axis=-1).all())
