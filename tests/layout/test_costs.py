"""What each target does where bytes and time disagree, on tensors large enough for time to count."""

import numpy as np
import onnx
import pytest

import untranspose
from untranspose.rewrite.examples import example_model

from support import FEWEST_BYTES, assert_same, ops, parse


def optimized(text, target="portable", opset=18, skip=(), **weights):
    model, rng = parse(text, opset), np.random.default_rng(0)
    for name, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    result = untranspose.optimize(model, verify=False, target=target, skip=skip).model
    assert_same(model, result)
    assert untranspose.optimize(result, verify=False, target=target, skip=skip).model.graph.node == result.graph.node
    return ops(result)


GROUP_CENTERING = """g (float[2,32,40,12] x) => (float[2,32,40,12] y)
    <int64[3] groups = {0, 3, -1}, int64[4] image = {2, 12, 32, 40}, int64[1] last = {2}> {
    a = Transpose <perm = [0,3,1,2]> (x)
    b = Reshape(a, groups)
    m = ReduceMean(b, last)
    c = Sub(b, m)
    d = Reshape(c, image)
    y = Transpose <perm = [0,2,3,1]> (d)
}"""


@pytest.mark.parametrize(("target", "transposes"), [("portable", 2), ("ort-cpu", 2), (FEWEST_BYTES, 0)])
def test_a_very_short_inner_loop_is_worth_two_transposes(target, transposes):
    assert optimized(GROUP_CENTERING, target).count("Transpose") == transposes


@pytest.mark.parametrize(("target", "transposes"), [("portable", 0), ("ort-cpu", 2)])
def test_only_ort_cpu_adds_moves_to_lengthen_a_loop(target, transposes):
    text = """g (float[1,32,40,8,2] x) => (float[1,32,40,8,2] y) <int64[3] axes = {1, 2, 4}> {
        m = ReduceMean(x, axes)
        y = Sub(x, m)
    }"""
    assert optimized(text, target).count("Transpose") == transposes


def test_a_bias_that_folds_into_a_conv_holds_no_transpose():
    text = """g (float[1,512,3,3] x) => (float[1,512,3,3] y) {
        a = Conv <group = 512> (x, w)
        b = Transpose <perm = [0,2,3,1]> (a)
        c = Mul(b, scale)
        d = Add(c, bias)
        y = Transpose <perm = [0,3,1,2]> (d)
    }"""
    found = optimized(text, skip="fold-into-weights", w=(512, 1, 1, 1), scale=(512,), bias=(512,))
    assert found == ["Conv", "BatchNormalization"]


def test_a_mean_over_channels_that_turns_becomes_a_matmul():
    text = """g (float[N,16,32,40] x) => (float[N,16,32,40] y) <int64[1] last = {-1}> {
        a = Transpose <perm = [0,2,3,1]> (x)
        m = ReduceMean(a, last)
        b = Sub(a, m)
        y = Transpose <perm = [0,3,1,2]> (b)
    }"""
    assert set(optimized(text)) - {"Reshape"} == {"MatMul", "Sub"}


@pytest.mark.parametrize(("target", "expected"), [("portable", ["DepthToSpace"]), ("ort-cpu", ["Transpose"] * 2)])
def test_depth_to_space_as_two_swaps(target, expected):
    text = "g (float[N,32,16,24] x) => (float[N,8,32,48] y) { y = DepthToSpace <blocksize = 2> (x) }"
    assert [op for op in optimized(text, target) if op != "Reshape"] == expected


@pytest.mark.parametrize(
    ("target", "expected"), [("portable", "Einsum"), (FEWEST_BYTES, "Einsum"), ("ort-cpu", "MatMul")]
)
def test_einsum_as_matmul_hides_no_transpose(target, expected):
    text = """g (float[2,4,32,48] p, float[2,4,48,40] q) => (float[2,32,4,40] y) {
        a = Einsum <equation = "bhlt,bhtv->bhlv"> (p, q)
        y = Transpose <perm = [0,2,1,3]> (a)
    }"""
    assert optimized(text, target) == [expected, "Transpose"]


def test_one_dimensional_convs_become_planar_together():
    text = """g (float[N,16,600] x) => (float[N,8,?] y) {
        a = Conv <pads = [2, 1], dilations = [2]> (x, v)
        b = Relu(a)
        y = Conv <strides = [2], kernel_shape = [2]> (b, w)
    }"""
    assert optimized(text, "ort-cpu", v=(16, 16, 3), w=(8, 16, 2)) == ["Reshape", "Conv", "Relu", "Conv", "Reshape"]
    assert optimized(text, v=(16, 16, 3), w=(8, 16, 2)) == ["Conv", "Relu", "Conv"]


def test_ort_cpu_brings_a_bias_next_to_its_conv():
    text = """g (float[1,16,1,600] x) => (float[1,16,600] y) <int64[1] axis = {2}> {
        a = Conv(x, w)
        b = Squeeze(a, axis)
        c = Add(b, bias)
        y = Relu(c)
    }"""
    found = optimized(text, "ort-cpu", skip="fold-into-weights", w=(16, 16, 1, 1), bias=(16, 1))
    assert found == ["Conv", "Add", "Relu", "Reshape"]


def test_a_swap_keeps_its_unit_axis_out_of_the_way():
    model = parse("""g (float[8,6,1,4] x) => (float[8,4,1,6] y) {
        a = Transpose <perm = [1,0,2,3]> (x)
        y = Transpose <perm = [1,3,2,0]> (a)
    }""")
    result = untranspose.optimize(model, verify=False, passes="normalize-permutations").model
    assert_same(model, result)
    perms = [list(node.attribute[0].ints) for node in result.graph.node if node.op_type == "Transpose"]
    assert perms in ([[0, 3, 1, 2]], [[0, 2, 3, 1]])


def test_attention_keeps_the_form_that_runtimes_fuse():
    text = """g (float[B,T,32] x) => (float[B,4,T,8] y) <int64[4] heads = {0, 0, 4, 8}> {
        q = Reshape(x, heads)
        qt = Transpose <perm = [0,2,1,3]> (q)
        p = MatMul(x, w)
        k = Reshape(p, heads)
        kt = Transpose <perm = [0,2,3,1]> (k)
        s = MatMul(qt, kt)
        a = Softmax(s)
        y = MatMul(a, qt)
    }"""
    assert optimized(text, w=(32, 32)) == ops(parse(text))


def test_a_spelled_out_layer_norm_keeps_its_last_axis():
    text = """g (float[2,6,5] x) => (float[2,6,5] y) <float two = {2}, float eps = {0.001}> {
        t = Transpose <perm = [0,2,1]> (x)
        m = ReduceMean <axes = [-1]> (t)
        c = Sub(t, m)
        s = Pow(c, two)
        v = ReduceMean <axes = [-1]> (s)
        e = Add(v, eps)
        r = Sqrt(e)
        n = Div(c, r)
        y = Transpose <perm = [0,2,1]> (n)
    }"""
    assert optimized(text, opset=17) == ["Transpose", "LayerNormalization", "Transpose"]
    assert "Transpose" not in optimized(text, FEWEST_BYTES, opset=17)
    assert "Transpose" not in optimized(text, opset=13)  # where onnxruntime would not fuse it either


def test_a_sum_ahead_of_a_quantizer_holds_back_only_itself():
    text = """g (int8[1,6,4,5] x) => (int8[1,1,1,6] mean, int8[1,6,4,5] y)
        <float scale = {0.1}, int8 zero = {0}, int64[2] space = {1, 2}> {
        t = Transpose <perm = [0,2,3,1]> (x)
        d = DequantizeLinear(t, scale, zero)
        m = ReduceMean(d, space)
        mean = QuantizeLinear(m, scale, zero)
        r = Sigmoid(d)
        q = QuantizeLinear(r, scale, zero)
        y = Transpose <perm = [0,3,1,2]> (q)
    }"""
    found = optimized(text)
    assert (found.count("Transpose"), found.count("DequantizeLinear")) == (1, 2)


def test_large_shared_weights_are_not_copied():
    text = """g (float[128,160] x) => (float[128,160] y, float[160,128] z) {
        a = Transpose(x)
        b = Mul(a, w)
        y = Transpose(b)
        z = Add(w, a)
    }"""
    assert optimized(text, w=(160, 128)).count("Transpose") == 2


def test_transposes_of_unit_axes_cancel_and_leave_no_reshape():
    # onnxruntime cannot optimize a Reshape behind this DequantizeLinear.
    text = """g (int8[1,3,4] x) => (float[1,3,4] y) <float scale = {0.1}, int8 zero = {0}> {
        a = Transpose <perm = [1,0,2]> (x)
        b = DequantizeLinear(a, scale, zero)
        y = Transpose <perm = [1,0,2]> (b)
    }"""
    assert optimized(text, opset=21) == ["DequantizeLinear"]


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
def test_a_gather_of_rows_does_not_become_one_of_single_elements(target):
    text = """g (int64[64,64] i) => (float[12,64,64] y) {
        a = Gather(table, i)
        y = Transpose <perm = [2,0,1]> (a)
    }"""
    assert optimized(text, target, table=(50, 12)) == ["Gather", "Transpose"]


def test_a_dense_layer_settles_as_a_conv_or_as_a_matmul():
    text = """g (float[1,3136,8] x) => (float[1,3136,8] y, float[1,8,56,56] z) <int64[4] image = {1,8,56,56}> {
        a = MatMul(x, w)
        y = Add(a, bias)
        t = Transpose <perm = [0,2,1]> (x)
        z = Reshape(t, image)
    }"""
    assert optimized(text, "ort-cpu", w=(8, 8), bias=(8,)).count("Transpose") <= 2


@pytest.mark.parametrize(
    "mean", ["GlobalAveragePool(a)", "ReduceMean(a, space)", "ReduceSum <keepdims = 1> (a, space)"]
)
def test_a_sum_over_neighbouring_axes_that_turn_becomes_a_matmul(mean):
    text = f"""g (float[N,6,7,128] x) => (float[N,6,7,128] y) <int64[2] space = {{-1, 2}}> {{
        a = Transpose <perm = [0,3,1,2]> (x)
        m = {mean}
        b = Mul(a, m)
        y = Transpose <perm = [0,2,3,1]> (b)
    }}"""
    assert set(optimized(text)) - {"Reshape"} == {"MatMul", "Mul"}


def test_no_work_is_moved_onto_an_image_one_pixel_wide():
    before = example_model("""float[1,512,64] x, weight[64,64] w, weight[8,64,5,1] k: m = MatMul(x, w)  s = Mul(m, 0.5)
        t = Tanh(s)  u = Unsqueeze(t, [3])  c = Transpose<perm=[0,2,1,3]>(u)  y = Conv(c, k)""")
    graph = untranspose.optimize(before, verify=False, input_layout="order=0,2,1")._graph.graph
    assert all(node.output.shape[-1] > 1 for node in graph if node.op in ("Mul", "Tanh"))
