"""`untranspose optimize`."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from functools import partial

from untranspose.api.arguments import Source, several
from untranspose.api.calls import called_with
from untranspose.api.config import Config, Options
from untranspose.api.cutting import cut_and_pin
from untranspose.api.destinations import check_destinations, write_json
from untranspose.api.faults import without_faults
from untranspose.api.pages import command_of, failure_page, write_page
from untranspose.api.result import Result, size_when_saved
from untranspose.api.run import Original, Run
from untranspose.api.timing import explanation_of, measure
from untranspose.api.tuning import tune
from untranspose.choose.stored import choices_document
from untranspose.options import File
from untranspose.passes import Dumper, Observer, Printer
from untranspose.report.command import Command


@dataclass(frozen=True)
class OptimizeCall(Options):
    model_or_path: Source
    output: File | None = None


@called_with(OptimizeCall)
def optimize(call: OptimizeCall) -> Result:
    """Make a model faster and smaller, prove the result with onnxruntime, and save it to `output` if that is given.

    The model that is passed in stays as it is, and so does `output` on any failure. Each keyword is the flag of the
    same name, and `progress` is called with a phrase for each stage.
    """
    source, output = call.model_or_path, call.output
    command = command_of("optimize", call, source, output)
    with failure_page(call.html, command, [source, output, call.json, call.save_choices]):
        config = Config.of(call)
        observers = _observers(config)
        check_destinations([source], output, json=call.json, html=call.html, save_choices=call.save_choices)

        start = cut_and_pin(Original.load(source, config), config)
        if call.runs_models:
            _run_original(start)
        start.change_edges()

        run = without_faults(partial(_rewrite_and_verify, observers=observers), start)
        run.note_misses()
        if config.given.precision:
            from untranspose.api.narrowing import lower_precision

            lower_precision(run)
        if call.is_timed:
            measure(run)
        run.bench = run.reference = None  # frees their temporary files and test data, which the result would keep alive

        _write_reports(run, command, output)  # first, since the output must stay as it was if one cannot be written
        result = Result(run.model, run.report, call.external_data)
        if output is not None:
            config.tell("writing the model")
            result.save(output)
        return result


def _observers(config: Config) -> list[Observer]:
    given, observers = config.given, list[Observer]()
    if given.print_after:
        observers.append(Printer(several(given.print_after), config.pipeline.names, sys.stdout.write))
    if given.dump_dir is not None:
        observers.append(Dumper(given.dump_dir))
    return observers


def _run_original(run: Run) -> None:
    from untranspose.verify import Bench, Reference  # late, since `--no-verify` has no use for it

    config = run.config
    config.tell("verifying: " * config.given.verify + "preparing the original")
    run.bench = Bench(run.original.source, config.testing, run.original.graph, run.original.unedited)
    if config.given.precision:
        for sample in config.samples:
            sample.fitted(run.bench.original.interface.inputs)  # raises for a bad sample before the long work starts
    if config.given.verify:
        run.reference = Reference(run.bench, progress=lambda stage: config.tell(f"verifying: {stage}"))
        run.reference.prepare(run.model)


def _rewrite_and_verify(run: Run, observers: list[Observer]) -> None:
    given = run.config.given
    if given.tune:
        tune(run)
    if given.verify_each:
        from untranspose.verify import VerifyEach

        observers = [*observers, VerifyEach(run.config.testing if given.verify else None, run.edges)]
    run.run_passes(observers)
    if run.reference:
        run.verification = run.reference.check(run.model)


def _write_reports(run: Run, command: Command, output: File | None) -> None:
    given = run.config.given
    if given.json is not None or given.html is not None:
        run.config.tell("writing the report")
        report = run.report(size_when_saved(run.model, output, given.external_data))
        if given.html is not None and run.history is not None:
            write_page(given.html, command, explanation_of(run, report, run.reasons()), run.history)
        if given.json is not None:
            write_json(given.json, report.to_dict())
    if given.save_choices is not None:
        write_json(given.save_choices, choices_document(replace(run.config.choices, sizes=run.sizes), run.fingerprint))
