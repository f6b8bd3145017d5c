"""Timing models alternately, so that other load on the machine affects all of them alike."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Verdict = Literal["faster", "slower", "same"]

LEAST_NOISE = 0.03  # where a session's buffers land shifts all of its runs by this much
RESOLUTION = 5e-6  # seconds
_LEAST_ROUNDS = 5
_PATIENCE = 5  # times the seconds asked for, after which slow models do with fewer rounds


class Effort(NamedTuple):
    """A measurement ends at the first of these."""

    seconds: float
    rounds: int


@dataclass(frozen=True)
class Timing:
    """Seconds of one inference. `before` is a median, and `after` follows from the median ratio of a round's runs."""

    before: float
    after: float
    input_shapes: dict[str, list[int]]
    threads: int = 1
    provider: str = "CPUExecutionProvider"
    noise: float = LEAST_NOISE  # the share by which the two may differ by chance

    @property
    def speedup(self) -> float:
        return self.before / self.after

    @property
    def verdict(self) -> Verdict:
        if max(self.speedup, 1 / self.speedup) <= 1 + self.noise or abs(self.before - self.after) < RESOLUTION:
            return "same"
        return "faster" if self.speedup > 1 else "slower"


def take_turns(runs: Sequence[Callable[[], float]], effort: Effort) -> list[list[float]]:
    """What each of `runs` returned in each round."""
    series: list[list[float]] = [[] for _ in runs]
    started = time.monotonic()
    for rounds in range(1, effort.rounds + 1):
        for run, results in zip(runs, series, strict=True):
            results.append(run())
        if rounds > 1 and time.monotonic() - started > effort.seconds * (_PATIENCE if rounds < _LEAST_ROUNDS else 1):
            break
    return series


def ratio_of(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """The median of `after` over `before`, and how far chance may have moved it: half its 95% interval."""
    ratios = sorted(new / old for old, new in zip(before, after, strict=True))
    outside = max(int(len(ratios) / 2 - math.sqrt(len(ratios))), 0)
    return statistics.median(ratios), math.sqrt(ratios[-1 - outside] / ratios[outside]) - 1


def summarize(
    before: Sequence[float], after: Sequence[float], shapes: dict[str, list[int]], threads: int, provider: str
) -> Timing:
    ratio, noise = ratio_of(before, after)
    seconds = statistics.median(before)
    return Timing(seconds, seconds * ratio, shapes, threads, provider, max(noise, LEAST_NOISE))
