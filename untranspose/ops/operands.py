"""What the inputs, outputs and attributes of operators stand for. A pair is an operator and an input's position."""

from __future__ import annotations

from untranspose.ops.traits import GATHERS, QLINEAR_PRODUCTS, RECURRENT, SCATTERS, names

LENGTH_OPERANDS = {(op, 4) for op in RECURRENT} | {("ReverseSequence", 1)}
INDEX_OPERANDS = {(op, 1) for op in GATHERS | SCATTERS} | {("OneHot", 0), ("SequenceAt", 1), ("Slice", 1), ("Slice", 2)}
SIZE_OPERANDS = {("ConstantOfShape", 0), ("Expand", 1), ("Range", 1), ("Resize", 2), ("Resize", 3), ("Tile", 1)}
# These refuse a negative size, such as an overflow of int32 gives.
UNSIGNED_OPERANDS = {("ConstantOfShape", 0), ("Expand", 1), ("Reshape", 1), ("Resize", 3), ("Tile", 1)}
LIMIT_OPERANDS = {"Loop": 0, "Trilu": 1}  # they limit the rounds, or the width of a band
# The inputs of a quantized convolution that may have one entry for each filter.
PER_FILTER_OPERANDS = {"ConvInteger": (3,), "QLinearConv": (4, 5, 8)}

# Their later outputs may be left out without changing the others. MaxPool is then much faster.
OPTIONAL_OUTPUTS = RECURRENT | names("Dropout LayerNormalization MaxPool Unique")

THRESHOLD_ATTRIBUTES = {"Clip": ("min", "max"), "Shrink": ("lambd",), "ThresholdedRelu": ("alpha",)}
DEFAULT_ACTIVATIONS = {"GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}


def weights_position(op: str) -> int:
    """Which input of a convolution or a product holds the weights."""
    return 3 if op in QLINEAR_PRODUCTS else 1
