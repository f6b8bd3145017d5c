"""Timing models alternately, so that other load on the machine affects all of them alike."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Verdict = Literal["faster", "slower", "same"]

LEAST_NOISE = 0.03  # where a session's buffers land shifts all of its runs by this much
RESOLUTION = 5e-6  # seconds
_LEAST_ROUNDS = 5
_PATIENCE = 5  # times the seconds asked for, after which slow models do with fewer rounds
_MOST_EFFORTS = 4  # for a difference that the noise hides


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
    nodes_on_provider: int | None = None  # of the result as onnxruntime runs it, unless the provider is the CPU
    nodes_on_cpu: int | None = None

    @property
    def speedup(self) -> float:
        return self.before / self.after

    @property
    def verdict(self) -> Verdict:
        if max(self.speedup, 1 / self.speedup) <= 1 + self.noise or abs(self.before - self.after) < RESOLUTION:
            return "same"
        return "faster" if self.speedup > 1 else "slower"

    @property
    def is_open(self) -> bool:
        """Whether the times differ by enough to matter, but so may the noise."""
        return self.verdict == "same" and replace(self, noise=LEAST_NOISE).verdict != "same"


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


def time_until_settled(
    runs: Sequence[Callable[[], float]], effort: Effort, shapes: dict[str, list[int]], threads: int, provider: str
) -> Timing:
    """Of the two `runs`, with more rounds while those may tell a difference from the noise."""
    before: list[float] = []
    after: list[float] = []
    deadline = time.monotonic() + effort.seconds * _PATIENCE * 2
    for _ in range(_MOST_EFFORTS):
        old, new = take_turns(runs, effort)
        timing = summarize(before := before + old, after := after + new, shapes, threads, provider)
        if not timing.is_open or time.monotonic() > deadline:
            break
    return timing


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
