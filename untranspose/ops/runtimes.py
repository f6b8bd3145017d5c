"""What runtimes implement and fuse. Hyphenated names in comments refer to onnxruntime's `quirks`."""

from __future__ import annotations

from onnx import TensorProto as Type

from untranspose.ops.traits import CASTS, ELEMENTWISE, LAYERS, LINEAR_QUANTIZATION, MEASURES, MULTIPLICATIVE, names
from untranspose.ops.types import FLOAT8S

# A runtime may run one of these in the kernel of the operator before it, if that is one of `FUSING`.
FUSED_BEHIND = (ELEMENTWISE | {"Clip", "BatchNormalization"}) - {"Cast"}
FUSING = FUSED_BEHIND | LAYERS | {"LayerNormalization"}
AROUND_SOFTMAX = names("Add Cast Div Mul Where")  # the scales, masks and conversions of an attention block

# matmul-cast-transpose: onnxruntime's optimizer removes these ahead of a MatMul, or fuses them into it,
VANISH_INTO_MATMUL = CASTS | MULTIPLICATIVE | names("Dropout Identity")
# and pushes no Transpose through these.
STOP_TRANSPOSES = LAYERS | MEASURES | names("Einsum Transpose")

# no-newer-kernel: the last opset in which each of these runs
LAST_OPSET = {
    **dict.fromkeys(["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"], 21),
    **dict.fromkeys(["Bernoulli", "GlobalLpPool", "MaxRoiPool", "Multinomial", "RoiAlign"], 21),
    **dict.fromkeys([*sorted(LINEAR_QUANTIZATION), "Optional", "OptionalGetElement", "OptionalHasElement"], 27),
    **dict.fromkeys(["GatherND", "Gemm", "HammingWindow", "MeanVarianceNormalization"], 28),
    **dict.fromkeys(["ScatterElements", "ScatterND"], 28),
}
# After this opset, onnxruntime runs the standard's definition of Attention, which has no quirks.
LAST_ATTENTION_KERNEL = 24
# no-older-kernel: the first opset in which each of these runs on this type
FIRST_OPSET = {
    ("Clip", Type.DOUBLE): 12,
    ("GridSample", Type.DOUBLE): 20,
    ("IsNaN", Type.BFLOAT16): 20,
    ("Pad", Type.BFLOAT16): 21,
    **{(op, float8): 21 for op in ("Reshape", "Shape") for float8 in FLOAT8S},
}

# onnx's own evaluator follows the specification for each of these from this opset on.
EVALUATED_BY_ONNX = {
    **dict.fromkeys(names("ArgMax ArgMin Einsum Erf EyeLike Gemm SpaceToDepth Trilu"), 9),
    **dict.fromkeys(names("Clip CumSum DepthToSpace GatherElements GatherND Pad ScatterElements"), 11),
    "Softmax": 13,
}
