"""ONNX's element types as numpy holds them, and as a file does.

onnx's own helpers cannot be used for this: before 1.19 they take bfloat16 and the narrower types for wider ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import TensorProto, helper

# By name, as an older onnx lacks some of them.
_NARROW = {
    "BFLOAT16": (ml_dtypes.bfloat16, 16),
    "FLOAT8E4M3FN": (ml_dtypes.float8_e4m3fn, 8),
    "FLOAT8E4M3FNUZ": (ml_dtypes.float8_e4m3fnuz, 8),
    "FLOAT8E5M2": (ml_dtypes.float8_e5m2, 8),
    "FLOAT8E5M2FNUZ": (ml_dtypes.float8_e5m2fnuz, 8),
    "FLOAT8E8M0": (ml_dtypes.float8_e8m0fnu, 8),
    "FLOAT6E2M3": (ml_dtypes.float6_e2m3fn, 6),
    "FLOAT6E3M2": (ml_dtypes.float6_e3m2fn, 6),
    "FLOAT4E2M1": (ml_dtypes.float4_e2m1fn, 4),
    "INT4": (ml_dtypes.int4, 4),
    "UINT4": (ml_dtypes.uint4, 4),
    "INT2": (ml_dtypes.int2, 2),
    "UINT2": (ml_dtypes.uint2, 2),
}


def _describe(dtype: int) -> tuple[np.dtype[Any], int]:
    if narrow := _NARROW.get(TensorProto.DataType.Name(dtype)):
        return np.dtype(narrow[0]), narrow[1]
    plain = np.dtype(helper.tensor_dtype_to_np_dtype(dtype))  # noqa: TID251
    return plain, 8 * plain.itemsize


_TYPES = {dtype: _describe(dtype) for dtype in helper.get_all_tensor_dtypes()}
_BY_NUMPY = {held: dtype for dtype, (held, _) in _TYPES.items()}


class UnknownTypeError(LookupError):
    """A type is needed that inference has not found. A rule that meets this declines."""


def numpy_dtype(dtype: int) -> np.dtype[Any]:
    if dtype not in _TYPES:
        raise UnknownTypeError("the type of an operand is unknown")
    return _TYPES[dtype][0]


def element_type(held: DTypeLike) -> int:
    """Raises KeyError for a type that ONNX does not have."""
    return TensorProto.STRING if np.dtype(held).kind == "U" else _BY_NUMPY[np.dtype(held)]


def element_bits(dtype: int) -> int:
    """Width of one element; an unknown type counts as float32."""
    return _TYPES[dtype][1] if dtype in _TYPES else 32


def from_raw(data: bytes, dtype: int, shape: Sequence[int]) -> NDArray[Any]:
    """Read `raw_data`: little-endian, with elements narrower than a byte packed from the lowest bit up."""
    held, bits = _TYPES[dtype]
    if bits >= 8:
        return np.frombuffer(data, held.newbyteorder("<")).reshape(shape)
    stream = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[: math.prod(shape) * bits]
    return np.packbits(stream.reshape(-1, bits), axis=1, bitorder="little").view(held).reshape(shape)


def to_raw(array: NDArray[Any]) -> bytes:
    """The inverse of `from_raw`."""
    bits = element_bits(element_type(array.dtype))
    if bits >= 8:
        return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    stream = np.unpackbits(array.reshape(-1, 1).view(np.uint8), axis=1, count=bits, bitorder="little")
    return np.packbits(stream, bitorder="little").tobytes()


def from_entries(entries: Sequence[float], dtype: int, shape: Sequence[int]) -> NDArray[Any]:
    """Read a field such as `int32_data` where it does not hold plain values.

    An entry is half of a complex number, the bits of a narrow element, or a byte of 2- or 4-bit elements.
    """
    held, bits = _TYPES[dtype]
    if held.kind == "c":
        return np.array(entries, f"f{held.itemsize // 2}").view(held).reshape(shape)
    codes = np.array(entries, np.int32).astype(f"u{held.itemsize}")
    return from_raw(codes.tobytes(), dtype, shape) if bits in (2, 4) else codes.view(held).reshape(shape)
