"""What operators ask of the order of their axes. The exact conditions are the axis rules, under `layout/rules`."""

from __future__ import annotations

from collections.abc import Mapping

from untranspose.ops.traits import (
    ALWAYS_RANDOM,
    CONVS,
    ELEMENTWISE,
    GATHERS,
    GLOBAL_POOLS,
    LAST_AXES_NORMALIZATIONS,
    LINEAR_QUANTIZATION,
    MATMULS,
    POOLS,
    RECURRENT,
    REDUCTIONS,
    RESIZES,
    SCATTERS,
    SEQUENCE_MAKERS,
    SOFTMAXES,
    names,
)

_SLIDING = CONVS | POOLS | GLOBAL_POOLS | names("CausalConvWithState DeformConv MaxRoiPool")
# The second axis of their data and of their result holds the channels of an image.
SPATIAL = _SLIDING | names("DepthToSpace GridSample GroupNormalization InstanceNormalization LRN SpaceToDepth")
# They slide a window over an image or a signal.
WINDOWED = (_SLIDING | {"STFT"}) | names(
    """ConvTransposeWithDynamicPads FusedConv MaxpoolWithMask NhwcConv NhwcFusedConv NhwcMaxPool QLinearAveragePool
    QLinearConv QLinearGlobalAveragePool""",
    "com.microsoft::",
)
# An axis of the result need not be the same axis of an input, even at equal ranks.
REGROUPING = GATHERS | SCATTERS | RECURRENT | names("Einsum Gemm NonZero Reshape TensorScatter Unique")
REGROUPING |= names("DynamicQuantizeLSTM FusedGemm", "com.microsoft::")
# They can treat each row of a matrix by itself.
ROW_WISE = ELEMENTWISE | REDUCTIONS | LAST_AXES_NORMALIZATIONS | names("Clip Concat MatMul Slice Softmax Split")
# The compilers of accelerators run these channels last,
RUN_CHANNELS_LAST = names(
    """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool
    GroupNormalization InstanceNormalization LRN MaxPool Resize SpaceToDepth"""
)
# and these in the order of their neighbours.
RUN_IN_ANY_ORDER = ELEMENTWISE | LINEAR_QUANTIZATION | names("Clip Concat Pad Slice Split")
# The result has the type and the shape of the first input.
KEEPING_SHAPE = names(
    """Acos Acosh Asin Asinh Atan Atanh BitwiseNot Celu Clip Cos Cosh CumProd CumSum Elu Erf Exp Expm1 Gelu
    GroupNormalization HardSigmoid HardSwish Hardmax InstanceNormalization LRN LeakyRelu Log Log1p LogSoftmax
    LpNormalization MeanVarianceNormalization Mish PRelu Reciprocal Relu ReverseSequence RotaryEmbedding Round Scatter
    ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Swish Tan Tanh
    ThresholdedRelu Trilu"""
) | names(
    "FastGelu Gelu QuickGelu GroupNorm QLinearLeakyRelu QLinearSigmoid QLinearSoftmax RotaryEmbedding Trilu",
    "com.microsoft::",
)


def _by_operator(groups: Mapping[str, frozenset[str]]) -> dict[str, str]:
    return {op: reason for reason, ops in groups.items() for op in ops}


# The standard operators that keep their layout, with the reason that `explain` gives.
PINNED = _by_operator(
    {
        "is random, so its values depend on the order of memory": ALWAYS_RANDOM,
        "needs channels first": names(
            """AffineGrid CausalConvWithState Col2Im DeformConv GridSample MaxRoiPool MaxUnpool RoiAlign
            NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"""
        ),
        "needs time first": RECURRENT,
        "lists its results in the order of memory": names("NonMaxSuppression NonZero Unique"),
        "takes its axes in one fixed order": names(
            "ImageDecoder LinearAttention STFT StringNormalizer StringSplit TensorScatter TfIdfVectorizer"
        ),
        "makes its result in one fixed order": names(
            "BlackmanWindow Constant EyeLike HammingWindow HannWindow MelWeightMatrix Range"
        ),
        "works on sequences or optionals, which keep their layout": SEQUENCE_MAKERS
        | names("ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt SequenceLength"),
    }
)
# Why an operator with an axis rule refuses a layout, for `explain`.
NEEDS = _by_operator(
    {
        "needs channels first": CONVS
        | POOLS
        | names("BatchNormalization GlobalLpPool GroupNormalization InstanceNormalization LRN"),
        "needs the axes that it normalizes last": SOFTMAXES | LAST_AXES_NORMALIZATIONS,
        "needs the axes of its matrices last": MATMULS | names("Attention Det Gemm Trilu"),
        "needs the features of each head last": names("RotaryEmbedding"),
        "has a kernel for few layouts": RESIZES,
        "passes its values on in one order of whole axes": names("If Loop Scan"),
    }
)
