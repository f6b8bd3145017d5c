"""`untranspose explain`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from untranspose.api.arguments import Source
from untranspose.api.calls import called_with
from untranspose.api.config import Config
from untranspose.api.cutting import cut_and_pin
from untranspose.api.destinations import check_destinations, write_json
from untranspose.api.faults import without_faults
from untranspose.api.pages import command_of, failure_page, write_page
from untranspose.api.remedies import find_remedies
from untranspose.api.result import size_when_saved
from untranspose.api.run import Original, Run
from untranspose.choose.cost import Work, running, work
from untranspose.options import PageOptions, RewriteOptions
from untranspose.report import Explanation, OperatorTime


@dataclass(frozen=True)
class ExplainCall(PageOptions, RewriteOptions):
    model_or_path: Source


@called_with(ExplainCall)
def explain(call: ExplainCall) -> Explanation:
    """Say why each Transpose that `optimize` leaves with these keywords stays, and try the flags that may remove it.

    Nothing is run in onnxruntime and no model is written.
    """
    source = call.model_or_path
    command = command_of("explain", call, source)
    with failure_page(call.html, command, [source, call.json]):
        config = Config.without_runs(call, html=call.html, progress=call.progress)
        check_destinations([source], json=call.json, html=call.html)

        start = cut_and_pin(Original.load(source, config), config)
        start.change_edges()

        run = without_faults(Run.run_passes, start)
        run.note_misses()
        reasons = run.reasons()
        remedies = find_remedies(run, reasons.transposes)
        report = run.report(size_when_saved(run.model))
        explanation = replace(Explanation.of(report, reasons, remedies), operators=_time_by_operator(run))

        if call.html is not None and run.history is not None:
            config.tell("drawing the page")
            write_page(call.html, command, explanation, run.history)
        if call.json is not None:
            write_json(call.json, explanation.to_dict())
        return explanation


def _time_by_operator(run: Run) -> tuple[OperatorTime, ...]:
    works: dict[str, Work] = defaultdict(Work)
    for node in running(run.model.graph.walk()):
        works[node.op] += work(node, run.sizes, run.context.target)
    total = sum(each.time for each in works.values())
    return tuple(
        OperatorTime(op, each.nodes, each.time / total, each.multiply_adds, each.bytes)
        for op, each in sorted(works.items(), key=lambda item: -item[1].time)
        if each.time
    )
