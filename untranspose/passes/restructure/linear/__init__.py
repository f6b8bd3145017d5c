"""The pass `restructure-linear`."""

from untranspose.passes.base import RulePass
from untranspose.passes.restructure.linear import phases, pointwise, products, pushing, shrinking
from untranspose.rewrite import rules_in


class RestructureLinear(RulePass):
    """Compose and distribute linear maps (Conv, MatMul, Gemm), wherever the estimated time falls by a tenth."""

    name = "restructure-linear"
    phase = "restructure"
    rules = rules_in(pushing, shrinking, products, pointwise, phases)
