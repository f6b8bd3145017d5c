"""`--tune`: sets up the search, and has the run take what it found."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from untranspose import ir
from untranspose.api.compiling import PATIENCE, is_for_compiler, why_not_compiled
from untranspose.api.run import Run
from untranspose.api.timing import cause_of
from untranspose.errors import CannotVerifyError, ResultsDifferError
from untranspose.report.credit import Ledger

if TYPE_CHECKING:
    from untranspose.runtime import Feed
    from untranspose.tune.judge import Judge
    from untranspose.tune.record import Tuning


def tune(run: Run) -> None:
    """Settle a run's choices by measurement, before its passes. A tuned model is kept only if it verifies."""
    from untranspose.runtime import RunError
    from untranspose.tune.compiler import Compiler
    from untranspose.tune.judge import Stopwatch
    from untranspose.tune.search import Tuner
    from untranspose.tune.stopwatch import find_feed

    config = run.config
    assert run.bench and config.timing

    def is_right(model: ir.Model) -> bool:
        try:
            return run.reference is None or bool(run.reference.check(model))
        except ResultsDifferError:
            return False

    def tuned(feed: Feed, judge: Judge) -> Tuning:
        pipeline, budget = config.pipeline, config.tune_budget
        tuner = Tuner(run.model, pipeline, config.target, run.context, feed, judge, budget, config.tell, is_right)
        ledger = Ledger(run.context)
        untuned = tuner.build_untuned(ledger, ledger.enter)
        return tuner.search(untuned, {gain.name: gain.share for gain in ledger.gains()})

    if is_for_compiler(run):
        try:
            if reason := why_not_compiled(run):
                raise RunError(reason)
            # The compiler's costs are not times, and the summary reports them separately.
            run.take(replace(tuned({}, Compiler(PATIENCE)), speedups={}))
        except RunError as error:
            run.context.note(f"nothing was tuned, so the target's costs decide: {error}")
        return
    config.tell("tuning: running the original")
    try:
        feed = find_feed(run.bench, run.model, config.timing, run.sizes, run.edges)
        run.take(tuned(feed, Stopwatch(run.bench.options, config.timing)))
    except (RunError, CannotVerifyError) as error:
        raise CannotVerifyError(
            f"nothing was tuned: the model does not run\nonnxruntime: {cause_of(error)}\n"
            "Give inputs with --test-input-shape or --test-data, or libraries with --custom-ops."
        ) from None
