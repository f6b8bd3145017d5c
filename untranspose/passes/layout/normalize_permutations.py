"""The whole-graph choice of layouts."""

from __future__ import annotations

from dataclasses import dataclass

from untranspose.choose.plan import Plan
from untranspose.ir import Model
from untranspose.layout.memory.orders import Order
from untranspose.layout.rules import OLDEST_OPSET
from untranspose.layout.solver.assignment import Assignment
from untranspose.layout.solver.costs import SWAPS
from untranspose.layout.solver.emit import emit
from untranspose.layout.solver.sites import Endpoint
from untranspose.ops.traits import MOVERS
from untranspose.passes.base import Context, Pass
from untranspose.passes.canonicalize.avoid_quirks import keep_clear_of_quirks
from untranspose.shapes import infer_shapes
from untranspose.targets import PORTABLE

# Where the solver reaches a limit, each further round costs as much as the first and gains little.
MAX_LIMITED_SOLVES = 3
ONLY_IMPROVED = (
    "A region of the graph is too large to solve exactly, so its layouts were only improved. "
    "`untranspose explain` names it."
)


@dataclass
class NormalizePermutations(Pass):
    """Choose a memory order for every operator at once, and write only the Transposes which that choice needs."""

    name = "normalize-permutations"
    phase = "layout"

    def run(self, model: Model, context: Context) -> None:
        if context.limited_solves >= MAX_LIMITED_SOLVES or context.solved_revision == model.revision:
            return
        context.notes[:] = [note for note in context.notes if note != ONLY_IMPROVED]  # the last solution counts
        may_gain = context.target.searches_all_operators or any(node.op in MOVERS for node in model.graph.walk())
        if model.opset < OLDEST_OPSET or not may_gain:
            return
        revision, refusals = model.revision, Plan(tuple(each for each in context.choices.items if not each.is_on))
        assignment = Assignment(model, context.target, context.sizes, refusals)
        if _part_dequantizers(assignment):
            assignment = Assignment(model, context.target, context.sizes, refusals)
        if assignment.limited:
            context.limited_solves += bool(assignment.changes)
            context.note(ONLY_IMPROVED)
        emit(assignment)
        if not assignment.limited and not assignment.forms:  # otherwise a second solution may be better still
            context.solved_revision = model.revision
        if model.revision != revision:  # avoid-quirks may not be in the pipeline
            keep_clear_of_quirks(model, context)


@dataclass
class WriteChosenForms(Pass):
    """Write the [forms](#forms) that --tune or --choices turns on, with any Transposes that they need."""

    name = "write-chosen-forms"
    phase = "lower"  # after the loop, in which the solver would take them back
    alternatives = tuple(name for name in PORTABLE.forms if name != SWAPS)

    def run(self, model: Model, context: Context) -> None:
        chosen = [each for each in context.choices.items if each.is_on and each.name in self.alternatives]
        if not chosen or model.opset < OLDEST_OPSET:
            return
        assignment = Assignment(model, context.target, context.sizes, context.choices)
        emit(assignment)
        for name in (each.name for each in chosen if each.is_local and each.name not in assignment.forms):
            context.note(f"{name} was chosen but found nothing to rewrite; give the flags that --tune had")


def _part_dequantizers(assignment: Assignment) -> bool:
    """Copy a DequantizeLinear for the readers whose layout is fixed, so that the others can change theirs."""
    revision = assignment.model.revision
    for net in assignment.sites.nets.values():
        value, node = net.group.root, net.group.root.producer
        if node is None or node.op != "DequantizeLinear" or len(_orders(net.source)) == 1:
            continue
        stuck = [end.port for end in net.readers if end.fusion_cost and end.member is value and len(_orders(end)) == 1]
        if stuck and any(len(_orders(end)) > 1 for end in net.readers):
            twin = node.graph.add(node.op, *node.inputs, name=value.name, **node.attributes)
            for reader, position in (port for port in stuck if isinstance(port, tuple)):
                reader.set_input(position, twin)
    infer_shapes(assignment.model)
    return assignment.model.revision != revision


def _orders(end: Endpoint) -> set[Order]:
    return {layout.order for layout in end.layouts}
