"""Runs passes until the model stops changing, and shows each step to observers."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from untranspose import layout
from untranspose.choose.growth import size_limit
from untranspose.choose.plan import ALL_PASSES
from untranspose.errors import BadInputError, UntransposeError, described
from untranspose.ir import Model, check
from untranspose.ir.check import InvariantError
from untranspose.passes.base import Context, Pass, RulePass
from untranspose.passes.canonicalize.avoid_quirks import keep_clear_of_quirks
from untranspose.passes.overridable import overridable_note
from untranspose.passes.spec import write_spec
from untranspose.rewrite import RuleError
from untranspose.shapes import infer_shapes

MAX_CHANGES = 25  # a pass that has changed the model this often leaves the loop


@dataclass(frozen=True)
class Step:
    """One run of one pass, and the model that it left. Step 0 is named "input" and stands for the model as it came."""

    index: int
    name: str
    spec: str  # the `--passes` text that runs this step alone
    seconds: float
    changed: bool
    nodes: int
    transposes: int
    bytes_moved: int
    unsized_moves: int = 0  # moves of unknown size, which `bytes_moved` leaves out
    rules: Mapping[str, int] = field(default_factory=dict)  # how often each fired


# Called after every step, with shapes up to date. It must not edit the model; what it raises ends the run.
Observer = Callable[[Step, Model], None]


class PassError(UntransposeError):
    """A pass raised, or left a graph that makes no sense. What it raised is `__cause__`."""

    exit_code = 1

    def __init__(self, name: str, spec: str, cause: str, rule: str = "") -> None:
        super().__init__(name, spec, cause, rule)
        self.name, self.spec, self.cause, self.rule = name, spec, cause, rule

    def __str__(self) -> str:
        culprit = f"rule {self.rule}" if self.rule else f"pass {self.name}"
        return f"the {culprit} failed with {self.cause}; --skip {self.rule or self.name} leaves it out"


@dataclass(frozen=True)
class Pipeline:
    """Passes that repeat until none changes the model, then passes that run once."""

    loop: tuple[Pass, ...]
    once: tuple[Pass, ...] = ()

    @property
    def passes(self) -> tuple[Pass, ...]:
        return (*self.loop, *self.once)

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.passes]

    def without(self, names: Collection[str]) -> Pipeline:
        """With the passes and the rules of these names left out."""

        def rest(passes: Sequence[Pass]) -> Iterator[Pass]:
            for each in (each for each in passes if each.name not in names):
                rules = [rule.name for rule in each.rules if rule.name in names]
                if rules and isinstance(each, RulePass):
                    each = replace(each, skip=" ".join(dict.fromkeys([*each.skip.split(), *rules])))
                yield each

        return Pipeline(tuple(rest(self.loop)), tuple(rest(self.once)))

    def run(self, model: Model, context: Context, observers: Sequence[Observer] = ()) -> list[Step]:
        """Rewrite `model` in place, and return the steps that the observers saw."""
        started = time.perf_counter()
        infer_shapes(model)
        context.size_limit, context.solved_revision, context.limited_solves = size_limit(model), -1, 0
        if note := overridable_note(model):
            context.note(note)
        steps = [Step(0, "input", "", time.perf_counter() - started, True, **_figures(model, context))]
        for observe in observers:
            observe(steps[0], model)
        domains, plan = _unimported_domains(model), context.choices
        chosen = self.without([name for name in self.names if not plan.is_on(name, plan.is_on(ALL_PASSES))])
        for each in chosen._schedule(model, context):
            steps.append(_run_pass(each, model, context, steps[-1], domains))
            for observe in observers:
                observe(steps[-1], model)
        return steps

    def _schedule(self, model: Model, context: Context) -> Iterator[Pass]:
        """Yield the passes of the earliest phase that has not seen the current model, until all have."""
        phases = [list(members) for _, members in groupby(range(len(self.loop)), lambda place: self.loop[place].phase)]
        seen: dict[int, int] = {}  # for each place in the loop, the revision at which its pass last started
        changes: Counter[int] = Counter()

        def is_due(place: int) -> bool:
            return seen.get(place) != model.revision and changes[place] < MAX_CHANGES

        while phase := next((places for places in phases if any(map(is_due, places))), None):
            for place in filter(is_due, phase):
                seen[place] = model.revision
                yield (each := self.loop[place])
                changes[place] += model.revision != seen[place]
                if changes[place] == MAX_CHANGES:
                    context.note(f"{each.name} was stopped after it had changed the model {MAX_CHANGES} times.")
        yield from self.once


def _run_pass(each: Pass, model: Model, context: Context, previous: Step, domains: Set[str]) -> Step:
    """Run one pass. It is not blamed for `domains`, which the input already used without importing them."""
    spec, revision, started = write_spec(each, once=True), model.revision, time.perf_counter()
    context.fired, has_run = Counter(), False
    try:
        each.run(model, context)
        changed, has_run = model.revision != revision, True
        if changed and each.phase in ("select", "lower"):  # the solver, which does this, may not run again
            keep_clear_of_quirks(model, context)
        infer_shapes(model)
        seconds = time.perf_counter() - started
        figures = _figures(model, context) if changed else {}
        if changed and (missing := sorted(_unimported_domains(model) - domains)):
            raise ValueError(f"it uses {missing[0]!r} without importing it; set model.opsets[{missing[0]!r}] = 1")
    except RuleError as error:
        raise PassError(each.name, spec, error.cause, error.rule) from error.__cause__
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and each.is_built_in:  # our passes never exit; a signal handler did
            raise
        if isinstance(error, BadInputError) and (each.sharpens_shapes or not has_run) and _is_whole(model):
            raise
        raise PassError(each.name, spec, described(error)) from error
    step = replace(previous, index=previous.index + 1, name=each.name, spec=spec, seconds=seconds, changed=changed)
    return replace(step, rules=dict(context.fired), **figures)


def _is_whole(model: Model) -> bool:
    """Whether the IR's invariants hold. They held for the input, so a failure is a pass's fault."""
    try:
        check(model)
    except InvariantError:
        return False
    return True


def _unimported_domains(model: Model) -> set[str]:
    return {op.partition("::")[0] for node in model.graph.walk() if "::" in (op := node.op)} - {"", *model.opsets}


def _figures(model: Model, context: Context) -> dict[str, Any]:
    ops = [node.op for node in model.graph.walk()]
    return {
        "nodes": len(ops),
        "transposes": ops.count("Transpose"),
        "bytes_moved": layout.bytes_moved(model, context.sizes),
        "unsized_moves": layout.unsized_moves(model, context.sizes),
    }
