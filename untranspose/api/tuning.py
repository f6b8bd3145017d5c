"""`--tune`: sets up the search, and has the run take what it found."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from untranspose import ir
from untranspose.api.arguments import Source
from untranspose.api.compiling import PATIENCE, is_for_compiler, why_not_compiled
from untranspose.api.rewriting import Run
from untranspose.api.timing import cause_of
from untranspose.errors import BadInputError, CannotVerifyError, ResultsDifferError
from untranspose.options import Progress

if TYPE_CHECKING:
    from untranspose.runtime import Feed, Settings
    from untranspose.tune.judge import Judge
    from untranspose.tune.record import Tuning
    from untranspose.verify import Reference, VerifyOptions

DEFAULT_BUDGET = 60.0  # seconds


def read_budget(tune: bool, given: float | None) -> float:
    if given is not None and not tune:
        raise BadInputError("--tune-budget needs --tune; add that")
    if given is not None and not 0 <= given < math.inf:
        raise BadInputError(f"--tune-budget must be a finite number of 0 or more, not {given}")
    return DEFAULT_BUDGET if given is None else given


@dataclass(frozen=True)
class Tune:
    original: Source | ir.Model
    options: VerifyOptions
    settings: Settings
    budget: float
    progress: Progress

    def __call__(self, run: Run, reference: Reference | None) -> None:
        """Settle the choices of a run whose passes are next. A tuned model must pass `reference` to be kept."""
        from untranspose.runtime import RunError
        from untranspose.tune.compiler import Compiler
        from untranspose.tune.judge import Stopwatch
        from untranspose.tune.search import Tuner
        from untranspose.tune.stopwatch import find_feed

        def is_right(model: ir.Model) -> bool:
            try:
                return reference is None or bool(reference.check(model))
            except ResultsDifferError:
                return False

        def tuned(feed: Feed, judge: Judge) -> Tuning:
            recipe, budget = run.recipe, self.budget
            return Tuner(
                run.model, recipe.pipeline, recipe.target, run.context, feed, judge, budget, self.progress, is_right
            ).run()

        if is_for_compiler(run, self.settings):
            try:
                if reason := why_not_compiled(run):
                    raise RunError(reason)
                # Its costs are no times, and the summary has its own figures.
                run.take(replace(tuned({}, Compiler(PATIENCE)), speedups={}))
            except RunError as error:
                run.context.note(f"nothing was tuned, so the target's costs decide: {error}")
            return
        self.progress("tuning: running the original")
        try:
            feed = find_feed(self.original, run.model, self.options, self.settings, run.sizes, run.edges)
            run.take(tuned(feed, Stopwatch(self.options, self.settings)))
        except (RunError, CannotVerifyError) as error:
            raise CannotVerifyError(
                f"nothing was tuned: the model does not run\nonnxruntime: {cause_of(error)}\n"
                "Give inputs with --test-input-shape or --test-data, or libraries with --custom-ops."
            ) from None
