"""What `restructure-linear` makes of the graphs that it is for, and what it leaves alone."""

import numpy as np
import onnx
import pytest

import untranspose
from untranspose.rewrite.examples import example_model

from support import assert_same, ops, run

DOUBLED = "Resize(x, , [1.0, 1.0, 2.0, 2.0])"
UPSAMPLING = f"float[N,64,9,11] x, weight[32,64,3,3] w: r = {DOUBLED}  y = Conv<pads=[1,1,1,1]>(r, w)"


def restructured(model, **options):
    model = example_model(model) if isinstance(model, str) else model
    after = untranspose.optimize(model, verify=False, passes="restructure-linear", **options).model
    assert_same(model, after)
    return after


def test_a_head_over_several_scales_merges_with_the_projection_of_each():
    after = restructured(
        """float[N,1024,8] a, float[N,16,8,8] b, weight[8,64] u, weight[64] c, weight[64,16,1,1] v,
        weight[48,128,1,1] w:
        p = MatMul(a, u)  q = Add(p, c)  t = Transpose<perm=[0,2,1]>(q)  fine = Reshape(t, [0, 64, 32, 32])
        s = Conv(b, v, c)  coarse = Resize<mode="linear">(s, , [1.0, 1.0, 4.0, 4.0])
        both = Concat<axis=1>(coarse, fine)  y = Conv(both, w)"""
    )
    assert sorted(ops(after)) == ["Add", "Add", "Conv", "MatMul", "Reshape", "Resize", "Transpose"]


def test_larger_kernels_are_stored_only_where_the_file_has_room():
    before = example_model(UPSAMPLING)
    after = restructured(before, target="ort-cpu")
    assert ops(after) == ["AveragePool", "ConvTranspose"]
    assert after.ByteSize() < 1.01 * before.ByteSize()
    assert ops(restructured(UPSAMPLING.replace("weight[32,", "weight[4,"), target="ort-cpu")) == ["ConvTranspose"]


def test_a_long_chain_merges_without_deep_recursion():
    steps = "".join(f" v{at + 1} = MatMul(v{at}, w{at})" for at in range(1500))
    model = example_model(f"float[5,2] v0: {steps} y = Neg(v1500)")
    turn = np.array([[0, 1], [-1, 0]], np.float32)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(turn, f"w{at}") for at in range(1500))
    assert ops(restructured(model)) == ["MatMul", "Neg"]


def test_merged_layers_keep_a_nan_within_its_group():
    before = example_model(
        "float[N,4,90,90] x, weight[64,2,1,1] u, weight[4,32,1,1] w: c = Conv<group=2>(x, u)  y = Conv<group=2>(c, w)"
    )
    x = np.ones((1, 4, 90, 90), np.float32)
    x[:, 0] = np.nan
    assert np.isfinite(run(restructured(before), {"x": x})[0][:, 2:]).all()


def test_indices_out_of_range_give_zeros():
    before = example_model("int64[N,900] i, weight[20,70] w: h = OneHot(i, 20, [0.0, 1.0])  y = MatMul(h, w)")
    after, indices = restructured(before), np.resize([-(2**40), -22, -21, -20, -1, 0, 19, 20, 21, 2**40], (1, 900))
    assert "MatMul" not in ops(after)
    np.testing.assert_array_equal(*(run(model, {"i": indices})[0] for model in (before, after)))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(
            "float[N,9,64] x, weight[64,4] u, weight[4,64] w: p = MatMul(x, u)  y = MatMul(p, w)", id="bottleneck"
        ),
        pytest.param(
            "float[N,4,9,9] x, weight[16,4,1,1] u, weight[16] b, weight[4,16,3,3] w: c = Conv(x, u, b)"
            "  y = Conv<pads=[1,1,1,1]>(c, w)",
            id="bias before padding",
        ),
        pytest.param(
            "float[N,9,4] x, weight[4,16] u, weight[16,5] w: p = MatMul(x, u)  q = MatMul(p, w)"
            "  y = QuantizeLinear(q, 0.5)",
            id="quantizer",
        ),
        pytest.param(
            "int32[N,40,3] a, int32[N,3,50] b, int32[50,2] c: p = MatMul(a, b)  y = MatMul(p, c)", id="integers"
        ),
        pytest.param(UPSAMPLING.replace("Resize", 'Resize<mode="linear">'), id="interpolation"),
        pytest.param(UPSAMPLING.replace("Resize", 'Resize<nearest_mode="floor">'), id="shifted repeats"),
        pytest.param(UPSAMPLING.replace("pads=", "dilations=[2,1], pads="), id="dilation"),
        pytest.param(
            'float[N,8,20,20] x, weight[4,8,1,1] w: r = Resize<mode="linear", extrapolation_value=1.0, '
            'coordinate_transformation_mode="tf_crop_and_resize">'
            "(x, [0.0,0.0,0.0,0.0,1.0,1.0,2.0,2.0], [1.0,1.0,2.0,2.0])  y = Conv(r, w)",
            id="extrapolation",
        ),
        pytest.param(
            "float[N,16,8,9] x, weight[12,16,1,1] w, weight[12] b: c = Conv(x, w, b)"
            "  y = AveragePool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], count_include_pad=1>(c)",
            id="averaged padding",
        ),
        pytest.param(
            "float[N,8,20,20] x: r = Resize<extrapolation_value=1.0, "
            'coordinate_transformation_mode="tf_crop_and_resize">'
            "(x, [0.0,0.0,0.0,0.0,1.0,1.0,2.0,2.0], [1.0,1.0,4.0,4.0])  y = Exp(r)",
            id="a function of extrapolated pixels",
        ),
        pytest.param("float[N,300,500] x: n = Neg(x)  s = Sigmoid(n)  a = Mul(x, s)  y = GlobalMaxPool(a)", id="hill"),
    ],
)
def test_it_leaves_alone(text):
    assert ops(restructured(text)) == ops(example_model(text))


def transposed_conv(image="H,W", weights="32,16,4,4"):
    return f"float[N,32,{image}] x, weight[{weights}] w: y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)"


def test_a_large_conv_transpose_becomes_a_conv_with_stored_weights_at_any_size():
    before = example_model(transposed_conv())
    after = untranspose.optimize(before, verify=False, target="ort-cpu", test_input_shape="1,32,20,20").model
    (conv,) = (node for node in after.graph.node if node.op_type.startswith("Conv"))
    assert conv.op_type == "Conv" and conv.input[1] in {tensor.name for tensor in after.graph.initializer}
    for sizes in {"N": 2, "H": 3, "W": 5}, {"N": 1, "H": 1, "W": 1}, {"N": 0, "H": 2, "W": 2}:
        assert_same(before, after, **sizes)


@pytest.mark.parametrize(
    ("image", "weights"), [("8,8", "32,16,4,4"), ("20,20", "32,3,4,4"), ("20,20", "32,16,2,2"), ("20,20", "32,16,5,5")]
)
def test_a_conv_transpose_stays_if_it_is_small_or_its_windows_do_not_suit(image, weights):
    assert ops(restructured(transposed_conv(image, weights), target="ort-cpu")) == ["ConvTranspose"]
