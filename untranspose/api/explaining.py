"""`untranspose explain`."""

from __future__ import annotations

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
from untranspose.api.timing import explanation_of, profile
from untranspose.options import PageOptions, RewriteOptions
from untranspose.report import Explanation


@dataclass(frozen=True)
class ExplainCall(PageOptions, RewriteOptions):
    model_or_path: Source


@called_with(ExplainCall)
def explain(call: ExplainCall) -> Explanation:
    """Say where the time goes with these keywords and why each Transpose stays, and try the flags that may remove it.

    Both models are profiled in onnxruntime. Nothing is verified and no model is written.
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
        if not config.target.compiler:  # the time on a CPU says nothing of such a target
            profile(run)
        report = run.report(size_when_saved(run.model))
        explanation = replace(explanation_of(run, report, reasons), remedies=remedies)

        if call.html is not None and run.history is not None:
            config.tell("drawing the page")
            write_page(call.html, command, explanation, run.history)
        if call.json is not None:
            write_json(call.json, explanation.to_dict())
        return explanation
