"""Fusions that wait for the solver, because the operator would fix a layout that its spelled-out form leaves open."""

from __future__ import annotations

from untranspose.passes.base import RulePass
from untranspose.passes.fuse.normalizations import as_layer_norm
from untranspose.rewrite import Builder, Match, Replacement, rule
from untranspose.rewrite.idioms.normalizations import STANDARDIZED


@rule(
    STANDARDIZED,
    """float[N,3,4] x: m = ReduceMean(x, [2])  c = Sub(x, m)  q = Mul(c, c)  v = ReduceMean(q, [2])  e = Add(v, 0.1)
    d = Sqrt(e)  y = Div(c, d)""",
)
def fuse_settled_layer_norm(m: Match, build: Builder) -> Replacement:
    """A normalization that the solver left along the last axes is a LayerNormalization."""
    return as_layer_norm(m, build)


class FuseSettled(RulePass):
    """Write LayerNormalization for the spelled-out ones that are still along the last axes once layouts are chosen."""

    name = "fuse-settled"
    phase = "select"
    rules = (fuse_settled_layer_norm,)
