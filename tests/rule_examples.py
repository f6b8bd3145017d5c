"""Examples of every operator that has an axis rule, in the notation of an einsum.

An operand is `[=][type:]axes[~]`. `=` makes it a constant, and `~` lines it up with the output by axes of size 1. An
axis is a letter, with a number where its size is given, and `.` is a scalar.
Keywords become attributes or constant inputs, as each opset has them.

`free` lists layouts in which all moves around the operator must vanish, as orders of the letters. A capital is the
inner factor 2 of its axis. `*` is any order of whole axes, and `**` any order with an axis of no given size split.
"""

from collections import defaultdict

import numpy as np
import onnx

from untranspose.ops.traits import ELEMENTWISE, REDUCTIONS

from support import FEWEST_BYTES

MS = "com.microsoft::"
EXAMPLES = defaultdict(list)


class Example:
    def __init__(self, signature, free, since, until, computed, target, becomes, parameters):
        self.inputs, self.outputs = (side.split() for side in signature.split("->"))
        self.free, self.opsets, self.target, self.parameters = free.split(), range(since, until + 1), target, parameters
        self.computed = computed  # whether the layouts stay free when the constants are inputs
        self.becomes = becomes  # an operator that the free layouts call for


def add(ops, signature, free="**", since=0, until=99, computed=True, target="portable", becomes=None, **parameters):
    for op in ops.split():
        EXAMPLES[op].append(Example(signature, free, since, until, computed, target, becomes, parameters))


def floats(*values):
    return np.array(values, np.float32)


HALF = np.float32(0.5)

# Elementwise
REQUIRED = {
    "BitCast": {"to": onnx.TensorProto.INT32},
    "BitShift": {"direction": "LEFT"},
    "Cast": {"to": onnx.TensorProto.INT32},
    "Mod": {"fmod": 1},
    "RegexFullMatch": {"pattern": "1.*"},
}
for name in sorted(ELEMENTWISE):
    schema = onnx.defs.get_schema(name) if onnx.defs.has(name) else None
    if name == "Where":
        add(name, "bd~ abcd =c~ -> abcd")
    elif name == "SwiGLU":
        add(name, "abcd abcd -> abcd")
    elif schema and schema.max_input > 1:
        add(name, "abcd bd~ -> abcd", **REQUIRED.get(name, {}))
    else:
        add(name, "abcd -> abcd", **REQUIRED.get(name, {}))
add("Add", "abcd abcd -> abcd")
add("Add", "acd~ =abc~ -> abcd")
add("Mul PRelu", "abcd =b~ -> abcd")
add("Sum", "abcd . =cd d -> abcd")
add("Clip", "abcd -> abcd", min=np.float32(-0.5), max=HALF)
add("Clip", "abcd -> abcd", max=HALF)
add("CastLike", "abcd int32:bcd -> abcd")
add("Dropout", "abcd -> abcd")
add("Dropout", "abcd -> abcd abcd", computed=False, ratio=HALF, training_mode=np.False_)
add(f"{MS}BiasGelu {MS}FastGelu", "abcd =d -> abcd", "bcad cabDd")
add(f"{MS}FastGelu", "abcd -> abcd")

# Quantization
for domain in ("", MS):
    add(domain + "QuantizeLinear", "abcd =scale:. =uint8:. -> abcd")
    add(domain + "DequantizeLinear", "uint8:abcd =scale:. =uint8:. -> abcd")
    add(domain + "QuantizeLinear", "abcd =scale:b =int8:b -> abcd", "* aBbcd Ccdab", since=13)
    add(domain + "DequantizeLinear", "uint8:abcd =scale:c =uint8:c -> abcd", "* dCcab", since=13, axis=-2)
add("DequantizeLinear", "uint8:abcd =scale:z1 -> abcd", axis=3)
add("QuantizeLinear", "ab6cd =scale:ab2cd =int8:ab2cd -> abcd", "*", block_size=3)
add("DequantizeLinear", "int8:abcd5 =scale:abcd3 -> abcd", "*", block_size=2, axis=-1)
add("DynamicQuantizeLinear", "abcd -> abcd . .")
QUANTIZER = "=scale:. =uint8:."
add(f"{MS}QLinearAdd {MS}QLinearMul", f"uint8:abcd {QUANTIZER} uint8:abcd {QUANTIZER} {QUANTIZER} -> abcd")
add(f"{MS}QLinearAdd {MS}QLinearMul", f"uint8:abcd {QUANTIZER} =uint8:b~ {QUANTIZER} {QUANTIZER} -> abcd")
add(f"{MS}QLinearLeakyRelu {MS}QLinearSigmoid", f"uint8:abcd {QUANTIZER} {QUANTIZER} -> abcd")
add(f"{MS}QLinearConcat", f"{QUANTIZER} uint8:ab2cd {QUANTIZER} uint8:ab3cd {QUANTIZER} -> abcd", axis=1)
add(f"{MS}QLinearGlobalAveragePool", f"uint8:nchw {QUANTIZER} {QUANTIZER} -> nchw", "nhwc nwhc", channels_last=0)
add(f"{MS}QLinearGlobalAveragePool", f"uint8:nhwc {QUANTIZER} {QUANTIZER} -> nhwc", "nchw nCchw", channels_last=1)
add("MatMulInteger", "uint8:abk =uint8:kn =uint8:. =uint8:n -> abn", "bakn Babkn")
add("QLinearMatMul", f"uint8:abk {QUANTIZER} =uint8:kn =scale:n =uint8:n =wide:. =uint8:. -> abn", "bakn Babkn")
add("ConvInteger", "uint8:nc3h4w5 =uint8:mc3h2w3 =uint8:. =uint8:. -> nmhw", "nMmchw Nnmchw")
add(
    "QLinearConv",
    f"uint8:nc3h4w5 {QUANTIZER} =uint8:mc3h2w3 =scale:m =zero:m =wide:. =uint8:. =int32:m -> nmhw",
    "nMmchw Nnmchw",
)

# Reductions, and other operators along an axis
for name in sorted(REDUCTIONS):
    data = "scale:abcd" if name in ("ReduceLogSum", "ReduceProd") else "abcd"
    add(name, f"{data} -> abcd", computed=False, axes=[1, -1])
    add(name, f"{data} -> abd", computed=False, axes=[-2], keepdims=0)
    add(name, f"{data} -> .", keepdims=0)
add("ReduceSum ReduceMax", "abcd -> abcd")
add("ReduceSum ReduceMin", "abcd -> abcd", "*", axes=[-1, 1])
add("ReduceSum ReduceL2", "abcd -> abcd", noop_with_empty_axes=1)
add("ReduceSum ReduceMean", "abcd -> .", computed=False, axes=[3, 1, 0, 2], keepdims=0)
add("ReduceSum", "abcd -> .", since=13, computed=False, axes=np.zeros(0, np.int64), keepdims=0)
add("ArgMax ArgMin", "index:abcd -> abcd", "* aBcbd")
add("ArgMax ArgMin", "index:abcd -> abd", "* Dcabd", axis=-2, keepdims=0, select_last_index=1)
add("ArgMax", "abcd -> acd", "*", axis=1, keepdims=0)
add("TopK", "abc5d -> abcd abcd", "* Bcadb", until=9, axis=2, k=3)
add("TopK", "abcd5 -> abcd abcd", "* Bcadb", since=10, computed=False, K=[3])
add("TopK", "index:ab5cd -> abcd abcd", "*", since=11, K=[4], axis=-3, largest=0)
add("CumSum CumProd", "abcd -> abcd", "* Bcadb", computed=False, axis=np.int32(-2), reverse=1)
add("CumSum", "abcd -> abcd", "*", axis=[0], exclusive=1)
add("Softmax LogSoftmax Hardmax", "abcd -> abcd", "* Bcadb", since=13)
add("Softmax LogSoftmax Hardmax", "abcd -> abcd", "*", since=13, axis=1)
add("Softmax LogSoftmax", "abcd -> abcd", "adbc aCdbc", until=12)
add("Softmax LogSoftmax Hardmax", "abcd -> abcd", "bcad Bcabd", until=12, axis=-1)
add("Hardmax", "ties:abcd -> abcd", "bacd", until=12, axis=2)
add("LpNormalization", "abcd -> abcd", "* Bcadb")
add("LpNormalization", "abcd -> abcd", "*", axis=1, p=1)
add("MeanVarianceNormalization", "abcd -> abcd", "*")
add("MeanVarianceNormalization", "abc5d -> abcd", "*", axes=[-2, 1])
add("DFT", "ab4cz2 -> abcz", "cbaz bcaz acbz", until=19)
add("DFT", "abc4z1 -> abcz", "cbaz bcaz acbz", since=20, onesided=1)
add("DFT", "ab5cz2 -> abcz", "cbaz bcaz", computed=False, axis=np.int64(1), inverse=1)
add("Det", "abr3c3 -> ab", "barc Babrc")
add("GlobalAveragePool GlobalMaxPool", "nchw -> nchw")
add("GlobalLpPool", "nchw -> nchw", "ncwh nCchw")

# Normalizations
add("LayerNormalization", "abcd =d =d -> abcd", "cabd Bcabd abcDd")
add("LayerNormalization", "abcd =cd =cd -> abcd abcd abcd", "badc", axis=2)
add("LayerNormalization RMSNormalization", "abcd =d -> abcd", "badc", axis=-2)
add("LayerNormalization", "abcd ad~ =bd~ -> abcd", "cabd Bcabd")
add("RMSNormalization", "abcd =d -> abcd", "cabd abcDd")
add("LayerNormalization", "abcd =d =d -> abcd", "adbc dcba", target=FEWEST_BYTES, becomes="ReduceMean")
add(
    "LayerNormalization RMSNormalization", "abcd =cd -> abcd", "acdb", target=FEWEST_BYTES, becomes="ReduceMean", axis=2
)
add("BatchNormalization", "nchw =c =c =c =scale:c -> nchw", "nhwc hcnw nCchw whcn", epsilon=0.01)
add("BatchNormalization", "nc =c =c =c =scale:c -> nc", "cn")
add("InstanceNormalization", "nch3w =c =c -> nchw", "ncwh nCchw")
add("GroupNormalization", "nc4hw =c4 =c4 -> nchw", "ncwh", since=21, num_groups=2)
add("LRN", "nchw -> nchw", "ncwh", size=3)

# Joining, cutting, padding and repeating
add("Concat", "ab4cd ab2cd =ab6cd -> abcd", "** Bacbd", axis=1)
add("Concat", "abcd1 abcd3 -> abcd", axis=-1)
add("Split", "ab12cd -> abcd abcd", "** Bacbd", computed=False, split=[4, 8], axis=1)
add("Split", "ab12cd -> abcd abcd", "*", since=13, split=[3, 9], axis=-3)
add("Split", "a8bcd -> abcd abcd", "** Abcad", until=17)
add("Split", "abc10d -> abcd abcd abcd", "** Cabdc", num_outputs=3, axis=2)
add("Slice", "ab5cd4 -> abcd", computed=False, starts=[1, -3], ends=[3, 99], axes=[3, 1])
add("Slice", "a4b5cd -> abcd", computed=False, starts=[1, 2], ends=[3, 4])
add("Slice", "a4b5cd -> abcd", "*", starts=[1, 2], ends=[3, 4])
BACKWARDS = {name: np.array([at], np.int32) for name, at in {"starts": -1, "ends": -9, "axes": -2, "steps": -2}.items()}
add("Slice", "abc5d -> abcd", computed=False, **BACKWARDS)
add("Slice", "abc5d -> abcd", "*", since=11, **BACKWARDS)
add("Pad", "ab4cd5 -> abcd", computed=False, pads=[0, 1, 0, 2, 0, 0, 0, -1])
for mode, opset in (("reflect", 0), ("edge", 0), ("wrap", 19)):
    add("Pad", "ab4c5d -> abcd", "*", since=opset, pads=[0, 1, 2, 0, 0, 3, 1, 0], mode=mode)
add("Pad", "ab3cd5 -> abcd", "*", pads=[1, 2, 3, 0], constant_value=HALF, axes=[-1, 1])
add("CenterCropPad", "ab5cd3 -> abcd", shape=[6, 2], axes=[-1, 1])
add("CenterCropPad", "a3b4c5 -> abc", "*", computed=False, shape=[5, 4, 2])
add("Tile", "ab3cd2 -> abcd", computed=False, repeats=[1, 2, 1, 3])
add("Tile", "abcd -> abcd", "*", repeats=[2, 1, 3, 1])
add("Expand", "ab1cd1 -> abcd", "*", shape=[3, 1, 5])
add("Expand", "c1d -> abcd", "*", shape=[2, 3, 5, 1])
add("ConstantOfShape", " -> abc", "*", computed=False, input=[2, 3, 4])
add("Trilu", "abrc -> abrc", "barc abcr")
add("Trilu", "abrc -> abrc", "barc abcr Bbacr", k=np.int64(1), upper=0)
add("ReverseSequence", "t4n2cd -> tncd", "tndc ntdc ntCdc", sequence_lens=[3, 2])
add("ReverseSequence", "n2t4cd -> ntcd", "tndc ntdc", sequence_lens=[3, 2], time_axis=1, batch_axis=0)

# Indexing
add("Gather", "ab3cd =index:b5 -> abcd", "*", axis=1)
add("Gather", "abc3d =index:. -> abd", "* Bcabd", axis=-2)
add("Gather", "a3bc index:ij -> ijbc", "cbaji bajic")
add("GatherElements", "ab3cd index:ab2cd -> abcd", axis=1)
add("GatherElements", "a3b4c5 index:a5b1c3 -> abc", "*")
add("Scatter ScatterElements", "ab3cd index:ab4cd ab4cd -> abcd", axis=-3)
add("ScatterElements", "a3b4c5 index:a5b2c3 a5b2c3 -> abc", "*", reduction="add")
add("GatherND", "a3b4cd =index:ijt2 -> ijcd", "abjitdc")
add("GatherND", "a3b4cd =index:ijt2 -> ijcd", "baijtdc", computed=False)
add("GatherND", "na3cd index:nit1 -> nicd", "naitdc", batch_dims=1)
add("ScatterND", "a3b4cd =index:ijt2 ijcd -> abcd", "abijtdc baijtcd", computed=False)
add("Compress", "ab4cd -> abcd", "*", condition=np.array([1, 0, 1, 1], bool), axis=1)
add("Compress", "abcd -> a", "", condition=np.array([1, 0, 1, 1], bool))
add("OneHot", "int64:abc -> abch", "*", depth=np.int64(15), values=floats(2, 5))
add("OneHot", "int64:abc -> ahbc", "*", depth=np.int64(17), values=floats(2, 5), axis=1)

# Products
add("MatMul", "abmk abkn -> abmn", "bamkn Bbamkn bankm")
add("MatMul", "abmk bkn -> abmn", "bamkn aBbmkn")
add("MatMul", "abk =kn -> abn", "bakn abKkn abkNn")
add("MatMul", "abck =kn -> abcn", "aknbc", computed=False, becomes="Conv")
add("MatMul", "mk kn -> mn", "*", since=11)
add("MatMul", "abk =k -> ab", "* aKkb")
add("MatMul", "k akn -> an", "ank nak kan")
add("MatMul", "k k -> .", "Kk")
add("MatMul", "int32:abck =int32:kn -> abcn", "bcakn")
add("MatMul", "amk =kn -> amn", "anmkN", computed=False, target=FEWEST_BYTES)
add("Gemm", "mk kn =n -> mn", "* mKkn")
add("Gemm", "km nk mn -> mn", "*", transA=1, transB=1, alpha=0.5, beta=2.0)
add("Gemm", "mk =nk =m~ -> mn", "*", transB=1)
add("Gemm", "mk =kn -> mn", "*", since=11)
add("Gemm", "mk =nk =n -> mn", "mknM", computed=False, becomes="Conv", transB=1)
add("Einsum", "abij abjk -> abik", "*", equation="abij,abjk->abik")
add("Einsum", "abij jk -> abik", "abkji iabjk", equation="...ij, jk -> ...ik")
add("Einsum", "abij abkj -> abik", "abkji iabjk", equation="...ij,...kj")
add("Einsum", "kj ji -> ik", "*", equation="kj,ji")
add("Einsum", "ai3j3 ab b -> b", "", equation="aii,ab,b->b")
add("Attention", "nh2qd nh2kd nh2ke -> nhqe", "nqkhde")
add("Attention", "nh4qd nh2kd nh2kd =qk -> nhqd", "nqkhd", is_causal=1)
add("RotaryEmbedding", "nh3td4 =ntr2 =ntr2 -> nhtd", "nthdr", interleaved=1)
add("RotaryEmbedding", "nh3td6 =p20r2 =p20r2 =index:nt -> nhtd", "nthdpr", rotary_embedding_dim=4)

# Images
WINDOW = {"strides": [2, 1], "pads": [1, 0, 0, 1]}
add("Conv", "nch5w6 =mch3w2 =m -> nmhw", "nmcwh nmCchw nMmchw Nnmchw", dilations=[1, 2], **WINDOW)
add("Conv", "nc4h5w6 =c4g1h3w2 =c4 -> nchw", "ncgwh nCcghw", group=4, auto_pad="SAME_UPPER")
add("Conv", "nc4h5w6 =m6c2h3w2 -> nmhw", "nmcwh", group=2, kernel_shape=[3, 2])
add("Conv", "nchw =mcy1x1 =m -> nmhw", "nhwmcyx hnwmcyx", computed=False, becomes="MatMul")
add("Conv", "nct =mcx1 -> nmt", "ntmcx", computed=False, becomes="MatMul")
add("Conv", "nch4w5 =mch1w1 -> nmhw", "nmcwh", strides=[2, 1])
add("Conv", "ncd3h4w5 =mcd1h2w3 -> nmdhw", "nmcwdh", pads=[0, 1, 2, 1, 0, 0])
add("ConvTranspose", "nch3w4 =cmh3w2 =m -> nmhw", "ncmwh nCcmhw ncMmhw", output_padding=[1, 0], **WINDOW)
add("ConvTranspose", "nc4h3w4 =c4g1h3w2 -> nchw", "ncgwh nCcghw", group=4, strides=[2, 3], output_shape=[6, 11])
add("MaxPool AveragePool LpPool", "nch5w6 -> nchw", "ncwh nCchw", kernel_shape=[3, 2], **WINDOW)
add("MaxPool AveragePool", "nch6w5 -> nchw", "ncwh", kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, dilations=[1, 2])
add("MaxPool", "nch5w6 -> nchw nchw", "", kernel_shape=[3, 2])
add("Upsample", "nch3w4 -> nchw", "*", scales=floats(1, 1, 2, 3))
add(
    "Upsample",
    "nch3w4 -> nchw",
    "nhwc ncwh",
    computed=False,
    scales=floats(1, 1, 2, 3),
    mode="linear",
    target=FEWEST_BYTES,
)
NO_CROP = {"roi": floats()}
add("Resize", "nch3w4 -> nchw", "*", until=10, scales=floats(1, 1, 2, 1.5))
add(
    "Resize",
    "nch3w4 -> nchw",
    "nhwc",
    until=10,
    computed=False,
    scales=floats(1, 1, 2, 0.5),
    mode="linear",
    target=FEWEST_BYTES,
)
add("Resize", "nch3w4 -> nchw", "*", scales=floats(1, 1, 2, 2), nearest_mode="ceil", **NO_CROP)
add("Resize", "n2c3h4w5 -> nchw", "*", until=12, scales=floats(), sizes=[2, 3, 7, 2], **NO_CROP)
add("Resize", "n2h4w5c3 -> nhwc", "nchw nwhc", since=13, computed=False, sizes=[2, 7, 3, 3], mode="linear")
add("Resize", "nch3w4 -> nchw", "nhwc", scales=floats(2, 3), axes=[-1, 2], mode="linear", target=FEWEST_BYTES)
add("Resize", "nch3w4 -> nchw", "*", sizes=[9, 5], axes=[3, 2], keep_aspect_ratio_policy="not_larger")
add("Resize", "n2c3h4w5 -> nchw", "*", since=13, sizes=[2, 3, 7, 2])
add("Resize", "nct4 -> nct", "*", since=13, scales=floats(1, 1, 2.5), mode="linear")
add("Resize", "uint8:nch3w4 -> nchw", "", since=13, scales=floats(1, 1, 2, 3), mode="linear")
add("Resize", "nch3w4 -> nchw", "", since=13, scales=floats(1, 1, 2, 3), mode="cubic")
add("Resize", "nch6w8 -> nchw", "", scales=floats(1, 1, 0.5, 0.5), mode="linear", antialias=1)
add("Resize", "ncd2h3w4 -> ncdhw", "", since=13, scales=floats(1, 1, 2, 2, 3), mode="linear")
add("DepthToSpace", "nc8hw -> nchw", "", blocksize=2)
add("DepthToSpace", "nc18hw -> nchw", "", blocksize=3, mode="CRD")
add("SpaceToDepth", "nch4w6 -> nchw", "", blocksize=2)
add("SpaceToDepth", "nch4w6 -> nchw", "", blocksize=2, mode="CRD")
add("Transpose", "abcd -> cadb", perm=[2, 0, 3, 1])
add("Transpose", "abc -> cba")
