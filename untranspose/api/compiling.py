"""Asks the target's compiler what it makes of the original and of the result."""

from __future__ import annotations

from typing import TYPE_CHECKING

from untranspose import ir
from untranspose.api.run import Run
from untranspose.shapes.inputs import input_shapes

if TYPE_CHECKING:
    from untranspose.runtime.qnn import Estimate

PATIENCE_UNASKED, PATIENCE = 60, 1800  # seconds for one model


def is_for_compiler(run: Run) -> bool:
    """With a `--provider` the user has a device, which is a better judge."""
    timing = run.config.timing
    return bool(run.config.target.compiler and timing and timing.provider == type(timing).provider)


def why_not_compiled(run: Run) -> str:
    """Empty if the target's compiler can judge this model."""
    from untranspose.runtime import qnn

    if not qnn.is_installed():
        return "the target's compiler is not installed (pip install onnxruntime-qnn, which is the extra `qnn`)"
    shapes = (shape for _, shape in input_shapes(run.model))
    if not all(shape is not None and all(isinstance(size, int) for size in shape) for shape in shapes):
        return "the target's compiler needs fixed shapes (--input-shape or --dim)"
    return ""


def compile_both(run: Run, is_asked: bool) -> None:
    """Give `run` the compiler's estimates, and a note for each model that has none."""
    from untranspose.runtime import HangError, RunError
    from untranspose.runtime.qnn import Compilation
    from untranspose.tune.compiler import estimate_of

    def estimated(model: ir.Model, name: str) -> Estimate | None:
        try:
            return estimate_of(model, PATIENCE if is_asked else PATIENCE_UNASKED)
        except RunError as error:
            advice = "; --time waits longer" * (isinstance(error, HangError) and not is_asked)
            run.context.note(f"the {name} does not compile: {error}{advice}")
            return None

    pinned = Run(run.original, run.config).model
    run.compilation = Compilation(estimated(pinned, "original"), estimated(run.model, "result"))
