"""`untranspose optimize`."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from untranspose.api.arguments import Source, several
from untranspose.api.calls import called_with
from untranspose.api.config import Config, Options
from untranspose.api.cutting import Cut
from untranspose.api.destinations import check_destinations, write_json
from untranspose.api.faults import without_faults
from untranspose.api.pages import command_of, failure_page, write_page
from untranspose.api.result import Result, size_when_saved
from untranspose.api.run import Original, Run
from untranspose.api.timing import measure
from untranspose.api.tuning import tune
from untranspose.choose.stored import choices_document
from untranspose.options import File
from untranspose.passes import Dumper, Observer, Printer
from untranspose.report import Explanation
from untranspose.report.command import Command
from untranspose.report.history import History

if TYPE_CHECKING:  # `--no-verify` has no use for this package, so it is imported late
    from untranspose.verify import Bench, Reference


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
    command = command_of("optimize", call, call.model_or_path, call.output)
    with failure_page(call.html, command, [call.model_or_path, call.output, call.json, call.save_choices]):
        return _optimize(call, command)


def _optimize(call: OptimizeCall, command: Command) -> Result:
    config, source = Config.of(call), call.model_or_path
    observers = _observers(config)
    check_destinations([source], call.output, json=call.json, html=call.html, save_choices=call.save_choices)

    # Load.
    original = Original.load(source, config)

    # Edit the interface: the cut, pinned sizes, the opset and the layouts.
    cut = Cut(original.graph, config) if call.inputs or call.outputs else None
    start = Run(replace(original, source=cut.part, graph=cut.part), cut.config) if cut else Run(original, config)
    before = (cut or start).figures(original.file_size)
    if cut and config.testing and call.runs_models:
        config.tell("running the original up to the cut")
        start.config = replace(start.config, testing=cut.verify_options(config.testing, start))
    history = None if call.html is None else History(cut.whole if cut else start.model)
    start.bench = _bench(start) if call.runs_models else None
    reference = _run_original(start, start.bench) if start.bench and call.verify else None
    start.change_edges()
    if reference:
        reference.edges = start.edges

    # Run the passes and verify, again for as long as that finds one of our own at fault.
    def rewrite(run: Run) -> None:
        if call.tune:
            tune(run, reference)
        run.run_passes([*observers, *filter(None, [history]), *_step_checks(run)])
        run.verification = reference.check(run.model) if reference else None

    run = without_faults(rewrite, start)
    run.note_misses()

    # Time.
    if call.is_timed:
        measure(run)

    # Report. The model comes last, since it must stay as it was if one of these files cannot be written.
    if call.json is not None or call.html is not None:
        config.tell("writing the report")
        report = run.report(before, size_when_saved(run.model, call.output))
        if call.html is not None and history is not None:
            write_page(call.html, command, Explanation.of(report, run.reasons()), history)
        if call.json is not None:
            write_json(call.json, report.to_dict())
    if call.save_choices is not None:
        write_json(call.save_choices, choices_document(replace(run.config.choices, sizes=run.sizes), run.fingerprint))

    # Save.
    result = Result(run.model, partial(run.report, before))
    if call.output is not None:
        config.tell("writing the model")
        result.save(call.output)
    return result


def _observers(config: Config) -> list[Observer]:
    given, observers = config.given, list[Observer]()
    if given.print_after:
        observers.append(Printer(several(given.print_after), config.pipeline.names, sys.stdout.write))
    if given.dump_dir is not None:
        observers.append(Dumper(given.dump_dir))
    return observers


def _bench(run: Run) -> Bench:
    from untranspose.verify import Bench

    run.config.tell("preparing the original")
    return Bench(run.original.source, run.config.testing, run.original.graph)


def _run_original(run: Run, bench: Bench) -> Reference:
    from untranspose.verify import Reference

    reference = Reference(bench, progress=lambda stage: run.config.tell(f"verifying: {stage}"))
    reference.prepare(run.model)
    return reference


def _step_checks(run: Run) -> list[Observer]:
    if not run.config.given.verify_each:
        return []
    from untranspose.verify import VerifyEach

    return [VerifyEach(run.config.testing if run.config.given.verify else None, run.edges)]
