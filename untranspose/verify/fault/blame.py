"""Finding the pass at fault, and leaving a reproducer."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from untranspose import ir
from untranspose.errors import BadInputError, CannotVerifyError, ResultsDifferError, UntransposeError
from untranspose.passes import Context, Pass, PassError, Pipeline, Plugin, RulePass, Step, available_passes
from untranspose.passes.spec import write_spec
from untranspose.runtime import Feed, RunError
from untranspose.shapes import nominal_sizes
from untranspose.verify.cases import Case
from untranspose.verify.comparison.judge import MismatchError, Progress
from untranspose.verify.fault.each import VerifyEach
from untranspose.verify.fault.locate import Difference, first_difference
from untranspose.verify.fault.reproducer import INPUTS, MODEL, new_folder, replay_command, save_case, save_manifest
from untranspose.verify.fault.shrink import shrink
from untranspose.verify.options import VerifyOptions, read_test_data
from untranspose.verify.reference import Reference


@dataclass(frozen=True)
class Fault:
    """The first pass that went wrong."""

    pass_name: str
    step: int
    problem: str
    value: str | None = None  # the first that differs
    folder: Path | None = None  # of the reproducer, unless it could not be written
    command: str = ""
    rule: str = ""  # of that pass, if one alone is to blame

    def __str__(self) -> str:
        lines = [f"The pass at fault is {self.pass_name} (step {self.step}); --skip {self.pass_name} leaves it out."]
        if self.rule not in ("", self.pass_name):
            lines.append(f"Its rule at fault is {self.rule}; --skip {self.rule} leaves only that out.")
        lines.append(f"The first value that differs is {self.value!r}: {self.problem}" if self.value else self.problem)
        if self.folder is not None:
            lines += [f"A reproducer is in {self.folder}. This replays it:", f"  {self.command}"]
        return "\n".join(lines)


class FaultError(ResultsDifferError):
    """A pass changed the results, broke the graph or raised. `fault` says which, and where the reproducer is."""

    def __init__(self, message: str, fault: Fault | None = None) -> None:
        super().__init__(message)
        self.fault = fault


def find_fault(
    error: ResultsDifferError | PassError,
    model: ir.Model,
    pipeline: Pipeline,
    context: Context,
    options: VerifyOptions | None = None,
    *,
    plugins: Sequence[Plugin] = (),
    parent: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> UntransposeError:
    """The error to raise in place of `error`, which came of running `pipeline` or of verifying its result.

    `model` is what the pipeline started from, and is left as it is. The pipeline runs again with a check after each
    pass. The reproducer goes into a new folder under `parent`, or else under the temporary folder.
    """
    tell = progress or (lambda stage: None)
    tell("looking for the pass at fault")
    options = options or VerifyOptions()
    start = Case(model, _failing_feed(error, model, options), options)
    tracer = _Tracer(start, isinstance(error, MismatchError) and error.only_optimized)
    after = ir.clone(model)
    try:
        pipeline.run(after, replace(context, notes=[]), [tracer])
    except (ResultsDifferError, PassError) as caught:
        symptom = caught
    except (BadInputError, CannotVerifyError):
        return error
    else:
        return error
    spec = symptom.spec if isinstance(symptom, PassError) else tracer.step.spec
    culprit = next(each for each in (*pipeline.loop, *pipeline.once) if write_spec(each, once=True) == spec)
    before = replace(start, model=tracer.before, feed=getattr(symptom, "feed", start.feed))

    tell("looking for the first value that differs")
    difference = _difference(before, after) if isinstance(symptom, MismatchError) else None
    problem = difference.problem if difference else _describe(symptom)
    fault = Fault(culprit.name, tracer.passed + 1, problem, difference.value if difference else None)

    tell("cutting the model down")
    replay = _Replay(culprit, context, symptom)
    fired = [symptom.rule] if isinstance(symptom, PassError) else list(tracer.step.rules)
    fault = replace(fault, rule=_rule_at_fault(replay, before, fired))
    with suppress(OSError, BadInputError):  # the verdict matters more than its reproducer
        small = shrink(before, replay.fails, [difference.value, difference.outer_value] if difference else [])
        replays = replay.fails(small)
        folder = new_folder(parent)
        save_case(small, folder)
        if culprit.name not in available_passes(plugins):
            plugins = [*plugins, culprit]
        command = replay_command(folder, spec, context.target, plugins, options, small.feed is not None)
        facts = {"pass": fault.pass_name, "step": fault.step, "value": fault.value, "problem": problem}
        facts["rule"] = fault.rule
        save_manifest(folder, **facts, replays=replays, command=command)
        fault = replace(fault, folder=folder, command=command)
    headline = "a pass failed" if isinstance(error, PassError) else str(error).partition("\n")[0]
    return FaultError(f"{headline}\n{fault}", fault)


def _rule_at_fault(replay: _Replay, case: Case, fired: Sequence[str]) -> str:
    """The rule that fails by itself, or else one without which the others do not."""
    if not isinstance(culprit := replay.culprit, RulePass) or len(fired) < 2:
        return "".join(fired)
    alone = (name for name in fired if replace(replay, culprit=replace(culprit, only=name)).fails(case))
    without = {name: replace(culprit, skip=f"{culprit.skip} {name}") for name in fired}
    needed = (name for name, rest in without.items() if not replace(replay, culprit=rest).fails(case))
    with suppress(OSError, BadInputError):
        return next(alone, None) or next(needed, "")
    return ""


def _describe(symptom: UntransposeError) -> str:
    return f"It failed with {symptom.cause}" if isinstance(symptom, PassError) else str(symptom)


def _failing_feed(error: UntransposeError, model: ir.Model, options: VerifyOptions) -> Feed | None:
    """The inputs that showed the fault, or else any that run."""
    if isinstance(error, MismatchError):
        return error.feed
    # The user's shapes and data are in the original's layout, which `model` may have left.
    for attempt in (options, replace(options, test_input_shapes={}, test_data={})):
        with suppress(BadInputError, CannotVerifyError):
            return Reference(model, attempt).first_feed()
    return None


def _difference(before: Case, after: ir.Model) -> Difference | None:
    with suppress(RunError, UntransposeError):
        return first_difference(before, replace(before, model=after))
    return None


class _Tracer:
    """Checks after each pass, and keeps the last model that was right."""

    def __init__(self, start: Case, optimized_too: bool) -> None:
        self._check = VerifyEach(None if start.feed is None else start.fitted_options(), (), optimized_too)
        self.before = start.model
        self.passed = 0

    def __call__(self, step: Step, model: ir.Model) -> None:
        self.step = step
        self._check(step, model)
        self.passed = step.index
        if step.changed:
            self.before = ir.clone(model)


@dataclass(frozen=True)
class _Replay:
    """What the reproducer's command does, from files as it does."""

    culprit: Pass
    context: Context
    symptom: UntransposeError

    def fails(self, case: Case) -> bool:
        """Whether the pass goes wrong on this case, and in the way that it did on the whole model."""
        with tempfile.TemporaryDirectory(prefix="untranspose-") as scratch:
            save_case(case, Path(scratch))
            model = ir.load(Path(scratch, MODEL))
            options = replace(case.options, test_input_shapes={}, test_data=read_test_data(Path(scratch, INPUTS)))
            only_optimized = isinstance(self.symptom, MismatchError) and self.symptom.only_optimized
            check = VerifyEach(None if isinstance(self.symptom, PassError) else options, (), only_optimized)
            shapes = {
                name: np.shape(data)
                for name, data in case.fitted_options().test_data.items()
                if isinstance(data, np.ndarray)
            }
            try:
                Pipeline((), (self.culprit,)).run(
                    model, Context(self.context.target, nominal_sizes(model, shapes)), [check]
                )
            except UntransposeError as error:
                return type(error) is type(self.symptom) and type(error.__cause__) is type(self.symptom.__cause__)
        return False
