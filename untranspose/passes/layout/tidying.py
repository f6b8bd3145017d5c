"""Chains of Reshapes and Transposes in their shortest form."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from untranspose.ir import Model, Node, substitute
from untranspose.layout import tidy
from untranspose.layout.fusions import attention_operands
from untranspose.layout.solver.costs import Pricing
from untranspose.passes.base import Context, Pass
from untranspose.rewrite.idioms.kept import kept_blocks


@dataclass
class _TidyingPass(Pass):
    """With `always`, it lowers ranks even where that adds nodes. The loop would undo that, so it runs afterwards."""

    always: bool = False

    @property
    def after_loop(self) -> bool:
        return self.always

    def _kept(self, model: Model, context: Context) -> Collection[Node]:
        return () if self.always else kept_blocks(model, context.target)


class RemoveUnitDims(_TidyingPass):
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
        for run in tidy.runs(model, pricing, merging=False, kept=self._kept(model, context)):
            if run.transposes:
                tidy.improve(run, tidy.without_units(run, pricing), pricing, rank_first=self.always)


class FoldFlattenable(_TidyingPass):
    """Merge the axes that a Transpose keeps adjacent, and shorten each chain of Reshapes and Transposes.

    The rank of a Transpose that must stay is lowered only where that adds no node, or with `always=true` everywhere.
    """

    name = "fold-flattenable"

    def run(self, model: Model, context: Context) -> None:
        if model.opset < 5:
            return
        pricing = Pricing(model, context.target, context.sizes)
        fused = attention_operands(model) if "head-splits" in context.target.keeps and not self.always else set()
        for run in tidy.runs(model, pricing, merging=True, kept=self._kept(model, context)):
            if run.nodes[-1].output in fused and len(run.transposes) == 1 and len(run.nodes) <= 2:
                continue  # runtimes recognize attention by how its heads are split off
            tidy.improve(run, tidy.shortest(run, pricing), pricing, rank_first=self.always)
