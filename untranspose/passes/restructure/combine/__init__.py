"""The pass `combine-operators`."""

from untranspose.passes.base import RulePass
from untranspose.passes.restructure.combine import arithmetic, copies
from untranspose.rewrite import rules_in


class CombineOperators(RulePass):
    """Merge constants, reciprocals and sums into the next step, and related Slices into one Split or Gather.

    It waits until the other passes have settled, since it would take apart the spellings that they recognize.
    """

    name = "combine-operators"
    phase = "combine"
    rules = rules_in(arithmetic, copies)
