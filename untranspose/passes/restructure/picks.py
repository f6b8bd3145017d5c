"""Compute only what is read: a Slice or Gather moves up through all that treats its axis independently.

A classifier reads the first token of its last layer, and a decoder the last. That layer then runs on one token.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from untranspose.ir import Node, Value
from untranspose.ir.sizes import Size, exact_div, lowest, nominal, product
from untranspose.layout.solver.costs import SAFE_RANK
from untranspose.ops.traits import COPIES, DEQUANTIZERS, LAYERS, QUANTIZERS, RESHAPES
from untranspose.passes.canonicalize.algebra.parts import Window, sliced
from untranspose.passes.propagation import Place, places_before, rebuilt, with_length
from untranspose.rewrite import Builder, Match, Replacement, const, op, parameter, require, rule
from untranspose.rewrite.work import require_less_work

_MOST_NODES = 2000  # that one pick moves through at a time


class _Pick(NamedTuple):
    """Takes `kept` positions along an axis, and keeps the rank."""

    kept: Size
    take: Callable[[Value, int], Value]


@rule(
    op.Gather("x", const("indices")),
    """float[N,T,256] x, weight[256,256] w, weight[256] g: m = MatMul(x, w)  r = Add(m, x)
    n = LayerNormalization(r, g)  y = Gather<axis=1>(n, 0)""",
    """float[2,T,256] x, weight[256,256] w: f = Reshape(x, [-1, 256])  m = Gemm(f, w)  r = Reshape(m, [2, -1, 256])
    y = Gather<axis=1>(r, [-1])""",
)
def gather_first(m: Match, build: Builder) -> Replacement:
    """A Gather at constant positions moves toward the inputs, so that only those positions are computed."""
    shape, indices = m.shape("x"), m.tensor("indices")
    require(len(indices.shape) <= 1 and indices.size and shape, "its indices are no short list")
    axis, listed = parameter(m.root, "axis") % len(shape), np.atleast_1d(indices.numpy())
    pick = _Pick(indices.size, lambda value, at: build.Gather(value, listed, axis=at))
    narrow = _moved_up(m["x"], axis, pick, build)
    return narrow if indices.shape else build.Squeeze(narrow, axes=[axis])


@rule(
    op.Slice("x", ...),
    """float[N,16,40,40] x, weight[32,16,1,1] w: c = Conv(x, w)  r = Relu(c)
    y = Slice(r, [4, 1], [20, 40], [2, 3], [1, 2])""",
)
def slice_first(m: Match, build: Builder) -> Replacement:
    """A Slice moves toward the inputs, one axis at a time, so that only what it keeps is computed."""
    shape, starts, ends = m.shape("x"), parameter(m.root, "starts"), parameter(m.root, "ends")
    axes = parameter(m.root, "axes") or range(len(starts))
    steps = parameter(m.root, "steps") or (1,) * len(starts)
    require(len(shape) == len(m.shape()) and min(steps, default=0) > 0, "it goes backwards")
    windows = {axis % len(shape): Window(*window) for axis, *window in zip(axes, starts, ends, steps, strict=True)}
    axis = min(windows, key=lambda at: nominal(m.shape()[at], build.sizes) / nominal(shape[at] or 1, build.sizes))
    window = windows.pop(axis)
    pick = _Pick(m.shape()[axis], lambda value, at: sliced(value, {at: window}, build))
    narrow = _moved_up(m["x"], axis, pick, build)
    return sliced(narrow, windows, build) if windows else narrow


def _moved_up(value: Value, axis: int, pick: _Pick, build: Builder) -> Value:
    """The pick of `value`, computed from picks of earlier values. Declines unless that is less work."""
    start = Place(axis - len(shape := value.shape or ()), shape[axis])
    require(len(value.uses) == 1 and value.producer and start.length not in (0, 1), "all of its input is needed")
    require(lowest(pick.kept) >= min(lowest(start.length), 1), "it may leave nothing, which not every operator takes")
    region = dict(_region(value, start, build))
    require(any(node.op not in COPIES for node in region), "no work leads up to it")
    made: dict[tuple[Value, Place], Value] = {}
    for node, (place, places) in reversed(region.items()):
        inputs = list(node.inputs)
        for at, where in places.items():
            key = node.operand(at), where
            inputs[at] = made[key] = made.get(key) or _taken(*key, pick, build)
        made[node.output, place] = rebuilt(node, inputs, place, pick.kept, build)
    require_less_work(build, [*region, *value.readers], made[value, start])
    return made[value, start]


def _region(value: Value, start: Place, build: Builder) -> Iterator[tuple[Node, tuple[Place, dict[int, Place]]]]:
    """The nodes of which only the picked part is needed, readers first, with the axis in each operand."""
    wanted: dict[Value, list[Place]] = {}
    ready = [(value, start)]
    for result, place in ready:
        node = result.producer
        if node is None or node.graph is not value.graph or len(ready) > _MOST_NODES:
            continue
        if not (places := places_before(node, place, build)) or _must_stay(node, places):
            continue
        yield node, (place, places)
        for at, where in places.items():
            wishes = wanted.setdefault(operand := node.operand(at), [])
            wishes.append(where)
            if len(wishes) == len(operand.uses) and len(set(wishes)) == 1:
                ready.append((operand, where))


def _must_stay(node: Node, places: dict[int, Place]) -> bool:
    if node.op in RESHAPES:
        return product(node.output.shape or ()) != product(node.operand().shape or ())
    if node.op in LAYERS and 1 in places and node.operand(1).tensor and len(node.operand(1).uses) > 1:
        return True  # a slice of shared weights would make the file grow, or be computed at every load
    # Runtimes fuse quantizers and dequantizers with their neighbours, so nothing may come between them.
    producers = (node.operand(at).producer for at in places)
    return node.op in QUANTIZERS or any(each and each.op in DEQUANTIZERS for each in producers)


def _taken(value: Value, place: Place, pick: _Pick, build: Builder) -> Value:
    shape = value.shape or ()
    axis = place.axis + len(shape)
    if place.is_whole_axis(value):
        return pick.take(value, axis)
    outer = exact_div(shape[axis], place.inner * place.length)
    assert outer is not None
    ahead, behind = (*shape[:axis], outer), (place.inner, *shape[axis + 1 :])
    if len(ahead) + 1 + len(behind) > SAFE_RANK:
        ahead, behind = (product(ahead),), (product(behind),)
    split = build.reshape(value, (*ahead, place.length, *behind))
    return build.reshape(pick.take(split, len(ahead)), with_length(shape, place, pick.kept))
