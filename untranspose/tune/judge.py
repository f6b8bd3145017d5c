"""What tuning asks of a runtime or a compiler, and how it compares two answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from untranspose.choose.cost import Cost
from untranspose.ir import Model
from untranspose.runtime import Feed, Settings
from untranspose.runtime.timing import RESOLUTION, Effort, ratio_of, take_turns
from untranspose.tune.stopwatch import seconds_of
from untranspose.verify import VerifyOptions
from untranspose.verify.runner import Runner
from untranspose.verify.staging import StagedModel

Meter = Callable[[], float]  # gives the cost of one run of a loaded model

_LEAST_GAIN = 0.02  # times vary by this much between two loads of one model
_ATTEMPTS = 3
_HOPELESS = 4  # times the time of the rival
_FIRST_RUN = 2  # seconds that it may take longer than the others


class Judge(Protocol):
    @property
    def resolution(self) -> float:
        """Costs that are closer than this count as equal."""

    def load(self, model: Model, feed: Feed, rival: float = math.inf) -> AbstractContextManager[Meter]:
        """Make `model` ready to be measured at the shapes of `feed`.

        Raises RunError if it cannot run, and may do so if it costs far more than `rival`.
        """


@dataclass(frozen=True)
class Stopwatch:
    """The cost is seconds in onnxruntime."""

    options: VerifyOptions
    settings: Settings
    resolution: float = RESOLUTION

    @contextmanager
    def load(self, model: Model, feed: Feed, rival: float = math.inf) -> Iterator[Meter]:
        # Other providers may compile or tune their kernels in the first run.
        limit = _HOPELESS * rival + _FIRST_RUN if self.settings.provider == Settings.provider else math.inf
        with Runner(StagedModel(model, self.options.seed), self.options, settings=self.settings) as runner:
            runner.run(feed, limit=min(limit, self.options.patience))  # the first run plans memory
            yield partial(seconds_of, runner, feed)


class Meters:
    """The models that a judge has loaded. Loading can take longer than measuring, so they stay until unloaded."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._loaded: dict[Model, tuple[Meter, ExitStack]] = {}

    def of(self, model: Model, feed: Feed, rival: float = math.inf) -> Meter:
        if model not in self._loaded:
            stack = ExitStack()
            self._loaded[model] = stack.enter_context(self._judge.load(model, feed, rival)), stack
        return self._loaded[model][0]

    def unload(self, *models: Model) -> None:
        for model in models:
            if model in self._loaded:
                self._loaded.pop(model)[1].close()

    def close(self) -> None:
        self.unload(*self._loaded)


class Outcome(NamedTuple):
    """The measured costs of a model and of an alternative to it."""

    old: Cost
    new: Cost
    noise: float  # the share by which the two may differ by chance

    @classmethod
    def of(cls, old: Sequence[float], new: Sequence[float], judge: Judge) -> Outcome:
        """From the times of rounds in which the two took turns."""
        (ratio, noise), least = ratio_of(old, new), min(old)
        is_resolved = least * abs(1 - ratio) >= judge.resolution
        return cls(Cost(least), Cost(least * ratio if is_resolved else least), noise)

    @property
    def ratio(self) -> float:
        return self.new.time / self.old.time

    @property
    def saved(self) -> float:
        return self.old.time - self.new.time

    @property
    def is_gain(self) -> bool:
        return self.new.beats(self.old, margin=self.new.time * max(self.noise, _LEAST_GAIN))


def duel(judge: Judge, old: Meter, new: Meter, effort: Effort) -> Outcome:
    """Measure in turns, and measure on while `new` is ahead by less than the noise."""
    before: list[float] = []
    after: list[float] = []
    for _ in range(_ATTEMPTS):
        more_before, more_after = take_turns([old, new], effort)
        outcome = Outcome.of(before := before + more_before, after := after + more_after, judge)
        if outcome.is_gain or not outcome._replace(noise=0).is_gain:
            break
    return outcome
