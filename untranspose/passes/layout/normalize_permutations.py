"""The whole-graph choice of layouts."""

from __future__ import annotations

from dataclasses import dataclass

from untranspose.ir import Model
from untranspose.layout.memory.orders import Order
from untranspose.layout.rules import OLDEST_OPSET
from untranspose.layout.solver.assignment import Assignment
from untranspose.layout.solver.emit import emit
from untranspose.layout.solver.sites import Endpoint
from untranspose.ops.traits import MOVERS
from untranspose.passes.base import Context, Pass
from untranspose.passes.canonicalize.avoid_quirks import keep_clear_of_quirks
from untranspose.shapes import infer_shapes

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
        may_gain = context.target.seeks_speed or any(node.op in MOVERS for node in model.graph.walk())
        if context.limited_solves >= MAX_LIMITED_SOLVES or context.solved_revision == model.revision:
            return
        context.notes[:] = [note for note in context.notes if note != ONLY_IMPROVED]  # the last solution counts
        if model.opset >= OLDEST_OPSET and may_gain:
            revision, plan = model.revision, Assignment(model, context.target, context.sizes)
            if _part_dequantizers(plan):
                plan = Assignment(model, context.target, context.sizes)
            if plan.limited:
                context.limited_solves += bool(plan.changes)
                context.note(ONLY_IMPROVED)
            emit(plan)
            if not plan.limited and not plan.takes_other_forms:  # a second solution would be the same
                context.solved_revision = model.revision
            if model.revision != revision:  # this pass may be the only one to run
                keep_clear_of_quirks(model, context)


def _part_dequantizers(plan: Assignment) -> bool:
    """Copy a DequantizeLinear for the readers whose layout is fixed, so that the others can change theirs."""
    revision = plan.model.revision
    for net in plan.sites.nets.values():
        value, node = net.group.root, net.group.root.producer
        if node is None or node.op != "DequantizeLinear" or len(_orders(net.source)) == 1:
            continue
        stuck = [end.port for end in net.readers if end.fusion_cost and end.member is value and len(_orders(end)) == 1]
        if stuck and any(len(_orders(end)) > 1 for end in net.readers):
            twin = node.graph.add(node.op, *node.inputs, name=value.name, **node.attributes)
            for reader, position in (port for port in stuck if isinstance(port, tuple)):
                reader.set_input(position, twin)
    infer_shapes(plan.model)
    return plan.model.revision != revision


def _orders(end: Endpoint) -> set[Order]:
    return {layout.order for layout in end.layouts}
