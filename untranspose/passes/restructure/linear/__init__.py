"""The pass `restructure-linear`."""

from untranspose.passes.base import RulePass
from untranspose.passes.restructure.linear import pointwise, products, pushing, shrinking
from untranspose.rewrite import rules_in


class RestructureLinear(RulePass):
    """Compose and distribute linear maps, and compute at the smallest size, wherever the estimated work falls."""

    name = "restructure-linear"
    phase = "restructure"
    rules = rules_in(pushing, shrinking, products, pointwise)
