"""Constants that absorb scales and shifts, and are rounded only once however many they absorb."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from untranspose.ir import Tensor, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.tensor import Array
from untranspose.rewrite import DeclinedError, require

_LARGEST_FACTOR = 1e12  # leaves room for any weight that is not itself near overflow


class Rounded(Tensor):
    """A small constant that remembers what it was in float64."""

    __slots__ = ("exact",)

    def __init__(self, exact: Array, dtype: int) -> None:
        with np.errstate(over="ignore"):
            stored = np.asarray(exact, numpy_dtype(dtype))
        require(np.isfinite(stored).all(), "a constant would not be finite")
        require(dtype != TensorProto.FLOAT16 or np.array_equal(stored, exact), "float16 would round a constant")
        super().__init__(dtype, stored.shape, lambda: stored)
        self.exact = exact


class Rescaled(Tensor):
    """Weights, seen in the shape `view`, times factors that broadcast to it. They are multiplied when they are read."""

    __slots__ = ("factors", "source", "view")
    source: Tensor
    view: tuple[int, ...]
    factors: Sequence[Array]

    def __init__(self, source: Tensor, view: tuple[int, ...], factor: Array) -> None:
        others: Sequence[Array] = ()
        if isinstance(source, Rescaled) and source.view == view:
            others, source = source.factors, source.source
        merged = np.prod([factor, *(other for other in others if other.shape == factor.shape)], axis=0)
        factors = [merged, *(other for other in others if other.shape != factor.shape)]
        require(np.prod([abs(each).max() for each in factors]) < _LARGEST_FACTOR, "the weights might overflow")

        def read() -> Array:
            weights = source.numpy().reshape(view)
            result = np.empty_like(weights)
            # einsum widens a few elements at a time, so no float64 copy of the whole is made.
            np.einsum("..." + ",..." * len(factors), weights, *factors, out=result, dtype="f8", casting="same_kind")
            return result.reshape(source.shape)

        super().__init__(source.dtype, source.shape, read)
        self.source, self.view, self.factors = source, view, factors


def exact(value: Value | None, absent: float = 0.0) -> Array:
    """A small constant in float64, or `absent` for an input that is left out."""
    if value is None:
        return np.array(absent)
    if value.tensor is None:
        raise DeclinedError(f"{value.name!r} is no constant")
    return value.tensor.exact if isinstance(value.tensor, Rounded) else value.tensor.numpy().astype(np.float64)
