"""A layer moves toward the inputs, through whatever it commutes with, distributes over or merges with.

One step alone often gains nothing: splitting a Conv over a Concat pays only if its parts then move further. So each law
builds the cheapest way to apply the layer further up, and the estimated work of the whole rewrite decides.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from untranspose.analysis.layers import Layer, plain_layer, private_producer
from untranspose.analysis.weights import computed, rounded
from untranspose.choose.cost import bytes_of, time_of, work, work_of
from untranspose.choose.growth import constant_bytes
from untranspose.ir import Node, Tensor, Value
from untranspose.ir.tensor import Array
from untranspose.ops.traits import LAYERS, RESIZES, VIEWS
from untranspose.passes import resizes
from untranspose.passes.propagation import Place, places_before, rebuilt, spans_of
from untranspose.passes.restructure.linear.maps import applied, composed, of_channels
from untranspose.rewrite import Builder, DeclinedError, Match, Replacement, const, op, require, rule
from untranspose.rewrite.guards import require_free_order
from untranspose.rewrite.work import built_for, require_less_work

_FURTHEST = 8  # steps in one rewrite
_SPARE_WEIGHTS = 256  # by which two layers may grow as they merge


class _Form(NamedTuple):
    """One way to compute a layer's result, and the nodes before the layer that it makes needless."""

    result: Value
    spared: tuple[Node, ...] = ()


@dataclass(frozen=True)
class _Site:
    """The layer has arrived at `node`, and is to be applied to its result."""

    node: Node
    build: Builder
    may_upsample: bool  # whether a Conv may take in a Resize, and so become a ConvTranspose
    depth: int = 0

    def pushed(self, f: Layer, x: Value) -> _Form | None:
        """`f` of an input of this node, by the law for the operator that computes it."""
        producer = private_producer(x, self.node)
        if producer is None or producer.op not in _LAWS or self.depth == _FURTHEST or x.shape is None:
            return None
        try:
            form = _LAWS[producer.op](f, replace(self, node=producer, depth=self.depth + 1))
        except DeclinedError:
            return None
        return form and _Form(form.result, (producer, *form.spared))

    def cheapest(self, f: Layer, x: Value) -> _Form:
        pushed = self.pushed(f, x)  # first, while nothing new reads x
        return min(filter(None, (_Form(applied(f, x, self.build)), pushed)), key=self.time)

    def time(self, form: _Form) -> float:
        sizes, target = self.build.sizes, self.build.target
        spared = sum(work(node, sizes, target).time for node in form.spared)
        return work_of(built_for(self.build, form.result), sizes, target).time - spared


def _merge(f: Layer, at: _Site) -> _Form | None:
    """Two layers in a row are one."""
    first = plain_layer(at.node.output)
    both = first and composed(first, f)
    if not first or not both or both.weights.size > f.weights.size + first.weights.size + _SPARE_WEIGHTS:
        return None
    form = replace(at, node=first.nodes[0]).cheapest(both, first.source)
    return _Form(form.result, (*first.nodes[:-1], *form.spared))


def _commute(f: Layer, at: _Site) -> _Form | None:
    """Move a 1×1 layer past a view or Resize that keeps the channels. A bias may too: Resize's weights sum to 1."""
    node, x, place = at.node, at.node.operand(), Place(f.axis, f.inputs)
    if f.window:
        return _Form(_at_low_resolution(f, node, at.build)) if at.may_upsample and node.op in RESIZES else None
    require(node.op != "Transpose" or f.outputs <= f.inputs, "the Transpose would move more")
    source = places_before(node, place, at.build).get(0)
    if source is None or not source.is_whole_axis(x):
        return None
    form = (at.cheapest if node.op in RESIZES else at.pushed)(replace(f, axis=source.axis), x)
    return form and form._replace(result=rebuilt(node, [form.result, *node.inputs[1:]], place, f.outputs, at.build))


def _at_low_resolution(f: Layer, resize: Node, build: Builder) -> Value:
    """A Conv of repeated pixels is a ConvTranspose, in whose kernel the taps that meet one pixel are summed."""
    repeats, window, count = resizes.repeats_of(resize), f.window, len(f.kernel)
    if repeats is None or window is None or repeats[:2] != (1, 1) or count > 2:
        raise DeclinedError("the Resize does more than repeat an image's pixels")
    require({*window.strides, *window.dilations, f.group} == {1}, "the Conv has strides, dilations or groups")
    pads = [size - 1 - pad for size, pad in zip(f.kernel * 2, window.pads, strict=True)]
    require(all(pads[at] >= window.pads[at + count] for at in range(count)), "the Conv enlarges the image")
    sides = tuple(range(2, 2 + count))
    taps = computed((f.inputs, f.outputs, *f.kernel), lambda w: np.flip(w, sides).swapaxes(0, 1), f.weights)
    weights = _summed_taps(taps, repeats[2:], build)
    kernel, bias = (weights.shape or ())[2:], [rounded(f.bias)] if f.bias else []
    return build.ConvTranspose(resize.operand(), weights, *bias, kernel_shape=kernel, strides=repeats[2:], pads=pads)


def _summed_taps(taps: Tensor, box: tuple[int, ...], build: Builder) -> Value:
    """The sums over every box that overlaps the kernel. If the file has no room, runtimes compute them at load."""

    def summed(kernels: Array) -> Array:
        padded = np.pad(kernels, [(0, 0), (0, 0), *((size - 1, size - 1) for size in box)])
        boxes = np.lib.stride_tricks.sliding_window_view(padded, (1, 1, *box))
        return np.asarray(boxes.sum(tuple(range(kernels.ndim, boxes.ndim))))

    shape = (*taps.shape[:2], *(size + more - 1 for size, more in zip(taps.shape[2:], box, strict=True)))
    sums = rounded(computed(shape, summed, taps))
    if build.room.has(sums.nbytes + constant_bytes(build.made), build.made):
        return build.constant(sums)
    scaled = rounded(computed(taps.shape, lambda w: w * math.prod(box), taps))
    return build.AveragePool(scaled, kernel_shape=box, pads=[size - 1 for size in box * 2], count_include_pad=1)


def _over_concat(f: Layer, at: _Site) -> _Form | None:
    """A layer on joined channels is a sum of layers on the parts. The parts that gain nothing by that stay joined."""
    build, spans = at.build, spans_of(at.node, f.axis)
    if spans is None or f.group != 1:
        return None
    terms: list[_Form] = []
    rest: list[tuple[Value, range]] = []
    for part, span in zip(filter(None, at.node.inputs), spans, strict=True):
        share = of_channels(f, span)
        if form := at.pushed(share, part):
            added = 3 * bytes_of(form.result, build.sizes) - 2 * bytes_of(part, build.sizes)
            whole = _Form(applied(share, part, build))
            if at.time(form) + time_of(build.target, bytes=added, nodes=1) < at.time(whole):
                terms.append(form)
                continue
        rest.append((part, span))
    if not terms:
        return None
    if rest:
        joined = build.like(at.node, *(part for part, _ in rest)) if len(rest) > 1 else rest[0][0]
        terms.append(_Form(applied(of_channels(f, [each for _, span in rest for each in span]), joined, build)))
    return _Form(reduce(build.Add, (term.result for term in terms)), sum((term.spared for term in terms), ()))


_LAWS: dict[str, Callable[[Layer, _Site], _Form | None]] = {
    **dict.fromkeys(LAYERS | {"Add"}, _merge),
    **dict.fromkeys(VIEWS | RESIZES, _commute),
    "Concat": _over_concat,
}

_DOUBLED = "Resize(x, , [1.0, 1.0, 2.0, 2.0])"


def _pushed(m: Match, build: Builder, may_upsample: bool) -> Value | None:
    f = plain_layer(m.root.output)
    if f is None:
        return None
    require_free_order(m.root)
    form = _Site(m.root, build, may_upsample).pushed(f, m["x"])
    if form is None or may_upsample != any(node.op == "ConvTranspose" for node in built_for(build, form.result)):
        return None
    return require_less_work(build, (m.root, *form.spared), form.result)


@rule(
    op(LAYERS)(op(_LAWS)(...).named("x"), const("w"), ...),
    f"float[N,32,5,6] x, weight[4,32,3,3] w, weight[4] b: r = {_DOUBLED}  y = Conv<pads=[1,1,1,1]>(r, w, b)",
    is_on=False,
    caveat="wrote a ConvTranspose, which has no int8 kernel in onnxruntime and may compute its weights at load",
)
def upsample_by_conv_transpose(m: Match, build: Builder) -> Replacement:
    """Nearest upsampling and the Conv after it are one ConvTranspose, also with a Concat between them."""
    return _pushed(m, build, may_upsample=True)


@rule(
    op(LAYERS)(op(_LAWS)(...).named("x"), const("w"), ...),
    "float[N,9,4] x, weight[4,16] u, weight[16] b, weight[16,5] w: p = MatMul(x, u)  a = Add(p, b)  y = MatMul(a, w)",
    "float[N,2,6,7] x, weight[8,2,3,3] u, weight[8] b, weight[4,8,1,1] w: c = Conv<pads=[1,0,1,2]>(x, u, b)"
    "  y = Conv(c, w)",
    'float[N,8,5,6] x, weight[4,8,1,1] w, weight[4] b: r = Resize<mode="linear">(x, , [1.0, 1.0, 2.0, 2.5])'
    "  y = Conv(r, w, b)",
    f"float[N,48,20,24] x, float[N,3,40,48] z, weight[8,51,1,1] w, weight[8] b: r = {_DOUBLED}"
    "  c = Concat<axis=1>(r, z)  y = Conv(c, w, b)",
    "float[N,30,4] x, weight[4,16] u, weight[3,16,1,1] w: p = MatMul(x, u)  t = Transpose<perm=[0,2,1]>(p)"
    "  r = Reshape(t, [0, 16, 5, 6])  y = Conv(r, w)",
)
def push_linear_map(m: Match, build: Builder) -> Replacement:
    """A Conv or MatMul merges with the one before it, runs ahead of a Resize, and splits over a Concat to do so."""
    return _pushed(m, build, may_upsample=False)
