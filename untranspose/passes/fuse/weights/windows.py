"""Rules by which padding and dilation become attributes of a Conv or a pool."""

from __future__ import annotations

from collections.abc import Collection

from untranspose import quirks
from untranspose.analysis import range_of
from untranspose.ir import Node, Value
from untranspose.ir.sizes import may_be_zero
from untranspose.ops.traits import DEQUANTIZERS, VIEWS
from untranspose.passes.padding import fill_of, is_padded, kernel_of, pads_of
from untranspose.passes.propagation import Place, place_after
from untranspose.rewrite import (
    Builder,
    DeclinedError,
    Match,
    Pattern,
    Replacement,
    op,
    parameter,
    require,
    rule,
    shape_of,
)

_NO_PADS = (0, 0)
_PAD = op.Pad("x", ...).shared().named("pad")
_SWAP = (1, 0, 2, 3)  # of the batch and the channels


def _behind(views: Collection[str], inner: Pattern, most: int) -> Pattern:
    """`inner` behind up to `most` of these operators."""
    return inner | op(views)(_behind(views, inner, most - 1), ...) if most else inner


_CONV_OF_BLOCKS = op.Conv(_behind(["Transpose"], op.SpaceToDepth("x").named("split"), 3), ...).named("conv")


@rule(
    op("Conv", "AveragePool", "MaxPool")(_behind(VIEWS, _PAD, 3), ...),
    "float[N,3,5,6] x, weight[2,3,3,3] w: p = Pad(x, [0,0,0,1,0,0,2,1])  y = Conv<pads=[1,0,0,1], strides=[2,1]>(p, w)",
    "float[N,H,3] x, weight[2,3,3] w: p = Pad(x, [0,2,0,0,0,0])  t = Transpose<perm=[0,2,1]>(p)  y = Conv(t, w)",
    "float[N,9] x, weight[2,1,1,3] w: p = Pad(x, [0,1,0,1])  r = Reshape(p, [0,1,1,11])  y = Conv(r, w)",
    "float[N,3,5] x: p = Pad(x, [0,0,1,0,0,1])  y = AveragePool<kernel_shape=[3]>(p)",
    "float[N,3,5] x: r = Relu(x)  p = Pad(r, [0,0,1,0,0,1])  y = MaxPool<kernel_shape=[3]>(p)",
)
def pad_into_window(m: Match, build: Builder) -> Replacement:
    """A Pad becomes the padding of the Conv or the pool that reads it."""
    window, pad, x = m.root, m.node("pad"), m["x"]
    require(parameter(pad, "mode") == "constant", "it pads with the input's own elements")
    require(not quirks.pads_itself(window) and len(window.outputs) == 1, "the window pads by itself or gives indices")
    require(x.producer is None or x.producer.op not in DEQUANTIZERS, "it would join a quantized unit")
    image, given = _without_padding(window.operand(), pad, build)
    added, kernel = [pair[end] for end in (0, 1) for pair in given[2:]], kernel_of(window)
    require(given[:2] == [_NO_PADS] * 2 and min(added) >= 0, "it crops, or pads no side of an image")
    pads = [old + new for old, new in zip(parameter(window, "pads", [0] * len(added)), added, strict=True)]
    dilations = parameter(window, "dilations", [1] * len(kernel))
    for axis, side in enumerate(shape_of(image)[2:]):
        fits_in_padding = pads[axis] + pads[axis + len(kernel)] > (kernel[axis] - 1) * dilations[axis]
        has_answer = fits_in_padding or window.op != "Conv"  # quirk pool-large-kernel
        require(not has_answer or not may_be_zero(side), "runtimes may refuse an empty image")
    if window.op != "Conv":
        require(all(size < taps for size, taps in zip(pads, kernel * 2, strict=True)), "a window would be all padding")
        require(max(dilations) == 1, "a window might meet padding alone")
        require(not parameter(window, "ceil_mode", 0), "its last window depends on where the padding starts")
    if is_average := window.op == "AveragePool":
        require(build.opset >= 7, "padding counts only from opset 7")
        require(parameter(window, "count_include_pad", 0) or not is_padded(window), "its own padding does not count")
    is_neutral = fill_of(pad) <= range_of(x).low if window.op == "MaxPool" else fill_of(pad) == 0
    require(is_neutral, "the padding would change the result")
    counts = 1 if is_average else None
    return build.like(window, image, *window.inputs[1:], pads=pads, auto_pad=None, count_include_pad=counts)


@rule(
    op.DepthToSpace(_behind(["Transpose"], _CONV_OF_BLOCKS, 3)),
    "float[2,N,6,8] x, weight[3,2,3,2] w: s = SpaceToDepth<blocksize=2>(x)  t = Transpose<perm=[1,0,2,3]>(s)"
    "  c = Conv<pads=[1,0,1,1]>(t, w)  u = Transpose<perm=[1,0,2,3]>(c)  y = DepthToSpace<blocksize=2>(u)",
)
def space_to_batch_as_dilation(m: Match, build: Builder) -> Replacement:
    """A Conv between a space-to-batch and a batch-to-space is a dilated Conv."""
    conv, block = m.node("conv"), parameter(m.root, "blocksize")
    perms = _perm_between(m["split"], conv.operand()), _perm_between(conv.output, m.root.operand())
    require(perms == (_SWAP, _SWAP), "the blocks do not go into the batch")
    require(parameter(m.node("split"), "blocksize") == block, "the blocks differ")
    require(len({parameter(node, "mode", "DCR") for node in (m.root, m.node("split"))}) == 1, "the orders differ")
    require(max(parameter(conv, "strides", (1,))) == 1 and not quirks.pads_itself(conv), "it strides or pads by itself")
    pads, dilations = (
        [block * size for size in parameter(conv, name, absent)]
        for name, absent in (("pads", (0, 0, 0, 0)), ("dilations", (1, 1)))
    )
    image = build.Transpose(m["x"], perm=_SWAP)
    result = build.like(conv, image, *conv.inputs[1:], pads=pads, dilations=dilations, auto_pad=None)
    return build.Transpose(result, perm=_SWAP)


def _without_padding(value: Value, pad: Node, build: Builder) -> tuple[Value, list[tuple[int, int]]]:
    """For a view of a Pad's result: that view of its input, and the padding that each axis then needs."""
    view = value.producer
    if view is pad or view is None:
        return pad.operand(), pads_of(pad, len(shape_of(pad.operand())))
    source, pads = _without_padding(view.operand(), pad, build)
    shape, moved = list(shape_of(value)), [_NO_PADS] * len(shape_of(value))
    for axis, (size, added) in enumerate(zip(shape_of(view.operand()), pads, strict=True), -len(pads)):
        if added != _NO_PADS:
            place = place_after(view, Place(axis, size), build)
            if place is None or not place.is_whole_axis(value) or size == 1:
                raise DeclinedError("a Reshape merges, splits or may drop a padded axis")
            shape[place.axis], moved[place.axis] = shape_of(source)[axis], added
    return build.like(view, source) if view.op == "Transpose" else build.reshape(source, shape), moved


def _perm_between(source: Value, result: Value) -> tuple[int, ...]:
    """The combined permutation of the Transposes between two images."""
    perm = axes = tuple(range(len(_SWAP)))
    while result is not source and result.producer is not None:
        step = parameter(result.producer, "perm") or axes[::-1]
        perm, result = tuple(step[axis] for axis in perm), result.producer.operand()
    return perm
