"""What the samples make of a model's values. Each summary has a fixed size, however many samples there are."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from untranspose.ir.tensor import Array
from untranspose.precision.sites import Site

_BIN_SHIFT = 19  # leaves a float32's sign, its exponent and four bits of its mantissa
_CENTRES = ((np.arange(1 << 32 - _BIN_SHIFT, dtype=np.uint32) << _BIN_SHIFT) | 1 << _BIN_SHIFT - 1).view(np.float32)
_MOST_COUNTED = 1 << 18  # elements of one sample
_CUTS = 0.9 ** np.arange(16)  # the shares of an extreme at which a range may end
_STEPS = 255
_MOST_KEPT = 32  # samples
_RARELY = 0.2


class Scale(NamedTuple):
    """How a value is held in uint8."""

    step: float
    zero: int

    def widened(self, factor: float) -> Scale:
        return self._replace(step=float(np.float32(self.step * factor)))


class Spread:
    """A histogram on a logarithmic grid, which needs no range in advance."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._counts = np.zeros(len(_CENTRES))

    def add(self, data: Array) -> None:
        if data.size:
            self.low, self.high = float(np.minimum(self.low, data.min())), float(np.maximum(self.high, data.max()))
            counted = data.ravel()[:: _stride(data.size)].view(np.uint32) >> _BIN_SHIFT
            self._counts += np.bincount(counted, minlength=len(_CENTRES)) * (data.size / counted.size)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.high - self.low)

    def scale(self) -> Scale:
        """That with the least squared error, of rounding and clipping together."""
        held = np.flatnonzero(self._counts)
        counts, numbers = self._counts[held], np.clip(_CENTRES[held].astype(float), self.low, self.high)
        lows, highs = self.low * _CUTS, self.high * _CUTS
        below, above = (
            np.maximum(sign * (numbers - ends[:, None]), 0) ** 2 @ counts for sign, ends in ((-1, lows), (1, highs))
        )
        rounded = counts[np.abs(numbers) > 1e-30].sum() * ((highs - lows[:, None]) / _STEPS) ** 2 / 12
        first, second = np.unravel_index(np.argmin(rounded + below[:, None] + above), rounded.shape)
        step = max(float(highs[second] - lows[first]) / _STEPS, 1e-12)
        return Scale(float(np.float32(step)), round(float(-lows[first]) / step))


def _stride(size: int) -> int:
    """One that shares no factor with the size, and so visits every channel."""
    stride = -(-size // _MOST_COUNTED)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def zero_for_rows(rows: Array | None) -> int:
    """The zero point that gives the finest steps when each row has a step of its own."""
    if rows is None:
        return _STEPS // 2
    zeros = np.arange(1, _STEPS)
    steps = np.maximum(rows.max(-1).reshape(-1, 1) / (_STEPS - zeros), rows.min(-1).reshape(-1, 1) / -zeros)
    return int(zeros[np.square(steps).sum(0).argmin()])


class Channels:
    """The extremes of each channel over all samples, its mean, and its extremes in some of the samples."""

    def __init__(self, axis: int) -> None:
        self.axis = axis
        self.low, self.high, self._sum, self._count = np.array(np.inf), np.array(-np.inf), np.zeros(1), 0
        self._ends: dict[int, Array] = {}

    def add(self, data: Array) -> None:
        if data.size:
            others = tuple(axis for axis in range(-data.ndim, 0) if axis != self.axis)
            low, high = data.min(others), data.max(others)
            self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
            self._ends[self._count % _MOST_KEPT] = np.array([low, high])
            self._sum, self._count = self._sum + data.mean(others), self._count + 1

    @property
    def mean(self) -> Array:
        return np.asarray(self._sum / self._count)

    def usual_spread(self, centre: Array) -> Array:
        """It is large only for a channel that is loud in nearly all samples. Others are loud by what a sample shows."""
        return np.asarray(np.quantile(np.abs([*self._ends.values()] - centre).max(1), _RARELY, axis=0))


class Rows:
    """A random choice of what a layer multiplies by its weights: rows of its input, or patches for a Conv."""

    def __init__(self, site: Site, count: int, samples: int) -> None:
        assert site.layer is not None
        self._layer, self._attributes = site.layer, site.nodes[0].attributes
        self._count, self._share = count, -(-count // samples)
        self._rng, self._parts = np.random.default_rng(0), list[Array]()

    def add(self, data: Array) -> None:
        if data.size and sum(map(len, self._parts)) < self._count:
            self._parts.append(self._patches(data) if self._layer.kernel else self._rows(data))

    def _rows(self, data: Array) -> Array:
        rows = np.moveaxis(data, self._layer.axis, -1)
        count = math.prod(rows.shape[:-1])
        chosen = self._rng.choice(count, min(count, self._share), replace=False)
        return np.asarray(rows[np.unravel_index(chosen, rows.shape[:-1])] if rows.ndim > 1 else rows[None])[:, None]

    def _patches(self, data: Array) -> Array:
        kernel, sides = np.array(self._layer.kernel), np.array(data.shape[2:])
        count = min(len(data) * math.prod(sides), self._share)
        offsets = (np.indices(tuple(kernel)).reshape(len(kernel), -1).T - kernel // 2) * self._attributes.get(
            "dilations", 1
        )
        places = self._rng.integers(0, sides, (count, 1, len(sides))) + offsets  # patch, tap, axis
        is_inside = ((places >= 0) & (places < sides)).all(-1, keepdims=True)
        images = self._rng.integers(0, len(data), (count, 1))
        index = (images, *np.moveaxis(places % sides, -1, 0))
        taps = np.moveaxis(data, 1, -1)[index] * is_inside
        by_group = taps.reshape(count, len(offsets), self._layer.group, -1).swapaxes(1, 2)
        return np.asarray(by_group.reshape(count, self._layer.group, -1))

    def array(self) -> Array | None:
        """[row, group, tap and channel]. None if the layer never got anything."""
        self._parts = [np.concatenate(self._parts)] if len(self._parts) > 1 else self._parts
        return self._parts[0] if self._parts else None
