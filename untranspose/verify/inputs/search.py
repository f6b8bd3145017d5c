"""Finds inputs that a model accepts, by keeping each change of sizes or values that makes it fail later."""

from __future__ import annotations

import itertools
import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from untranspose.errors import CannotVerifyError
from untranspose.runtime import CrashError, Feed, HangError, RunError
from untranspose.verify.inputs.edges import Edges
from untranspose.verify.inputs.guesses import first_guess, other_recipes, other_sizes, summed_sizes
from untranspose.verify.inputs.space import Guess, InputSpace, Settings
from untranspose.verify.inputs.workload import Shapes
from untranspose.verify.runner import Runner
from untranspose.verify.tolerance import has_nan, ignores_inputs, weakness

_LEAST_PATIENCE, _PATIENCE = 10.0, 50  # in seconds, and in times the estimate
_TRIES_FOR_BETTER_VALUES = 6
_SHAPES_SHOWN = 6
_MOST_CRASHES = 4
_BLAMES_VALUES = re.compile(r"ind(ex|ices)|out of (data )?(bounds|range)|zero")


class Effort(NamedTuple):
    """When a search gives up."""

    tries: int
    runs: float  # a try that fails half way through the graph counts as half a run
    seconds: float = math.inf  # as estimated
    elements: float = math.inf  # larger inputs are not tried
    least_size: int = 1


GLANCE, BRIEF, FAIR, THOROUGH = Effort(3, 3), Effort(24, 8), Effort(150, 60), Effort(1000, 1000, 60)


def patience_for(seconds: float) -> float:
    """When a run that is not required, and is estimated to take `seconds`, counts as a hang."""
    return max(_LEAST_PATIENCE, _PATIENCE * seconds)


@dataclass(eq=False)
class Found:
    """Inputs that the model accepts, how they were made, and its results."""

    space: InputSpace
    guess: Guess
    settings: Settings
    run: int  # its number, which seeds the values
    feed: Feed
    outputs: list[Any]
    seconds: float
    branches: set[int]

    @cached_property
    def shapes(self) -> Shapes:
        return self.space.shapes(self.guess)

    @cached_property
    def edges(self) -> Edges:
        return Edges(self.space.interface, self.shapes)

    def feed_at(self, shapes: Shapes) -> Feed:
        return self.space.feed(self.guess, self.settings, self.run, shapes)


class _Failure(NamedTuple):
    guess: Guess
    error: RunError
    reached: int  # the position of the node that failed

    @property
    def kind(self) -> tuple[int, str]:
        """Where it failed and with what message. A new message from the same node counts as progress."""
        return self.reached, re.sub(r"(?<!xis )\d+|,", "", self.error.cause)


def find_first(space: InputSpace, runner: Runner, most: Effort = THOROUGH) -> Found:
    """The first inputs that the model accepts. Raises CannotVerifyError."""
    readings, seconds = space.readings(), most.seconds
    attempts = [(readings[0], most)]
    if len(readings) > 1:
        attempts[:0] = [(reading, FAIR) for reading in readings]
    if any(port.dims is None for port in space.declared):
        attempts[:0] = [(reading, GLANCE) for reading in readings]
    elif untied := space.untied():
        # Dims of one name may have to differ. At a size of 1 they would broadcast and hide that, so try others first.
        attempts[:0] = [(reading, FAIR._replace(least_size=2)) for reading in (space, untied)]
    dead_ends: list[tuple[_Failure, InputSpace]] = []
    runs = enumerate(space.settings())
    for (reading, effort), (run, settings) in itertools.product(attempts, runs):
        search = Search(reading, runner, settings, run, is_required=most is THOROUGH)
        if found := search.find((min(effort, FAIR) if run else effort)._replace(seconds=seconds)):
            return found
        dead_ends += [(failure, reading) for failure in search.failures.values()]
        if (seconds := seconds - search.seconds_spent) < 0 or search.is_stuck:
            break
    failure, reading = max(dead_ends, key=lambda end: (isinstance(end[0].error, HangError), end[0].reached))
    tried = [f"{name!r} {list(shape)}" for name, shape in reading.shapes(failure.guess).items()]
    shown = ", ".join(tried[:_SHAPES_SHOWN] + ["..."] * (len(tried) > _SHAPES_SHOWN))
    inputs = f"any inputs tried, such as {shown}" if tried else "its inputs"
    wait = "Wait longer with a larger --verify-budget. " * isinstance(failure.error, HangError)
    raise CannotVerifyError(
        f"nothing was proved: the original does not run on {inputs}\n"
        f"onnxruntime: {failure.error}\n"
        f"{wait}Give sizes with --test-input-shape NAME:1,3,224,224 or real inputs with --test-data FILE.npz, "
        "or do without the proof with --no-verify."
    )


class Search:
    """The search for one set of inputs, with other sizes than the `earlier` ones where the model allows."""

    def __init__(
        self,
        space: InputSpace,
        runner: Runner,
        settings: Settings,
        run: int,
        earlier: Sequence[Found] = (),
        is_required: bool = True,
    ) -> None:
        self.space = space
        self.runner = runner
        self.failures: dict[tuple[int, str], _Failure] = {}
        self.is_stuck = False  # after a hang or several crashes, which cost too much to go on
        self.seconds_spent = 0.0
        self._settings = settings
        self._run = run
        self._earlier = earlier
        self._accepted = [found.guess for found in earlier]
        self._runs_spent = 0.0
        self._crashes = 0
        self._is_required = is_required

    def find(self, effort: Effort, is_roomy: bool = False) -> Found | None:
        found = self._explore(effort, is_roomy)
        for guess in self._accepted:
            if found is None and not self.is_stuck and isinstance(outcome := self._try(guess), Found):
                found = outcome
        return found and self._improve_values(found, effort)

    def _try(self, guess: Guess) -> Found | _Failure:
        feed, runner = self.space.feed(guess, self._settings, self._run), self.runner
        seconds = self.space.workload.seconds(self.space.shapes(guess))
        try:
            outputs = runner.run(feed, False, None if self._is_required else patience_for(seconds))
        except RunError as error:
            self._runs_spent += runner.model.share_run(error)
            self.seconds_spent += runner.model.share_run(error) * seconds
            self._crashes += isinstance(error, CrashError)
            self.is_stuck = isinstance(error, HangError) or self._crashes >= _MOST_CRASHES
            return _Failure(guess, error, runner.model.reached(error))
        self.seconds_spent += seconds
        return Found(self.space, guess, self._settings, self._run, feed, outputs, runner.seconds, runner.branches)

    def _explore(self, effort: Effort, is_roomy: bool) -> Found | None:
        """Search depth first along changes that fail at a later node, then along those that fail at the same one."""
        used = {guess.sizes for guess in self._accepted if guess.sizes}
        tried: set[Guess] = set()
        failures = self.failures
        level: deque[_Failure] = deque()
        start = first_guess(self.space, self._accepted[-1] if self._accepted else None, is_roomy, effort.elements)
        stack: list[tuple[int, Iterator[Guess]]] = [(0, iter([start]))]
        while (stack or level) and len(tried) < effort.tries and self._runs_spent < effort.runs:
            if self.is_stuck or self.seconds_spent > effort.seconds:
                break
            if not stack:
                stack.append((level[0].reached, self._changes(level.popleft())))
            reached, guesses = stack[-1]
            if (guess := next(guesses, None)) is None:
                stack.pop()
            elif tried and min(guess.sizes, default=effort.least_size) < effort.least_size:
                continue
            elif not tried or not (
                guess in tried or guess.sizes in used or self.space.elements(guess) > effort.elements
            ):
                tried.add(guess)
                outcome = self._try(guess)
                if isinstance(outcome, Found):
                    return outcome
                if (outcome.reached >= reached or self.is_stuck) and failures.setdefault(
                    outcome.kind, outcome
                ) is outcome:
                    stack.append((outcome.reached, self._changes(outcome)))
                elif outcome.reached >= reached and outcome.error.cause != failures[outcome.kind].error.cause:
                    level.append(outcome)
        return None

    def _changes(self, failure: _Failure) -> Iterator[Guess]:
        values = other_recipes(self.space, failure.guess)
        sizes = other_sizes(self.space, failure.guess, self._hints(failure), self._accepted)
        is_first = len(self.failures) == 1  # a sum of sums is unlikely
        sums = summed_sizes(self.space, failure.guess) if is_first else ()
        blames_values = _BLAMES_VALUES.search(failure.error.cause)
        return itertools.chain(sums, *((values, sizes) if blames_values else (sizes, values)))

    def _hints(self, failure: _Failure) -> list[int]:
        """The sizes that the failure mentions, and those of the failing node's weights."""
        hints = list(map(int, re.findall(r"(?<![\w.-])\d{1,7}\b", failure.error.cause)))
        if failure.error.nodes:
            hints += self.space.operand_sizes.get(self.runner.model.first_outputs[failure.reached], [])
        return [size for size in dict.fromkeys(hints) if size > 1]

    def _improve_values(self, found: Found, effort: Effort) -> Found:
        """Prefer values on which the outputs are finite and vary."""
        best = self._weakness(found)
        for other in itertools.islice(dict.fromkeys(other_recipes(self.space, found.guess)), _TRIES_FOR_BETTER_VALUES):
            if not best or self.is_stuck or self.seconds_spent > effort.seconds:
                break
            if isinstance(outcome := self._try(other), Found) and (score := self._weakness(outcome)) < best:
                found, best = outcome, score
        return found

    def _weakness(self, found: Found) -> int:
        """A point for each output that proves nothing, for each that holds a NaN, and for each that is as before."""
        points = 0
        for position, data in enumerate(found.outputs):
            points += bool(weakness([data]))
            points += has_nan(data)
            points += any(ignores_inputs([first.outputs[position], data]) for first in self._earlier[:1])
        return points
