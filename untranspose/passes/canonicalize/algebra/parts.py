"""Slices, Gathers and Splits, which all take a part of a value, and Concats, which join parts."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from untranspose.ir import Model, Node, Value
from untranspose.ir.sizes import Size, lowest, product
from untranspose.ops.traits import PARTS, RESHAPES
from untranspose.rewrite import ANY, Builder, DeclinedError, Match, Replacement, const, op, parameter, require, rule

TO_THE_END = 2**63 - 1
MOST_INDICES = 4096  # the longest list of indices that is read or written
FEW_READERS = 8  # a rule looks at no more readers of a value, or the time would be quadratic
_ENDLESS = 2**31 - 1  # exporters write this or more for the end of an axis


class Window(NamedTuple):
    """The range that a Slice takes along one axis, as its inputs give it."""

    start: int
    end: int
    step: int

    def positions(self, length: int) -> range:
        require(self.step > 0 or (self.end < _ENDLESS and self.start >= -length), "runtimes clamp it differently")
        return range(length)[self.start : self.end : self.step]


class Part(NamedTuple):
    """These positions along one axis of `source`. A Gather at a scalar index drops the axis."""

    source: Value
    axis: int
    positions: Sequence[int]
    drops_axis: bool = False

    @property
    def length(self) -> Size:
        return (self.source.shape or ())[self.axis]

    @property
    def block(self) -> Size:
        """The number of contiguous elements at each position."""
        return product((self.source.shape or ())[self.axis + 1 :])

    @property
    def is_run(self) -> bool:
        return isinstance(self.positions, range) and self.positions.step == 1 and not self.drops_axis

    @property
    def is_whole(self) -> bool:
        return self.is_run and len(self.positions) == self.length

    def written(self, build: Builder) -> Value:
        if self.drops_axis:
            return build.Gather(self.source, np.array(self.positions[0], np.int64), axis=self.axis)
        if self.is_whole:
            return self.source
        if isinstance(self.positions, range):
            return sliced(self.source, {self.axis: _window_of(self.positions)}, build)
        return build.Gather(self.source, np.array(self.positions, np.int64), axis=self.axis)


def sliced(value: Value, windows: dict[int, Window], build: Builder) -> Value:
    starts, ends, steps = zip(*windows.values(), strict=True)
    return build.Slice(value, starts=starts, ends=ends, axes=list(windows), steps=steps if {*steps} != {1} else None)


def part_of(value: Value) -> Part | None:
    """What `value` takes along an axis of fixed length. Sizes are left out: `fold-shapes` chooses their spelling."""
    node = value.producer
    if node is None or node.op not in PARTS or value.contents or value.shape is None:
        return None
    try:
        return _part(node, value) if node.operand().shape else None
    except DeclinedError:
        return None


def _part(node: Node, value: Value) -> Part:
    source, shape = node.operand(), node.operand().shape or ()
    if node.op == "Slice":
        windows = _windows(node)
        require(len(windows) == 1, "it cuts several axes")
        ((axis, window),) = windows.items()
        return Part(source, axis, _as_run(window.positions(_fixed(shape[axis]))))
    axis = parameter(node, "axis") % len(shape)
    length = _fixed(shape[axis])
    if node.op == "Split":
        require(len(node.outputs) <= 64, "it has too many outputs to count them for each")
        sizes = [_fixed((each.shape or shape)[axis]) for each in node.outputs[: node.outputs.index(value) + 1]]
        return Part(source, axis, range(sum(sizes[:-1]), sum(sizes)))
    indices = node.operand(1).tensor
    if indices is None or len(indices.shape) > 1 or not 0 < indices.size <= MOST_INDICES:
        raise DeclinedError("its indices are no short list")
    listed = indices.numpy().ravel().tolist()
    require(-length <= min(listed) and max(listed) < length, "an index is out of range")
    return Part(source, axis, _as_run([index % length for index in listed]), drops_axis=not indices.shape)


def _fixed(size: Size) -> int:
    if not isinstance(size, int):
        raise DeclinedError("the length of the axis is not fixed")
    return size


def _as_run(positions: Sequence[int]) -> Sequence[int]:
    """A range with a step of 1, if the positions are one."""
    run = range(positions[0], positions[0] + len(positions)) if positions else range(0)
    return run if positions == (run if isinstance(positions, range) else list(run)) else positions


def _window_of(positions: range) -> Window:
    return Window(positions.start, positions.stop if positions.stop >= 0 else -TO_THE_END, positions.step)


def _windows(node: Node) -> dict[int, Window]:
    """By axis, without those that are taken whole."""
    before, after = node.operand().shape, node.output.shape
    if not before or not after:
        raise DeclinedError("its rank is unknown")
    starts, ends = parameter(node, "starts"), parameter(node, "ends")
    axes, steps = parameter(node, "axes") or range(len(starts)), parameter(node, "steps") or (1,) * len(starts)
    windows = {axis % len(before): Window(*rest) for axis, *rest in zip(axes, starts, ends, steps, strict=False)}
    require(len(windows) == len(starts) and all(steps), "it cannot run")
    return {axis: each for axis, each in windows.items() if before[axis] != after[axis] or each.step != 1}


def _composed(first: Window, second: Window, length: Size) -> Window:
    if isinstance(length, int):
        inner = first.positions(length)
        second.positions(len(inner))
        return _window_of(inner[second.start : second.end : second.step] or range(0))
    require(first.step == 1 and second.step > 0 and min(first.start, second.start) >= 0, "it counts from the end")
    if second.end >= _ENDLESS:
        end = first.end
    elif second.end >= 0:
        require(first.end >= 0, "either end may come first")
        end = min(first.end, first.start + second.end)
    else:
        require(first.end < 0 or first.end >= _ENDLESS, "either end may come first")
        end = max(min(first.end, 0) + second.end, -TO_THE_END)
    return Window(min(first.start + second.start, TO_THE_END), end, second.step)


@rule(
    op.Slice(op.Slice("x", ...).shared().named("inner"), ...),
    "float[N,6] x: a = Slice(x, [1], [-1], [0])  y = Slice(a, [4], [0], [-1], [-2])",
    "float[N,6] x: a = Slice(x, [1], [6], [1])  y = Slice(a, [-1], [-9], [1], [-2])",
    "float[3,N] x: a = Slice(x, [1], [9], [1])  y = Slice(a, [0], [2], [1])",
    exact=True,
)
def merge_slices(m: Match, build: Builder) -> Replacement:
    """Two Slices in a row are one, if only Slices read the first."""
    require(len(m["inner"].uses) <= FEW_READERS, "the first has many readers")
    require(all(reader.op == "Slice" for reader in m["inner"].readers), "the first is needed anyway")
    windows = _windows(m.node("inner"))
    for axis, window in _windows(m.root).items():
        windows[axis] = _composed(windows[axis], window, m.shape("x")[axis]) if axis in windows else window
    return sliced(m["x"], dict(sorted(windows.items())), build) if windows else m["x"]


@rule(
    op("Slice", "Gather")("inner", ...),
    "float[N,6] x: a = Slice(x, [1], [5], [1])  y = Gather<axis=1>(a, -1)",
    "float[N,6] x: a = Gather<axis=1>(x, [5, 0, 3])  y = Slice(a, [1], [3], [1])",
    exact=True,
)
def merge_parts(m: Match, build: Builder) -> Replacement:
    """Two Slices or Gathers in a row along one axis are one."""
    require(len(m["inner"].uses) == 1, "the first part is needed anyway")
    inner = part_of(m["inner"])
    outer = inner and part_of(m.root.output)
    if inner is None or outer is None or inner.drops_axis or inner.axis != outer.axis:
        return None
    require(len(outer.positions) <= MOST_INDICES, "it would list too many positions")
    positions = _as_run([inner.positions[position] for position in outer.positions])
    is_listed = not isinstance(inner.positions, range) or not isinstance(outer.positions, range)
    require(is_listed or isinstance(positions, range), "a Gather would be slower")
    return Part(inner.source, inner.axis, positions, outer.drops_axis).written(build)


@rule(
    op.Gather("x", const("indices")),
    "float[N,6] x: y = Gather<axis=1>(x, [2, 3, -2])",
    "float[N,1,3] x: y = Gather<axis=1>(x, 0)",
    exact=True,
)
def gather_as_slice(m: Match, build: Builder) -> Replacement:
    """A Gather of consecutive positions is a Slice, and one on an axis of size 1 copies nothing."""
    if (part := part_of(m.root.output)) is None:
        return None
    if part.drops_axis:
        return build.Squeeze(m["x"], axes=[part.axis]) if part.length == 1 else None
    return part.written(build) if part.is_whole or (part.is_run and len(part.positions) > 1) else None


@rule(
    op(RESHAPES)(op("Slice", "Gather")(ANY, ...).named("part"), ...),
    "float[N,6] x: a = Gather<axis=1>(x, 2)  y = Unsqueeze(a, [1])",
    "float[N,6,16] x: a = Slice(x, [2], [3], [1])  y = Squeeze(a, [1])",
    exact=True,
)
def view_into_part(m: Match, build: Builder) -> Replacement:
    """A Squeeze or Unsqueeze after a Slice or Gather of one position merges with it."""
    part = part_of(m["part"])
    if part is None or len(part.positions) != 1 or part.length == 1:
        return None
    shape = part.source.shape or ()
    wanted = (*shape[: part.axis], *(1,) * part.drops_axis, *shape[part.axis + 1 :])
    require(m.shape() == wanted, "the view does something else")
    is_cheap = part.axis == 0 or lowest(part.block) >= build.target.costs.copy_run
    require(part.drops_axis or is_cheap or m.node("part").op == "Gather", "a Gather would be slower")
    return part._replace(drops_axis=not part.drops_axis).written(build)


def joined_axis(concat: Node) -> int:
    """Declines unless all inputs have the result's other sizes: onnxruntime skips an empty one whatever those are."""
    shape = concat.output.shape
    if not shape or concat.output.contents:
        raise DeclinedError("its rank is unknown, or it joins sizes")
    axis: int = parameter(concat, "axis", 1) % len(shape)
    shapes = [value and value.shape for value in concat.inputs]
    others = {each and (each[:axis], each[axis + 1 :]) for each in shapes}
    require(others == {(shape[:axis], shape[axis + 1 :])}, "its inputs may differ in other sizes")
    return axis


def _starts(concat: Node, axis: int) -> list[int]:
    """Where each input begins along `axis`, and where the last ends."""
    require(axis == joined_axis(concat), "it joins along another axis")
    return [0, *accumulate(_fixed((value.shape or ())[axis]) for value in filter(None, concat.inputs))]


def _known_starts(model: Model) -> dict[tuple[Node, int], list[int]]:
    """The offsets of a Concat's inputs, cached so that each reader of a wide Concat need not compute them."""
    return {}


@rule(
    op("Slice", "Gather")(op.Concat(...).shared().named("joined"), ...),
    "float[4,2] a, float[4,3] b: c = Concat<axis=1>(a, b)  y = Gather<axis=1>(c, 3)",
    "float[4,2] a, float[4,3] b: c = Concat<axis=1>(a, b, a)  y = Slice(c, [2], [6], [1])",
    exact=True,
)
def part_of_concat(m: Match, build: Builder) -> Replacement:
    """A Slice or Gather of a Concat reads the Concat's inputs directly."""
    part, concat = part_of(m.root.output), m.node("joined")
    if part is None or not part.positions or not (part.is_run or part.drops_axis):
        return None
    known = build.once(_known_starts)
    if (concat, part.axis) not in known:
        known[concat, part.axis] = []  # in case it declines
        known[concat, part.axis] = _starts(concat, part.axis)
    starts, start, stop = known[concat, part.axis], part.positions[0], part.positions[-1] + 1
    require(starts, "it joins along another axis, or lengths that are not fixed")
    pieces = []
    for at in range(bisect_right(starts, start) - 1, bisect_left(starts, stop)):
        if positions := range(max(start, starts[at]) - starts[at], min(stop, starts[at + 1]) - starts[at]):
            pieces.append(Part(concat.operand(at), part.axis, positions, part.drops_axis))
    if len(pieces) == 1:
        return pieces[0].written(build)
    require(len(m["joined"].uses) == 1 and sum(not each.is_whole for each in pieces) <= 1, "it would take more nodes")
    return build.Concat(*(each.written(build) for each in pieces), axis=part.axis)


@rule(
    op.Split(op.Concat(...).shared().named("joined"), ...),
    "float[4,2] a, float[4,3] b: c = Concat<axis=1>(a, b)  p, q = Split<axis=1>(c, [2, 3])  y = Concat<axis=1>(q, p)",
    exact=True,
)
def cancel_split_of_concat(m: Match, build: Builder) -> Replacement:
    """A Split that undoes a Concat gives that Concat's inputs."""
    inputs = list(filter(None, m.node("joined").inputs))
    require(joined_axis(m.node("joined")) == parameter(m.root, "axis") % len(m.shape()), "the axes differ")
    return inputs if [each.shape for each in inputs] == [each.shape for each in m.root.outputs] else None


@rule(
    op.Concat(...),
    "float[N,3] x: a, b = Split<axis=0, num_outputs=2>(x)  n = Neg(x)  y = Concat<axis=0>(n, a, b)",
    exact=True,
)
def cancel_concat_of_split(m: Match, build: Builder) -> Replacement:
    """All outputs of a Split, joined in order, are its input."""
    old, at = m.root.inputs, 0
    inputs: list[Value | None] = []
    while at < len(old):
        value, count = old[at], 1
        if value and (split := value.producer) and split.op == "Split" and value is split.output:
            is_in_order = old[at : at + len(split.outputs)] == split.outputs
            if is_in_order and (parameter(split, "axis") - parameter(m.root, "axis", 1)) % len(m.shape()) == 0:
                value, count = split.operand(), len(split.outputs)
        inputs.append(value)
        at += count
    if tuple(inputs) == old:
        return None
    joined_axis(m.root)
    return _joined(inputs, m, build)


@rule(
    op.Concat(...),
    "float[N,6] x: a = Slice(x, [0], [2], [1])  b = Slice(x, [2], [5], [1])  y = Concat<axis=1>(a, b, x)",
    exact=True,
)
def join_neighbours(m: Match, build: Builder) -> Replacement:
    """A Concat of adjacent parts of one value, in order, is one larger part."""
    runs: list[tuple[Part | None, list[Value]]] = []
    for value in filter(None, m.root.inputs):
        part, last = part_of(value), runs[-1][0] if runs else None
        if part and not (part.is_run and part.positions and part.axis == parameter(m.root, "axis", 1) % len(m.shape())):
            part = None
        if part and last and part.source is last.source and part.positions[0] == last.positions[-1] + 1:
            runs[-1][1].append(value)
            runs[-1] = last._replace(positions=range(last.positions[0], part.positions[-1] + 1)), runs[-1][1]
        else:
            runs.append((part, [value]))
    inputs: list[Value] = []
    for part, values in runs:
        is_freed = all(len(value.uses) == 1 and value.producer and value.producer.op != "Split" for value in values)
        inputs += [part.written(build)] if part and len(values) > 1 and (part.is_whole or is_freed) else values
    return _joined(inputs, m, build) if len(inputs) < len(m.root.inputs) else None


def _joined(inputs: Sequence[Value | None], m: Match, build: Builder) -> Value | None:
    return inputs[0] if len(inputs) == 1 else build.like(m.root, *inputs)
