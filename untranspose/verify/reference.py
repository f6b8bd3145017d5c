"""The original's results, recorded once, and the check of other models against them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from untranspose import ir
from untranspose.errors import CannotVerifyError, ResultsDifferError
from untranspose.verify.cases import Case
from untranspose.verify.compare import Comparison, Tolerance, compare, ignores_inputs, weakness
from untranspose.verify.inputs import InputSpace
from untranspose.verify.interface import Edge, Interface, check_interfaces
from untranspose.verify.options import VerifyOptions
from untranspose.verify.recipes import nudge
from untranspose.verify.result import OutputCheck, Verification
from untranspose.verify.search import Trial, find_trials
from untranspose.verify.session import Feed, RunError, Session
from untranspose.verify.staging import Source, StagedModel
from untranspose.verify.stepwise import agree_stepwise

Progress = Callable[[str], None]

_FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_NUDGES = 3
_UNSTABLE = 5e-4  # noise, as a share of the peak, beyond which the tolerance no longer follows it


class MismatchError(ResultsDifferError):
    """A difference, with the inputs that show it in the new model's layout."""

    def __init__(self, problem: str, feed: Feed | None = None, output: str = "", only_optimized: bool = False) -> None:
        super().__init__(f"results differ in output {output!r}: {problem}" if output else problem)
        self.problem = problem
        self.feed = feed
        self.output = output
        self.only_optimized = only_optimized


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
        self._edges = edges
        self._progress = progress or (lambda stage: None)
        self._source = ir.clone(original) if isinstance(original, ir.Model) else original  # safe from later edits
        self._graph: ir.Model | None = _as_graph(self._source)  # until the inputs are found
        self._original = StagedModel(original, self.options.seed)
        self._tolerance = Tolerance(self.options.rtol, self.options.atol, self._original.float_types)
        self._trials: list[Trial] = []
        self._warnings: list[str] = []
        self._nudged: dict[int, list[list[Any]]] = {}

    def check(self, candidate: Source, optimized_too: bool = True) -> Verification:
        """Compare `candidate`, and unless told otherwise see that it runs with onnxruntime's optimizations on."""
        _as_graph(candidate)  # a file that cannot be read is bad input, not a difference
        staged = StagedModel(candidate, like=self._original)
        interface = staged.interface.before(self._edges)
        warnings = check_interfaces(self._original.interface, interface)
        self._record(self._original.interface.narrowed_to(interface))

        self._progress("running the new model")
        feeds = [self._to_new(trial.feed) for trial in self._trials]
        comparisons = []
        for run, results in enumerate(self._run(staged, feeds)):
            compared, doubts = self._compare(run, results, candidate)
            comparisons.append(compared)
            warnings += doubts
        if optimized_too:
            self._progress("running it with onnxruntime's optimizations on")
            warnings += self._check_optimized(staged, feeds)
        outputs = (
            OutputCheck(port.name, max(one.error for one in runs), max(one.relative_error for one in runs))
            for port, runs in zip(interface.outputs, zip(*comparisons, strict=True), strict=True)
        )
        return Verification(
            tuple(outputs), tuple(map(self._shapes, self._trials)), tuple(dict.fromkeys([*self._warnings, *warnings]))
        )

    def first_feed(self) -> Feed:
        """Inputs that the original accepts."""
        self._record(self._original.interface)
        return self._trials[0].feed

    def _record(self, interface: Interface) -> None:
        if self._graph is None:
            return
        space = InputSpace(self._graph, interface.inputs, self.options)
        self._graph = None
        self._progress("running the original")
        try:
            session = Session(self._original, self.options.custom_ops)
        except RunError as error:
            raise CannotVerifyError(
                f"nothing was proved: onnxruntime cannot load the original\nonnxruntime: {error}\n"
                "If it has custom operators, give their library with --custom-ops LIBRARY; "
                "otherwise do without the proof with --no-verify."
            ) from None
        with session:
            self._trials, self._warnings = find_trials(space, session)
        for position, port in enumerate(self._original.interface.outputs):
            results = [trial.outputs[position] for trial in self._trials]
            if weak := weakness(results):
                self._warnings.append(
                    f"output {port.name!r} is {weak} on the test inputs, which proves nothing about its values; "
                    "give real inputs with --test-data"
                )
            elif not self.options.test_data and ignores_inputs(results):
                self._warnings.append(f"output {port.name!r} is the same on all test inputs, so it proves little")

    def _run(self, staged: StagedModel, feeds: Sequence[Feed], optimized: bool = False) -> list[list[Any]]:
        feed, verb = feeds[0], "load"
        try:
            with Session(staged, self.options.custom_ops, optimized) as session:
                results, verb = [], "run"
                for feed in feeds:
                    results.append(session.run(feed, repeatable=not optimized))
                return results
        except RunError as error:
            how = " with onnxruntime's optimizations on" * optimized
            message = f"the new model does not {verb}{how}, though the original does\nonnxruntime: {error}"
            raise MismatchError(message, feed, only_optimized=optimized) from None

    def _check_optimized(self, staged: StagedModel, feeds: Sequence[Feed]) -> list[str]:
        try:
            self._run(staged, feeds, optimized=True)
        except MismatchError as error:
            try:
                self._run(self._original, [trial.feed for trial in self._trials], optimized=True)
            except MismatchError:
                return ["neither model runs with onnxruntime's optimizations on"]
            raise error from None
        return []

    def _compare(self, run: int, outputs: Sequence[Any], candidate: Source) -> tuple[list[Comparison], list[str]]:
        """How each output compares in one run, and warnings."""
        trial, ports = self._trials[run], self._original.interface.outputs
        edges = {edge.name: edge for edge in self._edges if edge.side == "output"}
        comparisons = []
        warnings: list[str] = []
        for position, (port, expected, actual) in enumerate(zip(ports, trial.outputs, outputs, strict=True)):
            if port.name in edges:
                with suppress(ValueError):  # a wrong shape, which the comparison reports
                    actual = edges[port.name].to_old(actual)
            comparison = compare(expected, actual, self._tolerance)
            if comparison.problem and self.options.atol is None:
                nudged = [results[position] for results in self._noise(run)]
                comparison = compare(expected, actual, self._tolerance, nudged)
                if (
                    comparison.problem
                    and self._is_unstable(expected, nudged)
                    and (warnings or self._agrees_stepwise(run, candidate))
                ):
                    comparison = replace(comparison, problem="")
                    warnings.append(
                        f"output {port.name!r} differs, but so does the original's when its inputs move by one "
                        "rounding step; the models were compared piece by piece instead, and every piece agrees"
                    )
            if comparison.problem:
                raise MismatchError(comparison.problem, self._to_new(trial.feed), port.name)
            comparisons.append(comparison)
        return comparisons, warnings

    def _is_unstable(self, expected: Any, nudged: Sequence[Any]) -> bool:
        """Whether the original would fail a comparison with itself, or nearly so."""
        comparisons = [compare(expected, other, self._tolerance, nudged) for other in nudged]
        return any(one.problem or one.relative_error > _UNSTABLE for one in comparisons)

    def _agrees_stepwise(self, run: int, candidate: Source) -> bool:
        self._progress("comparing piece by piece")
        feed = self._trials[run].feed
        old = Case(_as_graph(self._source), feed, self.options)
        new = Case(_as_graph(candidate), self._to_new(feed), self.options)
        try:
            return agree_stepwise(old, new, self._original, self._tolerance, self._edges)
        except RunError:
            return False

    def _noise(self, run: int) -> list[list[Any]]:
        if run not in self._nudged:
            self._progress("measuring the original's rounding noise")
            feed = self._trials[run].feed
            with Session(self._original, self.options.custom_ops) as session:
                self._nudged[run] = run_nudged(session, feed)
            # What is computed from tokens or other integers is reached only through the weights.
            has_integers = any(isinstance(data, np.ndarray) and data.dtype.kind in "iu" for data in feed.values())
            if has_integers and (shaken := _with_nudged_weights(self._source)) is not None:
                staged = StagedModel(shaken, like=self._original)
                with suppress(RunError), Session(staged, self.options.custom_ops) as session:
                    self._nudged[run].append(session.run(feed))
        return self._nudged[run]

    def _to_new(self, feed: Feed) -> Feed:
        edges = [edge for edge in self._edges if edge.side == "input" and feed.get(edge.name) is not None]
        return {**feed, **{edge.name: np.asarray(edge.to_new(feed[edge.name]), order="C") for edge in edges}}

    def _shapes(self, trial: Trial) -> dict[str, tuple[int, ...]]:
        ports = self._original.interface.inputs.values()
        arrays = ((port.name, trial.feed.get(port.name)) for port in ports if not port.has_default)
        return {name: data.shape for name, data in arrays if isinstance(data, np.ndarray)}


def _as_graph(source: Source) -> ir.Model:
    return source if isinstance(source, ir.Model) else ir.load(source)


def _with_nudged_weights(source: Source) -> ir.Model | None:
    """A copy whose float matrices are moved by one rounding step, or None if it has none."""
    model = ir.clone(source) if isinstance(source, ir.Model) else ir.load(source)
    weights = model.graph.initializers
    matrices = [value for value, tensor in weights.items() if len(tensor.shape) > 1 and tensor.dtype in _FLOATS]
    for value in matrices:
        weights[value] = weights[value].derive(weights[value].shape, lambda data: nudge(data, np.random.default_rng(0)))
    return model if matrices else None


def run_nudged(session: Session, feed: Feed) -> list[list[Any]]:
    """Results on inputs moved by one rounding step, which redraws every rounding after them. None without floats."""
    rng, results = np.random.default_rng(0), []
    for _ in range(_NUDGES):
        nudged = {name: nudge(data, rng) for name, data in feed.items()}
        if any(nudged[name] is not data and (nudged[name] != data).any() for name, data in feed.items()):
            with suppress(RunError):
                results.append(session.run(nudged))
    return results
