"""What tuning asks of a runtime or a compiler, and how it compares two answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from untranspose.ir import Model
from untranspose.runtime import Feed, Settings
from untranspose.runtime.timing import RESOLUTION, Effort, ratio_of, take_turns
from untranspose.tune.stopwatch import seconds_of
from untranspose.verify import VerifyOptions
from untranspose.verify.runner import Runner
from untranspose.verify.staging import StagedModel

Meter = Callable[[], float]  # gives the cost of one run of a loaded model

LEAST_GAIN = 0.02  # times vary by this much between two loads of one model


class Judge(Protocol):
    @property
    def resolution(self) -> float:
        """Costs that are closer than this count as equal."""

    def load(self, model: Model, feed: Feed) -> AbstractContextManager[Meter]:
        """Make `model` ready to be measured at the shapes of `feed`. Raises RunError if it cannot run."""


@dataclass(frozen=True)
class Stopwatch:
    """The cost is seconds in onnxruntime."""

    options: VerifyOptions
    settings: Settings
    resolution: float = RESOLUTION

    @contextmanager
    def load(self, model: Model, feed: Feed) -> Iterator[Meter]:
        with Runner(StagedModel(model, self.options.seed), self.options, settings=self.settings) as runner:
            runner.time(feed)  # the first run plans memory
            yield partial(seconds_of, runner, feed)


class Meters:
    """The models that a judge has loaded. Loading can take longer than measuring, so they stay until unloaded."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._loaded: dict[Model, tuple[Meter, ExitStack]] = {}

    def of(self, model: Model, feed: Feed) -> Meter:
        if model not in self._loaded:
            stack = ExitStack()
            self._loaded[model] = stack.enter_context(self._judge.load(model, feed)), stack
        return self._loaded[model][0]

    def unload(self, *models: Model) -> None:
        for model in models:
            if model in self._loaded:
                self._loaded.pop(model)[1].close()

    def close(self) -> None:
        self.unload(*self._loaded)


class Outcome(NamedTuple):
    """How a new model, the challenger, compares with the best so far, the holder."""

    ratio: float  # of their costs
    noise: float
    saved: float  # in the judge's unit

    @property
    def is_gain(self) -> bool:
        return self.ratio * (1 + max(self.noise, LEAST_GAIN)) < 1


def duel(judge: Judge, holder: Meter, challenger: Meter, effort: Effort, attempts: int = 3) -> Outcome:
    """Measure in turns, and measure on while the challenger is ahead by less than the noise."""
    old: list[float] = []
    new: list[float] = []
    for _ in range(attempts):
        for costs, more in zip((old, new), take_turns([holder, challenger], effort), strict=True):
            costs += more
        ratio, noise = ratio_of(old, new)
        saved = min(old) * (1 - ratio)
        outcome = Outcome(ratio, noise, saved) if abs(saved) >= judge.resolution else Outcome(1, noise, 0)
        if outcome.is_gain or not outcome._replace(noise=0).is_gain:
            break
    return outcome
