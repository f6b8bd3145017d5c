"""The edges of operators: inputs at which a difference of one rounding step changes the result by much more.

An operator that turns floats into integers or booleans has such edges too, and needs no entry here.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto

from untranspose.ops.traits import MEASURES, RANDOM, names


class Edge(Enum):
    STEPS = auto()  # the result jumps, at whole numbers, thresholds or ties
    ZERO = auto()  # a pole, or the end of the domain, at 0
    ONE = auto()  # the same at 1 or -1
    LARGE = auto()  # a periodic function, for which the last digit of a large argument is a large angle


def _at(positions: tuple[int, ...], edge: Edge, ops: str) -> dict[str, Mapping[int, Edge]]:
    return dict.fromkeys(names(ops), dict.fromkeys(positions, edge))


# For each operator, the edge of each input that has one.
EDGES: Mapping[str, Mapping[int, Edge]] = {
    **_at((0,), Edge.STEPS, "Bernoulli Ceil Floor Hardmax Round Shrink Sign ThresholdedRelu TopK Unique"),
    **_at((0,), Edge.STEPS, "Tan"),  # its poles
    **_at((0, 1, 2), Edge.STEPS, "Mod Range"),
    **_at((0, 1), Edge.STEPS, "OneHot"),
    **_at((1,), Edge.STEPS, "GridSample MaxRoiPool RoiAlign"),  # positions, which choose pixels
    **_at((1, 2), Edge.STEPS, "Resize Upsample"),  # scales, which choose sizes
    **_at((0,), Edge.ZERO, "Log Reciprocal Sqrt"),
    **_at((0,), Edge.ZERO, "LpNormalization MeanVarianceNormalization ReduceLogSum"),
    **_at((1,), Edge.ZERO, "Div"),
    "Pow": {0: Edge.ZERO, 1: Edge.STEPS},  # a negative number has whole powers only
    **_at((0,), Edge.ONE, "Acos Acosh Asin Atanh Log1p"),
    **_at((0,), Edge.LARGE, "Cos Sin"),
}

# Their integer or boolean results do not depend on the last bits of their input.
BLIND_TO_DIGITS = MEASURES | names("EyeLike IsInf IsNaN") | (RANDOM - {"Bernoulli", "Dropout", "Multinomial"})

# The inputs that decide a size, an index or a branch.
DECIDING_INPUTS: Mapping[str, slice] = {
    **dict.fromkeys(names("ConstantOfShape If NonMaxSuppression NonZero OneHot Range Unique"), slice(None)),
    **dict.fromkeys(names("Compress Gather GatherElements GatherND Pad ScatterElements ScatterND"), slice(1, 2)),
    **dict.fromkeys(names("Expand Reshape Resize SequenceAt Slice Split Tile TopK Upsample"), slice(1, None)),
    "Loop": slice(2),
}
