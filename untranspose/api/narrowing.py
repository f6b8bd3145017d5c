"""`--precision`: gives the phase its samples, and has the run take the result."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from untranspose import interface
from untranspose.api.compiling import is_for_compiler
from untranspose.api.run import Run
from untranspose.api.timing import cause_of
from untranspose.errors import CannotVerifyError
from untranspose.precision.lab import Lab
from untranspose.precision.narrowing import narrow
from untranspose.runtime import Feed, RunError
from untranspose.tune.judge import Stopwatch
from untranspose.verify import Reference
from untranspose.verify.interface import feed_after
from untranspose.verify.samples import Sample, held_back


def lower_precision(run: Run) -> None:
    """Narrow a model that the exact passes have finished with."""
    config = run.config
    assert run.bench and config.given.precision and config.max_error
    reference, ports = run.reference or Reference(run.bench, edges=run.edges), run.bench.original.interface.inputs

    def fitted(sample: Sample) -> Feed:
        return feed_after(run.edges, sample.fitted(ports))

    given = config.samples or [
        Sample("that was made up", partial(dict, feed)) for feed in reference.usual_feeds(run.model)
    ]
    choosing, checking = held_back([sample.then(fitted) for sample in given])
    lab = Lab(choosing, run.bench.options, lambda stage: config.tell(f"choosing precisions: {stage}"))
    if config.given.tune and config.timing and not is_for_compiler(run):
        lab = replace(lab, judge=Stopwatch(lab.options, config.timing), tune_seconds=config.tune_budget)
    why_unfit = partial(reference.why_unfit, run.model)
    try:
        model, record, choices = narrow(
            run.model,
            config.given.precision,
            config.given.opset is None,
            config.max_error,
            run.context,
            lab,
            checking,
            why_unfit,
        )
    except RunError as error:
        raise CannotVerifyError(
            f"no precision was chosen: the model does not run on a sample\nonnxruntime: {cause_of(error)}"
        ) from None
    if model is not run.model and config.declares_values:
        interface.declare_values(model, run.context, run.original.file_size)
    run.model, run.narrowing = (
        model,
        replace(record, agreement=replace(record.agreement, is_made_up=not config.samples)),
    )
    run.config = replace(config, choices=config.choices.plus(*choices))
