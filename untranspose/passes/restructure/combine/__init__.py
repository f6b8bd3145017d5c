"""The pass `combine-operators`."""

from untranspose.passes.base import RulePass
from untranspose.passes.restructure.combine import arithmetic, copies
from untranspose.rewrite import rules_in


class CombineOperators(RulePass):
    """Merge chains of constant arithmetic, and related Slices into one Split or Gather."""

    name = "combine-operators"
    phase = "combine"
    rules = rules_in(arithmetic, copies)
