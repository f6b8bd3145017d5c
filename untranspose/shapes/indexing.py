"""Rules for operators that join tensors or take parts of them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from untranspose.ir.graph import Node, Value
from untranspose.ir.polynomial import from_terms, terms_of
from untranspose.ir.sizes import Expr, Shape, Size, at_least, ceil_div, floor_div, highest, lowest, maximum, minimum
from untranspose.shapes.contents import elements_of, flat, grid, integer_option, integers_of, small_shape
from untranspose.shapes.rules import (
    Dims,
    Inferred,
    MisfitError,
    axis_of,
    changed,
    expect,
    is_filled,
    rule,
    shape_text,
    unknown_of,
)

_TO_THE_END = 2**31 - 1  # exporters write this or more, and onnxruntime reads it so
_MOST_ELEMENTS = 2**44


@rule("Concat")
def _concat(node: Node) -> Inferred:
    values = [value for value in node.inputs if value is not None]
    dtype = next((value.dtype for value in values if value.dtype), 0)
    shape = _joined(values, node.attributes.get("axis", 1))
    if small_shape(shape) is None or all(value.contents is None and value.tensor is None for value in values):
        return Inferred(dtype, shape)
    parts = [(elements_of(value), small_shape(value.shape)) for value in values]
    grids = [np.array(known, object).reshape(dims) for known, dims in parts if known is not None and dims is not None]
    if len(grids) < len(values) or not any(part.size for part in grids):
        return Inferred(dtype, shape)
    return Inferred(dtype, shape, flat(np.concatenate([part for part in grids if part.size], node.attributes["axis"])))


@rule("Compress")
def _compress(node: Node) -> Inferred:
    value, axis = node.operand(), node.attributes.get("axis")
    return Inferred(value.dtype, [None] if axis is None else value.shape and changed(value.shape, axis, None))


@rule(microsoft="QLinearConcat")
def _quantized_concat(node: Node) -> Inferred:
    axis, parts = node.attributes.get("axis"), list(filter(None, node.inputs[2::3]))
    return Inferred(node.operand(1).dtype, _joined(parts, axis) if isinstance(axis, int) else None)


def _joined(values: Sequence[Value], axis: int) -> Dims | None:
    """The shape of a Concat. onnxruntime skips an empty input whatever its other sizes, so those are not trusted."""
    shapes = [value.shape for value in values if value.shape is not None]
    filled = {value.name: value.shape for value in values if value.shape is not None and _must_fit(value.shape, axis)}
    if not filled and (len(shapes) < len(values) or len(set(map(len, shapes))) != 1):
        return None
    first, reference = next(iter(filled.items()), (values[0].name, shapes[0]))
    rank = len(reference)
    if not -rank <= axis < rank:
        raise MisfitError(f"its axis {axis} is out of range for {first!r} of shape {shape_text(reference)}")
    axis = axis_of(axis, rank)

    def misfit(a: str, b: str) -> MisfitError:
        both = " and ".join(f"{name!r} of shape {shape_text(filled[name])}" for name in (a, b))
        return MisfitError(f"its inputs {both} cannot be joined on axis {axis}")

    sources = [first] * rank  # for each axis, the input that knows its size best
    for name, shape in filled.items():
        if len(shape) != rank:
            raise misfit(first, name)
        for index, dim in enumerate(shape):
            best = filled[sources[index]][index]
            if index != axis and dim != best:
                if isinstance(dim - best, int):
                    raise misfit(sources[index], name)
                if _complexity(dim) < _complexity(best):
                    sources[index] = name
    dims: Dims
    if filled:
        dims = [filled[name][index] for index, name in enumerate(sources)]
    else:
        dims = [column[0] if len(set(column)) == 1 else None for column in zip(*shapes, strict=True)]
    lengths = [shape[axis] for shape in shapes if len(shape) == rank]
    return changed(dims, axis, _total(lengths) if len(lengths) == len(values) else None)


def _must_fit(shape: Shape, axis: int) -> bool:
    """Whether an input's other sizes must match the result's, as they must if it has any length along `axis`."""
    return is_filled(shape) or (0 not in shape and -len(shape) <= axis < len(shape) and lowest(shape[axis]) >= 1)


def _total(sizes: Sequence[Size]) -> Size:
    """The sum, in one step: adding thousands of symbols one by one would copy the terms each time."""
    least = sum(size.least if isinstance(size, Expr) else size for size in sizes)
    return from_terms((term for size in sizes for term in terms_of(size)), least)


def _complexity(size: Size) -> tuple[int, str]:
    return (len(str(size)), str(size)) if isinstance(size, Expr) else (0, "")


@rule("Split")
def _split(node: Node) -> list[Inferred]:
    value, count, axis = node.operand(), len(node.outputs), node.attributes.get("axis", 0)
    if value.shape is None:
        return [Inferred(value.dtype)] * count
    whole = value.shape[axis_of(axis, len(value.shape))]
    lengths: Dims | None = node.attributes.get("split")
    if node.input(1) is not None:
        lengths = elements_of(node.input(1))
    elif not lengths and "num_outputs" in node.attributes:
        length = ceil_div(whole, count)
        lengths = [*[length] * (count - 1), whole - length * (count - 1)]
    elif not lengths:
        lengths = [at_least(floor_div(whole, count), min(lowest(whole), 1))] * count
    if lengths is None or len(lengths) != count:
        lengths = [None] * count
    known, numbers = grid(value), [length for length in lengths if isinstance(length, int)]
    if known is not None and len(numbers) == count and sum(numbers) == whole:
        parts = np.split(known, np.cumsum(numbers)[:-1], axis)
        return [Inferred(value.dtype, part.shape, flat(part)) for part in parts]
    return [Inferred(value.dtype, changed(value.shape, axis, length)) for length in lengths]


@rule("Slice")
def _slice(node: Node) -> Inferred:
    value = node.operand()
    if value.shape is None:
        return Inferred(value.dtype)
    starts = node.attributes["starts"] if "starts" in node.attributes else elements_of(node.operand(1))
    ends = node.attributes["ends"] if "ends" in node.attributes else elements_of(node.operand(2))
    axes = None if starts is None or ends is None else integer_option(node, "axes", 3, range(len(starts)))
    if starts is None or ends is None or axes is None:
        return Inferred(value.dtype, [None] * len(value.shape))
    steps = integer_option(node, "steps", 4, [1] * len(axes)) or [0] * len(axes)
    dims: list[Size | None] = list(value.shape)
    known = grid(value)
    expect(len(axes) == len(starts) == len(ends) == len(steps) and all(-len(dims) <= axis < len(dims) for axis in axes))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if isinstance(end, int) and step > 0 and _is_beyond_memory(end, value.shape, axis):
            end = _TO_THE_END
        first, count = _window(value.shape[axis], start, end, step) or (None, None)
        dims[axis] = count
        if known is not None and isinstance(first, int) and isinstance(count, int):
            known = known.take([first + step * index for index in range(count)], axis)
        else:
            known = None
    return Inferred(value.dtype, dims, None if known is None else flat(known))


def _is_beyond_memory(end: int, shape: Shape, axis: int) -> bool:
    """Whether no tensor can reach this far along `axis`. jax2tf writes 10**9 for "to the end"."""
    others = (max(lowest(size), 1) for at, size in enumerate(shape) if at != axis % len(shape))
    return isinstance(shape[axis], Expr) and end * math.prod(others) >= _MOST_ELEMENTS


def _window(dim: Size, start: Size, end: Size, step: int) -> tuple[Size, Size] | None:
    """The first index that a Slice takes along one axis, and how many it takes."""

    def position(index: Size) -> Size | None:
        if isinstance(index, int) and isinstance(dim, Expr) and abs(index) >= _TO_THE_END:
            return dim if index > 0 else -1
        return index if lowest(index) >= 0 else index + dim if highest(index) < 0 else None

    first, last = position(start), position(end)
    if first is None or last is None or step == 0:
        return None
    if step > 0:
        first = maximum(first, 0)
        return first, ceil_div(maximum(minimum(last, dim) - first, 0), step)
    if lowest(end) >= _TO_THE_END:
        return None  # quirk slice-backwards-to-max
    first = minimum(maximum(first, 0), dim - 1)
    return first, ceil_div(maximum(first - maximum(last, -1), 0), -step)


@rule("Pad")
def _pad(node: Node) -> Inferred:
    value = node.operand()
    if value.shape is None:
        return Inferred(value.dtype)
    pads = node.attributes["pads"] if "pads" in node.attributes else elements_of(node.input(1))
    axes = integer_option(node, "axes", 3, range(len(value.shape)))
    if pads is None or axes is None:
        return Inferred(value.dtype, [None] * len(value.shape))
    dims = list(value.shape)
    expect(len(pads) == 2 * len(axes))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis_of(axis, len(dims))] += before + after
    return Inferred(value.dtype, dims)


@rule("Gather")
def _gather(node: Node) -> Inferred:
    value, indices = node.operand(0), node.operand(1)
    if value.shape is None or indices.shape is None:
        return Inferred(value.dtype)
    axis = axis_of(node.attributes.get("axis", 0), len(value.shape))
    shape = (*value.shape[:axis], *indices.shape, *value.shape[axis + 1 :])
    known = grid(value)
    if known is None or small_shape(shape) is None or (positions := integers_of(indices)) is None:
        return Inferred(value.dtype, shape)
    expect(all(-known.shape[axis] <= position < known.shape[axis] for position in positions))
    return Inferred(value.dtype, shape, flat(known.take(positions, axis)))


@rule("GatherElements")
def _gather_elements(node: Node) -> Inferred:
    return Inferred(node.operand(0).dtype, node.operand(1).shape)


@rule("GatherND")
def _gather_nd(node: Node) -> Inferred:
    value, indices = node.operand(0), node.operand(1).shape
    if value.shape is None or indices is None or not isinstance(depth := indices[-1], int):
        return Inferred(value.dtype)
    return Inferred(value.dtype, (*indices[:-1], *value.shape[node.attributes.get("batch_dims", 0) + depth :]))


@rule("NonZero")
def _non_zero(node: Node) -> Inferred:
    shape = node.operand().shape
    return Inferred(TensorProto.INT64, (len(shape) if shape else None, None))  # runtimes disagree on scalars


@rule("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Inferred:
    scores, limit = node.operand(1).shape, integers_of(node.input(2))
    most = highest(scores[0] * scores[1]) * limit[0] if scores and limit and limit[0] > 0 else math.inf
    return Inferred(TensorProto.INT64, (unknown_of(node.output, 0, most=most), 3))


@rule("TopK")
def _top_k(node: Node) -> list[Inferred]:
    value = node.operand()
    count = (node.attributes["k"],) if "k" in node.attributes else elements_of(node.operand(1))
    shape = value.shape and changed(value.shape, node.attributes.get("axis", -1), count[0] if count else None)
    return [Inferred(value.dtype, shape), Inferred(TensorProto.INT64, shape)]


@rule("OneHot")
def _one_hot(node: Node) -> Inferred:
    shape, dtype, depth = node.operand().shape, node.operand(2).dtype, integers_of(node.operand(1))
    if shape is None:
        return Inferred(dtype)
    axis = axis_of(node.attributes.get("axis", -1), len(shape) + 1)
    return Inferred(dtype, (*shape[:axis], depth[0] if depth else None, *shape[axis:]))
