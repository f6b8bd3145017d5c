"""The algebra of plain layers: their parts, their composition, and the nodes that apply one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from untranspose.analysis.layers import Layer, Window
from untranspose.analysis.weights import added, computed, rounded
from untranspose.ir import Value
from untranspose.ir.tensor import Array
from untranspose.rewrite import Builder, require


def applied(f: Layer, x: Value, build: Builder) -> Value:
    rank, bias = len(x.shape or ()), f.bias and rounded(f.bias)
    if f.window or f.axis != -1:
        require(f.axis == 1 - rank, "no operator maps that axis")
        f, window = as_conv(f)
        return build.Conv(
            x, rounded(f.weights), *filter(None, [bias]), kernel_shape=f.kernel, group=f.group, **window._asdict()
        )
    matrix = rounded(computed((f.inputs, f.outputs), np.transpose, f.weights))
    if bias and rank == 2 and build.opset >= 7 and build.has("Gemm"):
        return build.Gemm(x, matrix, bias)
    return build.Add(build.MatMul(x, matrix), bias) if bias else build.MatMul(x, matrix)


def as_conv(f: Layer) -> tuple[Layer, Window]:
    """The same layer with a window, and that window."""
    if f.window:
        return f, f.window
    ones = (1,) * (-1 - f.axis)
    window = Window(ones, ones, (0, 0) * len(ones))
    return replace(f, weights=computed((*f.weights.shape, *ones), np.asarray, f.weights), window=window), window


def of_channels(f: Layer, channels: Sequence[int]) -> Layer:
    """What these inputs add to the result of a layer without groups. The part with the last input has the bias."""
    weights = computed((f.outputs, len(channels), *f.kernel), lambda w: w[:, list(channels)], f.weights)
    return replace(f, weights=weights, bias=f.bias if channels[-1] == f.inputs - 1 else None)


def ungrouped(f: Layer) -> Layer:
    def spread(weights: Array) -> Array:
        blocks = weights.reshape(f.group, -1, *weights.shape[1:])
        return np.asarray(np.einsum("goi...,gh->gohi...", blocks, np.eye(f.group)))

    shape = (f.outputs, f.inputs, *f.kernel)
    return f if f.group == 1 else replace(f, weights=computed(shape, spread, f.weights), group=1)


def composed(first: Layer, second: Layer) -> Layer | None:
    """Both in one, unless both have a window, or the padding of `second` would have to hold the bias of `first`."""
    if first.axis != second.axis or (second.window and (first.window or (first.bias and any(second.window.pads)))):
        return None
    if min(first.group, second.group) > 1:
        return None  # the zeros between the groups would spread a NaN to other channels
    inner, outer = ungrouped(first), ungrouped(second)
    shape = (outer.outputs, inner.inputs, *outer.kernel, *inner.kernel)
    weights = computed(
        shape, lambda a, b: np.moveaxis(np.tensordot(a, b, (1, 0)), a.ndim - 1, 1), outer.weights, inner.weights
    )
    bias = first.bias and computed(
        (outer.outputs,), lambda w, b: w.reshape(*w.shape[:2], -1).sum(2) @ b, outer.weights, first.bias
    )
    return Layer(weights, added(bias, second.bias), first.axis, outer.window or inner.window)
