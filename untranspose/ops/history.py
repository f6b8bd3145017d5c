"""The versions of each operator at which an existing node keeps its meaning, from ONNX's changelog.

Any other version needs a step in `passes/lower/opsets`. Without one, no node is converted across it.
"""

from __future__ import annotations

from functools import cache

from onnx import defs

from untranspose.ops.traits import REDUCTIONS, names

_CARRY_ANY_TYPE = names("Constant Identity If Loop Reshape Scan Shape Size")
_FOLLOW_NEW_TYPES = _CARRY_ANY_TYPE | names("ConstantOfShape Flatten Pad Squeeze Transpose Unsqueeze")

# A node that fits the signatures of this version and the one before means the same in both. The version adds types,
# or inputs, outputs and attributes whose defaults keep the old meaning, or it only corrects the text.
COMPATIBLE = {
    2: names("Split"),
    3: names("GRU"),
    6: names(
        """Abs Add BatchNormalization Ceil Clip Div Dropout Elu Exp Floor Gemm HardSigmoid InstanceNormalization
        LeakyRelu Log Max Mean Min Mul Neg PRelu Reciprocal Relu Sigmoid Sqrt Sub Sum Tanh"""
    ),
    7: names("AveragePool GRU Gemm LSTM RNN"),
    8: names("Max MaxPool Mean Min Sum"),
    9: names("Cast Constant Flatten Gemm Greater Less MatMul PRelu"),
    10: names("AveragePool MaxPool"),
    # The texts of ConvTranspose and OneHot changed to what onnxruntime and onnx's evaluator do in every opset.
    11: REDUCTIONS
    | names(
        """ArgMax ArgMin AveragePool Compress Concat Constant Conv ConvTranspose DepthToSpace Equal Flatten Gather Gemm
        Hardmax If LogSoftmax Loop LpPool MaxPool MaxUnpool NonMaxSuppression OneHot Scan Slice Softmax Split Squeeze
        TopK Unsqueeze"""
    ),
    12: names("ArgMax ArgMin GatherND MaxPool ReduceMax ReduceMin"),
    13: (REDUCTIONS - {"ReduceSum"})
    | names(
        """Abs Add ArgMax ArgMin Cast Ceil Clip Concat Constant DepthToSpace Div Dropout Equal Erf Exp Expand Flatten
        Floor Gather GatherElements GatherND Gemm Greater Identity IsNaN LRN Less Log MatMul Max Mean
        MeanVarianceNormalization Min Mod Mul Neg NegativeLogLikelihoodLoss NonZero Pad Pow Reciprocal Relu Reshape
        ScatterElements ScatterND Shape Sigmoid Sign Size Slice SoftmaxCrossEntropyLoss SpaceToDepth Sqrt Sub Sum Tanh
        Tile Transpose"""
    ),
    14: names("Add CumSum Div GRU LSTM Mul RNN Relu Sub"),
    15: names("BatchNormalization Pow"),
    16: names("GreaterOrEqual Identity If LeakyRelu LessOrEqual Loop PRelu Scan ScatterElements ScatterND Where"),
    18: names("OptionalGetElement OptionalHasElement"),
    19: _CARRY_ANY_TYPE | names("DequantizeLinear Equal"),
    20: names("ConstantOfShape IsInf IsNaN ReduceMax ReduceMin"),
    21: _FOLLOW_NEW_TYPES | names("Cast CastLike DequantizeLinear QLinearMatMul"),
    22: names(
        """Acos Acosh Asin Asinh Atan Atanh Bernoulli Conv ConvTranspose Cos Cosh DeformConv Det Dropout Elu EyeLike GRU
        GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization LSTM
        LpNormalization MaxRoiPool MaxUnpool Mish Multinomial NegativeLogLikelihoodLoss RNN RandomNormal
        RandomNormalLike RandomUniform RandomUniformLike RoiAlign Round Selu Sin Sinh Softplus Softsign Tan
        ThresholdedRelu"""
    ),
    23: _FOLLOW_NEW_TYPES | names("Cast CastLike"),
    24: _FOLLOW_NEW_TYPES | names("DequantizeLinear QuantizeLinear SplitToSequence TopK"),
    25: _FOLLOW_NEW_TYPES | names("Cast CastLike DequantizeLinear QuantizeLinear"),
    28: names(
        """Cast Celu Compress DepthToSpace DequantizeLinear Einsum OneHot Optional OptionalGetElement OptionalHasElement
        QuantizeLinear ReduceLogSum ReduceLogSumExp ReverseSequence SpaceToDepth Unique"""
    ),
    29: names("CausalConvWithState LinearAttention"),
}

# Every older node keeps its meaning in this version, but not every node of it has that meaning in the one before.
EXTENDED = {
    12: names("Clip Constant Max Min Pow"),
    13: names("DequantizeLinear If Loop QuantizeLinear"),
    14: names("Identity Reshape"),
    15: names("Shape"),
    18: names("LpPool Pad Resize ScatterElements ScatterND"),
    19: names("Cast CastLike Pad QuantizeLinear Resize"),
    21: names("QuantizeLinear"),
    23: names("DequantizeLinear QuantizeLinear"),
    27: names("Range"),
    28: names("BitShift Mod"),
    29: names("GatherND Gemm MeanVarianceNormalization ScatterElements ScatterND"),
}


@cache
def changes_at(op: str, version: int) -> bool:
    """Whether this opset replaces an earlier version of a standard operator."""
    return defs.has(op, version - 1) and defs.get_schema(op, version).since_version == version


def keeps_meaning(op: str, version: int, *, is_raised: bool) -> bool:
    """Whether a node that fits both signatures means the same in `version` and in the opset before it."""
    tables = (COMPATIBLE, EXTENDED) if is_raised else (COMPATIBLE,)
    return not changes_at(op, version) or any(op in table.get(version, ()) for table in tables)
