"""Rules for operators that measure, make or rearrange whole tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from untranspose.ir.graph import Node
from untranspose.ir.sizes import Shape, Size, at_least, ceil_div, exact_div, floor_div, lowest, maximum, product
from untranspose.ir.tensor import Tensor
from untranspose.ops.types import INDEX_TYPES
from untranspose.shapes.contents import (
    MAX_ELEMENTS,
    contents_of,
    elements_of,
    flat,
    fraction,
    grid,
    integer_option,
    small_shape,
)
from untranspose.shapes.divisions import never_copies
from untranspose.shapes.rules import (
    Dims,
    Inferred,
    MisfitError,
    axis_of,
    broadcast_shapes,
    expect,
    is_filled,
    rule,
    shape_text,
)


@rule("Constant")
def _constant(node: Node) -> Inferred:
    tensor = node.attributes.get("value")
    return Inferred(tensor.dtype, tensor.shape) if isinstance(tensor, Tensor) else Inferred()


def measured_axes(node: Node) -> slice:
    """The axes that a Shape node reports."""
    return slice(node.attributes.get("start"), node.attributes.get("end"))


@rule("Shape")
def _shape(node: Node) -> Inferred:
    shape = node.operand().shape
    if shape is None:
        return Inferred(TensorProto.INT64, (None,))
    dims = shape[measured_axes(node)]
    return Inferred(TensorProto.INT64, (len(dims),), dims)


@rule("Size")
def _size(node: Node) -> Inferred:
    shape = node.operand().shape
    return Inferred(TensorProto.INT64, (), None if shape is None else (product(shape),))


@rule("Transpose")
def _transpose(node: Node) -> Inferred:
    value, perm = node.operand(), node.attributes.get("perm")
    shape = value.shape
    if perm is None:
        if shape is None:
            return Inferred(value.dtype)
        perm = range(len(shape))[::-1]
    if sorted(perm) != list(range(len(perm if shape is None else shape))):
        operand = "" if shape is None else f" {value.name!r} of shape {shape_text(shape)}"
        raise MisfitError(f"its perm {list(perm)} does not list each axis of its input{operand} once")
    if shape is None:
        return Inferred(value.dtype, [None] * len(perm))
    known = grid(value)
    return Inferred(value.dtype, [shape[axis] for axis in perm], None if known is None else flat(known.transpose(perm)))


@rule("Reshape")
def _reshape(node: Node) -> Inferred:
    value = node.operand()
    target = node.attributes["shape"] if "shape" in node.attributes else elements_of(node.operand(1))
    if target is None:
        return Inferred(value.dtype)
    shape = _reshaped(value.shape, target, bool(node.attributes.get("allowzero")))
    return Inferred(value.dtype, shape, contents_of(value))


def _reshaped(source: Shape | None, target: Sequence[Size], allowzero: bool) -> Dims | None:
    """A computed entry of the target is the size only if it can be neither -1 nor a 0 that means "copy"."""
    if source is None:
        return [entry if lowest(entry) >= (0 if allowzero else 1) else None for entry in target]
    count = product(source)
    expect(allowzero or 0 not in target[len(source) :])
    wanted = [source[axis] if entry == 0 and not allowzero else entry for axis, entry in enumerate(target)]
    if is_filled(source) and (product(wanted) == count or never_copies(source, wanted)):
        return [at_least(entry, 1) for entry in wanted]

    def certain(axis: int, entry: Size) -> Size | None:
        copied = source[axis] if axis < len(source) else None
        if entry == copied:
            return copied
        if lowest(entry) != 0:
            return entry if lowest(entry) > 0 else None
        if is_filled(source) and exact_div(count, entry) is not None:
            return at_least(entry, 1)
        return entry if allowzero or copied is None or exact_div(copied, entry) is not None else None

    dims = [certain(axis, entry) for axis, entry in enumerate(wanted)]
    rest = product(dim for dim in dims if dim is not None)
    if dims.count(None) == 1 and rest != 0:
        axis = dims.index(None)
        if target[axis] == -1 or lowest(rest) >= 1:
            if isinstance(count, int) and isinstance(rest, int) and count % rest:
                return None
            dims[axis] = at_least(floor_div(count, rest), int(is_filled(source)))
    elif None not in dims and isinstance(count, int) and isinstance(rest, int) and count != rest:
        return None
    return dims


@rule("Flatten")
def _flatten(node: Node) -> Inferred:
    value, axis = node.operand(), node.attributes.get("axis", 1)
    if value.shape is None:
        return Inferred(value.dtype, (None, None))
    return Inferred(value.dtype, (product(value.shape[:axis]), product(value.shape[axis:])), contents_of(value))


@rule("Squeeze")
def _squeeze(node: Node) -> Inferred:
    value, axes = node.operand(), integer_option(node, "axes", 1)
    shape = value.shape
    if shape is None or axes is None:
        return Inferred(value.dtype)
    if not axes:
        is_given = node.input(1) is not None  # runtimes disagree on what an empty list of axes means
        if any((is_given or dim != 1) and lowest(dim) <= 1 and dim != 0 for dim in shape):
            return Inferred(value.dtype)
        axes = [axis for axis, dim in enumerate(shape) if dim == 1]
    gone = {axis_of(axis, len(shape)) for axis in axes}
    if any(lowest(shape[axis]) > 1 for axis in gone):
        return Inferred(value.dtype)
    return Inferred(value.dtype, [dim for axis, dim in enumerate(shape) if axis not in gone], contents_of(value))


@rule("Unsqueeze")
def _unsqueeze(node: Node) -> Inferred:
    value, axes = node.operand(), integer_option(node, "axes", 1)
    if value.shape is None or axes is None:
        return Inferred(value.dtype)
    dims = list(value.shape)
    for axis in sorted(axis_of(axis, len(value.shape) + len(axes)) for axis in axes):
        dims.insert(axis, 1)
    return Inferred(value.dtype, dims, elements_of(value))


@rule("Expand")
def _expand(node: Node) -> Inferred:
    value, target = node.operand(), elements_of(node.operand(1))
    shape = broadcast_shapes([value.shape, target and tuple(at_least(entry, 0) for entry in target)])
    known, dims = grid(value), small_shape(shape)
    return Inferred(value.dtype, shape, None if known is None or dims is None else flat(np.broadcast_to(known, dims)))


@rule("Tile")
def _tile(node: Node) -> Inferred:
    value, repeats = node.operand(), elements_of(node.operand(1))
    if value.shape is None or repeats is None:
        rank = repeats or value.shape
        return Inferred(value.dtype, rank and [None] * len(rank))
    expect(len(repeats) == len(value.shape))
    shape = [dim * at_least(count, 0) for dim, count in zip(value.shape, repeats, strict=True)]
    known, counts = grid(value), small_shape(repeats)
    if known is None or counts is None or small_shape(shape) is None:
        return Inferred(value.dtype, shape)
    return Inferred(value.dtype, shape, flat(np.tile(known, counts)))


@rule("ConstantOfShape")
def _constant_of_shape(node: Node) -> Inferred:
    fill, shape = node.attributes.get("value"), elements_of(node.operand())
    if fill is not None and not isinstance(fill, Tensor):
        return Inferred(0, shape)
    dtype, dims = TensorProto.FLOAT if fill is None else fill.dtype, small_shape(shape)
    if fill is None or dims is None or dtype not in INDEX_TYPES:
        return Inferred(dtype, shape)
    return Inferred(dtype, shape, flat(np.full(dims, fill.numpy().item(), object)))


@rule("Range")
def _range(node: Node) -> Inferred:
    dtype = node.operand().dtype
    known = [element for position in range(3) for element in elements_of(node.operand(position)) or ()]
    if len(known) != 3 or any(fraction(element)[1] != 1 for element in known):
        return Inferred(dtype, (None,))
    start, limit, delta = known
    if not isinstance(delta, int) or delta == 0:
        return Inferred(dtype, (None,))
    count = maximum(ceil_div(limit - start if delta > 0 else start - limit, abs(delta)), 0)
    if dtype in INDEX_TYPES and isinstance(count, int) and count <= MAX_ELEMENTS:
        return Inferred(dtype, (count,), [start + delta * index for index in range(count)])
    return Inferred(dtype, (count,))


@rule("DepthToSpace SpaceToDepth")
def _blocks(node: Node) -> Inferred:
    value, block = node.operand(), node.attributes["blocksize"]
    if value.shape is None:
        return Inferred(value.dtype, [None] * 4)
    expect(len(value.shape) >= 2 and block > 0)
    batch, channels, *sides = value.shape
    if node.op == "DepthToSpace":
        shape = (batch, floor_div(channels, block * block), *(side * block for side in sides))
    else:
        shape = (batch, channels * block * block, *(floor_div(side, block) for side in sides))
    return Inferred(value.dtype, [at_least(dim, int(is_filled(value.shape))) for dim in shape])
