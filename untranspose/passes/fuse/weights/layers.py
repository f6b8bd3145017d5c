"""Conv, ConvTranspose, Gemm and MatMul with constant weights, seen as one kind of layer."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from untranspose.analysis import is_trained_layer
from untranspose.ir import Node, Value
from untranspose.ir.tensor import Array
from untranspose.passes.fuse.weights.affine import LARGEST_OFFSET, Affine
from untranspose.passes.fuse.weights.arithmetic import Rescaled, Rounded, exact
from untranspose.passes.fuse.weights.padding import is_padded
from untranspose.passes.growth import replaceable
from untranspose.rewrite import Builder, DeclinedError, parameter, require


@dataclass(frozen=True)
class Layer:
    """Its weights have the shape `view`: groups, outputs and inputs of a group in either order, and taps."""

    node: Node
    position: int  # of the weights among its inputs
    view: tuple[int, int, int, int]
    outputs_first: bool
    input_axis: int  # where its input has the channels, from the end
    output_axis: int

    @staticmethod
    def of(node: Node) -> Layer:
        position = int(node.op != "MatMul" or node.operand().tensor is None)
        weights, x = node.operand(position).tensor, node.operand(1 - position)
        if weights is None or len(weights.shape) < 2 or not weights.size:
            raise DeclinedError(f"{node.op} {node.label!r} has no constant weights")
        rows, columns, *kernel = weights.shape
        if node.op == "Gemm":
            input_axis = -2 if parameter(node, "transA") else -1
            return Layer(node, 1, (1, rows, columns, 1), bool(parameter(node, "transB")), input_axis, -1)
        if node.op == "MatMul":
            require(not kernel and (position or len(x.shape or ()) > 1), "it multiplies no matrix by channels")
            return Layer(node, position, (1, rows, columns, 1), not position, position - 2, position - 2)
        groups, axis = parameter(node, "group"), -1 - len(kernel)
        return Layer(node, 1, (groups, rows // groups, columns, math.prod(kernel)), node.op == "Conv", axis, axis)

    @property
    def x(self) -> Value:
        return self.node.operand(1 - self.position)

    def followed_by(self, affine: Affine, build: Builder) -> Value:
        """The layer, with `affine` applied to its result."""
        scale, shift = affine.along(self.output_axis, self._channels(of_input=False))
        weights = self._scaled(scale, build, of_input=False)
        try:
            bias = Affine(scale, shift).of_term(self._bias())
        except DeclinedError as reason:
            require(is_trained_layer(self.node), str(reason))  # whose sums cancel its bias only by chance
            bias = self._bias() * scale + shift
        return self._built(self.x, weights, bias, build)

    def reading(self, x: Value, affine: Affine, build: Builder) -> Value:
        """The layer, applied to `affine` of `x`."""
        scale, shift = affine.along(self.input_axis, self._channels(of_input=True))
        weights = self._scaled(scale, build, of_input=True)
        return self._built(x, weights, self._bias() + (self._response(shift) if affine.shifts else 0), build)

    def _channels(self, *, of_input: bool) -> int:
        return self.view[0] * self.view[1 + (of_input == self.outputs_first)]

    def _bias(self) -> Array:
        beta: float = parameter(self.node, "beta", 1.0)
        return exact(self.node.input(2)) * beta

    def _scaled(self, scale: Array, build: Builder, *, of_input: bool) -> Value:
        weights = self.node.operand(self.position)
        if (scale == 1).all():
            return weights
        factor = scale.reshape(self.view[0], *((1, -1) if of_input == self.outputs_first else (-1, 1)), 1)
        return build.constant(Rescaled(replaceable(weights, build), self.view, factor), weights.name)

    def _response(self, shift: Array) -> Array:
        """What a shift of the input adds to each output channel."""
        node, weights = self.node, self.node.operand(self.position).tensor
        require(node.op != "ConvTranspose", "not every output of a ConvTranspose meets every tap")
        require(node.op != "Conv" or not is_padded(node), "the padding would not be shifted")
        assert weights is not None
        equation = "goit,gi->go" if self.outputs_first else "giot,gi->go"
        sums = np.einsum(equation, weights.numpy().reshape(self.view), shift.reshape(self.view[0], -1), dtype="f8")
        response: Array = sums.ravel() * parameter(node, "alpha", 1.0)
        require(max(abs(shift).max(), abs(response).max()) <= LARGEST_OFFSET, "so large a shift would cost digits")
        return response

    def _built(self, x: Value, weights: Value, bias: Array, build: Builder) -> Value:
        node, old = self.node, self.node.input(2)
        if node.op == "MatMul":
            product = build.like(node, *((x, weights) if self.position else (weights, x)))
            term = Rounded(bias if self.position else bias.reshape(-1, 1), weights.dtype)
            return build.Add(product, term) if bias.any() else product
        if old is None and not bias.any():
            return build.like(node, x, weights)
        if old is not None and np.array_equal(bias, exact(old)):
            return build.like(node, x, weights, old, beta=None)
        require(bias.size <= max(self._channels(of_input=False), exact(old).size), "the bias would grow")
        new = build.constant(Rounded(bias, weights.dtype), old.name if old else f"{weights.name}_bias")
        return build.like(node, x, weights, new, beta=None)
