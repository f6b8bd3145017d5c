"""Finding the pass at fault, and a small case on which it fails."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from untranspose import ir
from untranspose.errors import BadInputError, CannotVerifyError, ResultsDifferError, UntransposeError, log_surprise
from untranspose.passes import Context, Pass, PassError, Pipeline, RulePass, Step
from untranspose.passes.spec import write_spec
from untranspose.runtime import Feed, RunError
from untranspose.shapes import nominal_sizes
from untranspose.verify.cases import Case
from untranspose.verify.comparison.judge import MismatchError, Progress
from untranspose.verify.fault.each import VerifyEach
from untranspose.verify.fault.locate import Difference, first_difference
from untranspose.verify.fault.shrink import shrink
from untranspose.verify.options import VerifyOptions, read_test_data
from untranspose.verify.reference import Reference

MODEL, INPUTS = "model.onnx", "inputs.npz"
_SAVEZ_KEYWORDS = ("file", "allow_pickle")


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
    replays: bool = False  # whether the reproducer was seen to fail

    def __str__(self) -> str:
        lines = [f"The pass at fault is {self.pass_name} (step {self.step}); --skip {self.pass_name} leaves it out."]
        if self.rule not in ("", self.pass_name):
            lines.append(f"Its rule at fault is {self.rule}; --skip {self.rule} leaves only that out.")
        lines.append(f"The first value that differs is {self.value!r}: {self.problem}" if self.value else self.problem)
        if self.folder is not None:
            claim = "This replays it" if self.replays else "The fault did not show again with this"
            lines += [f"A reproducer is in {self.folder}. {claim}:", f"  {self.command}"]
        return "\n".join(lines)


class FaultError(ResultsDifferError):
    """A pass changed the results, broke the graph or raised. `fault` says which, and where the reproducer is."""

    def __init__(self, message: str, fault: Fault | None = None) -> None:
        super().__init__(message)
        self.fault = fault


@dataclass(frozen=True)
class Finding:
    """A fault, and the smallest case that was found for it."""

    fault: Fault
    culprit: Pass
    case: Case


def find_fault(
    error: ResultsDifferError | PassError,
    model: ir.Model,
    pipeline: Pipeline,
    context: Context,
    options: VerifyOptions | None,
    tell: Progress,
) -> Finding | None:
    """Rerun `pipeline` on a copy of `model` with a check after each pass, to find the cause of `error`, or None."""
    tell("looking for the pass at fault")
    options = options or VerifyOptions()
    start = Case(model, _failing_feed(error, model, options), options)
    tracer = _Tracer(start, isinstance(error, MismatchError) and error.only_optimized)
    after = ir.clone(model)
    symptom: ResultsDifferError | PassError | None = error if isinstance(error, PassError) else None
    try:
        pipeline.run(after, context := replace(context, notes=[]), [tracer])
    except (ResultsDifferError, PassError) as caught:
        symptom = caught
    except (BadInputError, CannotVerifyError):
        pass
    if symptom is None:
        return None
    spec = symptom.spec if isinstance(symptom, PassError) else tracer.step.spec
    culprit = next(each for each in pipeline.passes if write_spec(each, once=True) == spec)
    case = replace(start, model=tracer.before, feed=getattr(symptom, "feed", start.feed))
    fault, replay = Fault(culprit.name, tracer.passed + 1, _describe(symptom)), _Replay(culprit, context, symptom)

    try:
        fault = replace(fault, rule=getattr(symptom, "rule", "") or _rule_at_fault(replay, case, list(context.fired)))
        tell("looking for the first value that differs")
        difference = _difference(case, after) if isinstance(symptom, MismatchError) else None
        if difference:
            fault = replace(fault, problem=difference.problem, value=difference.value)
        tell("cutting the model down")
        case = shrink(case, replay.fails, [difference.value, difference.outer_value] if difference else [])
        fault = replace(fault, replays=replay.fails(case))
    except (OSError, UntransposeError):  # as on a full disk; the verdict matters more than its details
        pass
    except Exception:
        log_surprise("the search for a reproducer")
    return Finding(fault, culprit, case)


def save_case(case: Case, folder: Path) -> None:
    """Write the model and the tensors that it is fed. Verification makes up other kinds of input again."""
    ir.save(case.model, folder / MODEL)
    graph, arrays = case.model.graph, dict[str, Any]()
    required = [value.name for value in graph.inputs if value not in graph.initializers]
    for position, name in enumerate(required):
        if isinstance(data := (case.feed or {}).get(name), np.ndarray):
            # A key becomes the name of a file in the archive, so any but a plain word goes by its position.
            key = name if name.isascii() and name.isidentifier() and name not in _SAVEZ_KEYWORDS else f"arr_{position}"
            arrays[key] = data.astype(str) if data.dtype == object else data
    np.savez(folder / INPUTS, **arrays)


def _rule_at_fault(replay: _Replay, case: Case, fired: Sequence[str]) -> str:
    """The rule that fails when it runs alone, or else one whose removal ends the failure."""
    if not isinstance(culprit := replay.culprit, RulePass):
        return ""
    everyone = [rule.name for rule in culprit.rules]
    names = fired or everyone  # a pass that was cut short has counted none

    def fails_with(kept: Set[str]) -> bool:
        skipped = [*culprit.skip.split(), *(name for name in everyone if name not in kept)]
        return replace(replay, culprit=replace(culprit, skip=" ".join(skipped))).fails(case)

    if fails_with(set()):
        return ""
    alone = (name for name in names if len(names) == 1 or fails_with({name}))
    needed = (name for name in names if not fails_with({*everyone} - {name}))
    return next(alone, None) or next(needed, "")


def _describe(symptom: UntransposeError) -> str:
    return f"It failed with {symptom.cause}" if isinstance(symptom, PassError) else str(symptom)


def _failing_feed(error: UntransposeError, model: ir.Model, options: VerifyOptions) -> Feed | None:
    """The inputs that showed the fault, or else any that run."""
    if isinstance(error, MismatchError):
        return error.feed
    # The user's shapes and data are in the original's layout, which `model` may have left.
    for attempt in (options, replace(options, test_input_shapes={}, test_data={})):
        with suppress(BadInputError, CannotVerifyError):
            return Reference(model, attempt).first().feed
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
    """Runs one pass as the reproducer's command would, on a saved and reloaded case."""

    culprit: Pass
    context: Context
    symptom: UntransposeError

    def fails(self, case: Case) -> bool:
        """Whether the pass goes wrong on this case, and in the way that it did on the whole model."""
        with tempfile.TemporaryDirectory(prefix="untranspose-") as scratch:
            save_case(case, Path(scratch))
            model = ir.load(Path(scratch, MODEL))
            options = replace(case.fitted_options(), test_data=read_test_data(Path(scratch, INPUTS)))
            only_optimized = isinstance(self.symptom, MismatchError) and self.symptom.only_optimized
            check = VerifyEach(None if isinstance(self.symptom, PassError) else options, (), only_optimized)
            shapes = {
                name: np.shape(data)
                for name, data in case.fitted_options().test_data.items()
                if isinstance(data, np.ndarray)
            }
            choices = replace(self.context.choices, sizes=self.context.sizes)
            context = Context(self.context.target, choices.sizes_for(nominal_sizes(model, shapes)), choices=choices)
            try:
                Pipeline((), (self.culprit,)).run(model, context, [check])
            except UntransposeError as error:
                return type(error) is type(self.symptom) and type(error.__cause__) is type(self.symptom.__cause__)
        return False
