"""Rounding a layer's weights to integers, so that its results change as little as they can."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from untranspose.analysis.layers import Layer
from untranspose.ir.tensor import Array

_DAMPING = 0.01  # of the inputs' mean square
_BATCH = 64  # inputs whose errors are handed on together
_SPAN = 1536  # inputs that make up for one another, since the work grows with the square of this
_CUTS = (1, 0.9, 0.8, 0.7)  # the shares of a block's peak at which four bits may clip
_LARGEST_PAIR = 128  # without VNNI, x86 adds two products with uint8 in 16 bits, which saturate


class Integers(NamedTuple):
    """Weights as [group, input, output], where a Conv's inputs are its taps times its channels."""

    integers: Array
    scales: Array  # [group, block of inputs, output]
    bias: Array | None  # [output]


def matrices_of(layer: Layer) -> Array:
    """Its weights in the order of `Integers`, which is the one in which onnxruntime's int8 kernels add."""
    weights = layer.weights.numpy()
    by_group = weights.reshape(layer.group, layer.outputs // layer.group, weights.shape[1], -1).transpose(0, 3, 2, 1)
    matrices: Array = np.ascontiguousarray(by_group, np.float32)
    return matrices.reshape(layer.group, -1, layer.outputs // layer.group)


def as_kernel(matrices: Array, layer: Layer, shape: tuple[int, ...]) -> Array:
    """The inverse of `matrices_of`, for a Conv that stores its weights in `shape`."""
    by_tap = matrices.reshape(layer.group, -1, shape[1], matrices.shape[-1])
    kernel: Array = by_tap.transpose(0, 3, 2, 1).reshape(shape)
    return kernel


def round_weights(
    weights: Array, bias: Array | None, rows: Array | None, *, bits: int = 8, block: int = 0, in_pairs: bool = False
) -> Integers:
    """`rows` are samples of the input, as [row, group, input]. `block` inputs share a scale, and with 0 all do.

    With `in_pairs`, no two neighbours add up to more than a CPU without VNNI can multiply by 255.
    """
    groups, inputs, outputs = weights.shape
    highest, block = 2 ** (bits - 1) - 1, block or inputs
    lowest = -highest - (bits < 8)
    blocks = weights.reshape(groups, -1, block, outputs)
    peaks = np.abs(blocks).max(2)
    if in_pairs and inputs > 1:
        peaks = np.maximum(peaks, np.abs(weights[:, : inputs - 1 : 2] + weights[:, 1::2]).max(1, keepdims=True))
    scales = np.where(peaks > 1e-30, peaks / highest, 1).astype(np.float32)
    if bits < 8:
        scales = _clipping_scales(blocks, scales, lowest, highest)
    if rows is None or not 1 < min(inputs, _SPAN) <= 8 * len(rows):
        integers = np.rint(blocks / scales[:, :, None]).clip(lowest, highest).astype(np.int8).reshape(weights.shape)
    else:
        centred = rows if bias is None else rows - rows.mean(0)  # the bias makes up for the mean
        integers = np.empty(weights.shape, np.int8)
        for span in (slice(start, start + _SPAN) for start in range(0, inputs, _SPAN)):
            steps = scales[:, span.start // block : -(-span.stop // block)] if block < inputs else scales
            feedback = _feedback(centred[:, :, span])
            integers[:, span] = _with_feedback(weights[:, span], steps, feedback, lowest, highest, in_pairs)
    if bias is not None and rows is not None:
        errors = (blocks - integers.reshape(blocks.shape) * scales[:, :, None]).reshape(weights.shape)
        bias = bias + (rows.mean(0)[:, None] @ errors).ravel()
    return Integers(integers, scales, bias)


def _clipping_scales(blocks: Array, scales: Array, lowest: int, highest: int) -> Array:
    def error(cut: float) -> Array:
        steps = scales[:, :, None] * np.float32(cut)
        return np.asarray(np.square(np.rint(blocks / steps).clip(lowest, highest) * steps - blocks).sum(2))

    return np.asarray(scales * np.array(_CUTS, np.float32)[np.argmin([error(cut) for cut in _CUTS], axis=0)])


def _feedback(rows: Array) -> Array:
    """[group, input, earlier input]: how much of an earlier weight's error a later one can make up for, as in GPTQ.

    The fewer the rows, the less their correlations are believed.
    """
    by_group = np.ascontiguousarray(rows.transpose(1, 0, 2)[:, :, ::-1])
    covariance = by_group.transpose(0, 2, 1) @ by_group
    variances = np.einsum("gii->gi", covariance)
    variances += variances * (0.1 * rows.shape[2] / len(rows)) + _DAMPING * variances.mean(1, keepdims=True) + 1e-20
    factor = np.linalg.cholesky(covariance)[:, ::-1, ::-1]
    return np.ascontiguousarray((factor / np.einsum("gii->gi", factor)[:, None]).transpose(0, 2, 1))


def _with_feedback(weights: Array, scales: Array, feedback: Array, lowest: int, highest: int, in_pairs: bool) -> Array:
    """Round one input's weights after another, each moved to make up for the errors of those before."""
    integers, errors, inputs = np.empty(weights.shape, np.int8), np.empty_like(weights), weights.shape[1]
    for start in range(0, inputs, _BATCH):
        batch = slice(start, start + _BATCH)
        wanted = weights[:, batch] + feedback[:, batch, :start] @ errors[:, :start]
        for at in range(start, min(start + _BATCH, inputs)):
            scale = scales[:, at * scales.shape[1] // inputs]
            moved = wanted[:, at - start] + (feedback[:, at, None, start:at] @ errors[:, start:at])[:, 0]
            whole = np.rint(moved / scale)
            if in_pairs and at % 2:
                first = integers[:, at - 1].astype(np.float32)
                whole = np.minimum(np.maximum(whole, -_LARGEST_PAIR - first), _LARGEST_PAIR - first)
            integers[:, at] = whole = np.minimum(np.maximum(whole, lowest), highest)
            errors[:, at] = weights[:, at] - whole * scale
    return integers
