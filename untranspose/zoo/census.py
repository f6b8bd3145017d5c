"""What the zoo counts in an optimized model beyond the figures of `optimize`. It is read from the saved file."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path

from untranspose import ir
from untranspose.choose.cost import total_work
from untranspose.passes import Context, build_pipeline
from untranspose.report import Report
from untranspose.shapes import nominal_sizes, prove_sizes
from untranspose.targets import PORTABLE
from untranspose.zoo.result import Census

# Baselines count a multiply-add alike in every type, and a Resize by its bytes alone.
_YARDSTICK = replace(PORTABLE, multiply_add={}, work={**PORTABLE.work, "interpolate": 0})


def take_census(path: Path, report: Report) -> Census:
    """As in `report`, subgraphs count once, and a call of a local function counts as its body."""
    model = ir.load(path)
    if model.proto.functions:
        build_pipeline(["inline-functions"]).run(model, Context())
    prove_sizes(model, ties_caches=True)
    nodes = list(model.graph.walk())
    values = [value for node in nodes for value in (*node.inputs, *node.outputs) if value and value.name]
    highest = max(values, key=lambda value: len(value.shape or ()), default=None)
    return Census(
        work=round(total_work(model, {**nominal_sizes(model), **report.sizes}, _YARDSTICK).time),
        operators=dict(sorted(Counter(node.op for node in nodes).items())),
        rank=len(highest.shape or ()) if highest else 0,
        rank_at=highest.name if highest else "",
        unknown_ranks=len({value for value in values if value.shape is None}),
    )
