"""The verdict on a new model's results. A difference beyond the tolerance must be explained by the original's noise."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto

from untranspose import ir
from untranspose.errors import ResultsDifferError
from untranspose.runtime import Feed, RunError
from untranspose.verify.cases import Case
from untranspose.verify.comparison.stepwise import agree_stepwise
from untranspose.verify.comparison.tolerance import Comparison, Tolerance, compare, is_within_noise, peak_of
from untranspose.verify.inputs.recipes import nudge
from untranspose.verify.interface import Edge, feed_after
from untranspose.verify.options import VerifyOptions
from untranspose.verify.plan import Trial
from untranspose.verify.result import OutputCheck
from untranspose.verify.runner import Runner
from untranspose.verify.staging import Source, StagedModel, as_graph

Progress = Callable[[str], None]

_FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_NUDGES = 3
_UNSTABLE = 5e-4  # noise, as a share of the peak, beyond which the tolerance no longer follows it
_CHAOTIC = 1e-2


class MismatchError(ResultsDifferError):
    """A difference, with the inputs that show it in the new model's layout."""

    def __init__(self, problem: str, feed: Feed | None = None, output: str = "", only_optimized: bool = False) -> None:
        super().__init__(f"results differ in output {output!r}: {problem}" if output else problem)
        self.problem = problem
        self.feed = feed
        self.output = output
        self.only_optimized = only_optimized


@dataclass
class _Dispute:
    """A run in which some outputs are out of tolerance."""

    trial: Trial
    actual: dict[int, Any]  # those outputs, by position
    nudged: list[list[Any]] = field(default_factory=list)  # the original's results after a step of rounding

    def noise(self, position: int) -> list[Any]:
        return [outputs[position] for outputs in self.nudged]


class Judge:
    """Takes one new model's results run by run, and then gives its verdict."""

    def __init__(
        self, source: Source, original: StagedModel, first: Trial, options: VerifyOptions, edges: Sequence[Edge]
    ) -> None:
        self.warnings: list[str] = []
        self.is_complete = True
        self._source = source
        self._original = original
        self._first = first
        self._peaks = list(map(peak_of, first.outputs))
        self._options = options
        self._edges = edges
        self._names = [port.name for port in original.interface.outputs]
        self._worst = [OutputCheck(name, 0.0, 0.0) for name in self._names]
        self._disputes: list[_Dispute] = []
        self._pieces_agreed = False

    def add(self, trial: Trial, outputs: Sequence[Any]) -> None:
        moved = {edge.name: edge for edge in self._edges if edge.side == "output"}
        disputed = {}
        for position, (name, actual) in enumerate(zip(self._names, outputs, strict=True)):
            if name in moved:
                with suppress(ValueError):  # a wrong shape, which the comparison reports
                    actual = moved[name].to_old(actual)
            if trial.is_scaled:
                actual = self._excuse_overflow(name, trial.outputs[position], actual)
            if self._compare(trial, position, actual).problem:
                disputed[position] = actual
        if disputed:
            self._disputes.append(_Dispute(trial, disputed))

    def verdict(self, candidate: Source, progress: Progress) -> tuple[OutputCheck, ...]:
        """The worst error of each output. Raises MismatchError."""
        if self._disputes and self._options.atol is None:
            progress("measuring the original's rounding noise")
            self._measure_noise()
        for dispute in self._disputes:
            for position, actual in dispute.actual.items():
                trial, name, noise = dispute.trial, self._names[position], dispute.noise(position)
                if not (comparison := self._compare(trial, position, actual, noise)).problem:
                    continue
                if trial.is_scaled and self._noise_share(trial, position, noise) > _CHAOTIC:
                    self.is_complete = False  # the original has no meaningful answer to such values
                elif trial.is_scaled and noise and is_within_noise(trial.outputs[position], actual, noise):
                    self._count(trial, position, comparison)
                elif self._is_amplified_noise(trial, position, actual, noise) and self._pieces_agree(
                    trial, candidate, progress
                ):
                    self._count(trial, position, comparison)
                    self.warnings.append(
                        f"output {name!r} differs, but about as much as the original's does after one rounding step "
                        "in its inputs; the models were also compared piece by piece, and every piece agrees"
                    )
                else:
                    where = f" (with {trial.purpose})" if trial.purpose else ""
                    raise MismatchError(comparison.problem + where, feed_after(self._edges, trial.feed), name)
        return tuple(self._worst)

    def _tolerance(self, trial: Trial, position: int) -> Tolerance:
        # On small values the biases dominate, and a variance loses digits that no single rounding step reveals.
        types = self._original.float_types | ({TensorProto.FLOAT16} if trial.gain < 1 else set())
        scale = self._peaks[position] if trial.purpose else 0
        return Tolerance(self._options.rtol, self._options.atol, types, scale, trial.is_scaled)

    def _compare(self, trial: Trial, position: int, actual: Any, noise: Sequence[Any] | None = None) -> Comparison:
        comparison = compare(trial.outputs[position], actual, self._tolerance(trial, position), noise)
        if not comparison.problem:
            self._count(trial, position, comparison)
        return comparison

    def _count(self, trial: Trial, position: int, comparison: Comparison) -> None:
        """Keep the error that is the largest share of its peak: runs differ in scale."""
        check = OutputCheck(self._names[position], comparison.error, comparison.relative_error, trial.purpose)
        self._worst[position] = max(self._worst[position], check, key=lambda one: one.relative_error)

    def _excuse_overflow(self, name: str, expected: Any, actual: Any) -> Any:
        """On large values, the new model may give a number where the original overflows, as a fused Softmax does."""
        if not all(isinstance(data, np.ndarray) and data.dtype.kind == "f" for data in (expected, actual)):
            return actual
        if expected.shape != actual.shape or not (mended := np.isfinite(actual) & ~np.isfinite(expected)).any():
            return actual
        self.is_complete = False
        self.warnings.append(f"on large values, output {name!r} overflows in the original but not in the new model")
        # A NaN comes of an infinite sum, which has spoilt the numbers around it too.
        return expected if np.isnan(expected[mended]).any() else np.where(mended, expected, actual)

    def _open_disputes(self) -> Iterable[_Dispute]:
        for dispute in self._disputes:
            outputs = dispute.actual.items()
            if not dispute.nudged or any(
                self._compare(dispute.trial, position, actual, dispute.noise(position)).problem
                for position, actual in outputs
            ):
                yield dispute

    def _measure_noise(self) -> None:
        """Move the inputs, and then the weights, by one rounding step. That redraws every rounding after them."""
        rng = np.random.default_rng(0)
        with Runner(self._original, self._options) as runner:
            for _ in range(_NUDGES):
                for dispute in self._open_disputes():
                    feed = dispute.trial.feed
                    nudged = {name: nudge(data, rng) for name, data in feed.items()}
                    if any(nudged[name] is not data and (nudged[name] != data).any() for name, data in feed.items()):
                        with suppress(RunError):
                            dispute.nudged.append(runner.run(nudged))
        # Where rounding is amplified in a few places, one draw says little about each place.
        for seed in range(_NUDGES):
            disputes = list(self._open_disputes())
            if not disputes or (shaken := _with_nudged_weights(self._source, seed)) is None:
                return
            with suppress(RunError), Runner(StagedModel(shaken, like=self._original), self._options) as runner:
                for dispute in disputes:
                    with suppress(RunError):
                        dispute.nudged.append(runner.run(dispute.trial.feed))

    def _noise_share(self, trial: Trial, position: int, noise: Sequence[Any]) -> float:
        """How far the original is from itself, as a share of its peak."""
        return max((compare(trial.outputs[position], one, Tolerance()).relative_error for one in noise), default=0.0)

    def _is_amplified_noise(self, trial: Trial, position: int, actual: Any, noise: Sequence[Any]) -> bool:
        """Whether the original would fail a comparison with itself, or nearly so, and `actual` is not much worse."""
        expected, tolerance = trial.outputs[position], self._tolerance(trial, position)
        comparisons = (compare(expected, one, tolerance, noise) for one in noise)
        is_unstable = any(one.problem or one.relative_error > _UNSTABLE for one in comparisons)
        return is_unstable and is_within_noise(expected, actual, noise)

    def _pieces_agree(self, trial: Trial, candidate: Source, progress: Progress) -> bool:
        """It is costly, so one run stands for all."""
        if not self._pieces_agreed:
            progress("comparing piece by piece")
            old = Case(as_graph(self._source), trial.feed, self._options)
            new = Case(as_graph(candidate), feed_after(self._edges, trial.feed), self._options)
            with suppress(RunError):
                self._pieces_agreed = agree_stepwise(
                    old, new, self._original, self._tolerance(self._first, 0), self._edges
                )
        return self._pieces_agreed


def _with_nudged_weights(source: Source, seed: int) -> ir.Model | None:
    """A copy whose float matrices are moved by one rounding step, or None if it has none."""
    model = ir.clone(source) if isinstance(source, ir.Model) else ir.load(source)
    weights = model.graph.initializers
    matrices = [value for value, tensor in weights.items() if len(tensor.shape) > 1 and tensor.dtype in _FLOATS]
    for value in matrices:
        weights[value] = weights[value].derive(
            weights[value].shape, lambda data: nudge(data, np.random.default_rng(seed))
        )
    return model if matrices else None
