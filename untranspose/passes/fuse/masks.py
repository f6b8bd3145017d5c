"""The masks of spelled-out attention, as the one mask that the Attention operator takes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from untranspose.ir import Value
from untranspose.ir.sizes import Size
from untranspose.ops.traits import COPIES
from untranspose.rewrite import Builder, DeclinedError, Match, require
from untranspose.rewrite.patterns import number_in

_LOWEST = np.finfo(np.float32).min
_NEXT_LOWEST = float(np.nextafter(_LOWEST, np.float32(0)))
_ABSORBING = -1e20  # adding a score to this changes nothing
_DEPTH = 8  # nodes


class _Range(NamedTuple):
    """What a mask may hold."""

    magnitude: float = math.inf  # the largest among its finite numbers
    may_be_infinite: bool = True


def attention_mask(m: Match, build: Builder, queries: Size, keys: Size) -> Value | None:
    """What a match of `SCALED_ATTENTION` adds to its scores, with a row for each query and a column for each key."""
    mask = build.Add(m["bias"], m["mask"]) if m.get("bias") else m.get("mask")
    if m.get("fill") is not None:
        require(m.number("fill") <= _ABSORBING, "a masked score is replaced by a number that would not absorb it")
        if allowed := m.get("allowed"):
            mask = build.Where(allowed, mask or 0.0, m["fill"])
        else:
            mask = build.Where(m["barred"], m["fill"], mask or 0.0)
    if mask is None:
        return None
    held = _range_of(mask)
    # A row of -inf gives zeros in the operator, and NaN in a Softmax unless that is guarded.
    require(m.get("guard") or not held.may_be_infinite or _leaves_each_row_open(mask), "a row may be masked with -inf")
    if held.magnitude >= -float(_LOWEST):
        mask = _above_lowest(build, mask, held)
    require(mask.shape is not None, "the rank of its mask is unknown")
    if len(m.shape()) == 3 == len(mask.shape or ()):
        mask = build.Unsqueeze(mask, axes=[1])
    if (mask.shape or ())[-2:] != (queries, keys):  # quirk attention-mask-rows
        mask = build.Expand(mask, _sizes(build, (queries, keys), m))
    return mask


def _sizes(build: Builder, sizes: tuple[Size, Size], m: Match) -> Value:
    try:
        return build.vector(sizes)
    except DeclinedError:
        return build.Concat(build.vector(sizes[:1], m["query"]), build.vector(sizes[1:], m["value"]), axis=0)


def _above_lowest(build: Builder, mask: Value, held: _Range) -> Value:
    """Quirk attention-lowest-mask: a row of the lowest float must still attend evenly."""
    node = mask.producer
    if node is not None and node.op == "Where" and all(number_in(each, node) is not None for each in node.inputs[1:]):
        numbers = (number_in(each, node) for each in node.inputs[1:])
        return build.Where(node.operand(), *(np.float32(_NEXT_LOWEST if each == _LOWEST else each) for each in numbers))
    if held.may_be_infinite:
        return build.Where(build.Equal(mask, float(_LOWEST)), _NEXT_LOWEST, mask)
    return build.Max(mask, _NEXT_LOWEST)


def _leaves_each_row_open(mask: Value) -> bool:
    return mask.tensor is not None and bool(np.isfinite(np.atleast_1d(mask.tensor.numpy())).any(axis=-1).all())


def _range_of(value: Value, depth: int = _DEPTH) -> _Range:
    if value.tensor is not None:
        numbers = value.tensor.numpy()
        is_finite = np.isfinite(numbers)
        return _Range(float(np.abs(numbers[is_finite]).max(initial=0)), not is_finite.all())
    node = value.producer
    if node is None or not depth:
        return _Range()
    if _is_flag(value) or (node.op == "Sub" and number_in(node.input(0)) == 1 and _is_flag(node.operand(1))):
        return _Range(1, False)
    if node.op not in COPIES | {"Where", "Add", "Sub", "Mul"}:
        return _Range()
    parts = [_range_of(each, depth - 1) for each in node.inputs if each and each.dtype == value.dtype]
    magnitudes = [part.magnitude for part in parts]
    magnitude = math.prod(magnitudes) if node.op == "Mul" else (sum if node.op in ("Add", "Sub") else max)(magnitudes)
    return _Range(magnitude, any(part.may_be_infinite for part in parts) or magnitude > -float(_LOWEST))


def _is_flag(value: Value) -> bool:
    """Whether it is made from booleans, or from integers, which in a mask are 0 and 1."""
    node = value.producer
    if node is not None and node.op in COPIES - {"Concat"}:
        node = node.operand().producer
    flags = (TensorProto.BOOL, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64)
    return node is not None and node.op == "Cast" and node.operand().dtype in flags
