"""Measures inference time, and where it goes. `untranspose.tune` is imported late: `--no-verify` has no use for it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from untranspose.api.compiling import compile_both, is_for_compiler, why_not_compiled
from untranspose.api.run import Run
from untranspose.choose.cost import Work, running, work
from untranspose.errors import CannotVerifyError, UntransposeError
from untranspose.report import Explanation, OperatorTime, Report

if TYPE_CHECKING:
    from untranspose.layout.explain import LayoutExplanation

LARGEST_TIMED_UNASKED = 10**9  # bytes of a file: timing holds both models in memory, which verification never does


def measure(run: Run) -> None:
    """Give `run` its inference time or its compiler's estimates, or a note that says why it has none."""
    from untranspose.tune.stopwatch import BRIEF, LONG, time_models

    config, is_asked = run.config, bool(run.config.given.time)
    assert run.bench and config.timing
    config.tell("timing both models")
    if run.original.file_size > LARGEST_TIMED_UNASKED and not is_asked:
        run.context.note("not timed, as both models would be in memory at once; --time does it all the same")
        return
    if is_for_compiler(run):
        if reason := why_not_compiled(run):
            run.context.note(f"no cycles are estimated: {reason}")
        else:
            compile_both(run, is_asked)
        if not is_asked:  # the time on a CPU says nothing of the target
            return
    try:
        effort = LONG if is_asked else BRIEF
        run.inference, run.one_token = time_models(run.bench, run.model, config.timing, run.sizes, run.edges, effort)
    except CannotVerifyError as error:
        run.context.note(f"not timed: onnxruntime: {cause_of(error)}")
    if run.inference and config.given.html is not None:
        profile(run)


def profile(run: Run) -> None:
    """Give `run` the time of each node before and after, or the reason why it has only an estimate."""
    from untranspose.runtime import Settings
    from untranspose.tune.stopwatch import profile_models
    from untranspose.verify import Bench

    config = run.config
    config.tell("profiling both models")
    try:
        bench = run.bench or Bench(run.original.source, config.testing, run.original.graph)
        run.profile = profile_models(bench, run.model, config.timing or Settings(threads=1), run.sizes, run.edges)
    except UntransposeError as error:
        run.why_unprofiled = f"onnxruntime cannot run the model: {cause_of(error).rstrip('.')}"


def explanation_of(run: Run, report: Report, reasons: LayoutExplanation) -> Explanation:
    """With the estimated time of each operator, which stands in where there is no profile."""
    works: dict[str, Work] = defaultdict(Work)
    for node in running(run.model.graph.walk()):
        works[node.op] += work(node, run.sizes, run.context.target)
    total = sum(each.time for each in works.values())
    operators = tuple(
        OperatorTime(op, each.nodes, each.time / total, each.multiply_adds, each.bytes)
        for op, each in sorted(works.items(), key=lambda item: -item[1].time)
        if each.time
    )
    why = "the target is not this processor" if run.config.target.compiler else "the model was not timed"
    return replace(Explanation.of(report, reasons), operators=operators, why_estimated=run.why_unprofiled or why)


def cause_of(error: Exception) -> str:
    """What onnxruntime said, without the advice that is meant for verification."""
    return str(error).rpartition("onnxruntime: ")[2].partition("\n")[0]
