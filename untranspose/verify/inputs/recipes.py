"""Ways to fill an input with values, the most promising first."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from onnx import TensorProto

from untranspose.ir.elements import element_bits
from untranspose.ir.tensor import Array
from untranspose.verify.inputs.uses import Uses
from untranspose.verify.interface import Port


class Order(NamedTuple):
    """The arguments of a recipe."""

    rng: Generator
    shape: tuple[int, ...]
    main_shape: tuple[int, ...]  # of the largest input, which lengths and sizes are likely to describe
    length: int  # the longest free size of that input


Recipe = Callable[[Order], Any]

_FEW = 4  # an input with no more elements than this is a setting rather than data
_MOST_SETTINGS = 4


def is_float(dtype: int) -> bool:
    return "FLOAT" in TensorProto.DataType.Name(dtype) or dtype == TensorProto.DOUBLE


def settings_of(port: Port, uses: Uses) -> list[float]:
    """The values worth a run each, if the input is one number that chooses between branches."""
    if port.dims is None or any(dim != 1 for dim in port.dims) or port.dtype == TensorProto.STRING:
        return []
    if port.dtype == TensorProto.BOOL:
        return [False, True]
    values = [*uses.equals, *(threshold + step for threshold in uses.thresholds for step in (1, -1))]
    if uses.equals:  # and one that equals none of them, of a like size: 8000 beside 16000
        least = min(uses.equals)
        values.append(least // 2 if least > 1 else max(uses.equals) + 1)
    fitting = [value for value in values if math.isfinite(value) and np.array(value).astype(port.numpy_dtype) == value]
    return list(dict.fromkeys(fitting))[:_MOST_SETTINGS]


def is_setting(port: Port) -> bool:
    dims = port.dims
    return dims is not None and len(dims) <= 1 and all(isinstance(dim, int) and dim <= _FEW for dim in dims)


def recipes_for(port: Port, uses: Uses, words: Sequence[str]) -> list[Recipe]:
    if port.dtype == TensorProto.STRING:
        return [lambda order: np.array(words, object)[order.rng.integers(0, len(words), order.shape)]]
    if port.dtype == TensorProto.BOOL:
        return [_mask, constant(1), constant(0)]
    if is_float(port.dtype) and uses.table_rows is None:
        # Scales and speeds are near 1; logarithms and roots need positive data; some models expect raw pixels.
        positive = [_uniform(0.6, 1.4), _uniform(0.05, 0.95)]
        return (
            [*positive, _normal, _uniform(0, 255)]
            if is_setting(port)
            else [_normal, positive[1], _uniform(0, 255), positive[0]]
        )

    small = [_integers(1, 4), _integers(0, 2), constant(1), constant(0)]
    if uses.table_rows:
        return [_integers(0, min(uses.table_rows, _largest(port) + 1)), *small]
    if element_bits(port.dtype) <= 16:
        signed = TensorProto.DataType.Name(port.dtype).startswith("INT")
        return [_integers(-_largest(port) - 1 if signed else 0, _largest(port) + 1), *small]
    if port.dims is not None and len(port.dims) <= 1:
        return [_lengths, _sizes, *small] if uses.is_length else [*small, _sizes, _lengths]
    return [_mask, *small, _integers(1, 100)] if uses.is_mask else [_integers(1, 100), _integers(1, 10), *small]


def constant(value: float) -> Recipe:
    return lambda order: np.full(order.shape, value)


def vary(default: Array, rng: Generator) -> Array:
    """Other values for a weight that may be overridden, as plausible as its own. Integers may be shapes, and stay."""
    if default.dtype.kind == "f" and default.size > _FEW:
        factors = 0.5 + rng.random(default.shape, np.float32) / 2
        return np.asarray(default * factors if default.any() else factors, default.dtype)
    if default.dtype.kind == "f":  # the 1s may be a Resize's scales
        return np.asarray(np.where(default == 1, default, default * 1.5 + (default == 0) / 4), default.dtype)
    return np.roll(default, 1) if default.dtype.itemsize == 1 else default


def nudge(data: Any, rng: Generator) -> Any:
    """Floats moved up or down by one rounding step; anything else as it is."""
    if not isinstance(data, np.ndarray) or data.dtype.kind != "f":
        return data
    towards = np.where(rng.random(data.shape) < 0.5, -np.inf, np.inf).astype(data.dtype)
    # Whole numbers may be counts or indices.
    return np.where(data == np.floor(data), data, np.nextafter(data, towards))


def _largest(port: Port) -> int:
    signed = not TensorProto.DataType.Name(port.dtype).startswith("UINT")
    return int(2 ** (element_bits(port.dtype) - signed) - 1)


def _normal(order: Order) -> Array:
    """Mostly within ±1, as audio, embeddings and scaled pixels are. Wilder values make generative models run long."""
    return order.rng.standard_normal(order.shape, np.float32) / 2


def _uniform(low: float, high: float) -> Recipe:
    return lambda order: low + (high - low) * order.rng.random(order.shape, np.float32)


def _integers(low: int, high: int) -> Recipe:
    return lambda order: order.rng.integers(low, high, order.shape, np.int32 if high < 2**31 else np.int64)


def _mask(order: Order) -> Array:
    """Mostly ones, and no row without any."""
    mask = np.atleast_1d(order.rng.random(order.shape, np.float32) < 0.7)
    if mask.shape[-1] > 1:
        mask[..., 0] = True
    return mask.reshape(order.shape)


def _lengths(order: Order) -> Array:
    """The first is the full length, as in a padded batch."""
    lengths = order.rng.integers((order.length + 1) // 2, order.length + 1, math.prod(order.shape))
    lengths[:1] = order.length
    return lengths.reshape(order.shape)


def _sizes(order: Order) -> Array:
    count = math.prod(order.shape)
    return np.resize(np.array(order.main_shape[-count:] or (1,)), order.shape)
