"""How closely a lossy model agrees with the original, over any number of samples."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from untranspose.ir.tensor import Array

_FEWEST_WORDS = 1000  # from this size on, the last axis of a sequence is taken to be a vocabulary


@dataclass(frozen=True)
class OutputAgreement:
    """`error` is the root mean square of the difference over the original's deviation.

    For an output of integers it is the share of elements that differ, and there is no cosine.
    """

    name: str
    error: float
    cosine: float | None
    top_class: float | None  # the share of rows whose largest element is the same one, for scores of classes


@dataclass(frozen=True)
class Agreement:
    """All outputs against a budget."""

    budget: float
    outputs: tuple[OutputAgreement, ...]
    samples: int
    is_made_up: bool = False  # whether the samples were generated

    @property
    def error(self) -> float:
        return worst_error(self.outputs)

    def __str__(self) -> str:
        worst = max(self.outputs, key=lambda output: output.error)
        where = f" in {worst.name!r}, the worst output" * (len(self.outputs) > 1)
        figures = [] if worst.cosine is None else [f"cosine {worst.cosine:.5f}"]
        if (top := next((each.top_class for each in self.outputs if each.top_class is not None), None)) is not None:
            figures.append(f"the same top class in {top:.1%} of the rows")
        samples = f"{self.samples} {'made-up ' * self.is_made_up}sample{'s' * (self.samples != 1)}"
        return (
            "; ".join([f"Error {worst.error:.2g} of a budget of {self.budget:g}{where}, on {samples}", *figures]) + "."
        )


class _Sums:
    def __init__(self) -> None:
        self.count = self.rows = self.same_tops = 0
        self.mean = self.spread = self.off = self.both = self.new = 0.0  # all but the mean are sums of products
        self.is_float = True

    def add(self, old: Any, new: Any) -> None:
        if isinstance(old, list | dict):
            olds, news = (list(each.values()) if isinstance(each, dict) else each for each in (old, new))
            self.off += math.inf if len(olds) != len(news) else 0
            for pair in zip(olds, news, strict=False):
                self.add(*pair)
        elif np.shape(old) != np.shape(new):
            self.off = math.inf
        elif (old := np.asarray(old)).dtype.kind in "biuOU":
            self.is_float, self.count, self.off = False, self.count + old.size, self.off + np.count_nonzero(old != new)
        elif old.size:
            self._add_floats(old, np.asarray(new))

    def _add_floats(self, old: Array, new: Array) -> None:
        if old.ndim > 1 and old.shape[-1] >= (2 if old.ndim == 2 else _FEWEST_WORDS) and old.ndim <= 3:
            same = old.argmax(-1) == new.argmax(-1)
            self.rows, self.same_tops = self.rows + same.size, self.same_tops + int(same.sum())
        old, new = old.astype(np.float64).ravel(), new.astype(np.float64).ravel()
        if not (is_finite := np.isfinite(old)).all():  # a mask's -inf must stay, and counts for nothing else
            self.off += 0 if np.array_equal(old[np.isinf(old)], new[np.isinf(old)]) else math.inf
            old, new = old[is_finite], new[is_finite]
        if old.size:
            mean, count = float(old.mean()), self.count + old.size
            centred, difference = old - mean, old - new
            self.spread += float(centred @ centred) + (mean - self.mean) ** 2 * self.count * old.size / count
            self.mean, self.count = self.mean + (mean - self.mean) * old.size / count, count
            self.off += float(difference @ difference)
            self.both, self.new = self.both + float(old @ new), self.new + float(new @ new)

    @property
    def energy(self) -> float:
        return self.spread + self.count * self.mean**2

    def error(self, off: float) -> float:
        if not self.is_float:
            return off / max(self.count, 1)
        scale = self.spread or self.energy  # an output that never varies is judged by its size
        return math.sqrt(off / scale) if scale and off < math.inf else 0.0 if off == 0 else math.inf

    def result(self, name: str) -> OutputAgreement:
        error, energy = self.error(self.off), self.energy
        cosine = self.both / math.sqrt(energy * self.new) if energy and self.new and error < math.inf else None
        return OutputAgreement(name, error, cosine, self.same_tops / self.rows if self.rows else None)


def _summed(outputs: int, runs: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> list[_Sums]:
    sums = [_Sums() for _ in range(outputs)]
    with np.errstate(all="ignore"):
        for olds, news in runs:
            for each, old, new in zip(sums, olds, news, strict=True):
                each.add(old, new)
    return sums


def agreement(names: Sequence[str], runs: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> list[OutputAgreement]:
    """For each output, over the original's results and the other model's in each run."""
    return [each.result(name) for name, each in zip(names, _summed(len(names), runs), strict=True)]


class ExactResults:
    """The original's results in several runs, against which the share of each run in an error is measured."""

    def __init__(self, runs: Sequence[Sequence[Any]]) -> None:
        self._runs, self._sums = runs, _summed(len(runs[0]), zip(runs, runs, strict=True))

    def differences(self, run: int, results: Sequence[Any]) -> Array:
        """One number for each output. Those of separate runs add."""
        return np.array([each.off for each in _summed(len(results), [(self._runs[run], results)])])

    def error(self, differences: Array) -> float:
        """Of the worst output."""
        return max(each.error(float(off)) for each, off in zip(self._sums, differences, strict=True))


def worst_error(outputs: Iterable[OutputAgreement]) -> float:
    return max((each.error for each in outputs), default=0)
