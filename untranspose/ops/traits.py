"""Facts about operators. Which axes an operator treats independently is in its axis rule, under `layout/rules`."""

from __future__ import annotations

from onnx import TensorProto as Type

from untranspose.ops.types import INDEX_TYPES, KERNEL_FLOATS


def names(text: str, prefix: str = "") -> frozenset[str]:
    return frozenset(prefix + name for name in text.split())


# Each element of the result depends on the elements at its own position alone, and the inputs broadcast together.
ELEMENTWISE = names(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    Ceil Celu Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN
    LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal RegexFullMatch Relu
    Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StringConcat Sub Sum SwiGLU Swish Tan Tanh
    ThresholdedRelu Where Xor"""
) | names("Gelu QuickGelu", "com.microsoft::")
POINTWISE = (ELEMENTWISE | {"Clip"}) - {"BitCast", "Cast"}  # with Clip, whose bounds are scalars, and no conversions
# Runtimes approximate these, and may use another approximation for the last few elements in memory.
TRANSCENDENTAL = names("Cos Erf Exp Gelu Log Pow Sigmoid Sin Softplus Tan Tanh")
COMMUTATIVE = names("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Max Mean Min Mul Or Sum Xor")
COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
VARIADIC = names("Max Mean Min Sum")  # they take any number of inputs
BROADCASTING = COMPARISONS | VARIADIC | names("Add And Div Mod Mul Or Pow PRelu Sub Where Xor")
ONE_WAY_BROADCASTING = names("PRelu SwiGLU")  # elementwise, but their first input must have the shape of the result
SUMS = names("Add Sub Sum")
MULTIPLICATIVE = names("Div Mul")
CLAMPS = names("Clip Max Min")
ROUNDINGS = names("Ceil Floor Round")

CONVS = names("Conv ConvInteger ConvTranspose QLinearConv")
MATMULS = names("MatMul MatMulInteger QLinearMatMul")
FOREIGN_MATMULS = names("DynamicQuantizeMatMul FusedMatMul MatMulIntegerToFloat MatMulNBits", "com.microsoft::")
INTEGER_PRODUCTS = names("ConvInteger MatMulInteger")  # they give their sums in int32
QLINEAR_PRODUCTS = names("QLinearConv QLinearMatMul")  # each operand and the result has a scale and a zero point
LINEAR_QUANTIZATION = names("DequantizeLinear QuantizeLinear")
RECURRENT = names("GRU LSTM RNN")
POOLS = names("AveragePool LpPool MaxPool")
GLOBAL_POOLS = names("GlobalAveragePool GlobalLpPool GlobalMaxPool")
SOFTMAXES = names("Hardmax LogSoftmax Softmax")
LAST_AXES_NORMALIZATIONS = names("LayerNormalization RMSNormalization")
SEARCHES = names("ArgMax ArgMin")
REDUCTIONS = names("L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare", "Reduce")
# These treat each position along their first axis by itself, in the result and in the listed inputs.
BATCH_FIRST = {
    **dict.fromkeys(names("DepthToSpace GroupNormalization LRN STFT SpaceToDepth"), (0,)),
    "Attention": (0, 1, 2, 4, 5, 6),
    "GridSample": (0, 1),
    "RotaryEmbedding": (0, 3),
}

# Two of these with equal inputs give different results. Dropout does so in training mode only.
ALWAYS_RANDOM = names("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
RANDOM = ALWAYS_RANDOM | {"Dropout"}
# Runtimes want a DequantizeLinear of its own for each quantized operator, and an Identity only names an output.
NEVER_MERGED = RANDOM | names("Constant DequantizeLinear Identity")

RESHAPES = names("Flatten Identity Reshape Squeeze Unsqueeze")  # the same elements in the same order
VIEWS = RESHAPES | {"Transpose"}  # the same elements
MOVERS = names("DepthToSpace SpaceToDepth Transpose")  # they do nothing but reorder memory
MEASURES = names("Shape Size")  # they read the shape of their input, not its elements
COPIES = VIEWS | names("Concat Expand Gather Slice Split Tile")  # each element of the result is one of an input
PARTS = names("Gather Slice Split")  # they can take a run of positions along one axis
REPEATS = names("Expand Tile")
GATHERS = names("Gather GatherElements GatherND")
SCATTERS = names("Scatter ScatterElements ScatterND")
SPREADING = names("ConvTranspose DepthToSpace MaxUnpool")  # their strides or blocks enlarge an image
SIZED_BY_DATA = names("NonZero Range")  # the values of their inputs decide the length of the result
WAVEFORM_READERS = names("Conv STFT")  # the first layer of a model of sound
SEQUENCE_MAKERS = names("SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceMap SplitToSequence")

MAXIMA = names("GlobalMaxPool MaxPool ReduceMax")
MEANS = names("AveragePool GlobalAveragePool ReduceMean")
RECTIFIERS = names("LeakyRelu PRelu Relu")
SCALINGS = names("Add BatchNormalization Div Mul Neg Sub")  # with constant operands, they scale and shift their input
CASTS = names("Cast CastLike")
RESIZES = names("Resize Upsample")
# f(s * x) is s * f(x) for a positive s, unless the node fills in a number other than 0.
HOMOGENEOUS = RECTIFIERS | MAXIMA | MEANS | RESIZES | MOVERS | COPIES - {"Concat", "Split"} | {"Pad"}
LAYERS = names("Conv ConvTranspose Gemm MatMul")  # the operators that apply float weights
WEIGHTED = LAYERS | RECURRENT | {"Einsum"}  # all that may sum over trained weights
IMAGE_NORMALIZATIONS = {"GroupNormalization": 1, "InstanceNormalization": 2}  # with the first axis that each reduces
NORMALIZATIONS = LAST_AXES_NORMALIZATIONS | {"BatchNormalization", *IMAGE_NORMALIZATIONS}
PACKED_DEQUANTIZERS = names("DequantizePacked com.microsoft::DequantizeBFP com.microsoft::DequantizeWithOrder")
QUANTIZERS = names("DynamicQuantizeLinear QuantizeLinear") | names(
    "DynamicQuantizeLSTM DynamicQuantizeMatMul QuantizeBFP QuantizeLinear QuantizeWithOrder", "com.microsoft::"
)
DEQUANTIZERS = names("DequantizeLinear com.microsoft::DequantizeLinear")
# Between two layers, runtimes compute these in uint8 if their operands and results are quantized.
RUN_IN_INT8 = names("Add AveragePool Concat GlobalAveragePool MaxPool")
SHARING_ONE_SCALE = names("Concat MaxPool")  # in uint8 they only copy, if their inputs and result have one scale
PASSED_BY_QUANTIZERS = VIEWS | names("MaxPool Slice")  # onnxruntime moves a quantizer or dequantizer across these
ABSORBED_BY_QUANTIZERS = names("Clip Relu")  # the range of the quantizer behind them does their work
# These neither overflow nor lose small numbers on their way, so float16 is safe if it holds their operands and results.
RUN_IN_FLOAT16 = (
    COPIES
    | NORMALIZATIONS
    | MOVERS
    | RUN_IN_INT8
    | names(
        """Clip ConvTranspose Div Elu Erf Gelu GlobalMaxPool HardSigmoid HardSwish LeakyRelu MatMul Max Min Mul Neg Pad
    PRelu Relu Resize Sigmoid Softmax Sub Tanh Where"""
    )
)

_ARITHMETIC = names(
    "Add Div Equal Greater GreaterOrEqual Less LessOrEqual MatMul Max Min Mul Neg Range ReduceMax ReduceSum Sub Where"
)
_ANY_TYPE = COPIES | MEASURES | names("And Cast Not Or")


def has_kernel(op: str, dtype: int) -> bool:
    """Whether runtimes surely implement `op` at this type. The standard allows many more than they do."""
    if dtype in KERNEL_FLOATS or "::" in op:
        return True
    if op == "Resize":
        return dtype in (Type.INT8, Type.UINT8)
    if op == "Clip":
        return dtype == Type.INT64
    if op in _ARITHMETIC:
        return dtype in INDEX_TYPES
    return op in _ANY_TYPE and dtype in (Type.BOOL, Type.DOUBLE, Type.INT8, Type.UINT8, Type.INT32, Type.INT64)
