"""Transposes of no higher rank than the target takes."""

from __future__ import annotations

from dataclasses import dataclass

from untranspose.ir import Model
from untranspose.layout import tidy
from untranspose.layout.memory.views import perm_of
from untranspose.layout.solver.costs import Pricing
from untranspose.passes.base import Context, Pass


@dataclass
class LimitRank(Pass):
    """Bring Transposes down to the rank that the target or `--max-rank` allows, as several where one will not do."""

    name = "limit-rank"
    phase = "lower"

    def run(self, model: Model, context: Context) -> None:
        limit = context.target.max_rank
        if limit is None:
            return
        pricing = Pricing(model, context.target, context.sizes)
        for run in tidy.runs(model, pricing, merging=False):
            if model.opset >= 5 and any(len(node.output.shape or ()) > limit for node in run.transposes):
                tidy.improve(run, [*tidy.shortest(run, pricing), *tidy.without_units(run, pricing)], pricing)
        for node in model.graph.walk():
            if node.op == "Transpose" and (rank := len(perm_of(node, len(node.output.shape or ())))) > limit:
                context.note(f"Transpose `{node.label}` has rank {rank} and could not be lowered to {limit}.")
