"""Chains of Reshapes and Transposes in their shortest form."""

from __future__ import annotations

from dataclasses import dataclass

from untranspose.ir import Model
from untranspose.layout import tidy
from untranspose.layout.fusions import attention_operands
from untranspose.layout.solver.costs import Pricing
from untranspose.passes.base import Context
from untranspose.passes.layout.tidying import TidyingPass
from untranspose.rewrite.idioms.kept import kept_blocks


@dataclass
class FoldFlattenable(TidyingPass):
    """Merge the axes that a Transpose keeps adjacent, and shorten each chain of Reshapes and Transposes.

    The rank of a Transpose that must stay is lowered only where that adds no node, or with `always=true` everywhere.
    """

    name = "fold-flattenable"

    def run(self, model: Model, context: Context) -> None:
        if model.opset < 5:
            return
        pricing = Pricing(model, context.target, context.sizes)
        fused = attention_operands(model) if "head-splits" in context.target.keeps and not self.always else set()
        kept = () if self.always else kept_blocks(model, context.target)
        for run in tidy.runs(model, pricing, merging=True, kept=kept):
            if run.nodes[-1].output in fused and len(run.transposes) == 1 and len(run.nodes) <= 2:
                continue  # runtimes recognize attention by how its heads are split off
            tidy.improve(run, tidy.shortest(run, pricing), pricing, rank_first=self.always)
