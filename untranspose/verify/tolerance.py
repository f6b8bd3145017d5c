"""Whether two results are the same, up to rounding."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from untranspose.ir import Model, Value
from untranspose.ir.elements import element_type
from untranspose.ir.tensor import Array
from untranspose.ops.traits import COPIES, MEASURES

# The error allowed, as a share of the element itself and of the scale around it. Coarsest type first.
_SHARES: dict[int, tuple[float, float]] = {
    TensorProto.BFLOAT16: (2e-2, 4e-2),
    TensorProto.FLOAT16: (2e-3, 1e-2),
    TensorProto.FLOAT: (1e-5, 1e-4),
    TensorProto.DOUBLE: (1e-11, 1e-10),
}
_CHOOSING = (
    TensorProto.BOOL,
    TensorProto.INT64,
)  # the precision of a condition or an index does not limit the result's
_NOISE_FACTOR = 16
# However noisy the original is, noise excuses no more than this share of the peak, plus what is lost in cancellation.
_NOISE_CAP, _CANCELLATION = 1e-2, 1e-5
_NEIGHBOURS = 32
_OUTLIER = 100
_UNDERFLOW, _NEGLIGIBLE = 16, 1e-3
_AMPLIFIED_NOISE_FACTOR = 4
_ABOUT_ZERO = {2: 1e-3, 4: _CANCELLATION, 8: 1e-12}  # by the bytes of a float: what is left when numbers near 1 cancel


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    computed_in: Collection[int] = ()  # a result is no more precise than the types that it passed through
    small_scale: float = 0.0  # a lower bound for the scale of a result with few elements
    is_touchy: bool = False  # on scaled or special values, where softmax and normalizations magnify rounding
    floor: float = 0.0  # an error that is always allowed, unless `atol` is given

    def shares(self, dtype: int) -> tuple[float, float]:
        return next(shares for coarse, shares in _SHARES.items() if coarse == dtype or coarse in self.computed_in)


def rounding_types(model: Model) -> list[frozenset[int]]:
    """For each output, the types that values are rounded to on the paths to it. The types must be inferred."""
    found: dict[Value, frozenset[int]] = {}
    for node in model.graph.walk():
        for position, value in enumerate(node.outputs):
            place = slice(position, position + 1) if node.op == "If" else slice(None)
            inner = [result for graph in node.subgraphs for result in graph.outputs[place]]
            sources = [] if node.op in MEASURES else [*filter(None, node.inputs), *inner]
            before = frozenset().union(*(found.get(one, ()) for one in sources if one.dtype not in _CHOOSING))
            own = {value.dtype} if value.dtype else {source.dtype for source in sources}
            found[value] = before if node.op in COPIES or node.op == "Constant" else before | own
    return [found.get(value, frozenset()) for value in model.graph.outputs]


@dataclass(frozen=True)
class Comparison:
    error: float = 0.0
    relative_error: float = 0.0
    problem: str = ""  # empty if they agree


def compare(expected: Any, actual: Any, tolerance: Tolerance, nudged: Sequence[Any] | None = None) -> Comparison:
    """Compare tensors, sequences, maps or optionals.

    `nudged` are the original's results on inputs that were moved by one rounding step. They show how much of a
    result is noise. Empty means that there was nothing to nudge, and None that it has not been tried.
    """
    old, new = dict(_leaves(expected)), dict(_leaves(actual))
    if list(old) != list(new):
        return Comparison(1.0, 1.0, f"it is {_describe(expected)} in the original and {_describe(actual)} now")
    others = [dict(_leaves(result)) for result in nudged or ()]
    error = relative_error = 0.0
    for path, array in old.items():
        alike = [other[path] for other in others if path in other and other[path].shape == array.shape]
        one = _compare_arrays(array, new[path], tolerance, None if nudged is None else alike)
        if one.problem:
            where = f"in its element {list(path)}, " if path else ""
            return Comparison(one.error, one.relative_error, where + one.problem)
        error, relative_error = max(error, one.error), max(relative_error, one.relative_error)
    return Comparison(error, relative_error)


def is_within_noise(expected: Any, actual: Any, nudged: Sequence[Any]) -> bool:
    """Whether `actual` is, on the whole, at most a few times as far from `expected` as the nudged results are."""
    return _distance(expected, actual) <= _AMPLIFIED_NOISE_FACTOR * max(_distance(expected, one) for one in nudged)


def _distance(expected: Any, actual: Any) -> float:
    """The Euclidean distance, which is infinite between different shapes."""
    old, new = dict(_leaves(expected)), dict(_leaves(actual))
    if [(path, array.shape) for path, array in old.items()] != [(path, array.shape) for path, array in new.items()]:
        return math.inf
    return math.hypot(*(float(np.linalg.norm(_distances(array, new[path]))) for path, array in old.items()))


def _distances(old: Array, new: Array) -> Array:
    """For each element. Different strings, or a NaN on one side, count as the peak's magnitude."""
    if old.dtype.kind in "OU":
        return np.ravel(old != new).astype(float)
    first, second = (np.ravel(array).astype(complex if old.dtype.kind == "c" else float) for array in (old, new))
    with np.errstate(all="ignore"):
        is_same = (first == second) | (np.isnan(first) & np.isnan(second))
        distances: Array = np.where(is_same, 0, np.abs(first - second))
    return np.where(np.isfinite(distances), distances, peak_of(old) or 1.0)


def peak_of(data: Any) -> float:
    """The largest finite magnitude."""
    return float(_magnitudes(data).max(initial=0))


def typical_of(data: Any) -> float:
    """The median magnitude of what is neither 0 nor infinite."""
    return float(np.median(magnitudes)) if (magnitudes := _magnitudes(data)).size else 0.0


def _magnitudes(data: Any) -> Array:
    arrays = [array for _, array in _leaves(data) if array.dtype.kind not in "OU"]
    parts = [np.abs(array.astype(complex if array.dtype.kind == "c" else float)).ravel() for array in arrays]
    return np.concatenate([part[np.isfinite(part) & (part > 0)] for part in parts] or [np.zeros(0)])


def has_nan(data: Any) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for _, array in _leaves(data))


def is_empty(data: Any) -> bool:
    return not any(array.size for _, array in _leaves(data))


def weakness(results: Sequence[Any]) -> str:
    """Why these results of one output prove nothing, or an empty text."""
    arrays = [array.ravel() for result in results for _, array in _leaves(result) if array.size]
    if not arrays:
        return "empty"
    if all(array.dtype.kind not in "OU" and not np.isfinite(array).any() for array in arrays):
        return "all NaN" if all(np.isnan(array).all() for array in arrays) else "all NaN or infinite"
    if sum(array.size for array in arrays) > 1 and all((array == arrays[0][0]).all() for array in arrays):
        return "constant"
    return ""


def is_about_zero(results: Sequence[Any]) -> bool:
    arrays = (array for result in results for _, array in _leaves(result))
    return all(array.dtype.kind == "f" and peak_of(array) < _ABOUT_ZERO.get(array.itemsize, 0) for array in arrays)


def ignores_inputs(results: Sequence[Any]) -> bool:
    """Whether runs on different inputs gave the same floats, up to rounding, as far as their shapes overlap."""
    first, *others = results
    if not others or not all(isinstance(one, np.ndarray) and one.dtype.kind == "f" and one.size for one in results):
        return False
    for other in others:
        overlap = tuple(slice(min(sizes)) for sizes in zip(first.shape, other.shape, strict=False))
        if first.ndim != other.ndim or compare(first[overlap], other[overlap], Tolerance(), nudged=[]).problem:
            return False
    return True


def _leaves(data: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Array]]:
    if isinstance(data, list):
        for index, item in enumerate(data):
            yield from _leaves(item, (*path, index))
    elif isinstance(data, dict):  # onnxruntime hands over a map's float32 values as Python floats
        keys = sorted(data)
        values = np.array([data[key] for key in keys])
        yield (*path, *keys), values.astype(np.float32) if values.dtype.kind == "f" else values
    elif data is not None:
        yield path, np.asarray(data)


def _describe(data: Any) -> str:
    if isinstance(data, np.ndarray):
        return f"{data.dtype}{list(data.shape)}"
    if isinstance(data, list):
        return f"a sequence of {len(data)}" + (f" that starts with {_describe(data[0])}" if data else "")
    return f"a map with the keys {sorted(data)[:10]}" if isinstance(data, dict) else "absent"


def _compare_arrays(old: Array, new: Array, tolerance: Tolerance, nudged: Sequence[Array] | None) -> Comparison:
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return Comparison(peak_of(old) or 1.0, 1.0, f"it is {_describe(old)} in the original and {_describe(new)} now")
    if np.array_equal(old, new):
        return Comparison()
    dtype = 0 if old.dtype.kind in "OU" else element_type(old.dtype)
    if dtype not in _SHARES:  # integers, and floats so coarse that they are quantized values
        wrong = (old != new) & ((old == old) | (new == new))
        if not wrong.any():
            return Comparison()
        worst = float(_distances(old, new).max()) or 1.0
        return Comparison(worst, worst / max(peak_of(old), worst), _point_at(wrong, wrong, old, new, "differ"))

    with np.errstate(all="ignore"):
        expected, actual = (
            np.atleast_1d(array).astype(np.promote_types(old.dtype, np.float32)) for array in (old, new)
        )
        finite = np.isfinite(expected) & np.isfinite(actual)
        wrong = ~(finite | (expected == actual) | (np.isnan(expected) & np.isnan(actual)))
        if wrong.any():
            problem = _point_at(wrong, wrong, old, new, "are NaN or infinite on one side only")
            return Comparison(peak_of(old) or 1.0, 1.0, problem)
        expected[~finite] = actual[~finite] = 0
        error, magnitude = np.abs(actual - expected), np.abs(expected)
        worst = float(error.max())
        relative_error = worst / float(max(magnitude.max(), np.abs(actual).max())) if worst else 0.0

        own_share, scale_share = tolerance.shares(dtype)
        excess = error - (own_share if tolerance.rtol is None else tolerance.rtol) * magnitude
        if (excess <= 0).all():
            return Comparison(worst, relative_error)
        if tolerance.atol is not None:
            allowed: Array | float = tolerance.atol
        else:
            allowed = _allowed_error(expected, actual, scale_share, nudged, tolerance.is_touchy)
            allowed = np.maximum(allowed, _least_allowed(expected, scale_share, tolerance))
        wrong = excess > allowed
    if not wrong.any():
        return Comparison(worst, relative_error)
    problem = _point_at(wrong, np.where(wrong, error, 0), old, new, "are out of tolerance")
    return Comparison(worst, relative_error, problem)


def _least_allowed(expected: Array, share: float, tolerance: Tolerance) -> float:
    """The error that is always allowed. Kernels differ in where they underflow, as in a saturated Softmax."""
    negligible = _NEGLIGIBLE * share * float(np.abs(expected).max()) * tolerance.is_touchy
    borrowed = share * tolerance.small_scale * (expected.size < _NEIGHBOURS)
    return max(_UNDERFLOW * float(np.finfo(expected.dtype).tiny), negligible, borrowed, tolerance.floor)


def _allowed_error(
    expected: Array, actual: Array, share: float, nudged: Sequence[Array] | None, is_touchy: bool
) -> Array:
    """A share of the scale around each element, so that a large part of a result hides no fault in a small part."""
    magnitude = np.abs(expected)
    # Huge values on which both agree, such as a mask's -1e9, say nothing about the rounding of the others.
    ordinary = magnitude <= _OUTLIER * np.maximum(magnitude, np.abs(actual))[expected != actual].max()
    magnitude[~ordinary] = 0
    peak = magnitude.max()
    # Nor does a common offset, as in probabilities that are all near 0.5.
    scale = min(peak, np.ptp(expected[ordinary])) if ordinary.sum() >= _NEIGHBOURS else peak
    if nudged is not None and not nudged:
        return np.asarray(share * peak)
    allowed: Array = share * np.minimum(_nearby_peak(magnitude), scale)
    if nudged is None:
        return allowed
    noise = np.max([np.abs(np.atleast_1d(other).astype(expected.dtype) - expected) for other in nudged], axis=0)
    noise[~(np.isfinite(noise) & ordinary)] = 0
    # A zero is often a clipped value, whose noise does not show in its own neighbourhood.
    noise = np.where((expected == 0) | (actual == 0), noise.max(), _nearby_peak(noise))
    cap = np.inf if is_touchy else max(_NOISE_CAP, share) * peak + _CANCELLATION
    return np.asarray(np.maximum(allowed, np.minimum(_NOISE_FACTOR * noise, cap)))


def _nearby_peak(magnitude: Array) -> Array:
    """For each element, the lowest peak among its neighbourhoods: its run in memory, and its slice along each axis."""
    flat = magnitude.ravel()
    starts = np.arange(0, max(flat.size - _NEIGHBOURS, 0) + 1, _NEIGHBOURS)
    peak = np.repeat(np.maximum.reduceat(flat, starts), np.diff(starts, append=flat.size)).reshape(magnitude.shape)
    for axis, size in enumerate(magnitude.shape):
        if size > 1 and flat.size // size >= _NEIGHBOURS // 4:
            others = tuple(other for other in range(magnitude.ndim) if other != axis)
            np.minimum(peak, magnitude.max(axis=others, keepdims=True), out=peak)
    return peak


def _point_at(wrong: Array, badness: Array, old: Array, new: Array, verb: str) -> str:
    position = int(np.argmax(badness))
    index = list(map(int, np.unravel_index(position, old.shape)))
    was, now = (repr(item) if isinstance(item, str) else str(item) for item in (old.flat[position], new.flat[position]))
    return (
        f"{int(wrong.sum())} of {old.size} elements {verb}; at {index} the original has {was} and the new model {now}"
    )
