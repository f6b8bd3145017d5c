"""Rules for convolutions, pools, products, reductions, normalizations and recurrent layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import TypeVar

import numpy as np
from onnx import TensorProto

from untranspose import quirks
from untranspose.ir.graph import Node, Value
from untranspose.ir.sizes import (
    Expr,
    Shape,
    Size,
    at_least,
    broadcast,
    ceil_div,
    floor_div,
    lowest,
    maximum,
    minimum,
    trunc_div,
)
from untranspose.ops.operands import weights_position
from untranspose.ops.traits import (
    FOREIGN_MATMULS,
    GLOBAL_POOLS,
    INTEGER_PRODUCTS,
    MATMULS,
    POOLS,
    QLINEAR_PRODUCTS,
    RECURRENT,
    REDUCTIONS,
    RESIZES,
    SEARCHES,
)
from untranspose.ops.types import INDEX_TYPES
from untranspose.ops.values import COMBINED_BY
from untranspose.shapes.contents import (
    EXACT_DENOMINATORS,
    calculate,
    contents_of,
    elements_of,
    fraction,
    integer_option,
    number,
)
from untranspose.shapes.disputes import undisputed
from untranspose.shapes.narrow import resizes_exactly
from untranspose.shapes.rules import Dims, Inferred, axis_of, broadcast_shapes, changed, expect, rule

Extent = TypeVar("Extent", int, Size)


def windows_of(node: Node, kernel: Sequence[Extent]) -> list[tuple[Extent, int, int, int]]:
    """For each spatial axis: the span of the kernel, the stride, and the padding before and after."""
    count, attributes = len(kernel), node.attributes
    pads = (attributes.get("auto_pad", "NOTSET") in ("NOTSET", "") and attributes.get("pads")) or (0,) * 2 * count
    dilations, strides = attributes.get("dilations") or (1,) * count, attributes.get("strides") or (1,) * count
    expect(len(dilations) == len(strides) == count and len(pads) == 2 * count and min(strides, default=1) > 0)
    shape = node.operand().shape
    expect(shape is None or len(shape) == 2 + count)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return list(zip(spans, strides, pads[:count], pads[count:], strict=True))


def _product_type(node: Node) -> int:
    if node.op in INTEGER_PRODUCTS:
        return TensorProto.INT32
    if node.op in QLINEAR_PRODUCTS:
        return node.operand(7).dtype
    return node.operand(2 if node.op == "com.microsoft::MatMulIntegerToFloat" else 0).dtype


def _weights(node: Node) -> Value:
    return node.operand(weights_position(node.op))


@rule("Conv ConvInteger QLinearConv", microsoft="FusedConv")
def _conv(node: Node) -> Inferred:
    dtype, shape, weights = _product_type(node), node.operand().shape, _weights(node).shape
    if weights is None or len(weights) < 2:
        return Inferred(dtype, shape and (shape[0], *[None] * (len(shape) - 1)))
    if not shape:
        return Inferred(dtype, changed([None] * len(weights), 1, weights[0]))
    # A kernel that does not fit its input is an error, so whatever reads this output sees no empty side.
    return Inferred(dtype, (shape[0], weights[0], *(at_least(side, 1) for side in conv_sides(node))))


def conv_sides(node: Node) -> list[Size]:
    """The spatial sizes of a convolution's output. There are none if a rank is unknown."""
    shape, weights = node.operand().shape, _weights(node).shape
    return [
        ceil_div(side, stride)
        if quirks.pads_itself(node)
        else floor_div(side + (before + after - span + stride), stride)
        for side, (span, stride, before, after) in (
            zip(shape[2:], windows_of(node, weights[2:]), strict=True) if shape and weights else ()
        )
    ]


@rule("ConvTranspose")
def _conv_transpose(node: Node) -> Inferred:
    value, weights = node.operand(), node.operand(1).shape
    if weights is None:
        return Inferred(value.dtype, value.shape and [None] * len(value.shape))
    channels, count = weights[1] * node.attributes.get("group", 1), len(weights) - 2
    if value.shape is None:
        return Inferred(value.dtype, (None, channels, *[None] * count))
    if given := node.attributes.get("output_shape"):
        return Inferred(value.dtype, (value.shape[0], channels, *given[-count:]))
    extras = node.attributes.get("output_padding") or (0,) * count
    sides: list[Size | None] = []
    windows = windows_of(node, weights[2:])
    for side, extra, (span, stride, before, after) in zip(value.shape[2:], extras, windows, strict=True):
        if quirks.pads_itself(node):  # runtimes disagree where that would take negative padding
            sides.append(side * stride if lowest(span) >= stride else None)
        else:
            sides.append(at_least((side - 1) * stride + span + extra - before - after, 1))
    return Inferred(value.dtype, (value.shape[0], channels, *sides))


@rule(POOLS)
def _pool(node: Node) -> list[Inferred]:
    value, kernel = node.operand(), node.attributes["kernel_shape"]
    shape: Dims = [None] * (2 + len(kernel))
    if value.shape is not None:
        windows = zip(value.shape[2:], kernel, windows_of(node, kernel), strict=True)
        sides = [_pooled(node, side, size, *window) for side, size, window in windows]
        shape = undisputed(node, (*value.shape[:2], *sides))
    return [Inferred(value.dtype, shape), Inferred(TensorProto.INT64, shape)]


def _pooled(node: Node, side: Size, kernel: int, span: Size, stride: int, before: int, after: int) -> Size | None:
    if quirks.pads_itself(node):  # quirk pool-same-dilated
        return ceil_div(side, stride) if span == kernel else None
    slack = side + before + after - span
    if node.attributes.get("ceil_mode"):  # no window starts in the padding at the end
        return ceil_div(minimum(slack + stride, side + before), stride)
    # Quirk pool-large-kernel: rounded toward zero.
    return maximum(floor_div(slack, stride) + 1, 1) if lowest(slack) > -stride else trunc_div(slack, stride) + 1


def explicit_pads(node: Node) -> tuple[int, ...] | None:
    """The `pads` with which a pool has the same windows without `ceil_mode` and `auto_pad`, if there are any."""
    kernel, begins, ends = node.attributes["kernel_shape"], [], []
    for side, size, window in zip((node.operand().shape or ())[2:], kernel, windows_of(node, kernel), strict=True):
        (span, stride, before, after), count = window, _pooled(node, side, size, *window)
        if not (isinstance(side, int) and isinstance(span, int) and isinstance(count, int)):
            return None
        overhang = (count - 1) * stride + span - side
        if quirks.pads_itself(node):
            if overhang < -1:  # onnxruntime then skips the start of the input
                return None
            before = max(overhang + (node.attributes["auto_pad"] == "SAME_LOWER"), 0) // 2
            after = max(overhang - before, 0)
        needed = max(after, overhang - before)
        if count < 1 or needed >= size or (needed > after and node.attributes.get("count_include_pad")):
            return None
        begins.append(before)
        ends.append(needed)
    return (*begins, *ends)


@rule(GLOBAL_POOLS, microsoft="QLinearGlobalAveragePool")
def _global_pool(node: Node) -> Inferred:
    value, is_last = node.operand(), node.attributes.get("channels_last")
    kept = (0, len(value.shape or ()) - 1 if is_last else 1)
    return Inferred(value.dtype, value.shape and [dim if axis in kept else 1 for axis, dim in enumerate(value.shape)])


def _multiplied(a: Shape | None, b: Shape | None) -> Dims | None:
    if not a or not b or (batch := broadcast_shapes([a[:-2], b[:-2]])) is None:
        return None
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@rule(MATMULS, microsoft="DynamicQuantizeMatMul MatMulIntegerToFloat")
def _matmul(node: Node) -> Inferred:
    return Inferred(_product_type(node), _multiplied(node.operand().shape, _weights(node).shape))


@rule(microsoft="MatMulNBits")
def _packed_matmul(node: Node) -> Inferred:
    value = node.operand()
    return Inferred(value.dtype, value.shape and changed(value.shape, -1, node.attributes["N"]))


@rule("Gemm", microsoft="FusedGemm FusedMatMul")
def _gemm(node: Node) -> Inferred:
    dtype, shapes = node.operand().dtype, [node.operand(0).shape, node.operand(1).shape]
    if node.attributes.get("transBatchA") or node.attributes.get("transBatchB"):
        return Inferred(dtype)
    a, b = (
        (*shape[:-2], *shape[:-3:-1]) if shape and node.attributes.get(flag) else shape
        for shape, flag in zip(shapes, ("transA", "transB"), strict=True)
    )
    if node.op in FOREIGN_MATMULS or (node.op == "Gemm" and node.graph.model.opset >= 29):  # of any rank since then
        return Inferred(dtype, _multiplied(a, b))
    return Inferred(dtype, (a[0] if a and len(a) == 2 else None, b[1] if b else None))


@rule("Einsum")
def _einsum(node: Node) -> Inferred:
    dtype = node.operand().dtype
    left, arrow, right = "".join(node.attributes["equation"].split()).replace("...", ".").partition("->")
    sizes: dict[str, list[Size]] = defaultdict(list)
    batches: list[Shape] = []
    for letters, value in zip(left.split(","), node.inputs, strict=True):
        if value is None or value.shape is None:
            return Inferred(dtype)
        head, dot, tail = letters.partition(".")
        end = len(value.shape) - len(tail)
        batches.append(value.shape[len(head) : end] if dot else ())
        for letter, dim in zip(head + tail, value.shape[: len(head)] + value.shape[end:], strict=True):
            sizes[letter].append(dim)
    if not arrow:
        right = "." + "".join(sorted(letter for letter, dims in sizes.items() if len(dims) == 1))
    if (batch := broadcast_shapes(batches)) is None or not set(right) <= {".", *sizes}:
        return Inferred(dtype)
    return Inferred(
        dtype, [dim for letter in right for dim in (batch if letter == "." else [reduce(broadcast, sizes[letter])])]
    )


@rule(REDUCTIONS | SEARCHES)
def _reduce(node: Node) -> Inferred:
    value, keeps = node.operand(), quirks.keeps_dims(node)
    is_search = node.op in SEARCHES
    dtype = TensorProto.INT64 if is_search else value.dtype
    axes = (node.attributes.get("axis", 0),) if is_search else integer_option(node, "axes", 1)
    if axes is not None and not axes and node.attributes.get("noop_with_empty_axes"):
        return Inferred(dtype, value.shape)
    if value.shape is None:
        return Inferred(dtype, () if axes is not None and not axes and not keeps else None)
    if axes is None:
        return Inferred(dtype, [None] * len(value.shape) if keeps else None)
    rank = len(value.shape)
    gone = {axis_of(axis, rank) for axis in axes} or set(range(rank))
    shape = [1 if axis in gone else dim for axis, dim in enumerate(value.shape) if keeps or axis not in gone]
    known: Dims | None = contents_of(value) if node.op in COMBINED_BY and dtype in INDEX_TYPES else None
    if known and len(gone) == rank:
        return Inferred(dtype, shape, [reduce(partial(calculate, COMBINED_BY[node.op], dtype), known)])
    return Inferred(dtype, shape)


@rule("BatchNormalization")
def _batch_normalization(node: Node) -> list[Inferred]:
    return [Inferred(value.dtype, value.shape) for value in map(node.operand, (0, 3, 4))]


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_normalization(node: Node) -> list[Inferred]:
    value = node.operand()
    result = Inferred(node.operand(0 if node.op == "LayerNormalization" else 1).dtype, value.shape)
    if value.shape is None or len(node.outputs) == 1:
        return [result]
    axis = axis_of(node.attributes.get("axis", -1), len(value.shape))
    shape = (*value.shape[:axis], *[1] * (len(value.shape) - axis))
    return [result, *[Inferred(node.attributes.get("stash_type", TensorProto.FLOAT), shape)] * 2]


@rule(RECURRENT, microsoft="DynamicQuantizeLSTM")
def _recurrent(node: Node) -> list[Inferred]:
    value, hidden = node.operand(), node.attributes.get("hidden_size")
    directions = 2 if node.attributes.get("direction") == "bidirectional" else 1
    outer, inner, _ = value.shape or (None, None, None)
    history: Dims
    state: Dims
    if node.attributes.get("layout"):
        history, state = (outer, inner, directions, hidden), (outer, directions, hidden)
    else:
        history, state = (outer, directions, inner, hidden), (directions, inner, hidden)
    return [Inferred(value.dtype, shape) for shape in (history, state, state)]


@rule("STFT")
def _stft(node: Node) -> Inferred:
    signal, step, window = node.operand(), contents_of(node.input(1)), node.input(2)
    length = contents_of(node.input(3)) if node.input(3) else window and window.shape
    if not (signal.shape and step and length) or lowest(step[0]) < 1:
        return Inferred(signal.dtype, (signal.shape[0] if signal.shape else None, None, None, 2))
    frames = floor_div(signal.shape[1] - length[0], step[0]) + 1
    bins = floor_div(length[0], 2) + 1 if node.attributes.get("onesided", 1) else length[0]
    return Inferred(signal.dtype, (signal.shape[0], at_least(frames, 1), bins, 2))


@rule(RESIZES)
def _resize(node: Node) -> Inferred:
    value, attributes = node.operand(), node.attributes
    if value.shape is None:
        return Inferred(value.dtype)
    axes = attributes.get("axes") or range(len(value.shape))
    sizes, scales = elements_of(node.input(3)), contents_of(node.input(1 if len(node.inputs) == 2 else 2))
    if (listed := attributes.get("scales")) and all(scale % 1 == 0 for scale in listed):  # before opset 9
        scales = tuple(map(int, listed))
    new: Dims = [None] * len(axes)
    if sizes:
        if attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch":
            new = sizes
    elif scales and attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        expect(len(scales) == len(axes))
        new = [_scaled(value.shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    dims: list[Size | None] = list(value.shape)
    expect(len(new) == len(axes))
    for axis, size in zip(axes, new, strict=True):
        dims[axis] = size
    if not sizes:
        least = [1 if size is None else size for size in dims]
        for axis, size in enumerate(dims):
            if isinstance(size, Expr) and size != value.shape[axis] and not resizes_exactly(least, axis):
                dims[axis] = None
    return Inferred(value.dtype, dims)


def _scaled(dim: Size, scale: Size) -> Size | None:
    """Runtimes multiply in single or in double precision, so the size is known only where both agree."""
    top, bottom = fraction(scale)
    if isinstance(dim, int) and (factor := number(scale)) is not None:
        return int(dim * factor) if int(dim * factor) == int(np.float32(dim) * np.float32(factor)) else None
    is_exact = bottom == 1 or (bottom in EXACT_DENOMINATORS and top in range(256))
    return floor_div(dim * top, bottom) if is_exact else None
