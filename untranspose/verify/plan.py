"""Chooses the test runs, and records the original's results and the runs that the budget left out."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from untranspose.errors import BadInputError, CannotVerifyError
from untranspose.runtime import CrashError, Feed, HangError, RunError
from untranspose.verify.bench import Bench
from untranspose.verify.inputs.given import apply_given
from untranspose.verify.inputs.landmarks import Landmark
from untranspose.verify.inputs.probes import Probe, branch_probes, landmark_probes, long_probes, small_probes
from untranspose.verify.inputs.search import FAIR, Found, Search, find_first, patience_for
from untranspose.verify.inputs.values import Values
from untranspose.verify.inputs.workload import MOST_ELEMENTS, Shapes, elements
from untranspose.verify.interface import Interface
from untranspose.verify.options import VerifyOptions
from untranspose.verify.runner import Runner
from untranspose.verify.tolerance import Tolerance, compare, is_empty, weakness

# The original's share of the budget. Each run is repeated by the new model, twice, and may be repeated for noise.
_SHARE = 1 / 4
_ONE_RUN = 1 / 5  # of that share, for a run whose sizes we are free to choose
_BESIDE_GIVEN = FAIR._replace(seconds=10)
_MADE_UP = "made-up inputs"
_FILLERS = (0xC3, 0x40, 0xFF)


@dataclass(eq=False)
class Trial:
    """Inputs that the original accepts, and its results."""

    feed: Feed
    outputs: list[Any]
    seconds: float  # measured; used only for the time limit of the new model's run
    purpose: str = ""  # empty for an ordinary run
    values: Values = field(default_factory=Values)

    @property
    def is_void(self) -> bool:
        """Whether an input and all outputs are empty, as for a batch of 0."""
        return _has_empty_input(self.feed) and is_empty(self.outputs)


class Trials:
    """The runs of the original. They are chosen by estimated time, not measured time, so they are repeatable."""

    def __init__(self, bench: Bench, new: Interface, runner: Runner) -> None:
        """Runs the user's inputs and made-up ones, each with every setting, such as each value of a boolean input."""
        self.trials: list[Trial] = []
        self.warnings: list[str] = []
        self.untried: list[str] = []
        self.untaken = set(range(len(runner.model.branches)))
        self.landmarks: list[Landmark] | None = None  # those that `add_edges` has handled
        self._options = bench.options
        self._seconds_left = bench.options.budget * _SHARE
        self._longest_run = self._seconds_left * _ONE_RUN
        self._outcomes: dict[object, Trial | RunError] = {}

        given = self._add_settings(runner, bench.first(new, runner))
        for read in bench.options.more_data if self._options.tries_edges else ():
            with suppress(BadInputError):  # the sample is for the whole model, and this may be a cut
                ports = bench.original.interface.inputs
                self._run(runner, {**self.trials[0].feed, **apply_given(ports, VerifyOptions(test_data=read()))[1]})
        made_up: list[Found] = []
        for space in bench.spaces(new)[1:] * self._options.tries_edges:
            with suppress(CannotVerifyError):
                made_up = self._add_settings(runner, find_first(space, runner, _BESIDE_GIVEN), _MADE_UP)
        self._bases = [*made_up, *given]
        # Generated inputs are smaller, so edge cases start from them, unless their results prove nothing.
        is_telling = any(not any(weakness([data]) for data in found.outputs) for found in made_up)
        self._edge_bases = made_up if is_telling else self._bases

    def _add_settings(self, runner: Runner, first: Found, purpose: str = "") -> list[Found]:
        bases = [first]
        for run, settings in enumerate(first.space.settings()):
            if run > first.run and (found := Search(first.space, runner, settings, run, bases).find(FAIR)):
                bases.append(found)
            elif run != first.run and not purpose:
                self.warnings.append(f"the original does not run with {settings}")
        for base in bases:
            self._keep_found(runner, base, purpose)
        return bases

    def lacks(self, landmarks: Sequence[Landmark]) -> bool:
        """Whether `add_edges` may have more runs to add for these landmarks."""
        return self._options.tries_edges and (self.landmarks is None or not set(landmarks) <= set(self.landmarks))

    def add_edges(self, runner: Runner, landmarks: Sequence[Landmark]) -> None:
        """Make the small runs, and the large ones that the budget allows. A later call adds those for new landmarks."""
        if not self.lacks(landmarks):
            return
        is_first, known = self.landmarks is None, set(self.landmarks or ())
        new = [landmark for landmark in dict.fromkeys(landmarks) if landmark not in known]
        self.landmarks = [*known, *new]
        if is_first:
            self._add_second(runner)
            self._add_overriding(runner)
        for kind in [small_probes, long_probes] * is_first + [lambda base: landmark_probes(base, new)]:
            for probe in itertools.chain(*map(kind, self._edge_bases)):
                self._try(runner, probe)
        for base in self._edge_bases:
            probes = branch_probes(base, new) if is_first and base.space.sizes_decide_branches else ()
            for probe in itertools.takewhile(lambda _: self.untaken, probes):
                self._try(runner, probe)

    def _add_second(self, runner: Runner) -> None:
        """Other values, at sizes that no stride divides and that are as large as the budget allows."""
        first = self._bases[0]
        if not first.space.declared:
            return
        earlier = [base for base in self._bases if base.space is first.space]
        growth = max(1.5, self._longest_run / first.space.workload.seconds(first.shapes))
        effort = FAIR._replace(seconds=2 * self._longest_run, elements=growth * elements(first.shapes))
        if found := Search(first.space, runner, first.settings, earlier[-1].run + 1, earlier).find(effort, True):
            self._keep_found(runner, found, "" if earlier == self._bases else _MADE_UP)
        elif earlier == self._bases:
            self.warnings.append("the original does not run with a second set of inputs")

    def _add_overriding(self, runner: Runner) -> None:
        feeds = [{**self.trials[0].feed, **overrides} for overrides in self._bases[0].space.overrides()]
        if feeds and not any(isinstance(self._run(runner, feed), Trial) for feed in feeds):
            self.warnings.append("the original does not run with other values for its overridable weights")

    def _try(self, runner: Runner, probe: Probe) -> None:
        """Run an edge case. It is dropped if the original refuses it or crashes, and noted if it takes too long."""
        base, left_out = probe.base, list[Shapes]()
        for shapes in probe.shapes:
            if shapes == base.shapes and not probe.values.edits:
                continue
            key = base, probe.values, tuple(shapes.values())
            if key not in self._outcomes:
                seconds = base.space.workload.seconds(shapes)
                most = min(self._seconds_left, self._longest_run) if probe.is_generous else self._seconds_left
                if probe.is_large and (seconds > most or elements(shapes) > MOST_ELEMENTS + elements(base.shapes)):
                    left_out.append(shapes)
                    continue
                feed = probe.values.put_into(base.feed_at(shapes), self._options.seed)
                self._outcomes[key] = made = self._run(runner, feed, probe, patience_for(seconds))
                share = 1 if isinstance(made, Trial) else runner.model.share_run(made)
                self._seconds_left -= seconds * share * probe.is_large
            outcome = self._outcomes[key]
            if isinstance(outcome, Trial) and not outcome.is_void:  # else a dependent size became 0, so try the next
                return
            left_out = [shapes] if isinstance(outcome, HangError) else []
            if isinstance(outcome, CrashError | HangError):
                break
        if left_out and probe.is_generous:  # even the smallest is over the limit for one run, so use the rest
            self._try(runner, probe._replace(shapes=[min(left_out, key=elements)], is_generous=False))
        elif left_out:
            self.untried.append(probe.purpose)

    def _run(
        self, runner: Runner, feed: Feed, probe: Probe | None = None, limit: float | None = None
    ) -> Trial | RunError:
        try:
            if runner.model.is_random and _has_empty_input(feed):
                runner.run(feed, False, limit)  # most of these are refused, and not worth loading the model anew
            outputs = runner.run(feed, True, limit)
        except RunError as error:
            return error.with_traceback(None)
        trial = Trial(feed, outputs, runner.seconds)
        if probe is not None:
            trial.purpose, trial.values = probe.purpose, probe.values
        # Empty inputs often leave outputs unwritten, so check now. Other runs are checked only if they differ.
        if _has_empty_input(feed) and not trial.is_void and _is_unwritten(runner, trial):
            return RunError("its results come of memory that was never written")
        self.trials.append(trial)
        self.untaken -= runner.branches
        return trial

    def _keep_found(self, runner: Runner, found: Found, purpose: str) -> None:
        probe = Probe(purpose, found, ())
        if not runner.model.is_random or not isinstance(self._run(runner, found.feed, probe), Trial):
            self.trials.append(Trial(found.feed, found.outputs, found.seconds, purpose))
            self.untaken -= found.branches

    def drop_unwritten(self, runner: Runner, suspect: Trial) -> bool:
        """If the results of `suspect` come from uninitialized memory, drop it and all runs like it."""
        if not _is_unwritten(runner, suspect):
            return False
        kept = [trial for trial in self.trials if trial is not suspect and not _is_unwritten(runner, trial)]
        if not kept:
            raise CannotVerifyError(
                "nothing was proved: the original's results come of memory that it never writes\n"
                "Give other inputs with --test-input-shape or --test-data, or do without the proof with --no-verify."
            )
        if self.trials[0] not in kept:
            self.warnings.append("on the first test inputs, the original returns memory that it never wrote")
        self.trials = kept
        return True


def _has_empty_input(feed: Feed) -> bool:
    return any(data is not None and is_empty(data) for data in feed.values())


def _is_unwritten(runner: Runner, trial: Trial) -> bool:
    """Whether the results depend on uninitialized memory, as after a Concat with an empty operand of a wrong shape."""
    try:
        again = (runner.run(trial.feed, filler=filler) for filler in _FILLERS)
        return any(compare(trial.outputs, outputs, Tolerance()).problem for outputs in again)
    except RunError:
        return True
