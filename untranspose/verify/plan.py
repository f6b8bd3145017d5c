"""The plan of runs: which inputs the original is run on, in which order, and what the time budget leaves out."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from untranspose.runtime import CrashError, Feed, HangError, RunError
from untranspose.verify.comparison.tolerance import Tolerance, compare, is_empty
from untranspose.verify.inputs.edges import Edges
from untranspose.verify.inputs.guesses import MOST_ELEMENTS
from untranspose.verify.inputs.search import FAIR, Found, Search, find_first
from untranspose.verify.inputs.space import InputSpace, Shapes, Values
from untranspose.verify.runner import Runner

# The original's share of the budget. Each run is repeated by the new model, twice, and may be repeated for noise.
_SHARE = 1 / 4
_ONE_RUN = 1 / 5  # of that share, for a run whose sizes we are free to choose
_LEAST_LIMIT = 2.0  # seconds after which a run that is not required may be stopped
_GAINS = (16, 1000, 0.01)  # to reach a Clip, an overflow, and an epsilon
_LONG = {"batch": (9,), "samples": (180_001, 48_001, 16_001), "side": (544, 288, 160, 96, 48, 24)}
_LONG_OTHER = (1031, 509, 131, 67, 37)
_MOST_LONG, _MOST_COMPARED, _MOST_FOR_BRANCHES = 3, 32, 48
_FILLERS, _EXACT = (0xC3, 0x40), Tolerance(rtol=0, atol=0)


class _UnwrittenError(RunError):
    """The runtime accepted inputs that it should have refused."""


class Trial(NamedTuple):
    """Inputs that the original accepts, and its results."""

    feed: Feed
    outputs: list[Any]
    seconds: float
    purpose: str = ""  # empty for an ordinary run
    gain: float = 1  # by which its values were scaled

    @property
    def is_scaled(self) -> bool:
        return self.gain != 1

    @property
    def is_void(self) -> bool:
        """Whether an input and all outputs are empty, as for a batch of 0."""
        return _has_empty_input(self.feed) and is_empty(self.outputs)


class Probe(NamedTuple):
    """One edge to try. It is run at the first of `shapes` that the original accepts."""

    purpose: str
    base: Found
    shapes: Iterable[Shapes]
    values: Values = Values()
    is_generous: bool = False  # smaller shapes follow, so a costly one can be passed over


class Plan:
    """Records the original's results. Only `add_edges` looks at the clock."""

    def __init__(self, space: InputSpace, runner: Runner, budget: float) -> None:
        """Makes the required runs: one for each setting, such as each value of a boolean input."""
        self.trials: list[Trial] = []
        self.warnings: list[str] = []
        self.untried: list[str] = []
        self.untaken = set(range(len(runner.model.branches)))
        self._share = self._seconds_left = budget * _SHARE
        self._outcomes: dict[object, Trial | RunError] = {}
        self._has_edges = False

        first = find_first(space, runner)
        self._space, self._bases = first.space, [first]
        for run, settings in enumerate(first.space.settings()):
            if run == first.run:
                continue
            if run > first.run and (found := Search(first.space, runner, settings, run, self._bases).find(FAIR)):
                self._bases.append(found)
            else:
                self.warnings.append(f"the original does not run with {settings}")
        for base in self._bases:
            self._keep_found(runner, base)

    def add_edges(self, runner: Runner, compared_sizes: Sequence[int]) -> None:
        """Spend the budget, on the most telling runs first. A later call adds only its `compared_sizes`."""
        deadline = time.monotonic() + self._seconds_left
        if not self._has_edges:
            deadline -= sum(trial.seconds for trial in self.trials)
            self._add_second(runner, deadline)
            self._add_overriding(runner)
        kinds = [self._usual_edges(base) for base in self._bases if not self._has_edges]
        kinds += [_compared(base, compared_sizes) for base in self._bases]
        kinds += [self._for_branches(base, compared_sizes) for base in self._bases if not self._has_edges]
        for probe in itertools.chain(*kinds):
            self._try(runner, probe, deadline)
        self._has_edges, self._seconds_left = True, deadline - time.monotonic()

    def _usual_edges(self, base: Found) -> Iterator[Probe]:
        edges = base.edges
        scaled = [
            Probe(f"values times {gain:g}", base, [base.shapes], Values(gain)) for gain in _GAINS if base.space.signals
        ]
        groups = edges.groups.items()
        if len(groups) > 1:
            yield Probe("all sizes at 1", base, [edges.changed(dict.fromkeys(edges.sizes, 1))])
        yield from (Probe(f"{name}=1", base, edges.resized(dims, 1)) for name, dims in groups)
        yield from scaled[:1]
        emptied = [list(_emptied(base, base.edges_of_all, name)) for name in base.edges_of_all.groups]
        yield from (probes[0] for probes in emptied)
        yield from scaled[1:]
        for name, dims in groups:
            for part in edges.parts(dims):
                for size in (1, edges.sizes[part[0]] + 3):
                    yield Probe(f"{part[0]} apart from {name}", base, edges.resized(part, size, held=dims))
        if base.space.masks:
            yield Probe("empty masks", base, [base.shapes], Values(zeros=base.space.masks))
        inner_first = sorted(groups, key=lambda group: base.space.role(*group[1][0]) == "batch")
        for name, dims in inner_first[:_MOST_LONG]:
            sizes = [size for size in _LONG.get(base.space.role(*dims[0]), _LONG_OTHER) if size > edges.sizes[dims[0]]]
            shapes = (shapes for size in sizes for shapes in edges.resized(dims, size))
            yield Probe(f"a long {name}", base, shapes, is_generous=True)
        yield from (probe for probes in emptied for probe in probes[1:])

    def _for_branches(self, base: Found, compared_sizes: Sequence[int]) -> Iterator[Probe]:
        """While a branch has not been taken: sizes that are equal, in the other order, or compared after a stride."""
        if not base.space.sizes_decide_branches:
            return
        edges = base.edges
        pairs = itertools.permutations(edges.groups.values(), 2)
        changes = itertools.chain(
            ((dims, edges.sizes[other[0]] + step) for dims, other in pairs for step in (0, 1)),
            (
                (dims, size * stride)
                for stride in (2, 4, 8, 16)
                for size in compared_sizes
                for dims in edges.groups.values()
            ),
        )
        for dims, size in itertools.islice(changes, _MOST_FOR_BRANCHES):
            if self.untaken:
                yield Probe("sizes for a branch of an If", base, edges.resized(dims, size))

    def _add_second(self, runner: Runner, deadline: float) -> None:
        """Other values, at sizes that no stride divides and that are as large as the budget allows."""
        first = self._bases[0]
        if not first.space.declared:
            return
        if time.monotonic() + 2 * first.seconds > deadline:
            self.untried.append("a second set of inputs")
            return
        growth = max(1.5, self._share * _ONE_RUN / first.seconds)
        effort = FAIR._replace(
            deadline=time.monotonic() + 2 * self._share * _ONE_RUN, elements=growth * _elements(first.shapes)
        )
        if found := Search(first.space, runner, first.settings, self._bases[-1].run + 1, self._bases).find(
            effort, is_roomy=True
        ):
            self._keep_found(runner, found)
        else:
            self.warnings.append("the original does not run with a second set of inputs")

    def _add_overriding(self, runner: Runner) -> None:
        feeds = [{**self.trials[0].feed, **overrides} for overrides in self._space.overrides()]
        if feeds and not any(isinstance(self._run(runner, feed, ""), Trial) for feed in feeds):
            self.warnings.append("the original does not run with other values for its overridable weights")

    def _try(self, runner: Runner, probe: Probe, deadline: float = math.inf) -> None:
        """An edge that the original refuses, or crashes on, is dropped. One that takes too long is noted."""
        base, is_late = probe.base, False
        for shapes in probe.shapes:
            if (shapes == base.shapes and probe.values == Values()) or _elements(shapes) > max(
                MOST_ELEMENTS, _elements(base.shapes)
            ):
                continue
            key = base.run, probe.values, tuple(shapes.values())
            if key not in self._outcomes:
                left = deadline - time.monotonic()
                if base.estimate(shapes) > (min(left, self._share * _ONE_RUN) if probe.is_generous else left):
                    is_late = True
                    continue
                feed = base.space.feed(base.guess, base.settings, base.run, shapes, probe.values)
                limit = None if deadline == math.inf else max(left, _LEAST_LIMIT)
                self._outcomes[key] = self._run(runner, feed, probe.purpose, probe.values.gain, limit)
            outcome = self._outcomes[key]
            if isinstance(outcome, Trial) and not outcome.is_void:  # a size may have followed to 0 by chance
                return
            is_late = isinstance(outcome, HangError)
            if isinstance(outcome, CrashError | HangError | _UnwrittenError):
                break
        if is_late:
            self.untried.append(probe.purpose)

    def _run(
        self, runner: Runner, feed: Feed, purpose: str, gain: float = 1, limit: float | None = None
    ) -> Trial | RunError:
        # onnxruntime's Concat does not check the shape of an empty operand, and may leave its result unwritten.
        first, second = _FILLERS if _has_empty_input(feed) else (0, 0)
        try:
            outputs = runner.run(feed, False, limit, first)
            if runner.model.is_random:  # most edges are refused, so only now is it worth loading the model anew
                outputs = runner.run(feed, True, limit, first)
            if (
                second
                and not is_empty(outputs)
                and compare(outputs, runner.run(feed, True, limit, second), _EXACT).problem
            ):
                return _UnwrittenError("its results come of memory that was never written")
        except RunError as error:
            return error.with_traceback(None)
        self.trials.append(Trial(feed, outputs, runner.seconds, purpose, gain))
        self.untaken -= runner.branches
        return self.trials[-1]

    def _keep_found(self, runner: Runner, found: Found, purpose: str = "") -> None:
        if not runner.model.is_random or not isinstance(self._run(runner, found.feed, purpose), Trial):
            self.trials.append(Trial(found.feed, found.outputs, found.seconds, purpose))
            self.untaken -= found.branches


def _emptied(base: Found, edges: Edges, name: str) -> Iterator[Probe]:
    """A group at 0, and then its parts."""
    group = edges.groups[name]
    for dims in (group, *edges.parts(group)):
        purpose, held = (f"{name}=0", []) if dims is group else (f"{dims[0]}=0", group)
        yield Probe(purpose, base, edges.resized(dims, 0, held))
    if base.space.counters:  # they may count, or point into, what is now empty
        yield Probe(f"{name}=0", base, edges.resized(group, 0), Values(zeros=base.space.counters))


def _compared(base: Found, sizes: Sequence[int]) -> Iterator[Probe]:
    for size, (name, dims) in itertools.islice(itertools.product(sizes, base.edges.groups.items()), _MOST_COMPARED):
        yield Probe(f"{name}={size}", base, base.edges.resized(dims, size))


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _has_empty_input(feed: Feed) -> bool:
    return any(data is not None and is_empty(data) for data in feed.values())
