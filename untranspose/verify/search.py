"""Finding inputs that a model accepts.

From a first guess the search changes a size or a recipe at a time, and keeps a change if the model then gets further
before it fails. What to try comes from the failure, from the other sizes, and from sizes that are common.
"""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from untranspose.errors import CannotVerifyError
from untranspose.verify.compare import weakness
from untranspose.verify.inputs import RANKS, Guess, InputSpace, Settings
from untranspose.verify.options import MAX_TEST_ELEMENTS
from untranspose.verify.session import Feed, RunError, Session

# Large enough that deep feature maps keep sides above 1, which a wrong permutation needs in order to show.
# The second run tries sizes that no stride divides.
_FIRST_SIZES = {
    "batch": ((2, 3, 4), (3, 2, 4)),
    "side": ((64, 96, 32, 48), (107, 75, 37, 21)),
    "samples": ((4096, 2048), (6001, 3001)),
    "frames": ((64, 48, 32), (45, 75, 37)),
    "count": ((7, 5, 11, 9), (12, 10, 6, 8)),
}
_COMMON_PAIRS = ((96, 64), (64, 128), (128, 192), (192, 128), (32, 48), (256, 384), (8, 12), (6, 4), (512, 768))
_COMMON_SIDES = (224, 256, 128, 64, 32, 28, 384, 512, 640, 299, 112, 96, 48, 160, 192, 320, 416, 448, 518, 1024, 16, 8)
_COMMON_SIZES = (1, 3, 2, 4, 8, 12, 16, 32, 64, 128, 256, 512, 1024, 60, 80, 77, 100, 224, 2048, 3000)
_COMMON_SAMPLES = (512, 256, 576, 320, 1024, 1536, 8192, 16000, 16384, 32000, 48000, 65536, 160000, 262144, 480000)
_LARGEST_SIZE = 4096  # except for samples: attention grows with the square of a size
_LARGEST_GUESS = 2**25  # elements

_MOST_TRIES = 1500
_MOST_SECONDS = 60
_TRIES_FOR_BETTER_VALUES = 8


class Trial(NamedTuple):
    """Inputs that the original accepts, and its results."""

    feed: Feed
    outputs: list[Any]


class _Failure(NamedTuple):
    guess: Guess
    error: RunError
    reached: int  # position of the node that failed


def find_trials(space: InputSpace, session: Session) -> tuple[list[Trial], list[str]]:
    """A run for each setting and at least two, of different sizes where the model allows; and warnings."""
    failures = []
    for rank in RANKS if any(port.dims is None for port in space.declared) else RANKS[:1]:
        space.assume_rank(rank)
        search = _Search(space, session)
        trials, warnings = search.run_all()
        if trials:
            return trials, warnings
        failures.append(search.furthest)
    failure = max(filter(None, failures), key=lambda failure: failure.reached)
    tried = {port.name: list(shape) for port, shape in zip(space.ports, space.shapes(failure.guess), strict=True)}
    raise CannotVerifyError(
        "nothing was proved: the original did not run on "
        + (f"any inputs tried, of which {_abridge(tried)} got furthest" if tried else "the inputs given")
        + f"\nonnxruntime: {failure.error}\n"
        "Give sizes with --test-input-shape NAME:1,3,224,224 or real inputs with --test-data FILE.npz, "
        "or do without the proof with --no-verify."
    )


def _abridge(shapes: dict[str, list[int]]) -> str:
    return ", ".join([f"{name!r} {shape}" for name, shape in shapes.items()][:6] + ["..."] * (len(shapes) > 6))


class _Search:
    def __init__(self, space: InputSpace, session: Session) -> None:
        self.space = space
        self.session = session
        self.accepted: list[Guess] = []
        self.furthest: _Failure | None = None
        self.settings: Settings = {}
        self.run = 0

    def run_all(self) -> tuple[list[Trial], list[str]]:
        trials, warnings = [], []
        refused: list[Settings] = []
        for self.run, self.settings in enumerate(self.space.settings()):  # noqa: B020
            if self.settings in refused:
                continue
            if found := self._find_sizes():
                guess, trial = self._improve_values(*found)
                self.accepted.append(guess)
                trials.append(trial)
            else:
                refused.append(self.settings)
                warnings.append(f"the original did not run with {self.settings or 'a second set of inputs'}")
        if trials:
            warnings += self._add_overriding(trials)
        if self.session.model.is_random:
            trials = [Trial(trial.feed, self.session.run(trial.feed)) for trial in trials]
        return trials, warnings

    def _add_overriding(self, trials: list[Trial]) -> list[str]:
        warnings = []
        for overrides in self.space.overrides():
            feed = {**trials[0].feed, **overrides}
            try:
                trials.append(Trial(feed, self.session.run(feed, repeatable=False)))
            except RunError:
                warnings = ["the original did not run with other values for its overridable weights"]
            else:
                return []
        return warnings

    def _try(self, guess: Guess) -> Trial | _Failure:
        feed = self.space.feed(guess, self.settings, self.run)
        try:
            return Trial(feed, self.session.run(feed, repeatable=False))
        except RunError as error:
            failure = _Failure(
                guess, error, max((self.session.model.positions.get(n, 0) for n in error.nodes), default=0)
            )
        if self.furthest is None or failure.reached > self.furthest.reached:
            self.furthest = failure
        return failure

    def _find_sizes(self) -> tuple[Guess, Trial] | None:
        """Depth first along the changes that get further. Sizes of an earlier run are the last resort."""
        used = {guess.sizes for guess in self.accepted}
        tried: set[Guess] = set()
        deadline = time.monotonic() + _MOST_SECONDS / (6 if used else 1)
        stack: list[tuple[int, Iterator[Guess]]] = [(-1, iter([self._first_guess()]))]
        while stack and len(tried) < _MOST_TRIES / (10 if used else 1) and time.monotonic() < deadline:
            reached, guesses = stack[-1]
            guess = next(guesses, None)
            if guess is None:
                stack.pop()
            elif guess not in tried and not (self.space.free and guess.sizes in used):
                tried.add(guess)
                outcome = self._try(guess)
                if isinstance(outcome, Trial):
                    return guess, outcome
                if outcome.reached > reached:
                    stack.append((outcome.reached, self._changes(outcome)))
        for guess in self.accepted:
            if guess not in tried and isinstance(outcome := self._try(guess), Trial):
                return guess, outcome
        return None

    def _first_guess(self) -> Guess:
        """Sizes above 1 that differ from each other and from the fixed ones."""
        space = self.space
        taken = {dim for port in space.ports for dim in port.dims or ()}
        before = self.accepted[-1].sizes if self.accepted else (0,) * len(space.free)
        sizes = []
        for free, old in zip(space.free, before, strict=True):
            preferred = _FIRST_SIZES[free.role][self.run % 2]
            fresh = (size for size in (*preferred, *range(2, 14)) if size not in taken and size != old)
            sizes.append(next(fresh, preferred[0]))
            taken.add(sizes[-1])
        guess = Guess(tuple(sizes), self.accepted[-1].recipes if self.accepted else (0,) * len(space.ports))
        while space.elements(guess) > _LARGEST_GUESS and max(guess.sizes, default=1) > 1:
            largest = max(guess.sizes)
            guess = guess._replace(sizes=tuple(size // 2 if size == largest else size for size in guess.sizes))
        assert space.elements(guess) <= MAX_TEST_ELEMENTS
        return guess

    def _changes(self, failure: _Failure) -> Iterator[Guess]:
        """Guesses near a failed one, the likeliest first."""
        guess, space = failure.guess, self.space
        limit = max(_LARGEST_GUESS, space.elements(guess))
        values = self._other_recipes(guess, [index for index in range(len(space.ports))])
        sizes = (self._resized(guess, change) for change in self._size_changes(failure))
        # An index out of range is more often a matter of values than of sizes.
        blames_values = re.search(r"ind(ex|ices)|out of (data )?(bounds|range)|zero", failure.error.cause)
        for changed in itertools.chain(*((values, sizes) if blames_values else (sizes, values))):
            if space.elements(changed) <= limit:
                yield changed

    def _size_changes(self, failure: _Failure) -> Iterator[dict[int, int]]:
        sizes, free = failure.guess.sizes, self.space.free
        everything = range(len(free))
        # Dims that are really one: the same place in several inputs, or those that already agree.
        groups = _group([(one.place[1], self._dims(one.place[0])) for one in free])
        alike = [
            *_group([one.role == "batch" or number + 2 for number, one in enumerate(free)]),
            *_group([one.place[1] for one in free]),
        ]
        for group in [*alike, *groups]:
            yield dict.fromkeys(group, sizes[group[0]])
        movable = [*_group(sizes), *groups, *([number] for number in reversed(everything))]
        pairs = list(
            dict.fromkeys(
                tuple(axes.values())[start:][:2]
                for axes in self.space.free_of
                for start in reversed(range(len(axes) - 1))
            )
        )
        pairs = [pair for pair in pairs if "batch" not in (free[pair[0]].role, free[pair[1]].role)]

        def each(candidates: Sequence[int], role: str = "") -> Iterator[dict[int, int]]:
            for size, group in itertools.product(dict.fromkeys(candidates), movable):
                its_role = free[group[0]].role
                largest = {"samples": _LARGEST_GUESS, "batch": _LARGEST_SIZE // 16}.get(its_role, _LARGEST_SIZE)
                if 0 < size <= largest and role in ("", its_role) and (its_role != "samples" or size > 1 or not role):
                    yield dict.fromkeys(group, size)

        def both(candidates: Sequence[tuple[int, int]]) -> Iterator[dict[int, int]]:
            for chosen in candidates:
                sides = [pair for pair in pairs if free[pair[0]].role == "side"]
                yield {number: size for pair in reversed(sides) for number, size in zip(pair, chosen, strict=True)}
                yield from (dict(zip(pair, chosen, strict=True)) for pair in pairs)

        fixed = [dim for port in self.space.ports for dim in port.dims or () if isinstance(dim, int)]
        hints = self._hints(failure)
        yield from both(_COMMON_PAIRS[:4])
        yield from each(_COMMON_SAMPLES, "samples")
        yield from ({number: old} for guess in self.accepted for number, old in enumerate(guess.sizes))
        yield from each([*sizes, *hints[:8]])
        yield from each([one + two for one, two in itertools.combinations(dict.fromkeys([*sizes, 1]), 2)])
        yield {number: 1 for number in everything if free[number].role == "batch"}
        yield from both([*_COMMON_PAIRS[4:], *((side, side) for side in _COMMON_SIDES)])
        yield from each([*fixed, *hints, *_COMMON_SIZES, *(hint * 2 for hint in hints)])
        yield from (dict.fromkeys(everything, size) for size in _COMMON_SIZES[:8])

    def _dims(self, index: int) -> tuple[int | None, ...]:
        return tuple(dim if isinstance(dim, int) else None for dim in self.space.ports[index].dims or ())

    def _hints(self, failure: _Failure) -> list[int]:
        """The sizes that the failure mentions, and those of the failing node's weights."""
        mentioned = map(int, re.findall(r"(?<![\w.-])\d{1,7}\b", failure.error.cause))
        weights = (
            self.space.operand_sizes.get(self.session.model.first_outputs[failure.reached], [])
            if failure.error.nodes
            else []
        )
        return [size for size in dict.fromkeys([*mentioned, *weights]) if size > 1]

    @staticmethod
    def _resized(guess: Guess, change: dict[int, int]) -> Guess:
        return guess._replace(sizes=tuple(change.get(number, size) for number, size in enumerate(guess.sizes)))

    def _other_recipes(self, guess: Guess, inputs: Sequence[int]) -> Iterator[Guess]:
        """The next recipes for all inputs of one type together, and for each alone."""
        recipes = self.space.recipes
        groups = [*_group([port.dtype for port in self.space.ports]), *([index] for index in inputs)]
        for step, group in itertools.product(range(1, max(map(len, recipes), default=0)), groups):
            chosen = (old + step * (index in group) for index, old in enumerate(guess.recipes))
            yield guess._replace(recipes=tuple(new % len(own) for new, own in zip(chosen, recipes, strict=True)))

    def _improve_values(self, guess: Guess, trial: Trial) -> tuple[Guess, Trial]:
        """Prefer values on which the outputs are finite and vary."""
        best = _weakness(trial)
        others = dict.fromkeys(self._other_recipes(guess, range(len(self.space.ports)))) if best else {}
        for other in itertools.islice(others, _TRIES_FOR_BETTER_VALUES):
            if best and isinstance(outcome := self._try(other), Trial) and (score := _weakness(outcome)) < best:
                guess, trial, best = other, outcome, score
        return guess, trial


def _weakness(trial: Trial) -> float:
    import numpy as np

    floats = [data for data in trial.outputs if isinstance(data, np.ndarray) and data.dtype.kind == "f"]
    return sum(bool(weakness([data])) for data in trial.outputs) + sum(bool(np.isnan(data).any()) for data in floats)


def _group(keys: Sequence[object]) -> list[list[int]]:
    """The positions that share a key, for each key that several have."""
    groups: dict[object, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return [group for group in groups.values() if len(group) > 1]
