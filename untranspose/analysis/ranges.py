"""Bounds on the elements of a value, by interval arithmetic over the few nodes ahead of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from itertools import product
from typing import NamedTuple

import numpy as np
from onnx import TensorProto as Type

from untranspose.analysis.trained import is_trained_layer
from untranspose.ir import Node, Tensor, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.walks import origin
from untranspose.ops.traits import CASTS, CLAMPS, VIEWS
from untranspose.ops.types import FLOATS, may_round
from untranspose.ops.values import BOUNDS, KEEPING_FINITE, PICKING

_FURTHEST = 16  # nodes
_LARGEST_READ = 1 << 22  # elements of a constant
_TINY = 1e-300  # stands for "positive, unless it underflows"


class Range(NamedTuple):
    """`low` and `high` bound all elements but NaN. The sums of a trained layer are taken to be finite."""

    low: float = -math.inf
    high: float = math.inf
    is_finite: bool = False  # whether no element is infinite or NaN

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def distance_from_zero(self) -> float:
        return max(self.low, -self.high, 0)


_FINITE = Range(is_finite=True)


def range_of(value: Value, integers: Range | None = None) -> Range:
    """`integers` is what to take for a tensor of integers of which nothing is known, in place of its type's range."""
    known: dict[Value, Range] = {}

    def within(value: Value, reach: int) -> Range:
        if value not in known:
            node = value.producer
            if value.tensor is not None:
                known[value] = _of_tensor(value.tensor)
            elif value.dtype == Type.BOOL:
                known[value] = Range(0, 1, True)
            elif value.dtype and (held := numpy_dtype(value.dtype)).kind in "iu":
                known[value] = integers or Range(np.iinfo(held).min, np.iinfo(held).max, True)
            elif node is None or value is not node.output or not reach or not may_round(value.dtype):
                known[value] = Range()
            else:
                known[value] = _in_type(_of_node(node, lambda operand: within(operand, reach - 1)), value.dtype)
        return known[value]

    return within(value, _FURTHEST)


def _of_tensor(tensor: Tensor) -> Range:
    if not 0 < tensor.size <= _LARGEST_READ or (elements := tensor.numpy()).dtype.kind not in "biuf":
        return Range()
    return _in_type(Range(float(elements.min()), float(elements.max()), bool(np.isfinite(elements).all())), 0)


def _in_type(found: Range, dtype: int) -> Range:
    """The range within what the type holds. A NaN bound means unknown, and one beyond the type means overflow."""
    largest = float(np.finfo(numpy_dtype(dtype)).max) if dtype in FLOATS else math.inf
    low = min(found.low, largest) if found.low >= -largest else -math.inf
    high = max(found.high, -largest) if found.high <= largest else math.inf
    return Range(low, high, found.is_finite and (low, high) == found[:2])


def _of_node(node: Node, of: Callable[[Value], Range]) -> Range:
    if is_trained_layer(node):
        return _FINITE
    data = [value for value in node.inputs if value and value.dtype in (node.output.dtype, Type.UNDEFINED)]
    if node.op == "Concat" and _is_cache(node):
        return _FINITE if of(data[-1]).is_finite else Range()
    if node.op in PICKING | {"Where"}:
        return _hull(map(of, data))
    if node.op == "MaxPool" and max(node.attributes.get("dilations", (1,))) == 1:  # else a window may be all padding
        return of(node.operand())
    if node.op in CASTS:
        return of(node.operand())
    if node.op in KEEPING_FINITE:
        return Range(is_finite=all(of(value).is_finite for value in data))
    if node.op in BOUNDS:
        return Range(*BOUNDS[node.op], of(node.operand()).is_finite)
    if node.op in CLAMPS or node.op == "Relu":
        return _clipped(node, [of(value) for value in data])
    return _arithmetic(node, *map(of, data)) if data and "broadcast" not in node.attributes else Range()


def _is_cache(concat: Node) -> bool:
    """Whether it appends to an input and is an output, which callers feed back."""
    past = origin(concat.operand(), VIEWS)
    return len(concat.inputs) == 2 and concat.output.is_output and past in past.graph.inputs


def _hull(parts: Iterable[Range]) -> Range:
    lows, highs, are_finite = zip(*(list(parts) or [Range()]), strict=True)
    return Range(min(lows), max(highs), all(are_finite))


def _clipped(node: Node, operands: list[Range]) -> Range:
    lows, highs, are_finite = zip(*operands or [Range()], strict=True)
    if node.op in ("Max", "Min"):
        choose = max if node.op == "Max" else min
        return Range(choose(lows), choose(highs), all(are_finite))
    floor, ceiling = (0, math.inf) if node.op == "Relu" else (_bound(node, "min", 1), _bound(node, "max", 2))
    if math.isnan(floor) or math.isnan(ceiling):
        return Range()
    return Range(min(max(lows[0], floor), ceiling), min(max(highs[0], floor), ceiling), all(are_finite))


def _bound(clip: Node, name: str, position: int) -> float:
    """NaN for one that is computed."""
    if (given := clip.input(position)) is None:
        return float(clip.attributes.get(name, -math.inf if name == "min" else math.inf))
    return float(given.tensor.numpy().item()) if given.tensor and given.tensor.size == 1 else math.nan


def _arithmetic(node: Node, x: Range, y: Range = _FINITE, *_: Range) -> Range:
    is_finite = x.is_finite and y.is_finite
    is_square = node.op == "Mul" and node.inputs[0] is node.inputs[1]
    if is_square or (node.op == "Pow" and exponent_of(node) == 2):
        return Range(x.distance_from_zero * x.distance_from_zero, x.magnitude * x.magnitude, is_finite)
    match node.op:
        case "Neg":
            return Range(-x.high, -x.low, is_finite)
        case "Add":
            return Range(x.low + y.low, x.high + y.high, is_finite)
        case "Sub":
            return Range(x.low - y.high, x.high - y.low, is_finite)
        case "Mul":
            return _product(x, y)
        case "Div":
            return _product(x, _inverse(y))
        case "Reciprocal":
            return _inverse(x)
        case "Sqrt":
            return Range(math.sqrt(max(x.low, 0)), math.sqrt(max(x.high, 0)), is_finite and x.low >= 0)
        case "Exp":
            return Range(_TINY, math.inf, is_finite and x.high < 10)
        case "ReduceSum":  # of any number of terms but none
            return Range(x.low if x.low >= 0 else -math.inf, x.high if x.high <= 0 else math.inf, is_finite)
        case "ReduceMean" | "GlobalAveragePool":
            return x
    return Range()


def exponent_of(power: Node) -> float | None:
    tensor = power.operand(1).tensor
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _product(x: Range, y: Range) -> Range:
    corners = [a * b if a and b else 0 for a, b in product(x[:2], y[:2])]
    return Range(min(corners), max(corners), x.is_finite and y.is_finite)


def _inverse(x: Range) -> Range:
    if not x.distance_from_zero:
        return Range()
    return Range(1 / x.high, 1 / x.low, x.is_finite and x.distance_from_zero > _TINY)
