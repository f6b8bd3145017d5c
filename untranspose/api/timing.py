"""Says the time. `untranspose.tune` is imported late, as `--no-verify` has no use for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from untranspose import ir
from untranspose.api.arguments import Source
from untranspose.api.compiling import compile_both, is_for_compiler, why_not_compiled
from untranspose.api.rewriting import Run
from untranspose.errors import BadInputError, CannotVerifyError
from untranspose.names import choose
from untranspose.options import OptimizeOptions

if TYPE_CHECKING:
    from untranspose.runtime import Settings
    from untranspose.verify import VerifyOptions

LARGEST_TIMED_UNASKED = 10**9  # bytes of a file: timing holds both models in memory, which verification never does

_SUFFIX = "ExecutionProvider"


def read_settings(given: OptimizeOptions) -> Settings:
    from untranspose.runtime import Settings, available_providers

    if not isinstance(given.threads, int) or not 0 <= given.threads <= 1024:
        raise BadInputError(f"--threads {given.threads}: give a count up to 1024, or 0 for one on each core")
    name = given.provider.strip()
    name = name[: -len(_SUFFIX)] if name.lower().endswith(_SUFFIX.lower()) else name
    names = ["CPU"] if name.upper() == "CPU" else [each.removesuffix(_SUFFIX) for each in available_providers()]
    return Settings(threads=given.threads, provider=choose(name, names, "provider in this onnxruntime") + _SUFFIX)


def measure(
    run: Run, original: Source | ir.Model, file_size: int, options: VerifyOptions, settings: Settings, is_asked: bool
) -> None:
    """Give `run` its inference time or its compiler's estimates, or a note that says why it has none."""
    from untranspose.tune.stopwatch import BRIEF, LONG, time_models

    if file_size > LARGEST_TIMED_UNASKED and not is_asked:
        run.context.note("not timed, as both models would be in memory at once; --time does it all the same")
        return
    if is_for_compiler(run, settings):
        if reason := why_not_compiled(run):
            run.context.note(f"no cycles are estimated: {reason}")
        else:
            compile_both(run, original, is_asked)
        if not is_asked:  # the time on a CPU says nothing of the target
            return
    try:
        effort = LONG if is_asked else BRIEF
        run.inference = time_models(original, run.model, options, settings, run.sizes, run.edges, effort)
    except CannotVerifyError as error:
        run.context.note(f"not timed: onnxruntime: {cause_of(error)}")


def cause_of(error: Exception) -> str:
    """What onnxruntime said, without the advice that is meant for verification."""
    return str(error).rpartition("onnxruntime: ")[2].partition("\n")[0]
