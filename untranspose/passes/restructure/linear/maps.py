"""A Conv, MatMul or Gemm with constant weights, seen as one kind of thing: an affine map of the channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from untranspose.ir import Node, Tensor, Value
from untranspose.ir.tensor import Array
from untranspose.rewrite import Builder, parameter, require

LINEAR = ("Conv", "MatMul", "Gemm")
_DEEPEST = 16  # lazy tensors that wait on one another


@dataclass(frozen=True)
class Window:
    """How a Conv slides."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    group: int = 1


@dataclass(frozen=True)
class Linear:
    """Weights are [out, in] for a map of each position by itself, and as in a Conv for one with a `window`."""

    weights: Tensor
    bias: Tensor | None
    axis: int  # of the channels
    window: Window | None = None

    @property
    def outputs(self) -> int:
        return self.weights.shape[0]

    @property
    def inputs(self) -> int:
        return self.weights.shape[1] * self.group

    @property
    def group(self) -> int:
        return self.window.group if self.window else 1

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weights.shape[2:]

    @property
    def is_padded(self) -> bool:
        return self.window is not None and any(self.window.pads)

    def of_channels(self, channels: Sequence[int]) -> Linear:
        """What these input channels add to the result of a map without groups. The bias goes with the last of all."""
        weights = computed((self.outputs, len(channels), *self.kernel), lambda w: w[:, list(channels)], self.weights)
        return replace(self, weights=weights, bias=self.bias if channels[-1] == self.inputs - 1 else None)

    def ungrouped(self) -> Linear:
        if self.window is None or self.group == 1:
            return self

        def spread(weights: Array) -> Array:
            blocks = weights.reshape(self.group, -1, *weights.shape[1:])
            return np.asarray(np.einsum("goi...,gh->gohi...", blocks, np.eye(self.group)))

        weights = computed((self.outputs, self.inputs, *self.kernel), spread, self.weights)
        return replace(self, weights=weights, window=replace(self.window, group=1))

    def after(self, first: Linear) -> Linear | None:
        """Both in one, unless both have a window, or padding would have to take on the bias of `first`."""
        if self.axis != first.axis or (self.window and first.window) or (self.is_padded and first.bias):
            return None
        if min(self.group, first.group) > 1:
            return None  # the zeros between the groups would spread a NaN to other channels
        inner, outer = first.ungrouped(), self.ungrouped()
        weights = computed(
            (outer.outputs, inner.inputs, *outer.kernel, *inner.kernel), _chain, outer.weights, inner.weights
        )
        bias = first.bias and computed(
            (self.outputs,), lambda w, b: w.reshape(*w.shape[:2], -1).sum(2) @ b, outer.weights, first.bias
        )
        return Linear(weights, added(bias, self.bias), self.axis, outer.window or inner.window)

    def apply(self, x: Value, build: Builder) -> Value:
        rank = len(x.shape or ())
        bias = self.bias and rounded(self.bias)
        if self.window:
            return build.Conv(
                x, rounded(self.weights), *filter(None, [bias]), kernel_shape=self.kernel, **vars(self.window)
            )
        if self.axis == rank - 1:
            matrix = rounded(computed((self.inputs, self.outputs), np.transpose, self.weights))
            if bias and rank == 2 and build.opset >= 7 and build.has("Gemm"):
                return build.Gemm(x, matrix, bias)
            return build.Add(build.MatMul(x, matrix), bias) if bias else build.MatMul(x, matrix)
        require(self.axis == 1, "no operator maps that axis")
        return self.as_conv(rank).apply(x, build)

    def as_conv(self, rank: int) -> Linear:
        """The same map of axis 1, with a window."""
        if self.window:
            return self
        ones = (1,) * (rank - 2)
        weights = computed((*self.weights.shape, *ones), np.asarray, self.weights)
        return replace(self, weights=weights, window=Window(ones, ones, (0, 0) * len(ones)))


class Applied(NamedTuple):
    """`nodes` apply `map` to `source`."""

    map: Linear
    source: Value
    nodes: tuple[Node, ...]


def linear_map(node: Node) -> Linear | None:
    weights = node.operand(1).tensor if node.op in LINEAR else None
    if weights is None or weights.dtype != TensorProto.FLOAT or not weights.size or not node.operand().shape:
        return None
    bias, rank = node.input(2), len(node.operand().shape or ())
    if bias is not None and bias.tensor is None:
        return None
    if node.op == "Conv":
        window, offsets = window_of(node, weights.shape[2:]), bias.tensor if bias else None
        if window is None:
            return None
        is_pointwise = {*weights.shape[2:], *window.strides, window.group} == {1} and not any(window.pads)
        if is_pointwise:
            return Linear(computed(weights.shape[:2], np.asarray, weights), offsets, 1)
        return Linear(weights, offsets, 1, window)
    attributes = node.attributes
    if (
        len(weights.shape) != 2
        or attributes.get("transA")
        or {attributes.get(key, 1) for key in ("alpha", "beta")} != {1}
    ):
        return None
    if not attributes.get("transB"):
        weights = computed(weights.shape[::-1], np.transpose, weights)
    offsets = _along_channels(bias, rank, rank - 1, weights.shape[0]) if bias else None
    return None if bias and not offsets else Linear(weights, offsets, rank - 1)


def applied_in(value: Value) -> Applied | None:
    """The map that computes `value`, with a bias that an Add of its own gives it."""
    node = value.producer
    if node is None:
        return None
    if node.op != "Add":
        found = linear_map(node)
        return Applied(found, node.operand(), (node,)) if found else None
    product, bias = sorted((node.operand(0), node.operand(1)), key=lambda operand: operand.tensor is not None)
    inner = private_producer(product, node)
    if inner is None or bias.tensor is None or "broadcast" in node.attributes or not (found := linear_map(inner)):
        return None
    offsets = _along_channels(bias, len(product.shape or ()), found.axis, found.outputs)
    if offsets is None:
        return None
    return Applied(replace(found, bias=added(found.bias, offsets)), inner.operand(), (inner, node))


def window_of(node: Node, kernel: tuple[int, ...]) -> Window | None:
    """None if its padding depends on the size of its input."""
    ones, padding = (1,) * len(kernel), parameter(node, "auto_pad")
    strides, dilations = parameter(node, "strides", ones), parameter(node, "dilations", ones)
    pads = parameter(node, "pads", (0, 0) * len(kernel))
    if padding != "NOTSET" and any(pads):
        return None
    if padding.startswith("SAME") and kernel != ones:
        if strides != ones or dilations != ones:
            return None
        less, more = tuple((size - 1) // 2 for size in kernel), tuple(size // 2 for size in kernel)
        pads = less + more if padding == "SAME_UPPER" else more + less
    elif padding.startswith("SAME") and strides != ones:
        return None  # onnxruntime may then start past the first pixel
    return Window(strides, dilations, pads, parameter(node, "group", 1))


def private_producer(value: Value, reader: Node) -> Node | None:
    """The node that computes `value`, if it goes once `reader` has gone."""
    node = value.producer
    is_private = node is not None and node.graph is reader.graph and len(node.outputs) == 1
    return node if is_private and len(value.uses) == 1 else None


class _Computed(Tensor):
    __slots__ = ("depth",)
    depth: int


def computed(shape: tuple[int, ...], formula: Callable[..., Array], *operands: Tensor) -> Tensor:
    """A lazy float64 tensor. What `formula` returns is reshaped to `shape`."""

    def read() -> Array:
        return formula(*(np.asarray(each.numpy(), np.float64) for each in operands)).reshape(shape)

    result = _Computed(TensorProto.DOUBLE, shape, read)
    result.depth = 1 + max((getattr(each, "depth", 0) for each in operands), default=0)
    return result


def rounded(tensor: Tensor) -> Tensor:
    """As float32. The end of a long line of lazy tensors is computed now, so that reading it cannot recurse deeply."""
    if tensor.dtype == TensorProto.FLOAT:
        return tensor
    result = _Computed(TensorProto.FLOAT, tensor.shape, lambda: np.ascontiguousarray(tensor.numpy(), np.float32))
    result.depth = getattr(tensor, "depth", 0)
    return result if result.depth < _DEEPEST else Tensor.of(result.numpy())


def added(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return computed(a.shape, np.add, a, b) if a and b else a or b


def _chain(outer: Array, inner: Array) -> Array:
    product = np.tensordot(outer, inner, (1, 0))
    return np.moveaxis(product, outer.ndim - 1, 1)


def _along_channels(constant: Value, rank: int, axis: int, channels: int) -> Tensor | None:
    """One number for each channel, if the constant varies along no other axis and adds none."""
    tensor = constant.tensor
    if tensor is None or len(tensor.shape) > rank:
        return None
    shape = (1,) * (rank - len(tensor.shape)) + tensor.shape
    if tensor.size != shape[axis] or tensor.size not in (1, channels):
        return None
    return computed((channels,), lambda offsets: np.broadcast_to(offsets.ravel(), channels), tensor)
