"""Rules for operators that keep a shape, or broadcast several."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from untranspose.ir.graph import Node
from untranspose.ir.sizes import Size
from untranspose.ops.axes import KEEPING_SHAPE
from untranspose.ops.traits import COMPARISONS
from untranspose.shapes.contents import CALCULABLE, FOLLOWED_TYPES, calculate, cast, contents_of, grid, small_shape
from untranspose.shapes.rules import Dims, Inferred, broadcast_rule, broadcast_shapes, rule

rule("Sum Mean BitShift BitwiseAnd BitwiseOr BitwiseXor Xor", microsoft="BiasGelu BiasAdd")(broadcast_rule)


@rule(KEEPING_SHAPE)
def _same(node: Node) -> Inferred:
    value = node.operand()
    return Inferred(value.dtype, value.shape)


@rule(microsoft="SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_normalization(node: Node) -> list[Inferred]:
    same = Inferred(node.operand().dtype, node.operand().shape)
    return [same, Inferred(), Inferred(), same]


@rule("Identity")
def _identity(node: Node) -> Inferred:
    value = node.operand()
    return Inferred(value.dtype, value.shape, contents_of(value))


@rule("Dropout")
def _dropout(node: Node) -> list[Inferred]:
    value = node.operand()
    mask = Inferred(TensorProto.BOOL, value.shape) if node.graph.model.opset >= 12 else Inferred()
    return [Inferred(value.dtype, value.shape), mask]


@rule("IsNaN IsInf")
def _predicate(node: Node) -> Inferred:
    return Inferred(TensorProto.BOOL, node.operand().shape)


@rule("RandomNormalLike RandomUniformLike Bernoulli EyeLike")
def _like(node: Node) -> Inferred:
    return Inferred(node.attributes.get("dtype", node.operand().dtype), node.operand().shape)


@rule("Cast CastLike")
def _cast(node: Node) -> Inferred:
    value = node.operand()
    dtype = int(node.attributes["to"]) if node.op == "Cast" else node.operand(1).dtype
    known = contents_of(value) if dtype in FOLLOWED_TYPES else None
    return Inferred(dtype, value.shape, known and [cast(element, value.dtype, dtype) for element in known])


def _each(node: Node, shape: Dims | None, function: Callable[..., Size | None]) -> Dims | None:
    """Apply `function` to the elements of the broadcast inputs, if all are known."""
    for value in node.inputs:
        if value is None or (value.contents is None and value.tensor is None):
            return None
    if (dims := small_shape(shape)) is None:
        return None
    grids = [grid(value) for value in filter(None, node.inputs)]
    columns = [np.broadcast_to(known, dims).flat for known in grids if known is not None]
    return list(map(function, *columns)) if len(columns) == len(grids) else None


@rule(CALCULABLE - {"FMod"})
def _arithmetic(node: Node) -> Inferred:
    first = node.operand()
    if node.attributes.get("broadcast"):  # before opset 7, by rules of its own
        return Inferred(TensorProto.BOOL if node.op in COMPARISONS else first.dtype, first.shape)
    shape = broadcast_shapes([value.shape for value in node.inputs if value is not None])
    operation = partial(calculate, "FMod" if node.attributes.get("fmod") else node.op, first.dtype)
    function = (lambda *elements: reduce(operation, elements)) if node.op in ("Min", "Max") else operation
    dtype = TensorProto.BOOL if node.op in COMPARISONS else first.dtype or node.operand(-1).dtype
    return Inferred(dtype, shape, _each(node, shape, function))


@rule("Where")
def _where(node: Node) -> Inferred:
    shape = broadcast_shapes([node.operand(position).shape for position in range(3)])
    contents = _each(node, shape, lambda condition, a, b: a if condition == 1 else b if condition == 0 else None)
    return Inferred(node.operand(1).dtype or node.operand(2).dtype, shape, contents)


@rule("QuantizeLinear", microsoft="QuantizeLinear")
def _quantize(node: Node) -> Inferred:
    zero_point = node.input(2)
    dtype = zero_point.dtype if zero_point else node.attributes.get("output_dtype") or TensorProto.UINT8
    return Inferred(dtype, node.operand().shape)


@rule("DequantizeLinear", microsoft="DequantizeLinear")
def _dequantize(node: Node) -> Inferred:
    return Inferred(node.attributes.get("output_dtype") or node.operand(1).dtype, node.operand().shape)


@rule("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> list[Inferred]:
    shape = node.operand().shape
    return [Inferred(TensorProto.UINT8, shape), Inferred(TensorProto.FLOAT, ()), Inferred(TensorProto.UINT8, ())]


@rule(microsoft="QLinearAdd QLinearMul")
def _quantized_binary(node: Node) -> Inferred:
    return Inferred(node.operand().dtype, broadcast_shapes([node.operand(0).shape, node.operand(3).shape]))
