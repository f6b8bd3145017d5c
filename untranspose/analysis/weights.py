"""Arithmetic on weights that runs only when they are written, in float64, and rounds once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from untranspose.ir import Tensor
from untranspose.ir.tensor import Array

_DEEPEST = 16  # the longest chain of lazy tensors, each of which reads the one before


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
    """As float32. A long chain of lazy tensors is computed now, to keep the recursion shallow."""
    if tensor.dtype == TensorProto.FLOAT:
        return tensor
    result = _Computed(TensorProto.FLOAT, tensor.shape, lambda: np.asarray(tensor.numpy(), np.float32, order="C"))
    result.depth = getattr(tensor, "depth", 0)
    return result if result.depth < _DEEPEST else Tensor.of(result.numpy())


def added(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return computed(a.shape, np.add, a, b) if a and b else a or b
