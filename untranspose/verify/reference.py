"""The original's results, recorded once, and the check of other models against them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from untranspose import ir
from untranspose.errors import CannotVerifyError
from untranspose.runtime import Feed, RunError
from untranspose.verify.bench import Bench, inferred
from untranspose.verify.comparison.judge import OPTIMIZED, Judge, MismatchError, Progress, how_run
from untranspose.verify.comparison.noise import Noise
from untranspose.verify.inputs.landmarks import Landmark, find_landmarks
from untranspose.verify.inputs.search import Found
from untranspose.verify.interface import Edge, Interface, check_interfaces, feed_after
from untranspose.verify.options import VerifyOptions
from untranspose.verify.plan import Trial, Trials
from untranspose.verify.result import Verification
from untranspose.verify.runner import Runner
from untranspose.verify.staging import Source, StagedModel, as_graph
from untranspose.verify.tolerance import ignores_inputs, is_about_zero, is_empty, weakness

# A run of the new model hangs if it takes this many seconds, and this many times as long as the original's.
_HANG_SECONDS, _HANG_FACTOR = 15.0, 50
_LISTED = 6


def verify_models(
    original: Source,
    candidate: Source,
    options: VerifyOptions | None = None,
    edges: Sequence[Edge] = (),
    progress: Progress | None = None,
) -> Verification:
    """Prove by running both that `candidate` computes what `original` does. Only one is in memory at a time.

    `edges` are the inputs and outputs whose layout was changed on purpose, and `progress` is told of each stage.
    Raises ResultsDifferError, or CannotVerifyError if the original does not run.
    """
    return Reference(original, options, edges, progress).check(candidate)


class Reference:
    """Checks any number of models against one original. That first runs in `prepare`, or in the first `check`."""

    def __init__(
        self,
        original: Source | Bench,
        options: VerifyOptions | None = None,
        edges: Sequence[Edge] = (),
        progress: Progress | None = None,
    ) -> None:
        """If `original` is a bench, its options are used."""
        self.bench = original if isinstance(original, Bench) else Bench(original, options)
        self.options = self.bench.options
        self.edges = edges
        self._progress = progress or (lambda stage: None)
        self._original = self.bench.original
        self._noise = Noise(self.bench)
        self._plan: Trials | None = None

    def prepare(self, narrowed: ir.Model) -> None:
        """Run the original before any pass does. `narrowed` is the model with its sizes pinned, in the same layout."""
        self._plan_for(Interface.of_graph(as_graph(self.bench.runnable(narrowed))), self.bench.landmarks)

    def check(self, candidate: Source, optimized_too: bool = True) -> Verification:
        """Compare `candidate`, and unless told otherwise also with onnxruntime's optimizations on."""
        # This comes first, as a file that cannot be read is bad input and not a difference.
        landmarks = [*self.bench.landmarks, *find_landmarks(inferred(candidate))]
        staged = self.bench.stage(candidate, candidate := self.bench.runnable(candidate))
        interface = staged.interface.before(self.edges)
        warnings = check_interfaces(self._original.interface, interface)
        plan = self._plan_for(interface, landmarks)
        try:
            verification = self._compare(plan, candidate, staged, optimized_too)
        except MismatchError as error:
            with self.bench.load_original() as runner:
                if error.trial is None or not plan.drop_unwritten(runner, error.trial):
                    raise
            verification = self._compare(plan, candidate, staged, optimized_too)
        warnings = [*plan.warnings, *self._weak_spots(plan), *warnings, *verification.warnings]
        return replace(verification, warnings=tuple(dict.fromkeys(warnings)))

    def _compare(self, plan: Trials, candidate: Source, staged: StagedModel, optimized_too: bool) -> Verification:
        self._progress("running the new model")
        judge = Judge(self.bench, self._noise, candidate, plan.trials[0], self.edges, self._progress)
        compared, warnings = [], []
        for trial, outcome in self._run_new(staged, plan.trials):
            if isinstance(outcome, RunError):
                raise judge.mismatch(_refusal("run", how_run(trial, False), outcome), trial, False)
            if trial.is_void and is_empty(outcome):  # onnxruntime's own kernels disagree on the shapes of such results
                if not self.edges and [*map(np.shape, outcome)] != [*map(np.shape, trial.outputs)]:
                    warnings.append(f"the outputs are empty{how_run(trial, False)}, and their shapes differ")
            else:
                judge.add(trial, outcome)
                compared.append(trial)
        outputs = judge.verdict()
        warnings, is_complete = warnings + judge.warnings, judge.is_complete
        if optimized_too:  # after `verdict`, so that the reported errors exclude onnxruntime's optimizer
            self._progress(f"running it with {OPTIMIZED}")
            warnings += self._compare_optimized(judge, staged, compared)
        shapes, untried = tuple(map(self._shapes, compared)), tuple(dict.fromkeys(plan.untried))
        return Verification(outputs, shapes, tuple(warnings), untried, is_complete)

    def usual_feeds(self, model: ir.Model) -> list[Feed]:
        """The ordinary inputs among those that the original was run on."""
        return [trial.feed for trial in self._trials_of(model) if not trial.purpose]

    def why_unfit(self, model: ir.Model, run: Callable[[Feed], list[Any]]) -> str:
        """A lossy form of `model` must run at every size that the original does, and be finite where that is."""
        for trial in (each for each in self._trials_of(model) if not each.values.edits):
            try:
                outputs = run(feed_after(self.edges, trial.feed))
            except RunError as error:
                return f"does not run{how_run(trial, False)}: {error}"
            if any(_is_finite(old) and not _is_finite(new) for old, new in zip(trial.outputs, outputs, strict=True)):
                return f"gives an infinity or NaN{how_run(trial, False)}"
        return ""

    def _trials_of(self, model: ir.Model) -> list[Trial]:
        return (self._plan or self._plan_for(Interface.of_graph(model).before(self.edges), ())).trials

    def first(self) -> Found:
        """Inputs that the original accepts, and its results."""
        if ops := self.bench.gaps.ops:
            raise CannotVerifyError(f"the original does not run as a whole: onnxruntime lacks {_some(ops, _LISTED)}")
        with self.bench.load_original() as runner:
            return self.bench.first(self._original.interface, runner)

    def _plan_for(self, interface: Interface, landmarks: Sequence[Landmark]) -> Trials:
        """The original's runs on inputs that suit `interface`. The original is loaded only if runs are missing."""
        if self._plan is None or self._plan.lacks(landmarks):
            self.bench.spaces(interface)  # test inputs that do not fit are bad input, even if the original cannot load
            self._progress("running the original")
            with self.bench.load_original() as runner:
                self._plan = self._plan or Trials(self.bench, interface, runner)
                self._plan.add_edges(runner, landmarks)
        return self._plan

    def _run_new(
        self, staged: StagedModel, trials: Sequence[Trial], optimized: bool = False
    ) -> Iterator[tuple[Trial, list[Any] | RunError]]:
        try:
            runner = Runner(staged, self.options, optimized, rounds_inputs=False)
        except RunError as error:
            if error.is_too_new:
                raise CannotVerifyError(
                    f"nothing was proved: the new model is too new for onnxruntime, where {error}; upgrade onnxruntime"
                ) from None
            problem = _refusal("load", f" with {OPTIMIZED}" * optimized, error)
            raise MismatchError(problem, feed_after(self.edges, trials[0].feed), only_optimized=optimized) from None
        with runner:
            for trial in trials:
                limit = max(_HANG_SECONDS, _HANG_FACTOR * trial.seconds)
                try:
                    yield (
                        trial,
                        runner.run(feed_after(self.edges, trial.feed), _is_compared(staged, trial, optimized), limit),
                    )
                except RunError as error:
                    yield trial, error

    def _compare_optimized(self, judge: Judge, staged: StagedModel, trials: Sequence[Trial]) -> list[str]:
        """With optimizations on, the new model must run wherever the original does, and deviate about as little."""
        refusals = []
        try:
            for trial, outcome in self._run_new(staged, trials, optimized=True):
                if isinstance(outcome, RunError):
                    problem = _refusal("run", how_run(trial, True), outcome)
                    refusals.append((trial, judge.mismatch(problem, trial, True)))
                elif _is_compared(staged, trial, True):
                    judge.add(trial, outcome)
        except MismatchError as error:
            refusals = [(trial, error) for trial in trials]
        if refusals:
            with suppress(RunError), self.bench.load_optimized() as runner:
                for trial, refusal in refusals:
                    with suppress(RunError):
                        runner.run(trial.feed, repeatable=False)
                        raise refusal
        judge.verdict(optimized=True)
        is_ordinary = any(not trial.purpose for trial, _ in refusals)
        return [f"neither model runs with {OPTIMIZED}"] * is_ordinary

    def _weak_spots(self, plan: Trials) -> Iterator[str]:
        """Warnings of what the original's runs leave unproved."""
        if ops := self.bench.gaps.ops:
            yield (
                f"onnxruntime lacks {_some(ops, _LISTED)}, so both models ran without that: what it reads was "
                "compared, and what it writes was fed, at the declared shapes"
            )
        ordinary = [trial for trial in plan.trials if not trial.purpose] or plan.trials
        for position, port in enumerate(self._original.interface.outputs):
            if port.name in self.bench.given_outputs:
                continue
            results = [trial.outputs[position] for trial in ordinary]
            if weak := weakness(results) or "about 0" * is_about_zero(results):
                yield (
                    f"output {port.name!r} is {weak} on the test inputs, which proves nothing about its values; "
                    "give real inputs with --test-data"
                )
            elif not self.options.test_data and not ops and ignores_inputs(results):
                yield f"output {port.name!r} is the same on all test inputs, so it proves little"
        if untaken := [self._original.branches[number] for number in sorted(plan.untaken)]:
            yield f"no run took {_some(untaken, 2)}; give inputs that do with --test-data"
        if plan.untried:
            yield f"it would take too long to try {_some(dict.fromkeys(plan.untried), _LISTED)}; raise --verify-budget"

    def _shapes(self, trial: Trial) -> dict[str, tuple[int, ...]]:
        ports = self._original.interface.inputs.values()
        arrays = ((port.name, trial.feed.get(port.name)) for port in ports if not port.has_default)
        return {name: data.shape for name, data in arrays if isinstance(data, np.ndarray)}


def _is_compared(staged: StagedModel, trial: Trial, optimized: bool) -> bool:
    """Whether to compare a run. Optimized random models skip the edge cases, as each needs a slow reload."""
    return not (optimized and staged.is_random and trial.purpose)


def _is_finite(data: Any) -> bool:
    return not isinstance(data, np.ndarray) or data.dtype.kind != "f" or bool(np.isfinite(data).all())


def _refusal(verb: str, how: str, error: RunError) -> str:
    return f"the new model does not {verb}{how}, though the original does\nonnxruntime: {error}"


def _some(items: Collection[str], most: int) -> str:
    return ", ".join(list(items)[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
