"""Gathers and Scatters whose indices are ranges, as exporters write `x[:, 0] = u` and `x[arange(n)]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from untranspose.ir import Value
from untranspose.ir.sizes import Shape, Size, product
from untranspose.ir.tensor import Array
from untranspose.ops.traits import RESHAPES
from untranspose.ops.types import INDEX_TYPES
from untranspose.passes.canonicalize.algebra.parts import Part, Window, joined_axis, sliced
from untranspose.rewrite import Builder, DeclinedError, Match, Replacement, op, parameter, require, rule
from untranspose.shapes import contents_of

_MOST_STEPS = 8
_MOST_ELEMENTS = 1 << 20  # a larger constant is not read


class _Ramp(NamedTuple):
    """An integer tensor whose element at (i, j, ...) is `first + i * strides[0] + j * strides[1] + ...`."""

    first: Size
    strides: tuple[Size, ...]  # 0 along an axis of size 1


def _ramp(value: Value, steps: int = _MOST_STEPS) -> _Ramp:
    """`value` as a `_Ramp`. Declines if it is not known to be one."""
    node, shape = value.producer, value.shape
    if shape is None or value.dtype not in INDEX_TYPES or not steps:
        raise DeclinedError("the indices are unknown")
    if value.tensor is not None:
        return _constant_ramp(_read(value))
    if (known := contents_of(value)) and len(known) == 1:
        return _Ramp(known[0], (0,) * len(shape))
    if node is not None and node.op == "Range":
        start, step = (_ramp(node.operand(at), steps - 1).first for at in (0, 2))
        return _Ramp(start, (0 if shape == (1,) else step,))
    if node is not None and node.op in RESHAPES:
        inner, before = _ramp(node.operand(), steps - 1), node.operand().shape or ()
        require([size for size in before if size != 1] == [size for size in shape if size != 1], "axes are merged")
        strides = (stride for stride, size in zip(inner.strides, before, strict=True) if size != 1)
        return _Ramp(inner.first, tuple(0 if size == 1 else next(strides) for size in shape))
    if node is not None and node.op == "Expand":
        return _broadcast_ramp(node.operand(), shape, steps - 1)
    if node is None or node.op not in ("Add", "Mul") or "broadcast" in node.attributes:
        raise DeclinedError("the indices depend on data")
    a, b = (_broadcast_ramp(node.operand(at), shape, steps - 1) for at in (0, 1))
    pairs = zip(a.strides, b.strides, strict=True)
    if node.op == "Add":
        return _Ramp(a.first + b.first, tuple(p + q for p, q in pairs))
    require({*a.strides} <= {0} or {*b.strides} <= {0}, "two counters are multiplied")
    return _Ramp(a.first * b.first, tuple(p * b.first + q * a.first for p, q in pairs))


def _broadcast_ramp(value: Value, shape: Shape, steps: int) -> _Ramp:
    ramp, before = _ramp(value, steps), value.shape or ()
    axes = zip(reversed(ramp.strides), reversed(before), reversed(shape), strict=False)
    require(all(stride == 0 or old == new for stride, old, new in axes), "a counter may be repeated")
    return _Ramp(ramp.first, (0,) * (len(shape) - len(before)) + ramp.strides)


def _read(value: Value) -> Array:
    assert value.tensor is not None
    require(0 < value.tensor.size <= _MOST_ELEMENTS, "it has too many indices")
    return value.tensor.numpy().astype(np.int64)


def _constant_ramp(array: Array) -> _Ramp:
    steps = [np.diff(array, axis=axis) for axis in range(array.ndim)]
    require(all((step == step.flat[0]).all() for step in steps if step.size), "the indices are irregular")
    return _Ramp(int(array.flat[0]), tuple(int(step.flat[0]) if step.size else 0 for step in steps))


def _coordinates(indices: Value) -> Sequence[_Ramp]:
    """For the indices of a GatherND or ScatterND: what they hold for each axis of the data."""
    if indices.tensor is not None:
        return [_constant_ramp(np.asarray(column)) for column in np.moveaxis(_read(indices), -1, 0)]
    node, columns = indices.producer, [indices]
    if node is not None and node.op == "Concat":
        require(joined_axis(node) == len(indices.shape or ()) - 1, "the indices are listed")
        columns = list(filter(None, node.inputs))
    require(all((column.shape or ())[-1:] == (1,) for column in columns), "the coordinates do not come one by one")
    return [_Ramp(ramp.first, ramp.strides[:-1]) for ramp in map(_ramp, columns)]


def _box(m: Match) -> tuple[Shape, dict[int, Part]]:
    """The shape of the block of `x` that `indices` enumerate in order, and its position on the sliced axes."""
    shape, grid = m.shape("x"), m.shape("indices")[:-1]
    coordinates, unused = _coordinates(m["indices"]), [axis for axis, size in enumerate(grid) if size != 1]
    require(len(coordinates) <= len(shape), "it cannot run")
    box, cuts = list(shape), {}
    for axis, (first, strides) in enumerate(coordinates):
        box[axis], step = 1, 1
        if {*strides} - {0}:
            if not unused or not isinstance(stride := strides[unused[0]], int) or stride < 1:
                raise DeclinedError("it is out of order")
            require(strides == tuple(stride * (at == unused[0]) for at in range(len(grid))), "it is out of order")
            box[axis], step = grid[unused.pop(0)], stride
        if (first, box[axis], step) != (0, shape[axis], 1):
            count, length = box[axis], shape[axis]
            if not (isinstance(first, int) and isinstance(count, int) and isinstance(length, int)):
                raise DeclinedError("it takes a part whose place is not fixed")
            first += length * (first < 0)
            require(0 <= first < length - (count - 1) * step, "an index is out of range, or wraps around")
            cuts[axis] = Part(m["x"], axis, range(first, first + count * step, step))
    require(not unused, "it visits positions twice")
    return tuple(box), cuts


@rule(
    op.ScatterND("x", "indices", "updates"),
    """float[T,3] x: u = Tanh(x)  s = Shape(x)  n = Gather(s, 0)  r = Range(0, n, 1)  i = Unsqueeze(r, [1])
    y = ScatterND(x, i, u)""",
    "float[4,N] x, float[2,N] u: r = Range(1, 3, 1)  i = Unsqueeze(r, [1])  y = ScatterND(x, i, u)",
    "float[6,2] x, float[2,2] u: r = Range(1, 6, 3)  i = Unsqueeze(r, [1])  y = ScatterND(x, i, u)",
    exact=True,
)
def scatter_as_concat(m: Match, build: Builder) -> Replacement:
    """A ScatterND that overwrites everything is its updates, and one of a band or of every nth row is a Concat."""
    require(parameter(m.root, "reduction", "none") == "none", "it combines old and new values")
    box, cuts = _box(m)
    require(len(cuts) <= 1, "it overwrites no band")
    updates = build.reshape(m["updates"], box)
    for axis, band in cuts.items():
        start, stop, length = band.positions[0], band.positions[-1] + 1, m.shape("x")[axis]
        assert isinstance(length, int)
        # Slices copy the rest once more, which pays if the Scatter had to look up many short rows.
        rows, row = len(band.positions), product(box[len(_coordinates(m["indices"])) :])
        is_short = isinstance(row, int) and (length - rows) * row <= 2 * build.target.costs.gather_run * rows
        require(is_short or 2 * rows >= length, "copying the rest twice would be slower")
        if not band.is_run:  # every nth row is a band, once the axis is split into groups of n
            require(rows > 0 and length % rows == 0, "the rows do not divide the axis")
            length //= rows
            require(start < length and band.positions == range(start, rows * length, length), "it skips a group")
            grouped = build.reshape(m["x"], (*box[: axis + 1], length, *box[axis + 1 :]))
            updates = build.reshape(updates, (*box[: axis + 1], 1, *box[axis + 1 :]))
            band, stop = Part(grouped, axis + 1, ()), start + 1
        before, after = (
            [band._replace(positions=run).written(build)] if run else [] for run in (range(start), range(stop, length))
        )
        joined = build.Concat(*before, updates, *after, axis=band.axis)
        return joined if band.axis == axis else build.reshape(joined, m.shape("x"))
    return updates


@rule(
    op("ScatterElements", "GatherElements")("x", "indices", ...),
    "float[3,N] x: u = Tanh(x)  r = Range(0, 3, 1)  c = Unsqueeze(r, [1])  s = Shape(x)  i = Expand(c, s)"
    "  y = ScatterElements(x, i, u)",
    exact=True,
)
def drop_indexing_in_place(m: Match, build: Builder) -> Replacement:
    """A GatherElements with identity indices is its data, and such a ScatterElements is its updates."""
    shape = m.shape("x")
    require(shape and m.shape("indices") == shape, "it does not reach every element")
    require(parameter(m.root, "reduction", "none") == "none", "it combines old and new values")
    axis = parameter(m.root, "axis") % len(shape)
    in_place = _Ramp(0, tuple(int(at == axis and size != 1) for at, size in enumerate(shape)))
    return (m.root.input(2) or m["x"]) if _ramp(m["indices"]) == in_place else None


@rule(
    op.GatherND("x", "indices"),
    "float[4,N] x: r = Range(1, 3, 1)  i = Reshape(r, [1, 2, 1])  y = GatherND(x, i)",
    exact=True,
)
def gather_nd_as_slice(m: Match, build: Builder) -> Replacement:
    """A GatherND that reads a contiguous block in order is a Slice."""
    require(not parameter(m.root, "batch_dims"), "it has batch axes")
    cuts = _box(m)[1]
    require(all(cut.is_run for cut in cuts.values()), "it skips positions")
    windows = {axis: Window(cut.positions[0], cut.positions[-1] + 1, 1) for axis, cut in cuts.items()}
    block = sliced(m["x"], windows, build) if windows else m["x"]
    require(not windows or m["indices"].tensor is None or block.shape == m.shape(), "it would take more nodes")
    return build.reshape(block, m.shape())


@rule(
    op.Gather("x", "indices"),
    "float[N,3] x: s = Shape(x)  n = Gather(s, 0)  r = Range(0, n, 1)  i = Unsqueeze(r, [0])  y = Gather(x, i)",
    exact=True,
)
def drop_gather_of_all(m: Match, build: Builder) -> Replacement:
    """A Gather of every position in order changes the shape at most."""
    shape, grid = m.shape("x"), m.shape("indices")
    require(shape and grid and product(grid) == shape[parameter(m.root, "axis") % len(shape)], "it takes a part")
    in_order = _Ramp(0, tuple(0 if size == 1 else product(grid[axis + 1 :]) for axis, size in enumerate(grid)))
    return build.reshape(m["x"], m.shape()) if _ramp(m["indices"]) == in_order else None
