"""Constant data, read only when someone asks for its values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

Array = NDArray[Any]

_PACKED_BITS: dict[int, int] = {
    TensorProto.UINT2: 2,
    TensorProto.INT2: 2,
    TensorProto.UINT4: 4,
    TensorProto.INT4: 4,
    TensorProto.FLOAT4E2M1: 4,
    TensorProto.FLOAT6E2M3: 6,
    TensorProto.FLOAT6E3M2: 6,
}
_BITS = {
    dtype: _PACKED_BITS.get(dtype, 8 * helper.tensor_dtype_to_np_dtype(dtype).itemsize)
    for dtype in helper.get_all_tensor_dtypes()
}
_KEPT_ELEMENTS = 1024


def element_bits(dtype: int) -> int:
    """Width of one element; an unknown type counts as float32."""
    return _BITS.get(dtype, 32)


class Tensor:
    """Immutable data whose type and shape are known without reading it."""

    __slots__ = ("__weakref__", "_kept", "_read", "dtype", "shape")

    def __init__(self, dtype: int, shape: tuple[int, ...], read: Callable[[], Array]) -> None:
        self.dtype = dtype
        self.shape = shape
        self._read = read
        self._kept: Array | None = None

    @staticmethod
    def of(array: Array) -> Tensor:
        return Tensor(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, lambda: array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return -(-self.size * element_bits(self.dtype) // 8)

    def numpy(self) -> Array:
        """The values, which the caller must not change. Large ones are read anew, so that weights never pile up."""
        if self._kept is not None:
            return self._kept
        array = np.asarray(self._read())
        if array.size <= _KEPT_ELEMENTS:
            self._kept = array
        return array

    def derive(self, shape: tuple[int, ...], change: Callable[[Array], Array]) -> Tensor:
        """A tensor of the same type whose values are `change` of these, computed when they are read."""
        return Tensor(self.dtype, shape, lambda: change(self.numpy()))
