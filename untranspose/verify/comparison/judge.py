"""The verdict on a new model's results. A difference beyond the tolerance must be explained by the original's noise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from untranspose.errors import ResultsDifferError
from untranspose.runtime import Feed, RunError
from untranspose.verify.bench import Bench
from untranspose.verify.cases import Case
from untranspose.verify.comparison.noise import Noise
from untranspose.verify.comparison.stepwise import agree_stepwise
from untranspose.verify.interface import Edge, feed_after
from untranspose.verify.plan import Trial
from untranspose.verify.result import OutputCheck
from untranspose.verify.staging import Source, as_graph
from untranspose.verify.tolerance import Comparison, Tolerance, compare, has_nan, is_within_noise, peak_of, typical_of

Progress = Callable[[str], None]

OPTIMIZED = "onnxruntime's optimizations on"
_UNSTABLE = 5e-4  # with more noise than this share of the peak, an output counts as amplifying rounding
_CHAOTIC = 1e-2
_CANCELLED = 1e-3  # the share of an ordinary result that may remain where special values cancel


class MismatchError(ResultsDifferError):
    """A difference, with the inputs that show it in the new model's layout."""

    def __init__(self, problem: str, feed: Feed | None = None, output: str = "", only_optimized: bool = False) -> None:
        super().__init__(f"results differ in output {output!r}: {problem}" if output else problem)
        self.problem = problem
        self.feed = feed
        self.output = output
        self.only_optimized = only_optimized
        self.trial: Trial | None = None


class _Dispute(NamedTuple):
    """An output of a run that is out of tolerance."""

    trial: Trial
    position: int
    actual: Any
    draws: int = 0  # how many draws of noise have failed to explain it

    @property
    def expected(self) -> Any:
        return self.trial.outputs[self.position]


class Judge:
    """Takes one new model's results run by run, and then gives its verdict."""

    def __init__(
        self, bench: Bench, noise: Noise, candidate: Source, first: Trial, edges: Sequence[Edge], progress: Progress
    ) -> None:
        self.warnings: list[str] = []
        self.is_complete = True
        self._bench = bench
        self._noise = noise
        self._candidate = candidate
        self._edges = edges
        self._progress = progress
        self._given = Tolerance(bench.options.rtol, bench.options.atol)
        self._peaks = list(map(peak_of, first.outputs))
        self._typical = list(map(typical_of, first.outputs))
        self._names = [port.name for port in bench.original.interface.outputs]
        self._worst = [OutputCheck(name, 0.0, 0.0) for name in self._names]
        self._disputes: list[_Dispute] = []
        self._chaotic: set[int] = set()  # the outputs that are mostly noise even on ordinary values
        self._pieces_agreed = False

    def add(self, trial: Trial, outputs: Sequence[Any]) -> None:
        moved = {edge.name: edge for edge in self._edges if edge.side == "output"}
        for position, (name, actual) in enumerate(zip(self._names, outputs, strict=True)):
            if name in moved:
                with suppress(ValueError):  # a wrong shape, which the comparison reports
                    actual = moved[name].to_old(actual)
            if trial.values.gain != 1:
                actual = self._excuse_overflow(name, trial.outputs[position], actual)
            if self._compare(dispute := _Dispute(trial, position, actual)).problem:
                self._disputes.append(dispute)

    def verdict(self, optimized: bool = False) -> tuple[OutputCheck, ...]:
        """The worst error of each output. `optimized` is how the runs since the last one were made.

        Raises MismatchError.
        """
        if self._disputes and optimized:
            self._allow_for_optimizer()
        if self._disputes and self._given.atol is None:
            self._progress("measuring the original's rounding noise")
            self._noise.measure(self._in_doubt)
        for dispute in self._disputes:
            if self._is_noise(dispute):
                continue
            trial, name = dispute.trial, self._names[dispute.position]
            comparison = self._compare(dispute, self._noise_of(dispute))
            if trial.values.is_special or not (self._is_amplified_noise(dispute) and self._pieces_agree(trial)):
                raise self.mismatch(comparison.problem + how_run(trial, optimized), trial, optimized, name)
            self._count(dispute, comparison)
            self._chaotic.add(dispute.position)
            self.warnings.append(
                f"output {name!r} differs, but about as much as the original's does after one rounding step "
                "in its inputs; the models were also compared piece by piece, and every piece agrees"
            )
        self._disputes = []
        return tuple(self._worst)

    def mismatch(self, problem: str, trial: Trial, optimized: bool, output: str = "") -> MismatchError:
        error = MismatchError(problem, feed_after(self._edges, trial.feed), output, optimized)
        error.trial = trial
        return error

    def _tolerance(self, dispute: _Dispute) -> Tolerance:
        trial, position, values = dispute.trial, dispute.position, dispute.trial.values
        # On small values a variance loses more digits than a nudge shows, so they get the tolerance of float16.
        return replace(
            self._given,
            computed_in=self._bench.rounding_types[position] | ({TensorProto.FLOAT16} if values.gain < 1 else set()),
            small_scale=self._peaks[position] if trial.purpose else 0,
            is_touchy=values.is_touchy,
            floor=_CANCELLED * self._typical[position] * values.is_special,
        )

    def _compare(self, dispute: _Dispute, noise: Sequence[Any] | None = None) -> Comparison:
        comparison = compare(dispute.expected, dispute.actual, self._tolerance(dispute), noise)
        if not comparison.problem:
            self._count(dispute, comparison)
        return comparison

    def _count(self, dispute: _Dispute, comparison: Comparison) -> None:
        """Record the worst error. Runs differ in scale, so errors are compared as shares of their peaks."""
        trial, position, share = dispute.trial, dispute.position, comparison.relative_error
        if trial.values.is_special and self._peaks[position]:  # its own peak may be nothing but rounding
            share = min(share, comparison.error / self._peaks[position])
        if share > _CHAOTIC and not trial.values.is_touchy:
            self._chaotic.add(position)
        check = OutputCheck(self._names[position], comparison.error, share, trial.purpose)
        self._worst[position] = max(self._worst[position], check, key=lambda one: one.relative_error)

    def _excuse_overflow(self, name: str, expected: Any, actual: Any) -> Any:
        """On large values, the new model may give a number where the original overflows, as a fused Softmax does."""
        if not all(isinstance(data, np.ndarray) and data.dtype.kind == "f" for data in (expected, actual)):
            return actual
        if expected.shape != actual.shape or not (mended := np.isfinite(actual) & ~np.isfinite(expected)).any():
            return actual
        self.is_complete = False
        self.warnings.append(f"on large values, output {name!r} overflows in the original but not in the new model")
        # A NaN comes from an infinite sum, which also affects the numbers around it.
        return expected if np.isnan(expected[mended]).any() else np.where(mended, expected, actual)

    def _allow_for_optimizer(self) -> None:
        """Keep the disputes that go beyond what onnxruntime's optimizations do to the original's own results."""
        disputes, self._disputes = self._disputes, []
        self._given = Tolerance()  # the user's tolerances do not apply to onnxruntime's optimizer
        with suppress(RunError), self._bench.load_optimized() as runner:
            for trial in dict.fromkeys(dispute.trial for dispute in disputes):
                with suppress(RunError):
                    outputs = runner.run(trial.feed)
                    own = ((dispute, outputs[dispute.position]) for dispute in disputes if dispute.trial is trial)
                    self._disputes += [dispute for dispute, result in own if not self._is_like(dispute, result)]

    def _is_like(self, dispute: _Dispute, optimized: Any) -> bool:
        return (
            not compare(optimized, dispute.actual, self._tolerance(dispute)).problem
            or not self._compare(dispute, [optimized]).problem
            or is_within_noise(dispute.expected, dispute.actual, [optimized])
        )

    def _noise_of(self, dispute: _Dispute) -> list[Any]:
        return self._noise.of(dispute.trial, dispute.position) if self._given.atol is None else []

    def _in_doubt(self) -> list[Trial]:
        """The runs whose differences the noise measured so far does not explain."""
        disputes, self._disputes = self._disputes, []
        for dispute in disputes:
            draws = len(self._noise_of(dispute))
            if draws == dispute.draws or not self._is_noise(dispute):
                self._disputes.append(dispute._replace(draws=draws))
        return list(dict.fromkeys(dispute.trial for dispute in self._disputes))

    def _is_noise(self, dispute: _Dispute) -> bool:
        values, expected, actual = dispute.trial.values, dispute.expected, dispute.actual
        noise = self._noise_of(dispute)
        if values.is_special and has_nan(actual) > has_nan([expected, *noise]):
            return False
        shares = (compare(expected, one, Tolerance()).relative_error for one in noise)
        if (values.is_special and dispute.position in self._chaotic) or (
            values.is_touchy and any(share > _CHAOTIC for share in shares)
        ):
            self.is_complete = False  # the original has no meaningful answer to such values
            return True
        comparison = self._compare(dispute, noise)
        if comparison.problem and values.is_touchy and noise and is_within_noise(expected, actual, noise):
            self._count(dispute, comparison)
            return True
        return not comparison.problem

    def _is_amplified_noise(self, dispute: _Dispute) -> bool:
        """Whether the original would fail a comparison with itself, or nearly so, and the new model is little worse."""
        noise, tolerance = self._noise_of(dispute), self._tolerance(dispute)
        comparisons = (compare(dispute.expected, one, tolerance, noise) for one in noise)
        is_unstable = any(one.problem or one.relative_error > _UNSTABLE for one in comparisons)
        return is_unstable and is_within_noise(dispute.expected, dispute.actual, noise)

    def _pieces_agree(self, trial: Trial) -> bool:
        """Compare piece by piece. That is costly, so only one run is used."""
        if not self._pieces_agreed:
            self._progress("comparing piece by piece")
            bench = self._bench
            old = Case(as_graph(bench.source), trial.feed, bench.options)
            new = Case(as_graph(self._candidate), feed_after(self._edges, trial.feed), bench.options)
            tolerance = replace(self._given, computed_in=frozenset().union(*bench.rounding_types))
            with suppress(RunError):
                self._pieces_agreed = agree_stepwise(old, new, bench.original, tolerance, self._edges)
        return self._pieces_agreed


def how_run(trial: Trial, optimized: bool) -> str:
    ways = " and ".join(filter(None, [trial.purpose, OPTIMIZED * optimized]))
    return f" (with {ways})" if ways else ""
