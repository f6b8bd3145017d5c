"""Rules by which padding and dilation become attributes of a Conv or a pool."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from untranspose import quirks
from untranspose.ir import Node, Value
from untranspose.ir.sizes import may_be_zero
from untranspose.passes.fuse.weights.padding import fill_of, is_padded, kernel_of, pads_of
from untranspose.rewrite import (
    Builder,
    DeclinedError,
    Match,
    Pattern,
    Replacement,
    either,
    op,
    parameter,
    require,
    rule,
)

_PAD = op.Pad("x", ...).shared().named("pad")
_SWAP = (1, 0, 2, 3)  # of the batch and the channels


def _transposed(inner: Pattern, most: int) -> Pattern:
    """`inner` behind one Transpose or more."""
    return op.Transpose(inner if most == 1 else either(inner, _transposed(inner, most - 1)))


@rule(
    op("Conv", "AveragePool", "MaxPool")(_PAD | _transposed(_PAD, 2), ...),
    "float[N,3,H,W] x, weight[2,3,3,3] w: p = Pad(x, [0,0,0,1,0,0,2,1])  y = Conv<pads=[1,0,0,1], strides=[2,1]>(p, w)",
    "float[N,H,3] x, weight[2,3,3] w: p = Pad(x, [0,2,0,0,0,0])  t = Transpose<perm=[0,2,1]>(p)  y = Conv(t, w)",
    "float[N,3,H] x: p = Pad(x, [0,0,1,0,0,1])  y = AveragePool<kernel_shape=[3]>(p)",
    "float[N,3,H] x: r = Relu(x)  p = Pad(r, [0,0,1,0,0,1])  y = MaxPool<kernel_shape=[3]>(p)",
)
def pad_into_window(m: Match, build: Builder) -> Replacement:
    """A Pad becomes the padding of the Conv or the pool that reads it."""
    window, pad, x = m.root, m.node("pad"), m["x"]
    require(parameter(pad, "mode") == "constant", "it pads with the input's own elements")
    require(not quirks.pads_itself(window) and len(window.outputs) == 1, "the window pads by itself or gives indices")
    require(x.producer is None or "Dequantize" not in x.producer.op, "it would join a quantized unit")
    perm = _perm_between(pad.output, window.operand())
    given, kernel = pads_of(pad, len(perm)), kernel_of(window)
    added = [given[axis][end] for end in (0, 1) for axis in perm[2:]]
    require(given[perm[0]] == given[perm[1]] == (0, 0) and min(added) >= 0, "it crops, or pads no side of an image")
    pads = [old + new for old, new in zip(parameter(window, "pads", [0] * len(added)), added, strict=True)]
    for place, axis in enumerate(perm[2:]):
        fits_in_padding = pads[place] + pads[place + len(kernel)] >= kernel[place]
        require(not fits_in_padding or not may_be_zero(m.shape("x")[axis]), "runtimes refuse an empty image")
    changes: dict[str, Any] = {"pads": pads, "auto_pad": None}
    if window.op != "Conv":
        require(all(size < kernel[at % len(kernel)] for at, size in enumerate(pads)), "a window would be all padding")
        require(not parameter(window, "ceil_mode", 0), "its last window depends on where the padding starts")
        require(max(parameter(window, "dilations", (1,))) == 1, "a window might meet padding alone")
    if window.op == "AveragePool":
        require(parameter(window, "count_include_pad", 0) or not is_padded(window), "its own padding does not count")
        changes["count_include_pad"] = 1
    is_neutral = fill_of(pad) <= _lower_bound(x) if window.op == "MaxPool" else fill_of(pad) == 0
    require(is_neutral, "the padding would change the result")
    image = x if perm == tuple(sorted(perm)) else build.Transpose(x, perm=perm)
    return build.like(window, image, *window.inputs[1:], **changes)


@rule(
    op.DepthToSpace(_transposed(op.Conv(_transposed(op.SpaceToDepth("x").named("split"), 3), ...).named("conv"), 3)),
    "float[2,N,6,8] x, weight[3,2,3,2] w: s = SpaceToDepth<blocksize=2>(x)  t = Transpose<perm=[1,0,2,3]>(s)"
    "  c = Conv<pads=[1,0,1,1]>(t, w)  u = Transpose<perm=[1,0,2,3]>(c)  y = DepthToSpace<blocksize=2>(u)",
)
def space_to_batch_as_dilation(m: Match, build: Builder) -> Replacement:
    """A Conv between a move of space into the batch and the move back is a dilated one."""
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


def _perm_between(source: Value, result: Value) -> tuple[int, ...]:
    """What the Transposes that lead from `source` to `result` come to."""
    if source.shape is None:
        raise DeclinedError(f"the rank of {source.name!r} is unknown")
    perm = axes = tuple(range(len(source.shape)))
    while result is not source and result.producer is not None:
        step = parameter(result.producer, "perm") or axes[::-1]
        perm, result = tuple(step[axis] for axis in perm), result.producer.operand()
    return perm


def _lower_bound(value: Value) -> float:
    """A number that no element lies below."""
    node: Node | None = value.producer
    while node is not None and node.op in ("Transpose", "MaxPool"):
        node = node.operand().producer
    if node is not None and node.op == "Clip":
        return float(min(np.min(parameter(node, "min", -math.inf)), np.min(parameter(node, "max", math.inf))))
    return 0.0 if node is not None and node.op in ("Abs", "HardSigmoid", "Relu", "Sigmoid") else -math.inf
