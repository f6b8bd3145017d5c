"""The original's results, recorded once, and the check of other models against them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from untranspose import ir
from untranspose.errors import CannotVerifyError
from untranspose.runtime import CrashError, Feed, RunError
from untranspose.verify.comparison.judge import Judge, MismatchError, Progress
from untranspose.verify.comparison.tolerance import ignores_inputs, is_empty, weakness
from untranspose.verify.inputs.search import find_first
from untranspose.verify.inputs.space import InputSpace
from untranspose.verify.inputs.uses import find_size_tests
from untranspose.verify.interface import Edge, Interface, check_interfaces, feed_after
from untranspose.verify.options import VerifyOptions
from untranspose.verify.plan import Plan, Trial
from untranspose.verify.result import Verification
from untranspose.verify.runner import Runner
from untranspose.verify.staging import Source, StagedModel, as_graph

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
    """Checks any number of models against one original, which is run when the first of them shows what it accepts."""

    def __init__(
        self,
        original: Source,
        options: VerifyOptions | None = None,
        edges: Sequence[Edge] = (),
        progress: Progress | None = None,
    ) -> None:
        self.options = options or VerifyOptions()
        self.edges = edges
        self._progress = progress or (lambda stage: None)
        self._source = ir.clone(original) if isinstance(original, ir.Model) else original  # safe from later edits
        self._graph: ir.Model | None = as_graph(self._source)  # until the inputs are found
        self._sizes_to_try = find_size_tests(self._graph).sizes
        self._original = StagedModel(original, self.options.seed, is_traced=True)
        self._plan: Plan | None = None

    def prepare(self, narrowed: ir.Model) -> None:
        """Run the original before any pass does. `narrowed` is the model with its sizes pinned, in the same layout."""
        with self._planning(Interface.of_graph(narrowed)) as (plan, runner):
            plan.add_edges(runner, self._sizes_to_try)

    def check(self, candidate: Source, optimized_too: bool = True) -> Verification:
        """Compare `candidate`, and unless told otherwise see that it runs with onnxruntime's optimizations on."""
        sizes = find_size_tests(as_graph(candidate)).sizes  # a file that cannot be read is bad input, not a difference
        staged = StagedModel(candidate, like=self._original)
        interface = staged.interface.before(self.edges)
        warnings = check_interfaces(self._original.interface, interface)
        if self._plan is None or not set(sizes) <= set(self._sizes_to_try):
            self._sizes_to_try = list(dict.fromkeys([*sizes, *self._sizes_to_try]))
            with self._planning(interface) as (plan, runner):
                plan.add_edges(runner, self._sizes_to_try)
        assert self._plan is not None
        plan = self._plan

        self._progress("running the new model")
        judge, compared = Judge(self._source, self._original, plan.trials[0], self.options, self.edges), []
        for trial, outcome in self._run_new(staged, plan.trials):
            if trial.is_void and (isinstance(outcome, RunError) or is_empty(outcome)):
                warnings += self._about_void(trial, outcome)
            elif isinstance(outcome, RunError):
                raise self._refusal(trial, "run", outcome)
            else:
                judge.add(trial, outcome)
                compared.append(trial)
        outputs = judge.verdict(candidate, self._progress)
        if optimized_too:
            self._progress("running it with onnxruntime's optimizations on")
            warnings += self._check_optimized(staged, compared)
        warnings = [*plan.warnings, *self._weak_spots(plan), *warnings, *judge.warnings]
        return Verification(
            outputs,
            tuple(map(self._shapes, compared)),
            tuple(dict.fromkeys(warnings)),
            tuple(dict.fromkeys(plan.untried)),
            judge.is_complete,
        )

    def first_feed(self) -> Feed:
        """Inputs that the original accepts."""
        with self._load_original() as runner:
            space = InputSpace(as_graph(self._source), self._original.interface.inputs, self.options)
            return find_first(space, runner).feed

    def first_results(self) -> dict[str, Any]:
        """The original's outputs by name, on inputs that it accepts."""
        feed = self.first_feed()
        with self._load_original() as runner:
            return {
                port.name: data for port, data in zip(self._original.interface.outputs, runner.run(feed), strict=True)
            }

    @contextmanager
    def _planning(self, interface: Interface) -> Iterator[tuple[Plan, Runner]]:
        """The plan with its required runs made, on the inputs that `interface` takes too, and the loaded original."""
        space = None
        if self._graph is not None:
            space = InputSpace(self._graph, self._original.interface.narrowed_to(interface).inputs, self.options)
            self._graph = None
        self._progress("running the original")
        with self._load_original() as runner:
            if space is not None:
                self._plan = Plan(space, runner, self.options.budget)
            assert self._plan is not None
            yield self._plan, runner

    def _load_original(self) -> Runner:
        try:
            return Runner(self._original, self.options)
        except RunError as error:
            remedy = "If it has custom operators, give their library with --custom-ops LIBRARY; otherwise"
            if error.is_too_new:
                remedy = "The model is too new for the installed onnxruntime: upgrade onnxruntime, or"
            raise CannotVerifyError(
                f"nothing was proved: onnxruntime cannot load the original\nonnxruntime: {error}\n"
                f"{remedy} do without the proof with --no-verify."
            ) from None

    def _run_new(
        self, staged: StagedModel, trials: Sequence[Trial], optimized: bool = False
    ) -> Iterator[tuple[Trial, list[Any] | RunError]]:
        try:
            runner = Runner(staged, self.options, optimized)
        except RunError as error:
            if error.is_too_new:
                raise CannotVerifyError(
                    f"nothing was proved: the new model is too new for onnxruntime, where {error}; upgrade onnxruntime"
                ) from None
            raise self._refusal(trials[0], "load", error, optimized) from None
        with runner:
            for trial in trials:
                limit = max(_HANG_SECONDS, _HANG_FACTOR * trial.seconds)
                try:
                    yield trial, runner.run(feed_after(self.edges, trial.feed), not optimized, limit)
                except RunError as error:
                    yield trial, error

    def _refusal(self, trial: Trial, verb: str, error: RunError, optimized: bool = False) -> MismatchError:
        how = " with onnxruntime's optimizations on" * optimized + (f" (with {trial.purpose})" if trial.purpose else "")
        message = f"the new model does not {verb}{how}, though the original does\nonnxruntime: {error}"
        return MismatchError(message, feed_after(self.edges, trial.feed), only_optimized=optimized)

    def _about_void(self, trial: Trial, outcome: list[Any] | RunError) -> list[str]:
        if isinstance(outcome, RunError):
            how = "crashes onnxruntime" if isinstance(outcome, CrashError) else "does not run"
        elif self.edges or [*map(np.shape, outcome)] == [*map(np.shape, trial.outputs)]:
            return []
        else:
            how = "gives other empty shapes"
        return [
            f"with {trial.purpose or 'an empty input'}, where the original's outputs are empty, the new model {how}"
        ]

    def _check_optimized(self, staged: StagedModel, trials: Sequence[Trial]) -> list[str]:
        """The new model must run with the optimizations on wherever the original does."""
        try:
            refusals = [
                (trial, self._refusal(trial, "run", outcome, optimized=True))
                for trial, outcome in self._run_new(staged, trials, optimized=True)
                if isinstance(outcome, RunError)
            ]
        except MismatchError as error:
            refusals = [(trial, error) for trial in trials]
        if refusals:
            with suppress(RunError), Runner(self._original, self.options, optimized=True) as runner:
                for trial, refusal in refusals:
                    with suppress(RunError):
                        runner.run(trial.feed, repeatable=False)
                        raise refusal
        is_ordinary = any(not trial.purpose for trial, _ in refusals)
        return ["neither model runs with onnxruntime's optimizations on"] * is_ordinary

    def _weak_spots(self, plan: Plan) -> Iterator[str]:
        """Warnings of what the original's runs leave unproved."""
        for position, port in enumerate(self._original.interface.outputs):
            results = [trial.outputs[position] for trial in plan.trials if not trial.purpose]
            if weak := weakness(results):
                yield (
                    f"output {port.name!r} is {weak} on the test inputs, which proves nothing about its values; "
                    "give real inputs with --test-data"
                )
            elif not self.options.test_data and ignores_inputs(results):
                yield f"output {port.name!r} is the same on all test inputs, so it proves little"
        if untaken := [self._original.branches[number] for number in sorted(plan.untaken)]:
            yield f"no run took {_some(untaken, 2)}; give inputs that do with --test-data"
        if plan.untried:
            yield f"there was no time to try {_some(dict.fromkeys(plan.untried), _LISTED)}; raise --verify-budget"

    def _shapes(self, trial: Trial) -> dict[str, tuple[int, ...]]:
        ports = self._original.interface.inputs.values()
        arrays = ((port.name, trial.feed.get(port.name)) for port in ports if not port.has_default)
        return {name: data.shape for name, data in arrays if isinstance(data, np.ndarray)}


def _some(items: Collection[str], most: int) -> str:
    return ", ".join(list(items)[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
