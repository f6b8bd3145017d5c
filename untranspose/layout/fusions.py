"""The patterns that runtimes fuse into one kernel, which a Transpose must not split."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import TensorProto

from untranspose.ir import Model, Node, Value
from untranspose.ops.runtimes import FUSED_BEHIND, FUSING
from untranspose.ops.traits import INTEGER_PRODUCTS, SCALINGS, VIEWS
from untranspose.rewrite.idioms.attention import ATTENTION
from untranspose.rewrite.idioms.normalizations import fusable_normalizations
from untranspose.rewrite.patterns import occurrences
from untranspose.targets import Target

_AFFINE = SCALINGS - {"Neg"}
_LONGEST = 8  # nodes in a row within one pattern


def _plain(node: Node) -> str:
    return node.op.removeprefix("com.microsoft::")


def _variable_inputs(node: Node) -> list[Value]:
    return [value for value in node.inputs if value is not None and value.tensor is None]


def is_bonded(value: Value, reader: Node) -> bool:
    """Whether runtimes fuse `reader` with the producer of `value`, so that no node may come between them."""
    producer = value.producer
    if producer is None or producer.graph is not reader.graph or reader is reader.graph.sink:
        return False
    if producer.op == "DynamicQuantizeLinear":
        return reader.op in INTEGER_PRODUCTS
    dequantizes, quantizes = _plain(producer) == "DequantizeLinear", _plain(reader) == "QuantizeLinear"
    if dequantizes or quantizes:
        return dequantizes != quantizes
    if len(value.uses) > 1 or reader.op not in FUSED_BEHIND or producer.op not in FUSING:
        return False
    if value.shape != reader.output.shape:
        return False
    others = [other for other in _variable_inputs(reader) if other is not value]
    return not others or (len(others) == 1 and others[0] in _sources(value))  # x * f(x), as in Gelu and Swish


def _sources(value: Value) -> Iterator[Value]:
    """The values along the chain of unary activations that leads to `value`, nearest first."""
    for _ in range(_LONGEST):
        node = value.producer
        if node is None or node.op not in FUSED_BEHIND or len(inputs := _variable_inputs(node)) != 1:
            return
        yield (value := inputs[0])


def is_signed_pair(value: Value, reader: Node) -> bool:
    """On x86, onnxruntime fuses int8 units only where each QuantizeLinear leads straight to a DequantizeLinear."""
    ops = value.producer and value.producer.op, reader.op
    return value.dtype == TensorProto.INT8 and ops == ("QuantizeLinear", "DequantizeLinear")


def path_from_conv(node: Node) -> list[Node] | None:
    """The nodes from `node` back to a Conv, if all are views or constant scales and shifts that runtimes can fold."""
    path: list[Node] = []
    while len(path) < _LONGEST and (node.op in VIEWS or node.op in _AFFINE):
        inputs = _variable_inputs(node)
        if not inputs or (node.op in _AFFINE and len(inputs) > 1) or len(inputs[0].uses) > 1 or not inputs[0].producer:
            return None
        path.append(node)
        node = inputs[0].producer
    return path if path and node.op == "Conv" else None


def attention_operands(model: Model) -> set[Value]:
    """The values that an attention pattern reads, directly or after scaling them."""
    read = [value for match in occurrences(model, ATTENTION) for node in match.nodes for value in node.inputs if value]
    scaled = (value.producer for value in read if value.producer and value.producer.op in _AFFINE)
    return {*read, *(value for node in scaled for value in node.inputs if value)}


def fused_patterns(model: Model, target: Target) -> dict[Node, str]:
    """The nodes of the attention and spelled-out normalizations whose layout the target keeps, and which each is."""
    attention = occurrences(model, ATTENTION) if "attention" in target.keeps else ()
    found = {node: "attention" for match in attention for node in match.nodes}
    for match in fusable_normalizations(model) if "normalizations" in target.keeps else ():
        # Before opset 17, onnxruntime cancels Transposes around the pattern, and then fails to fuse it anyway.
        around = [match["x"].producer, *match.root.output.readers]
        if model.opset >= 17 or any(node is None or node.op != "Transpose" for node in around):
            found |= dict.fromkeys(match.nodes, "a layer normalization")
    return found
