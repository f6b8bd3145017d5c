"""`--precision`: gives the phase its samples, and has the run take the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from untranspose import interface, ir
from untranspose.api.compiling import PATIENCE, PATIENCE_UNASKED, is_for_compiler, why_not_compiled
from untranspose.api.run import Run
from untranspose.api.timing import cause_of
from untranspose.errors import CannotVerifyError
from untranspose.precision.lab import Lab
from untranspose.precision.narrowing import narrow
from untranspose.precision.stored import without_precisions
from untranspose.runtime import Feed, RunError
from untranspose.runtime.qnn import Estimate
from untranspose.tune.compiler import estimate_of
from untranspose.tune.judge import Stopwatch
from untranspose.verify import Reference
from untranspose.verify.halves import has_half_arithmetic
from untranspose.verify.interface import feed_after
from untranspose.verify.lossy import Inference, deployed, made_up_samples, run_original
from untranspose.verify.samples import Sample, held_back

_MOST_CYCLES = 1.02  # times the exact model's: float16 costs a few Casts, and halves the file


def lower_precision(run: Run) -> None:
    """Narrow a model that the exact passes have finished with."""
    config, exact = run.config, run.model
    assert run.bench and config.given.precision and config.max_error
    reference, ports = run.reference or Reference(run.bench, edges=run.edges), run.bench.original.interface.inputs

    def fitted(sample: Sample) -> Feed:
        return feed_after(run.edges, sample.fitted(ports))

    given = config.samples or made_up_samples(reference.usual_feeds(exact))
    choosing, checking = held_back([sample.then(fitted) for sample in given])
    lab = Lab(choosing, run.bench.options, lambda stage: config.tell(f"choosing precisions: {stage}"))
    if config.given.tune and config.timing and not is_for_compiler(run):
        lab = replace(lab, judge=Stopwatch(lab.options, config.timing), tune_seconds=config.tune_budget)
    compilers_objection = _compilers_objection(run)

    def why_unfit(candidate: ir.Model, inference: Inference) -> str:
        flaw = reference.why_unfit(exact, inference)
        if not flaw and has_half_arithmetic(candidate):  # `inference` then runs a stand-in, with optimizations off
            with deployed(candidate, lab.options, rounds_halves=False) as optimized:
                flaw = reference.why_unfit(exact, optimized)
        return flaw or compilers_objection(candidate)

    precision, may_raise_opset = config.given.precision, config.given.opset is None
    try:
        model, record, choices = narrow(
            exact, precision, may_raise_opset, config.max_error, run.context, lab, checking, why_unfit
        )
    except RunError as error:
        with lab.load(exact) as original:  # most often a sample is at fault
            for sample in choosing:
                run_original(original, sample.read(), sample.label)
        raise CannotVerifyError(
            f"no precision was chosen: the narrow forms do not run\nonnxruntime: {cause_of(error)}"
        ) from None
    if any(layer.reason == "range" for layer in record.stayed) and (spoiled := _first_with_nan(choosing)):
        run.context.note(f"the sample {spoiled.label} holds NaN, which keeps the layers that it reaches in float32")
    if model is not exact and config.declares_values:
        interface.declare_values(model, run.context, run.original.file_size)
    run.model = model
    run.narrowing = replace(record, agreement=replace(record.agreement, is_made_up=not config.samples))
    run.config = replace(config, choices=without_precisions(config.choices).plus(*choices))


def _compilers_objection(run: Run) -> Callable[[ir.Model], str]:
    """Tells in what way the target's compiler finds a model worse than the exact one. Without a compiler, none is."""
    exact, limit = run.model, PATIENCE if run.config.given.time else PATIENCE_UNASKED

    @cache
    def exact_estimate() -> Estimate | None:
        try:
            return estimate_of(exact, limit) if is_for_compiler(run) and not why_not_compiled(run) else None
        except RunError:
            return None

    def objection(candidate: ir.Model) -> str:
        if (old := exact_estimate()) is None:
            return ""
        try:
            new = estimate_of(candidate, limit)
        except RunError as error:
            return f"does not compile: {error}"
        if new.nodes_on_cpu > old.nodes_on_cpu:
            return "leaves more nodes to the CPU"
        is_slower = old.is_complete and new.cycles > _MOST_CYCLES * old.cycles
        return "takes more cycles, by the compiler's estimate" if is_slower else ""

    return objection


def _first_with_nan(samples: Sequence[Sample]) -> Sample | None:
    def is_spoiled(data: object) -> bool:
        return isinstance(data, np.ndarray) and data.dtype.kind == "f" and bool(np.isnan(data).any())

    return next((sample for sample in samples if any(map(is_spoiled, sample.read().values()))), None)
