"""Each quirk is still there in onnxruntime. None of these tests runs untranspose."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, get_all_opkernel_def

from untranspose.ops.runtimes import FIRST_OPSET, LAST_OPSET
from untranspose.quirks import QUIRKS

from layout_oracle import CrashError, in_child
from support import operators_in_onnxruntime, parse, random_feed, run


def result(text, opset=18, optimized=False, **feed):
    model = parse(text, opset)
    return run(model, random_feed(model) | feed, optimized)[0]


def sizes(text, opset=18):
    """The shape by onnx's inference, and the one that onnxruntime gives."""
    dims = onnx.shape_inference.infer_shapes(parse(text, opset)).graph.output[0].type.tensor_type.shape.dim
    return tuple(dim.dim_value for dim in dims), result(text, opset).shape


def test_every_quirk_has_a_test():
    assert {f"test_{name.replace('-', '_')}" for name in QUIRKS} <= globals().keys()


ATTENTION = "g (float[1,1,s,2] x, float[r,s] m) => (float[] y) { y = Attention(x, x, x, m) }"


def test_attention_empty():
    with pytest.raises(Exception, match="greater than 0"):
        result(ATTENTION, 23, x=np.ones((1, 1, 0, 2), "f"), m=np.ones((0, 0), "f"))


def test_attention_lowest_mask():
    assert not result(ATTENTION, 23, x=np.ones((1, 1, 3, 2), "f"), m=np.full((3, 3), np.finfo("f").min)).any()


def test_attention_mask_rows():
    with pytest.raises(Exception, match="inconsistent q_sequence_length"):
        result(ATTENTION, 23, x=np.ones((1, 1, 3, 2), "f"), m=np.zeros((1, 3), "f"))


def test_attention_one_query():
    text = """g (float[1,1,1,3] q, float[1,1,2,3] k, float[1,1,1,3] past) => (float[] y, float[] a, float[] b) {
        y, a, b = Attention<is_causal=1>(q, k, k, "", past, past) }"""
    rows = np.eye(3, dtype="f")[None, None]
    assert result(text, 23, k=rows[:, :, 1:], past=rows[:, :, :1]).all()


def test_mvn_no_epsilon():
    text = "g (float[1,1,2,2] x) => (float[] y) { y = MeanVarianceNormalization(x) }"
    assert np.isnan(result(text, x=np.zeros((1, 1, 2, 2), "f"))).all()


def test_concat_skips_empty():
    text = "g (float[a,b] x, float[c,d] e) => (float[] y) { y = Concat<axis=0>(x, e) }"
    assert result(text, x=np.ones((2, 3), "f"), e=np.ones((0, 7), "f")).shape == (2, 3)


def test_einsum_empty():
    text = 'g (float{} x) => (float[] y) {{ y = Einsum<equation="{}->hnm">(x, x) }}'
    assert result(text.format([2, 0, 4], "hnd,hmd")).shape == (2, 0, 0)
    with pytest.raises(CrashError):
        in_child(result, text.format([0, 2, 4], "nhd,mhd"))


def test_float16_chain():
    text = "g (float[1] x) => (float16[] y) { c = Cast<to=10>(x) \n twice = Add(c, c) \n y = Cos(twice) }"
    assert result(text, x=np.float32([1000.25])) == pytest.approx(np.cos(2000.5), abs=1e-3)  # float16 holds 1000


def test_max_skips_nan():
    text = "g (float[1,1,2] x) => (float[] y) { y = MaxPool<kernel_shape=[2]>(x) }"
    assert any(result(text, x=np.float32([[order]])) == 1 for order in ([np.nan, 1], [1, np.nan]))


def test_where_clears_sign():
    text = "g (bool[2] c, float[2] x) => (float[] y) { y = Where(c, x, x) }"
    assert np.signbit(result(text, c=np.array([True, False]), x=np.float32([-0.0, -0.0]))).tolist() == [False, True]


def test_no_newer_kernel():
    text = "g (float[2] x) => (float[2] y) { y = Bernoulli(x) }"
    assert result(text, 21).shape == (2,)
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        result(text, 22)
    kernels = [kernel for kernel in get_all_opkernel_def() if not kernel.domain and kernel.op_name in LAST_OPSET]
    assert all(kernel.version_range[0] <= LAST_OPSET[kernel.op_name] for kernel in kernels)


def test_keepdims_not_one():
    assert result("g (float[2,3] x) => (float[] y) { y = ReduceMax<axes=[1], keepdims=2>(x) }", 13).shape == (2,)


LOOP = """
g (int64 trips, float[n] x) => ({kind}[] y) <bool yes = {{1}}> {{
    y = Loop(trips, yes) <body = b (int64{rank} i, bool go) => (bool on, {kind}[?] each) {{
        on = Identity(go)
        each = Identity({stacked})
    }}>
}}"""


def test_loop_counter_rank():
    assert result(LOOP.format(kind="int64", rank="[1]", stacked="i"), trips=np.array(3)).shape == (3, 1)


def test_loop_no_trips():
    text = LOOP.format(kind="float", rank="", stacked="x")
    assert [result(text, trips=np.array(trips), x=np.ones(5, "f")).shape for trips in (1, 0)] == [(1, 5), (0, 0)]


@pytest.mark.parametrize(("op", "dtype"), FIRST_OPSET)
def test_no_older_kernel(op, dtype):
    name = f"tensor({onnx.TensorProto.DataType.Name(dtype).lower()})"
    kernels = [kernel for kernel in get_all_opkernel_def() if not kernel.domain and kernel.op_name == op]
    typed = [kernel for kernel in kernels if any(name in types for types in kernel.type_constraints.values())]
    assert min(kernel.version_range[0] for kernel in typed) == FIRST_OPSET[op, dtype]


def test_pool_large_kernel():
    text = "g (float[1,1,2] x) => (float[] y) { y = MaxPool<kernel_shape=[3], strides=[2]>(x) }"
    assert result(text).shape == (1, 1, 1)
    text = text.replace("MaxPool<", "AveragePool<count_include_pad=1, ")
    assert [result(text, opset, x=np.float32([[[3, 3]]])).item() for opset in (18, 19)] == [2, 3]


def test_range_accumulates():
    y = result("g () => (float[] y) <float a = {0}, float b = {100}, float by = {0.1}> { y = Range(a, b, by) }")
    assert abs(y[-1] - np.float32(0.1) * (len(y) - 1)) > 1e-4


def test_resize_float32():
    text = "g (float[n] x) => (float[] y) <float[1] s = {3}> { y = Resize(x, , s) }"
    assert len(result(text, x=np.zeros(5_592_407, "f"))) == 3 * 5_592_407 - 1


def test_resize_layouts():
    text = 'g (float[2,2,2,2] x) => (float[] y) <float[4] by = {{{}}}> {{ y = Resize<mode="linear">(x, "", by) }}'
    assert result(text.format("1,1,2,2")).shape == (2, 2, 4, 4)
    with pytest.raises(Exception, match="'Linear' mode only support"):
        result(text.format("2,2,1,1"))


def test_pool_ceil_mode():
    text = (
        "g (float[1,1,5] x) => (float[] y) { y = MaxPool<ceil_mode=1, kernel_shape=[2], strides=[2], pads=[1,1]>(x) }"
    )
    assert sizes(text, 17) == ((1, 1, 4), (1, 1, 3))


def test_pool_same_dilated():
    text = (
        'g (float[1,1,8] x) => (float[] y) { y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[3], dilations=[2]>(x) }'
    )
    assert sizes(text) == ((1, 1, 8), (1, 1, 6))


def test_resize_negative_axes():
    text = """g (float[2,4] x) => (float[] y) <int64[1] to = {8}> {
        y = Resize<axes=[-1], keep_aspect_ratio_policy="not_larger">(x, "", "", to)
    }"""
    assert sizes(text) == ((2, 8), (2, 4))


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_slice_backwards_to_max(end):
    text = (
        f"g (float[4] x) => (float[] y) <int64[1] m = {{-1}}, int64[1] end = {{{end}}}> {{y = Slice(x, m, end, m, m)}}"
    )
    assert sizes(text) == ((0,), (4,))


def test_duplicate_initializer():
    assert result("g () => (float[] y) <float w = {1}, float w = {2}> { y = Neg(w) }") == -2


@pytest.mark.parametrize(("kind", "step"), [("float", "Cast<to=1>"), ("float16", "Identity")])
def test_matmul_cast_transpose(kind, step):
    text = f"""g (float16[2,3,2] x) => ({kind}[] y) <{kind}[2,1] w = {{1, 2}}> {{
        t = Transpose<perm=[1,0,2]>(x)
        c = {step}(t)
        y = MatMul(c, w)
    }}"""
    assert result(text).shape == (3, 2, 1)
    with pytest.raises(CrashError):
        in_child(result, text, 18, True)


def between_transposes(constants, node):
    return f"""g (float[1,2,3,4] x) => (float[] y) <{constants}> {{
        t = Transpose<perm=[0,3,1,2]>(x)
        u = {node}
        y = Transpose<perm=[0,2,3,1]>(u)
    }}"""


def test_pad_axes_overlooked():
    text = between_transposes("int64[8] by = {1,0,0,0,0,0,2,0}, int64[4] axes = {3,2,1,0}", 'Pad(t, by, "", axes)')
    assert result(text).shape == (1, 2, 4, 6) != result(text, optimized=True).shape


def test_resize_axes_overlooked():
    text = between_transposes("int64[2] to = {4,6}", 'Resize<axes=[2,3]>(t, "", "", to)')
    assert result(text).shape == (1, 4, 6, 4)
    with pytest.raises(Fail, match="does not match the number of axes"):
        result(text, optimized=True)


def test_pad_int32_axes():
    text = 'g (float{} x) => (float[] y) <int64[2] by = {{1,1}}, int32[1] axes = {{0}}> {{ y = Pad(x, by, "", axes) }}'
    assert result(text.format("[]"), x=np.ones(2, "f")).shape == (4,)
    with pytest.raises(Fail, match="type mismatch"):
        result(text.format("[2]"))


def test_reshape_lone_size():
    text = """g (float[a,6,b] x) => (float[] y) <int64 last = {2}, int64[1] zero = {0}, int64[2] rest = {2,3}> {
        shape = Shape(x)
        size = Gather(shape, last)
        entry = Unsqueeze(size, zero)
        target = Concat<axis=0>(zero, entry, rest)
        y = Reshape(x, target)
    }"""
    x = np.ones((0, 6, 5), "f")
    assert result(text, x=x).shape == (0, 5, 2, 3)
    with pytest.raises(Exception, match="Reshape"):
        result(text, optimized=True, x=x)


def test_skip_layer_norm(tmp_path):
    def operators(name):
        model = parse(f"""g (float[1,s,4] x, float[1,{name},4] z, float[4] w) => (float[] y) {{
            a = Add(x, z)
            y = LayerNormalization(a, w, w)
        }}""")
        return operators_in_onnxruntime(model, tmp_path)

    assert operators("s") == ["SkipLayerNormalization"]
    assert operators("t") == ["Add", "LayerNormalization"]


def test_unread_initializer():
    model = parse("g (float x) => (float y) { y = Neg(x) }")
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[4])
    assert run(model, {"x": np.array(1, "f")}) == [-1]
