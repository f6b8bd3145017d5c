"""Runs the passes under verification. `untranspose.verify` is imported late, as `--no-verify` has no use for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from untranspose import ir
from untranspose.api.arguments import Source
from untranspose.api.rewriting import Run
from untranspose.errors import ResultsDifferError, UntransposeError
from untranspose.options import File, Progress
from untranspose.passes import Observer, PassError, Plugin

if TYPE_CHECKING:
    from untranspose.verify import Reference, Verification, VerifyOptions


@dataclass(frozen=True)
class Proof:
    source: Source | ir.Model
    options: VerifyOptions | None
    compares_results: bool
    checks_each_pass: bool
    plugins: Sequence[Plugin]
    reproducer_parent: File | None
    progress: Progress
    tune: Callable[[Run, Reference | None], None] | None = None

    def run(self, run: Run, observers: Sequence[Observer]) -> Verification | None:
        """Settle what may be assumed, change the edges and run the passes. A failure names the pass at fault."""
        reference = self._reference(run)
        run.change_edges()
        if reference is not None:
            reference.edges = run.edges
        try:
            if self.tune:
                self.tune(run, reference)
            run.run_passes([*observers, *self._step_checks(run)])
            return None if reference is None else reference.check(run.model)
        except (ResultsDifferError, PassError) as error:
            raise self._traced(error, run) from error.__cause__

    def _reference(self, run: Run) -> Reference | None:
        if not self.compares_results:
            return None
        from untranspose.verify import Reference

        self._tell("preparing the original")
        reference = Reference(self.source, self.options, progress=self._tell)
        run.assume(run.unproved.difference(reference.refuted(sorted(run.unproved), run.model)))
        return reference

    def _tell(self, stage: str) -> None:
        self.progress(f"verifying: {stage}")

    def _step_checks(self, run: Run) -> list[Observer]:
        if not self.checks_each_pass:
            return []
        from untranspose.verify import VerifyEach

        return [VerifyEach(self.options if self.compares_results else None, run.edges)]

    def _traced(self, error: ResultsDifferError | PassError, failed: Run) -> UntransposeError:
        from untranspose.verify import find_fault

        # A file is read again, so that a run which succeeds keeps no copy.
        start = Run(ir.clone(self.source) if isinstance(self.source, ir.Model) else ir.load(self.source), failed.recipe)
        start.assume(failed.assumed)
        start.change_edges()
        return find_fault(
            error,
            start.model,
            start.recipe.pipeline,
            start.context,
            self.options,
            plugins=self.plugins,
            parent=self.reproducer_parent,
            progress=self.progress,
        )
