"""Runs passes until the model stops changing, and shows each step to observers."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from untranspose import layout
from untranspose.errors import BadInputError, UntransposeError
from untranspose.ir import Model
from untranspose.passes.base import Context, Pass
from untranspose.passes.growth import size_limit
from untranspose.passes.overridable import overridable_note
from untranspose.passes.spec import write_spec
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


# Called after every step, with shapes up to date. It must not edit the model; what it raises ends the run.
Observer = Callable[[Step, Model], None]


class PassError(UntransposeError):
    """A pass raised, or left a graph that makes no sense. What it raised is `__cause__`."""

    exit_code = 1

    def __init__(self, name: str, spec: str, cause: str) -> None:
        super().__init__(name, spec, cause)
        self.name, self.spec, self.cause = name, spec, cause

    def __str__(self) -> str:
        return f"the pass {self.name} failed with {self.cause}; --skip {self.name} leaves it out"


@dataclass(frozen=True)
class Pipeline:
    """Passes that repeat until none changes the model, then passes that run once."""

    loop: tuple[Pass, ...]
    once: tuple[Pass, ...] = ()

    @property
    def names(self) -> list[str]:
        return [each.name for each in (*self.loop, *self.once)]

    def run(self, model: Model, context: Context, observers: Sequence[Observer] = ()) -> list[Step]:
        """Rewrite `model` in place, and return the steps that the observers saw."""
        started = time.perf_counter()
        infer_shapes(model)
        context.size_limit = size_limit(model)
        if note := overridable_note(model):
            context.note(note)
        steps = [Step(0, "input", "", time.perf_counter() - started, True, **_figures(model, context))]
        for observe in observers:
            observe(steps[0], model)
        for each in self._schedule(model, context):
            steps.append(_run_pass(each, model, context, steps[-1]))
            for observe in observers:
                observe(steps[-1], model)
        return steps

    def _schedule(self, model: Model, context: Context) -> Iterator[Pass]:
        """The next pass to run, given what those before it did to `model`."""
        seen: dict[int, int] = {}  # for each place in the loop, the revision at which its pass last started
        changes: Counter[int] = Counter()

        def is_due(place: int) -> bool:
            return seen.get(place) != model.revision and changes[place] < MAX_CHANGES

        while any(map(is_due, range(len(self.loop)))):
            for place, each in enumerate(self.loop):
                if each.costly and any(is_due(other) and not self.loop[other].costly for other in seen):
                    if place in seen:
                        continue
                    break  # the first run of every pass keeps to the listed order
                if is_due(place):
                    seen[place] = model.revision
                    yield each
                    changes[place] += model.revision != seen[place]
                    if changes[place] == MAX_CHANGES:
                        context.note(f"{each.name} was stopped after it had changed the model {MAX_CHANGES} times.")
        yield from self.once


def _run_pass(each: Pass, model: Model, context: Context, previous: Step) -> Step:
    spec, revision, started = write_spec(each, once=True), model.revision, time.perf_counter()
    is_ours = type(each).__module__.startswith(f"{__package__}.")
    try:
        with nullcontext() if is_ours else _noticing_assignments(model):
            each.run(model, context)
        changed = model.revision != revision
        infer_shapes(model)
        seconds = time.perf_counter() - started
        figures = _figures(model, context) if changed else {}
    except Exception as error:
        # Our own passes come upon faults of the input. After a plugin's edit, a cycle or a bad perm is its own work.
        if isinstance(error, BadInputError) and (is_ours or model.revision == revision):
            raise
        raise PassError(each.name, spec, f"{type(error).__name__}: {error}") from error
    return replace(
        previous, index=previous.index + 1, name=each.name, spec=spec, seconds=seconds, changed=changed, **figures
    )


@contextmanager
def _noticing_assignments(model: Model) -> Iterator[None]:
    """Lets a plugin write `node.op = ...` and `node.attributes[...] = ...`, edits that no method records."""
    before = [(node, node.op, node.attributes) for node in model.graph.walk()]
    for node, _, attributes in before:
        node.attributes = dict(attributes)  # clones share the old one
    yield
    for node, op, old in before:
        new = node.attributes
        if node.op == op and new.keys() == old.keys() and all(new[name] is old[name] for name in old):
            node.attributes = old
        else:
            node.set_attributes()


def _figures(model: Model, context: Context) -> dict[str, int]:
    ops = [node.op for node in model.graph.walk()]
    return {
        "nodes": len(ops),
        "transposes": ops.count("Transpose"),
        "bytes_moved": layout.bytes_moved(model, context.sizes),
        "unsized_moves": layout.unsized_moves(model, context.sizes),
    }
