"""Constant data, read only when someone asks for its values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untranspose.ir.elements import element_bits, element_type

Array = NDArray[Any]

_KEPT_ELEMENTS = 1024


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
        return Tensor(element_type(array.dtype), array.shape, lambda: array)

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
