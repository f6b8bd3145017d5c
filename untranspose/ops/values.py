"""What operators do to the numbers that pass through them."""

from __future__ import annotations

import math

from untranspose.ops.traits import (
    CASTS,
    CLAMPS,
    COPIES,
    GATHERS,
    MEANS,
    MOVERS,
    NORMALIZATIONS,
    RESIZES,
    ROUNDINGS,
    SUMS,
    VIEWS,
    names,
)

# The operand that leaves the other one as it is.
NEUTRAL = {**dict.fromkeys(SUMS, 0), "Mul": 1, "Div": 1, "Pow": 1, "Max": -math.inf, "Min": math.inf}
NEUTRAL |= {"And": True, "Or": False, "Xor": False}
OPPOSITES = {"Less": "GreaterOrEqual", "Greater": "LessOrEqual", "GreaterOrEqual": "Less", "LessOrEqual": "Greater"}
COMBINED_BY = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}
POOL_AS_REDUCTION = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
KEEPING_LONE_ELEMENTS = frozenset({*COMBINED_BY, "ReduceMean"})  # reducing one element gives that element

# The lowest and the highest result, whatever the input.
BOUNDS = {
    **dict.fromkeys(names("HardSigmoid Sigmoid Softmax"), (0.0, 1.0)),
    **dict.fromkeys(names("Cos Erf Sign Sin Softsign Tanh"), (-1.0, 1.0)),
    **dict.fromkeys(names("Abs ReduceL1 ReduceL2 ReduceSumSquare Softplus"), (0.0, math.inf)),
}
KEEPING_FINITE = (
    NORMALIZATIONS | RESIZES | names("AveragePool Gelu HardSwish LeakyRelu MatMul Mish RotaryEmbedding Swish")
)
PICKING = COPIES | MOVERS | GATHERS | {"GlobalMaxPool"}  # the result has no number that the data lacks
# The numbers of the first input come out as they went in, though a Pad adds some and a Cast may round them.
KEEPING_VALUES = VIEWS | CASTS | names("Expand Gather OptionalGetElement Pad SequenceAt Slice Split Tile")
SELECTING = GATHERS | names("Compress IsInf IsNaN Slice Where")  # a NaN that goes in need not come out
INTERLEAVING = names("Concat Where")  # each input fills only a part of the result
EXTREMES = CLAMPS | names("ReduceMax ReduceMin")  # they compare numbers, and give one of them
AVERAGING = names("GlobalAveragePool ReduceMean")  # over whole axes
WHOLE_RESULTS = ROUNDINGS | {"Sign"}  # they give whole numbers
MIXING = RESIZES | MEANS | names("ReduceL2 ReduceSum")  # each element of the result blends several of the input

# On floats, their last digit depends on the implementation.
INEXACT = names(
    """Cos CumSum Einsum Erf Exp Gemm Log MatMul Mean Reciprocal ReduceL2 ReduceMean ReduceProd ReduceSum Resize Sigmoid
    Sin Softmax Sum Tanh"""
)
ORDER_FREE = names("GlobalMaxPool ReduceMax ReduceMin")  # reductions that give the same bits in any order
SUMMING = names("GlobalAveragePool ReduceMean ReduceSum")  # reductions that are a product with equal weights
SOFTMAX_FORMULAS = names("LogSoftmax Softmax")  # they sum exponentials, which kernels do in float32
INTEGER_FORMULAS = names("Abs Neg")  # their formulas hold for integers too
# As formulas of other operators, these round once at most.
ONE_STEP_FORMULAS = names("Abs LeakyRelu Neg Reciprocal ThresholdedRelu")
# The formulas of these overflow nowhere in float16, and so can be spelled as runtimes fuse them.
FLOAT16_FORMULAS = names("Abs Gelu HardSwish Neg Reciprocal Swish")
