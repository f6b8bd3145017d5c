"""The whole-graph choice of layouts."""

from __future__ import annotations

from dataclasses import dataclass

from untranspose.ir import Model
from untranspose.layout.emit import emit
from untranspose.layout.plan import Plan
from untranspose.layout.rules import OLDEST_OPSET
from untranspose.layout.traffic import MOVERS
from untranspose.passes.base import Context, Pass


@dataclass
class NormalizePermutations(Pass):
    """Choose a memory order for every operator at once, and write only the Transposes which that choice needs."""

    name = "normalize-permutations"
    costly = True

    def run(self, model: Model, context: Context) -> None:
        may_gain = context.target.may_add_bytes or any(node.op in MOVERS for node in model.graph.walk())
        if model.opset >= OLDEST_OPSET and may_gain:
            emit(Plan(model, context.target, context.sizes))
