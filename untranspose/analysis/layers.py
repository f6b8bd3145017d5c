"""Conv, ConvTranspose, Gemm and MatMul with constant weights, seen as one thing: an affine map of the channels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from untranspose.analysis.weights import added, computed
from untranspose.ir import Node, Tensor, Value
from untranspose.ir.walks import origin
from untranspose.ops.traits import CASTS, DEQUANTIZERS, LAYERS, REPEATS, VIEWS
from untranspose.ops.types import may_round
from untranspose.ops.values import AVERAGING, INTERLEAVING, SELECTING

_KEEPING_CONSTANT = VIEWS | CASTS | DEQUANTIZERS | REPEATS


class Window(NamedTuple):
    """How a Conv slides."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]

    @staticmethod
    def of(node: Node, kernel: tuple[int, ...]) -> Window | None:
        """None if the padding depends on the size of the input."""
        ones, padding = (1,) * len(kernel), node.attributes.get("auto_pad", "NOTSET")
        strides, dilations = node.attributes.get("strides", ones), node.attributes.get("dilations", ones)
        pads = node.attributes.get("pads", (0, 0) * len(kernel))
        if padding != "NOTSET" and any(pads):
            return None
        if padding.startswith("SAME"):
            if strides != ones or (dilations != ones and kernel != ones):
                return None  # with a stride, onnxruntime may even start past the first pixel
            less, more = tuple((size - 1) // 2 for size in kernel), tuple(size // 2 for size in kernel)
            pads = less + more if padding == "SAME_UPPER" else more + less
        return Window(strides, dilations, pads)


@dataclass(frozen=True)
class Layer:
    weights: Tensor  # [outputs, inputs of a group, *kernel], whatever order the operator stores; never read here
    bias: Tensor | None  # one number for each output
    axis: int  # of the channels in its result, counted from the end
    window: Window | None = None  # None if it maps each position by itself, as a MatMul or a 1x1 Conv does
    group: int = 1
    nodes: tuple[Node, ...] = ()  # that it was read from: the product, and then any Add of a bias
    # Whether it is float32 and these fields say all that it computes, so that it may be written anew from them. Other
    # layers can be edited in place: a ConvTranspose, a Gemm with `alpha`, a MatMul with its weights on the left.
    is_plain: bool = True

    @staticmethod
    def of(node: Node) -> Layer | None:
        """None for any node but a product with constant weights."""
        stored = node.operand(position := weights_position(node)).tensor if node.op in LAYERS else None
        if (
            stored is None
            or len(stored.shape) < 2
            or not stored.size
            or (len(stored.shape) > 2 and node.op == "MatMul")
        ):
            return None
        (rows, columns), kernel, attributes = stored.shape[:2], stored.shape[2:], node.attributes
        weights, group, axis = stored, attributes.get("group", 1), -1 - len(kernel) if position else -2
        if not stores_outputs_first(node):
            shape = (columns * group, rows // group, *kernel)
            weights = computed(shape, lambda w: w.reshape(group, rows // group, columns, -1).swapaxes(1, 2), stored)
        rank, given, window = len(node.operand().shape or ()), node.input(2), Window.of(node, kernel)
        bias = None if not given else given.tensor if kernel else _along_channels(given, rank, axis, weights.shape[0])
        is_plain = position == 1 and node.op != "ConvTranspose" and not attributes.get("transA")
        is_plain &= attributes.get("alpha", 1) == attributes.get("beta", 1) == 1 and stored.dtype == TensorProto.FLOAT
        is_plain &= bool(rank and window and (bias or not given))
        if window and {*kernel, *window.strides, group} == {1} and not any(window.pads):
            weights, window = computed(weights.shape[:2], np.asarray, weights), None
        return Layer(weights, bias, axis, window, group, (node,), is_plain)

    @property
    def source(self) -> Value:
        return self.nodes[0].operand(1 - weights_position(self.nodes[0]))

    @property
    def outputs(self) -> int:
        return self.weights.shape[0]

    @property
    def inputs(self) -> int:
        return self.weights.shape[1] * self.group

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weights.shape[2:]


def weights_position(node: Node) -> int:
    return int(node.op != "MatMul" or node.operand(1).tensor is not None or node.operand().tensor is None)


def stores_outputs_first(node: Node) -> bool:
    return node.op == "Conv" or bool(node.attributes.get("transB")) or not weights_position(node)


def plain_layer(value: Value) -> Layer | None:
    """The plain layer that computes `value`. Its bias may be an Add of its own."""
    node = value.producer
    if node is None or node.op != "Add":
        return layer if node and (layer := Layer.of(node)) and layer.is_plain else None
    product, bias = sorted((node.operand(0), node.operand(1)), key=lambda operand: operand.tensor is not None)
    inner = private_producer(product, node)
    if inner is None or "broadcast" in node.attributes or not (layer := Layer.of(inner)) or not layer.is_plain:
        return None
    offsets = _along_channels(bias, len(product.shape or ()), layer.axis, layer.outputs)
    return replace(layer, bias=added(layer.bias, offsets), nodes=(inner, node)) if offsets else None


def private_producer(value: Value, reader: Node) -> Node | None:
    """The node that computes `value`, if nothing but `reader` needs that node."""
    node = value.producer
    return node if node and len(node.outputs) == 1 and value.only_reader and node.graph is reader.graph else None


def _along_channels(constant: Value, rank: int, axis: int, channels: int) -> Tensor | None:
    """One number for each channel, if it is a constant that varies along no other axis and adds none."""
    tensor = constant.tensor
    if tensor is None or len(tensor.shape) > rank or tensor.size not in (1, channels):
        return None
    if tensor.size != ((1,) * -axis + tensor.shape)[axis]:
        return None
    return computed((channels,), lambda offsets: np.broadcast_to(offsets.ravel(), channels), tensor)


def is_stored(value: Value) -> bool:
    """Whether it holds the numbers of a constant. As a product's second operand, quantizers take it for a weight."""
    value = origin(value, _KEEPING_CONSTANT)
    return value.tensor is not None or value in value.graph.initializers


def spoils_all_outputs(start: Value) -> bool:
    """Whether one NaN anywhere in an image reaches all of every output, as it does through a global pool."""
    reached, spoiled = {start}, set[Value]()
    for node in start.graph:
        if node.subgraphs or not any(may_round(value.dtype) for value in node.outputs):
            continue  # a NaN does not reach a shape, an index or the result of a comparison
        if not spoiled.isdisjoint(node.inputs) and node.op not in INTERLEAVING:
            spoiled.update(node.outputs)
        elif any(value in reached or value in spoiled for value in node.inputs) and node.op not in SELECTING:
            (spoiled if _mixes_all_positions(node, start) else reached).update(node.outputs)
    return spoiled.issuperset(start.graph.outputs)


def _mixes_all_positions(node: Node, image: Value) -> bool:
    """True for a global pool, and for attention that is not windowed. Windows show as a larger batch."""
    if (shape := node.output.shape) is None or image.shape is None:
        return False
    has_same_batch = shape[:1] == image.shape[:1]
    if node.op in AVERAGING:
        return has_same_batch and sum(size != 1 for size in shape[1:]) <= 1
    shares = node.operand().producer if node.op == "MatMul" else None
    return shares is not None and shares.op == "Softmax" and (len(shape) == 2 or (has_same_batch and len(shape) <= 4))
