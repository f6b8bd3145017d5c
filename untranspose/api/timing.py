"""Measures inference time. `untranspose.tune` is imported late, as `--no-verify` has no use for it."""

from __future__ import annotations

from untranspose.api.compiling import compile_both, is_for_compiler, why_not_compiled
from untranspose.api.run import Run
from untranspose.errors import CannotVerifyError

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
        run.inference = time_models(run.bench, run.model, config.timing, run.sizes, run.edges, effort)
    except CannotVerifyError as error:
        run.context.note(f"not timed: onnxruntime: {cause_of(error)}")


def cause_of(error: Exception) -> str:
    """What onnxruntime said, without the advice that is meant for verification."""
    return str(error).rpartition("onnxruntime: ")[2].partition("\n")[0]
