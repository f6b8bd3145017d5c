"""`untranspose optimize`."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from functools import partial

from untranspose.api.arguments import Source, path_of, read_verify_options, several
from untranspose.api.calls import called_with
from untranspose.api.cutting import Cut
from untranspose.api.destinations import check_destinations, write_json
from untranspose.api.pages import command_of, failure_page, write_page
from untranspose.api.proving import Proof
from untranspose.api.result import Result, size_when_saved
from untranspose.api.rewriting import Recipe, Run, load, telling
from untranspose.api.timing import measure, read_settings
from untranspose.api.tuning import Tune, read_budget
from untranspose.options import File, OptimizeOptions, PageOptions, TimeOptions
from untranspose.passes import Dumper, Observer, Printer
from untranspose.report import Explanation
from untranspose.report.command import Command
from untranspose.report.history import History
from untranspose.tune.stored import choices_document


@dataclass(frozen=True)
class OptimizeCall(PageOptions, TimeOptions, OptimizeOptions):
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
    source, output, json, html, progress = call.model_or_path, call.output, call.json, call.html, call.progress
    is_timed = call.verify if call.time is None else call.time
    is_run, budget = call.verify or is_timed or call.tune, read_budget(call.tune, call.tune_budget)
    options = read_verify_options(call) if is_run or call.test_data or call.custom_ops else None
    settings = read_settings(call) if is_timed or call.tune else None
    recipe = Recipe.of(call, options)
    observers: list[Observer] = [telling(progress)]
    if call.print_after:
        observers.append(Printer(several(call.print_after), recipe.pipeline.names, lambda text: sys.stdout.write(text)))
    if call.dump_dir is not None:
        observers.append(Dumper(call.dump_dir))
    check_destinations([source], output, json=json, html=html, save_choices=call.save_choices)

    model, file_size = load(source, progress)
    cut = Cut(model, recipe, call) if call.inputs or call.outputs else None
    run = Run(model, cut.recipe if cut else recipe, file_size)
    before = (cut or run).figures(file_size)
    if cut and options and is_run:
        progress("running the original up to the cut")
        options = cut.verify_options(options, run)
    history = None if html is None else History(cut.whole if cut else model)
    original = cut.part if cut else source
    tune = Tune(original, options, settings, budget, progress) if call.tune and options and settings else None
    proof = Proof(original, options, call.verify, call.verify_each, several(call.plugin), call.dump_dir, progress, tune)
    verification = proof.run(run, [*observers, *filter(None, [history])])
    run.note_misses()
    if is_timed and options and settings:
        progress("timing both models")
        measure(run, proof.source, file_size, options, settings, is_asked=bool(call.time))
    report_at_size = partial(run.report, path_of(source), before, verification)

    if json is not None or html is not None:  # ahead of the model, which must stay as it was if one of these fails
        progress("writing the report")
        report = report_at_size(size_when_saved(model, output))
        if html is not None and history is not None:
            write_page(html, command, Explanation.of(report, run.reasons()), history)
        if json is not None:
            write_json(json, report.to_dict())
    if call.save_choices is not None:
        write_json(call.save_choices, choices_document(replace(run.recipe.choices, sizes=run.sizes), run.fingerprint))
    result = Result(model, report_at_size)
    if output is not None:
        progress("writing the model")
        result.save(output)
    return result
