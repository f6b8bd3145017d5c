"""Finding inputs that a model accepts.

From a first guess the search changes sizes or recipes, and goes on from a change with which the model gets further
before it fails.
"""

from __future__ import annotations

import itertools
import re
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from untranspose.errors import CannotVerifyError
from untranspose.verify.compare import ignores_inputs, weakness
from untranspose.verify.guesses import first_guess, other_recipes, other_sizes
from untranspose.verify.inputs import RANKS, Guess, InputSpace, Settings
from untranspose.verify.session import Feed, RunError, Session

# Runs and seconds for the first set of inputs, and for each further one, which can fall back on the first's sizes.
_FIRST_BUDGET, _LATER_BUDGET = (1000, 60), (150, 10)
_GLANCE = (3, 10)  # at each rank, for inputs that declare none
_TRIES_FOR_BETTER_VALUES = 6
_SHAPES_SHOWN = 6
_BLAMES_VALUES = re.compile(r"ind(ex|ices)|out of (data )?(bounds|range)|zero")


class Trial(NamedTuple):
    """Inputs that the original accepts, and its results."""

    feed: Feed
    outputs: list[Any]


class _Failure(NamedTuple):
    guess: Guess
    error: RunError
    reached: int  # the position of the node that failed

    @property
    def kind(self) -> tuple[int, str]:
        """Where it failed and in what words. A node that has a new complaint got past its old one."""
        return self.reached, re.sub(r"(?<!xis )\d+|,", "", self.error.cause)


def find_trials(space: InputSpace, session: Session) -> tuple[list[Trial], list[str]]:
    """A run for each setting and at least two, of different sizes where the model allows; and warnings."""
    dead_ends = []
    attempts = [(RANKS[0], _FIRST_BUDGET)]
    if any(port.dims is None for port in space.declared):
        attempts = [(rank, budget) for budget in (_GLANCE, _LATER_BUDGET) for rank in RANKS]
    for rank, budget in attempts:
        space.assume_rank(rank)
        search = _Search(space, session, budget)
        search.run_all()
        if search.trials:
            return search.trials, search.warnings
        dead_ends += [(failure, space.shapes(failure.guess)) for failure in search.furthest]
    failure, shapes = max(dead_ends, key=lambda dead_end: dead_end[0].reached)
    tried = [f"{port.name!r} {list(shape)}" for port, shape in zip(space.declared, shapes, strict=True)]
    shown = ", ".join(tried[:_SHAPES_SHOWN] + ["..."] * (len(tried) > _SHAPES_SHOWN))
    inputs = f"any inputs tried, such as {shown}" if tried else "its inputs"
    raise CannotVerifyError(
        f"nothing was proved: the original does not run on {inputs}\n"
        f"onnxruntime: {failure.error}\n"
        "Give sizes with --test-input-shape NAME:1,3,224,224 or real inputs with --test-data FILE.npz, "
        "or do without the proof with --no-verify."
    )


class _Search:
    def __init__(self, space: InputSpace, session: Session, budget: tuple[int, int]) -> None:
        self.budget = budget
        self.space = space
        self.session = session
        self.trials: list[Trial] = []
        self.warnings: list[str] = []
        self.furthest: list[_Failure] = []  # of each setting that found nothing
        self._accepted: list[Guess] = []
        self._settings: Settings = {}
        self._run = 0

    def run_all(self) -> None:
        refused: list[Settings] = []
        for run, settings in enumerate(self.space.settings()):
            self._run, self._settings = run, settings
            if settings in refused:
                continue
            if found := self._find():
                guess, trial = self._improve_values(*found)
                self._accepted.append(guess)
                self.trials.append(trial)
            else:
                refused.append(settings)
                self.warnings.append(f"the original does not run with {settings or 'a second set of inputs'}")
        if self.trials:
            self._add_overriding()
        if self.session.model.is_random:
            self.trials = [Trial(trial.feed, self.session.run(trial.feed)) for trial in self.trials]

    def _add_overriding(self) -> None:
        feeds = [{**self.trials[0].feed, **overrides} for overrides in self.space.overrides()]
        for feed in feeds:
            try:
                self.trials.append(Trial(feed, self.session.run(feed, repeatable=False)))
            except RunError:
                continue
            return
        if feeds:
            self.warnings.append("the original does not run with other values for its overridable weights")

    def _try(self, guess: Guess) -> Trial | _Failure:
        feed = self.space.feed(guess, self._settings, self._run)
        try:
            return Trial(feed, self.session.run(feed, repeatable=False))
        except RunError as error:
            positions = self.session.model.positions
            return _Failure(guess, error, max((positions.get(name, 0) for name in error.nodes), default=0))

    def _find(self) -> tuple[Guess, Trial] | None:
        """Depth first along the changes that get further, then from those that did no harm."""
        tries, seconds = _LATER_BUDGET if self._run else self.budget
        deadline = time.monotonic() + seconds
        used = {guess.sizes for guess in self._accepted if guess.sizes}
        tried: set[Guess] = set()
        failures: dict[tuple[int, str], _Failure] = {}
        level: deque[_Failure] = deque()
        start = first_guess(self.space, self._run, self._accepted[-1] if self._accepted else None)
        stack: list[tuple[int, Iterator[Guess]]] = [(0, iter([start]))]
        while (stack or level) and len(tried) < tries and not (tried and time.monotonic() > deadline):
            if not stack:
                stack.append((level[0].reached, self._changes(level.popleft())))
            reached, guesses = stack[-1]
            if (guess := next(guesses, None)) is None:
                stack.pop()
            elif guess not in tried and (guess.sizes not in used or not tried):
                tried.add(guess)
                outcome = self._try(guess)
                if isinstance(outcome, Trial):
                    return guess, outcome
                if outcome.reached >= reached and failures.setdefault(outcome.kind, outcome) is outcome:
                    stack.append((outcome.reached, self._changes(outcome)))
                elif outcome.reached >= reached and outcome.error.cause != failures[outcome.kind].error.cause:
                    level.append(outcome)
        for guess in self._accepted:
            if guess not in tried and isinstance(outcome := self._try(guess), Trial):
                return guess, outcome
        self.furthest.append(max(failures.values(), key=lambda failure: failure.reached))
        return None

    def _changes(self, failure: _Failure) -> Iterator[Guess]:
        values = other_recipes(self.space, failure.guess)
        sizes = other_sizes(self.space, failure.guess, self._hints(failure), self._accepted)
        return itertools.chain(*((values, sizes) if _BLAMES_VALUES.search(failure.error.cause) else (sizes, values)))

    def _hints(self, failure: _Failure) -> list[int]:
        """The sizes that the failure mentions, and those of the failing node's weights."""
        hints = list(map(int, re.findall(r"(?<![\w.-])\d{1,7}\b", failure.error.cause)))
        if failure.error.nodes:
            hints += self.space.operand_sizes.get(self.session.model.first_outputs[failure.reached], [])
        return [size for size in dict.fromkeys(hints) if size > 1]

    def _improve_values(self, guess: Guess, trial: Trial) -> tuple[Guess, Trial]:
        """Prefer values on which the outputs are finite and vary."""
        best = self._weakness(trial)
        for other in itertools.islice(dict.fromkeys(other_recipes(self.space, guess)), _TRIES_FOR_BETTER_VALUES):
            if best and isinstance(outcome := self._try(other), Trial) and (score := self._weakness(outcome)) < best:
                guess, trial, best = other, outcome, score
        return guess, trial

    def _weakness(self, trial: Trial) -> int:
        """A point for each output that proves nothing, for each that holds a NaN, and for each that is as before."""
        points = 0
        for position, data in enumerate(trial.outputs):
            points += bool(weakness([data]))
            points += isinstance(data, np.ndarray) and data.dtype.kind == "f" and bool(np.isnan(data).any())
            points += bool(self.trials) and ignores_inputs([self.trials[0].outputs[position], data])
        return points
