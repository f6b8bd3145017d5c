"""Folds a scale and a shift of a layer's input or result into its weights, keeping its operator."""

from __future__ import annotations

import numpy as np

from untranspose.analysis import is_trained_layer
from untranspose.analysis.layers import Layer, stores_outputs_first, weights_position
from untranspose.ir import Node, Value
from untranspose.ir.tensor import Array
from untranspose.passes.fuse.weights.affine import LARGEST_OFFSET, Affine
from untranspose.passes.fuse.weights.arithmetic import Rescaled, Rounded, exact
from untranspose.passes.growth import replaceable
from untranspose.passes.padding import is_padded
from untranspose.rewrite import Builder, DeclinedError, parameter, require

_LARGEST_HALF_BIAS = 16.0
_HALF_PEAKS = 2.0**-12, 2.0**8  # for a channel's largest weight: clear of float16's subnormals, and of overflow


def followed_by(node: Node, affine: Affine, build: Builder) -> Value:
    """The layer, with `affine` applied to its result."""
    layer, bias = _layer_and_bias(node)
    scale, shift = affine.along(layer.axis, layer.outputs)
    try:
        bias = Affine(scale, shift).of_term(bias)
    except DeclinedError as reason:
        require(is_trained_layer(node), str(reason))  # trained sums rarely cancel the bias
        bias = bias * scale + shift
    return _built(layer, layer.source, _scaled(layer, scale, build, is_first=stores_outputs_first(node)), bias, build)


def followed_in_float16(node: Node, affine: Affine, build: Builder) -> Value:
    """Like `followed_by`, where the new weights and bias lose no more than float16's last digit."""
    layer, bias = _layer_and_bias(node)
    scale, shift = affine.along(layer.axis, layer.outputs)
    bias = bias * scale + shift
    require(abs(bias).max() <= _LARGEST_HALF_BIAS, "rounding so large a bias would show")
    sizes = abs(layer.weights.numpy()).reshape(layer.outputs, -1)
    # A filter such as (1, 1, 1, -3) would no longer give 0 on a flat image.
    require(is_trained_layer(node) or np.unique(sizes).size == sizes.size, "its weights may be made to cancel")
    peaks = sizes.max(axis=1) * abs(scale)
    is_normal = (peaks == 0) | ((peaks >= _HALF_PEAKS[0]) & (peaks <= _HALF_PEAKS[1]))
    require(is_normal.all(), "the weights of a channel would overflow or lose digits")
    weights = _scaled(layer, scale, build, is_first=stores_outputs_first(node))
    return _built(layer, layer.source, weights, bias.astype(np.float16).astype(np.float64), build)


def reading(node: Node, x: Value, affine: Affine, build: Builder) -> Value:
    """The layer, applied to `affine` of `x`."""
    layer, bias = _layer_and_bias(node)
    scale, shift = affine.along(-2 if parameter(node, "transA") else layer.axis, layer.inputs)
    weights = _scaled(layer, scale, build, is_first=not stores_outputs_first(node))
    if affine.shifts:
        require(node.op != "ConvTranspose", "not every output of a ConvTranspose meets every tap")
        require(node.op != "Conv" or not is_padded(node), "the padding would not be shifted")
        taps = layer.weights.numpy().reshape(layer.group, layer.outputs // layer.group, layer.inputs // layer.group, -1)
        sums = np.einsum("goit,gi->go", taps, shift.reshape(layer.group, -1), dtype="f8")
        response = sums.ravel() * parameter(node, "alpha", 1.0)
        require(max(abs(shift).max(), abs(response).max()) <= LARGEST_OFFSET, "so large a shift would cost digits")
        bias = bias + response
    return _built(layer, x, weights, bias, build)


def _layer_and_bias(node: Node) -> tuple[Layer, Array]:
    """The bias is in float64, in the shape in which the node has it."""
    if (layer := Layer.of(node)) is None:
        raise DeclinedError(f"{node.op} {node.label!r} has no constant matrix or kernel")
    require(weights_position(node) or len(layer.source.shape or ()) > 1, "its input may be a vector")
    return layer, exact(node.input(2)) * parameter(node, "beta", 1.0)


def _scaled(layer: Layer, scale: Array, build: Builder, *, is_first: bool) -> Value:
    """Its stored weights, scaled along their first axis or along the second axis of each group."""
    weights = layer.nodes[0].operand(weights_position(layer.nodes[0]))
    if (scale == 1).all():
        return weights
    stored = replaceable(weights, build)
    view = (layer.group, stored.shape[0] // layer.group, stored.shape[1], -1)
    factor = scale.reshape(layer.group, *((-1, 1) if is_first else (1, -1)), 1)
    return build.constant(Rescaled(stored, view, factor), weights.name)


def _built(layer: Layer, x: Value, weights: Value, bias: Array, build: Builder) -> Value:
    node, old = layer.nodes[0], layer.nodes[0].input(2)
    if node.op == "MatMul":
        product = build.like(node, *((x, weights) if weights_position(node) else (weights, x)))
        term = Rounded(bias if weights_position(node) else bias.reshape(-1, 1), weights.dtype)
        return build.Add(product, term) if bias.any() else product
    if old is None and not bias.any():
        return build.like(node, x, weights)
    if old is not None and np.array_equal(bias, exact(old)):
        return build.like(node, x, weights, old, beta=None)
    require(bias.size <= max(layer.outputs, exact(old).size), "the bias would grow")
    new = build.constant(Rounded(bias, weights.dtype), old.name if old else f"{weights.name}_bias")
    return build.like(node, x, weights, new, beta=None)
