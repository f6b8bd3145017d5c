"""The pass `remove-no-ops`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto as Type

from untranspose.ir import Model, Node, Value, remove_unused, replace
from untranspose.ir.graph import OUTPUTS
from untranspose.passes.base import Context, Pass


@dataclass
class RemoveNoOps(Pass):
    """Remove operators that hand on their input as it is, and pairs of conversions that cancel exactly."""

    name = "remove-no-ops"

    def run(self, model: Model, context: Context) -> None:
        for node in model.graph.walk():
            if (find := _SOURCES.get(node.op)) and (source := find(node)):
                _bypass(node, source)
            elif node.op == "Expand" and _is_broadcast_anyway(node):
                ((reader, position),) = node.output.uses
                reader.set_input(position, node.operand())
                remove_unused(node)


def _bypass(node: Node, source: Value) -> None:
    result = node.output
    cannot_take_name = source.producer is None or source.graph is not node.graph
    if node.op == "Identity" and result.is_output and (cannot_take_name or source.is_output):
        for reader, position in list(result.uses):
            if reader.op != OUTPUTS:
                reader.set_input(position, source)
    else:
        replace(result, source)
        remove_unused(node)


def _is_broadcast_anyway(expand: Node) -> bool:
    """Whether its only reader is arithmetic with a tensor of the full shape, as in `x / norm.expand_as(x)`."""
    result = expand.output
    if len(result.uses) != 1 or result.shape is None:
        return False
    ((reader, position),) = result.uses
    return reader.op in ("Add", "Sub", "Mul", "Div") and reader.operand(1 - position).shape == result.shape


def _input_if(test: Callable[[Node], bool]) -> Callable[[Node], Value | None]:
    return lambda node: node.operand() if test(node) else None


def _holds_only(value: Value | None, number: int) -> bool:
    return value is not None and value.tensor is not None and bool((value.tensor.numpy() == number).all())


def _keeps_shape(node: Node) -> bool:
    return node.output.shape is not None and node.output.shape == node.operand().shape


def _keeps_type(node: Node) -> bool:
    return node.output.dtype != Type.UNDEFINED and node.output.dtype == node.operand().dtype


def _keeps_order(node: Node) -> bool:
    perm, shape = node.attributes.get("perm"), node.operand().shape
    return perm == tuple(range(len(perm))) if perm else shape is not None and len(shape) < 2


def _slices_nothing(node: Node) -> bool:
    return _keeps_shape(node) and (node.input(4) is None or _holds_only(node.input(4), 1))


def _pads_nothing(node: Node) -> bool:
    return not any(node.attributes["pads"]) if "pads" in node.attributes else _holds_only(node.input(1), 0)


def _resizes_nothing(node: Node) -> bool:
    """Equal sizes are not enough: a scale of 1.1 can keep the size and still sample elsewhere."""
    if not _keeps_shape(node) or node.attributes.get("coordinate_transformation_mode", "").startswith("tf_"):
        return False
    if (sizes := node.input(3)) is not None and sizes.shape != (0,):
        return bool(node.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    return _holds_only(node.input(1 if node.graph.model.opset < 11 else 2), 1)


def _drops_nothing(node: Node) -> bool:
    if any(mask.uses for mask in node.outputs[1:]):
        return False
    if node.graph.model.opset < 7:
        return bool(node.attributes.get("is_test"))
    return node.input(2) is None or _holds_only(node.input(2), 0)


# For each type, the types that hold every one of its values.
_WIDER: dict[int, set[int]] = {Type.FLOAT: {Type.DOUBLE}}
_WIDER[Type.FLOAT16] = _WIDER[Type.BFLOAT16] = {Type.FLOAT, Type.DOUBLE}
_WIDER[Type.INT32] = {Type.INT64, Type.DOUBLE}
_WIDER[Type.UINT32] = {Type.UINT64, *_WIDER[Type.INT32]}
_WIDER[Type.INT16] = {Type.INT32, Type.FLOAT, *_WIDER[Type.INT32]}
_WIDER[Type.UINT16] = {Type.UINT32, Type.UINT64, *_WIDER[Type.INT16]}
_WIDER[Type.INT8] = {Type.INT16, Type.FLOAT16, *_WIDER[Type.INT16]}
_WIDER[Type.UINT8] = {Type.UINT16, *_WIDER[Type.UINT16], *_WIDER[Type.INT8]}
_WIDER[Type.BOOL] = {Type.INT8, Type.UINT8, *_WIDER[Type.UINT8]}


def _before_casts(node: Node) -> Value | None:
    middle = node.operand()
    if _keeps_type(node):
        return middle
    if middle.producer is None or middle.producer.op != "Cast":
        return None
    source = middle.producer.operand()
    return source if source.dtype == node.output.dtype and middle.dtype in _WIDER.get(source.dtype, ()) else None


def _before_dequantizing(node: Node) -> Value | None:
    """round(q * s / s) is q for 16-bit q, if s is a float32 far from overflow and underflow."""
    first = node.operand().producer
    if first is None or first.op != "DequantizeLinear" or first.output.dtype != Type.FLOAT:
        return None
    source, scale = first.operand(), first.operand(1).tensor
    if source.dtype != node.output.dtype or source.dtype not in (Type.INT8, Type.UINT8, Type.INT16, Type.UINT16):
        return None
    if scale is None or scale.dtype != Type.FLOAT or node.attributes.get("precision", 0) not in (0, Type.FLOAT):
        return None
    same_axes = scale.size == 1 or all(
        first.attributes.get(name, default) == node.attributes.get(name, default)
        for name, default in (("axis", 1), ("block_size", 0))
    )
    same_numbers = all(_are_equal(first.input(position), node.input(position)) for position in (1, 2))
    is_moderate = ((scale.numpy() > 1e-30) & (scale.numpy() < 1e30)).all()
    return source if same_axes and same_numbers and is_moderate else None


def _are_equal(a: Value | None, b: Value | None) -> bool:
    if a is None or b is None:
        return a is b or _holds_only(a or b, 0)  # a zero point left out is 0
    return a.tensor is not None and b.tensor is not None and np.array_equal(a.tensor.numpy(), b.tensor.numpy())


# For each operator, how to find an earlier value that holds what its first output does.
_SOURCES: dict[str, Callable[[Node], Value | None]] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Expand", "Tile"), _input_if(_keeps_shape)),
    **dict.fromkeys(("Sum", "Mean", "Min", "Max"), _input_if(lambda node: len(node.inputs) == 1)),
    "Cast": _before_casts,
    "CastLike": _before_casts,
    "Dropout": _input_if(_drops_nothing),
    "Identity": Node.operand,
    "Pad": _input_if(_pads_nothing),
    "QuantizeLinear": _before_dequantizing,
    "Resize": _input_if(_resizes_nothing),
    "Slice": _input_if(_slices_nothing),
    "Split": _input_if(lambda node: len(node.outputs) == 1),
    "Transpose": _input_if(_keeps_order),
}
