"""Recovery from faults: a built-in rule or pass that goes wrong is left out, and the run goes on without it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from untranspose.api.run import Run
from untranspose.choose.plan import ALL_PASSES
from untranspose.errors import ResultsDifferError
from untranspose.ir import Model
from untranspose.layout.rules import FROM_PLUGINS
from untranspose.ops.traits import MEASURES
from untranspose.passes import Pass, PassError, Pipeline
from untranspose.passes.lower.limit_rank import is_too_high
from untranspose.report import wording

MOST_LEFT_OUT = 8  # each fault costs a search and a proof, so after this many all passes are left out

Symptom = ResultsDifferError | PassError


def without_faults(rewrite: Callable[[Run], None], start: Run) -> Run:
    """A fork of `start` on which `rewrite` succeeded. Raises FaultError in strict mode or for a plugin's fault."""
    while True:
        run = start.fork()
        try:
            rewrite(run)
        except (ResultsDifferError, PassError) as error:
            start = _without_cause(error, start, run)
        else:
            if run.left_out:
                _note_unmet_demands(run)
            return run


def _without_cause(error: Symptom, start: Run, failed: Run) -> Run:
    """A fork of `start` without the rule or pass that caused `error` in the fork `failed`."""
    from untranspose.api.reproducing import with_reproducer
    from untranspose.verify import Fault, FaultError, find_fault
    from untranspose.verify.staging import as_graph

    config, pipeline = start.config, start.config.pipeline
    headline = "a pass failed" if isinstance(error, PassError) else str(error).partition("\n")[0]
    # If onnxruntime lacks some operators, the failing inputs are for the model without them, so try that first.
    models = [start.bench.runnable(start.model)] if start.bench and start.bench.gaps.nodes else []
    findings = (
        find_fault(error, as_graph(model), pipeline, failed.context, config.testing, config.tell)
        for model in (*models, start.model)
    )
    finding = next(filter(None, findings), None)
    fault = with_reproducer(finding, failed) if finding else Fault(ALL_PASSES, 0, headline)
    suspects, model = ([finding.culprit], finding.case.model) if finding else (pipeline.passes, start.model)
    if config.is_strict or not suspects or _involves_plugin(suspects, model):
        raise (FaultError(f"{headline}\n{fault}", fault) if finding else error) from error.__cause__

    if len(start.left_out) == MOST_LEFT_OUT:
        fault = replace(fault, pass_name=ALL_PASSES, rule="")
    elif pipeline.without([fault.rule]) == pipeline:
        fault = replace(fault, rule="")
    again = start.fork()
    again.left_out = [*start.left_out, fault]
    if fault.pass_name == ALL_PASSES:
        again.config = replace(config, pipeline=Pipeline(()), declares_values=False)
    else:
        again.config = replace(config, pipeline=pipeline.without([fault.rule or fault.pass_name]))
    config.tell(f"starting again without {wording.culprit(fault)}")
    return again


def _involves_plugin(suspects: Sequence[Pass], model: Model) -> bool:
    """Whether a plugin may be at fault. Its axis rule can make one of our passes go wrong."""
    return not all(each.is_built_in for each in suspects) or any(node.op in FROM_PLUGINS for node in model.graph.walk())


def _note_unmet_demands(run: Run) -> None:
    """Note where the result misses `--max-rank` or the target, which a pass that was left out cannot report."""
    target, nodes = run.context.target, [node for node in run.model.graph.walk() if node.op not in MEASURES]
    unmet = {
        "a rank above the limit": sum(is_too_high(node, target) for node in nodes),
        "an operator that the target lacks": sum(node.op in target.lacks for node in nodes),
    }
    for flaw, count in unmet.items():
        if count:
            run.context.note(f"with that left out, the result has {wording.counted(count, 'node')} with {flaw}.")
