"""Transposes without their axes of size 1."""

from __future__ import annotations

from dataclasses import dataclass

from untranspose.ir import Model, substitute
from untranspose.layout import tidy
from untranspose.layout.solver.costs import Pricing
from untranspose.passes.base import Context
from untranspose.passes.layout.tidying import TidyingPass
from untranspose.rewrite.idioms.kept import kept_blocks


@dataclass
class RemoveUnitDims(TidyingPass):
    """Drop axes of size 1 from Transposes; one that moves no data becomes a Reshape, or nothing.

    The rank of a Transpose that must stay is lowered only where that adds no node, or with `always=true` everywhere.
    """

    name = "remove-unit-dims"

    def run(self, model: Model, context: Context) -> None:
        transposes = [node for node in model.graph.walk() if node.op == "Transpose"]
        if model.opset < 5 or not any({0, 1}.intersection(node.output.shape or ()) for node in transposes):
            return
        pricing = Pricing(model, context.target, context.sizes)
        for node in transposes:
            source, shape = node.operand(), node.output.shape or ()
            if 0 in shape and source.shape is not None and pricing.writer.is_literal(source.shape, shape):
                result = pricing.writer.reshape(node.graph, source, shape)
                substitute(node.output, result, is_new=result is not source)
        kept = () if self.always else kept_blocks(model, context.target)
        for run in tidy.runs(model, pricing, merging=False, kept=kept):
            if run.transposes:
                tidy.improve(run, tidy.without_units(run, pricing), pricing, rank_first=self.always)
