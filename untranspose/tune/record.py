"""What tuning tried and kept."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from untranspose.choose.plan import Choice, Plan


class Trial(NamedTuple):
    choices: tuple[Choice, ...]
    is_whole: bool  # false for a region that was cut out with its neighbours
    speedup: float | None  # over the best without these choices; None if it did not run


@dataclass(frozen=True)
class Tuning:
    kept: str  # "tuned", "untuned" or "original"
    choices: Plan
    speedups: Mapping[str, float]  # of each of those over the original, in the last measurement
    trials: tuple[Trial, ...]
    untried: int  # the number of trials that the budget left out
    seconds: float
