"""Compute only what is read: a Slice or Gather moves up through all that treats its axis independently.

A classifier reads the first token of its last layer, and a decoder the last. That layer then runs on one token.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from untranspose.ir import Model, Node, Value
from untranspose.ir.sizes import Shape, Size, exact_div, lowest, nominal, product
from untranspose.layout.independence import aligned_axes
from untranspose.layout.memory.codes import SizeCodes
from untranspose.layout.solver.costs import SAFE_RANK
from untranspose.ops.traits import COPIES, DEQUANTIZERS, LAYERS, QUANTIZERS, RESHAPES
from untranspose.rewrite import Builder, Match, Replacement, const, op, parameter, require, rule
from untranspose.rewrite.work import require_less_work

_MOST_NODES = 2000  # that one pick moves through at a time


class _Place(NamedTuple):
    """Where the picked axis lies in a value. If a Reshape merged it with others, those ahead have the size `outer`."""

    axis: int
    outer: Size = 1


@dataclass(frozen=True)
class _Pick:
    """Takes `kept` of the `length` positions along an axis, and keeps the rank."""

    length: Size
    kept: Size
    take: Callable[[Value, int], Value]

    def place_in(self, shape: Shape, ahead: Size) -> _Place | None:
        """The place that has `ahead` elements' worth of axes before it."""
        for axis, size in enumerate(shape):
            outer = exact_div(ahead, product(shape[:axis]))
            if outer is not None and exact_div(size, outer * self.length) is not None:
                return _Place(axis, outer)
        return None

    def narrowed(self, shape: Shape, place: _Place) -> Shape:
        others = exact_div(shape[place.axis], self.length)
        assert others is not None
        return (*shape[: place.axis], others * self.kept, *shape[place.axis + 1 :])


@rule(
    op.Gather("x", const("indices")),
    """float[N,T,256] x, weight[256,256] w, weight[256] g: m = MatMul(x, w)  r = Add(m, x)
    n = LayerNormalization(r, g)  y = Gather<axis=1>(n, 0)""",
    """float[2,T,256] x, weight[256,256] w: f = Reshape(x, [-1, 256])  m = Gemm(f, w)  r = Reshape(m, [2, -1, 256])
    y = Gather<axis=1>(r, [-1])""",
)
def gather_first(m: Match, build: Builder) -> Replacement:
    """A Gather at constant positions moves ahead of the work on the other positions."""
    shape, indices = m.shape("x"), m.tensor("indices")
    require(len(indices.shape) <= 1 and indices.size and shape, "its indices are no short list")
    axis, listed = parameter(m.root, "axis") % len(shape), np.atleast_1d(indices.numpy())
    pick = _Pick(shape[axis], indices.size, lambda value, at: build.Gather(value, listed, axis=at))
    narrow = _moved_up(m["x"], axis, pick, build)
    return narrow if indices.shape else build.Squeeze(narrow, axes=[axis])


@rule(
    op.Slice("x", ...),
    """float[N,16,40,40] x, weight[32,16,1,1] w: c = Conv(x, w)  r = Relu(c)
    y = Slice(r, [4, 1], [20, 40], [2, 3], [1, 2])""",
)
def slice_first(m: Match, build: Builder) -> Replacement:
    """A Slice moves ahead of the work on what it leaves out, one axis at a time."""
    shape, starts, ends = m.shape("x"), parameter(m.root, "starts"), parameter(m.root, "ends")
    axes = parameter(m.root, "axes") or range(len(starts))
    steps = parameter(m.root, "steps") or (1,) * len(starts)
    require(len(shape) == len(m.shape()) and min(steps, default=0) > 0, "it goes backwards")
    windows = {axis % len(shape): window for axis, *window in zip(axes, starts, ends, steps, strict=True)}

    def sliced(value: Value, chosen: dict[int, list[int]]) -> Value:
        starts, ends, steps = zip(*chosen.values(), strict=True)
        return build.Slice(value, starts=starts, ends=ends, axes=list(chosen), steps=steps if max(steps) > 1 else None)

    axis = min(windows, key=lambda at: nominal(m.shape()[at], build.sizes) / nominal(shape[at] or 1, build.sizes))
    window = windows.pop(axis)
    pick = _Pick(shape[axis], m.shape()[axis], lambda value, at: sliced(value, {at: window}))
    narrow = _moved_up(m["x"], axis, pick, build)
    return sliced(narrow, windows) if windows else narrow


def _moved_up(value: Value, axis: int, pick: _Pick, build: Builder) -> Value:
    """The pick of `value`, computed from picks of earlier values. Declines unless that is less work."""
    require(len(value.uses) == 1 and value.producer and pick.length not in (0, 1), "all of its input is needed")
    require(lowest(pick.kept) >= min(lowest(pick.length), 1), "it may leave nothing, which not every operator takes")
    region = dict(_region(value, _Place(axis), pick, build))
    require(any(node.op not in COPIES for node in region), "no work leads up to it")
    made: dict[tuple[Value, _Place], Value] = {}
    for node, (place, places) in reversed(region.items()):
        inputs = list(node.inputs)
        for at, where in places.items():
            key = node.operand(at), where
            inputs[at] = made[key] = made.get(key) or _taken(*key, pick, build)
        if node.op in RESHAPES:
            made[node.output, place] = build.reshape(made[key], pick.narrowed(node.output.shape or (), place))
        else:
            made[node.output, place] = build.like(node, *inputs)
    require_less_work(build, [*region, *value.readers], narrow := made[value, _Place(axis)])
    return narrow


def _region(
    value: Value, place: _Place, pick: _Pick, build: Builder
) -> Iterator[tuple[Node, tuple[_Place, dict[int, _Place]]]]:
    """The nodes of whose results only the picked part is read, readers first, with the place in each operand."""
    wanted: dict[Value, list[_Place]] = {}
    ready = [(value, place)]
    for result, place in ready:
        node = result.producer
        if node is None or node.graph is not value.graph:
            continue
        if len(ready) > _MOST_NODES or (places := _places_before(node, place, pick, build)) is None:
            continue
        yield node, (place, places)
        for at, where in places.items():
            wishes = wanted.setdefault(operand := node.operand(at), [])
            wishes.append(where)
            if len(wishes) == len(operand.uses) and len(set(wishes)) == 1:
                ready.append((operand, where))


def _places_before(node: Node, place: _Place, pick: _Pick, build: Builder) -> dict[int, _Place] | None:
    shape, source = node.output.shape, node.input(0)
    if shape is None or source is None or source.shape is None or node.op in QUANTIZERS:
        return None
    if node.op in RESHAPES:
        found = pick.place_in(source.shape, product(shape[: place.axis]) * place.outer)
        return {0: found} if found and product(shape) == product(source.shape) else None
    aligned = aligned_axes(node, place.axis, build.once(_codes))
    if aligned is None or any(_is_dequantized(node.operand(at)) for at in aligned):
        return None
    if node.op in LAYERS and 1 in aligned and node.operand(1).tensor and len(node.operand(1).uses) > 1:
        return None  # the file has no room for a part of shared weights, which would then be computed at load
    return {at: _Place(axis, place.outer) for at, axis in aligned.items()}


def _is_dequantized(value: Value) -> bool:
    """Runtimes fuse a DequantizeLinear with its reader, so nothing may come between them."""
    return value.producer is not None and value.producer.op in DEQUANTIZERS


def _is_whole_axis(value: Value, place: _Place, pick: _Pick) -> bool:
    return (value.shape or ())[place.axis] == pick.length


def _taken(value: Value, place: _Place, pick: _Pick, build: Builder) -> Value:
    if _is_whole_axis(value, place, pick):
        return pick.take(value, place.axis)
    shape, axis = value.shape or (), place.axis
    inner = exact_div(shape[axis], place.outer * pick.length)
    assert inner is not None
    ahead, behind = (*shape[:axis], place.outer), (inner, *shape[axis + 1 :])
    if len(ahead) + 1 + len(behind) > SAFE_RANK:
        ahead, behind = (product(ahead),), (product(behind),)
    split = build.reshape(value, (*ahead, pick.length, *behind))
    return build.reshape(pick.take(split, len(ahead)), pick.narrowed(shape, place))


def _codes(model: Model) -> SizeCodes:
    return SizeCodes({}, lambda size: True)
