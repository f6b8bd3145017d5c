"""`untranspose explain`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from untranspose import ir
from untranspose.api.arguments import Source, path_of
from untranspose.api.calls import called_with
from untranspose.api.cutting import Cut
from untranspose.api.destinations import check_destinations, write_json
from untranspose.api.pages import command_of, failure_page, write_page
from untranspose.api.remedies import find_remedies
from untranspose.api.result import size_when_saved
from untranspose.api.rewriting import Recipe, Run, load, telling
from untranspose.options import PageOptions, RewriteOptions
from untranspose.report import Explanation, OperatorTime
from untranspose.report.command import Command
from untranspose.report.history import History
from untranspose.rewrite.work import Work, running, work


@dataclass(frozen=True)
class ExplainCall(PageOptions, RewriteOptions):
    model_or_path: Source


@called_with(ExplainCall)
def explain(call: ExplainCall) -> Explanation:
    """Say why each Transpose that `optimize` leaves with these keywords stays, and try the flags that may remove it.

    Nothing is run in onnxruntime and no model is written.
    """
    command = command_of("explain", call, call.model_or_path)
    with failure_page(call.html, command, [call.model_or_path, call.json]):
        return _explain(call, command)


def _explain(call: ExplainCall, command: Command) -> Explanation:
    source, json, html, progress = call.model_or_path, call.json, call.html, call.progress
    recipe = Recipe.of(call)
    check_destinations([source], json=json, html=html)

    original, file_size = load(source, progress)
    cut = Cut(original, recipe, call) if call.inputs or call.outputs else None
    run = Run(ir.clone(original), cut.recipe if cut else recipe, file_size)
    before = (cut or run).figures(file_size)
    history = None if html is None else History(cut.whole if cut else run.model)
    run.change_edges()
    run.run_passes([telling(progress), *filter(None, [history])])
    run.note_misses()
    reasons = run.reasons()
    remedies = find_remedies(original, run, reasons.transposes, progress)
    report = run.report(path_of(source), before, None, size_when_saved(run.model))
    explanation = replace(Explanation.of(report, reasons, remedies), operators=_time_by_operator(run))

    if html is not None and history is not None:
        progress("drawing the page")
        write_page(html, command, explanation, history)
    if json is not None:
        write_json(json, explanation.to_dict())
    return explanation


def _time_by_operator(run: Run) -> tuple[OperatorTime, ...]:
    works: dict[str, Work] = defaultdict(Work)
    for node in running(run.model.graph.walk()):
        works[node.op] += work(node, run.sizes)
    total = sum(each.time for each in works.values())
    return tuple(
        OperatorTime(op, each.nodes, each.time / total, each.multiply_adds, each.bytes)
        for op, each in sorted(works.items(), key=lambda item: -item[1].time)
        if each.time
    )
