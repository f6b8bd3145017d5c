"""The result declares every shape that is known, and none that is stale."""

import numpy as np
import onnx
import pytest

import untranspose

from support import assert_same, operators_in_onnxruntime, ops, parse


def declared(model, **keywords):
    result = untranspose.optimize(model, verify=False, **keywords)
    infos = result.model.graph.value_info
    shapes = {v.name: [dim.dim_param or dim.dim_value or None for dim in v.type.tensor_type.shape.dim] for v in infos}
    return shapes, result


def test_stale_shapes_are_replaced_even_if_no_pass_has_work():
    model = parse("""g (float[N,3] x) => (float[?,?] y) <float[7,3] a, float[N,3] b, int64[2,4] c, float[1] gone> {
        a = Sin(x) b = Concat<axis=0>(a, x) c = NonZero(b) y = Cast<to=1>(c) }""")
    model.graph.value_info[0].doc_string = "kept"
    shapes, result = declared(model)
    assert shapes == {"a": ["N", 3], "b": ["2*N", 3], "c": [2, None]}
    assert result.model.graph.value_info[0].doc_string == "kept"
    assert declared(model, dim="N=5")[0] == {"a": [5, 3], "b": [10, 3], "c": [2, None]}


def test_a_name_for_two_sizes_is_not_passed_on():
    model = parse("""g (float[2,T] x, float[2,T] mask) => (float[2,?] y) {
        a = Sin(x) b = Cos(a) c = Concat<axis=1>(b, mask) y = Tan(c) }""")
    shapes, result = declared(model)
    assert shapes == {name: [2, None] for name in "abc"}
    assert_same(model, result.model, {"x": np.ones((2, 1), "f"), "mask": np.ones((2, 5), "f")})


@pytest.mark.parametrize("batches", [(2, 1), (1, 2)])
def test_namesakes_that_broadcast_share_no_buffer(batches):
    """The Reshapes hide the names from onnxruntime in the original, and are folded away."""
    model = parse("""g (float[N,3] x, float[N,3] positions) => (float[?,3] y) <int64[2] rows = {-1, 3}> {
        tokens = Reshape(x, rows)
        places = Reshape(positions, rows)
        a = Softmax(tokens)
        b = Softmax(places)
        c = Add(a, b)
        d = Softmax(c)
        e = Softmax<axis=0>(d)
        f = Sub(e, d)
        y = Softmax(f)
    }""")
    shapes, result = declared(model)
    assert "Reshape" not in ops(result.model) and shapes["b"] == ["N@positions[0]", 3]
    feed = {"x": np.eye(batches[0], 3, dtype="f"), "positions": np.eye(batches[1], 3, 1, dtype="f")}
    assert_same(model, result.model, feed)


def test_a_post_norm_transformer_is_not_led_to_a_slower_fusion(tmp_path):
    model = parse("""g (float[N,1,L] x, float[4,1,3] k, float[4] w) => (float[?,?,?] y) {
        c = Conv<strides=[2]>(x, k)
        t = Transpose<perm=[0,2,1]>(c)
        f = Softmax(t)
        a = Add(t, f)
        n = LayerNormalization(a, w, w)
        g = Softmax(n)
        b = Add(n, g)
        y = LayerNormalization(b, w, w)
    }""")
    shapes, result = declared(model)
    assert shapes["n"] == [None, None, 4]
    for each in (model, result.model):
        assert "SkipLayerNormalization" not in operators_in_onnxruntime(each, tmp_path)


def test_a_size_that_onnx_infers_otherwise_is_not_declared():
    model = parse("""g (float[1,1,9] x) => (float[?,?,?] y) { s = Sin(x)
        a = MaxPool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(s) b = Cos(a) y = Tan(b) }""")
    shapes, result = declared(model)
    assert shapes == {"s": [1, 1, 9]}
    assert_same(model, result.model)


def test_a_branch_that_is_never_taken_does_not_learn_that_it_cannot_run():
    model = parse(
        """g (float[N,3] x, bool c) => (float[?,?] y) <int64[1] one = {1}> {
        s = Shape(x) a = Reshape(x, s) y = If(c) <
        then_branch = t () => (float[?,?] p) { p = Neg(a) },
        else_branch = e () => (float[?,?] q) { r = Squeeze(a, one) q = Unsqueeze(r, one) }> }""",
        opset=13,
    )
    shapes, result = declared(model, passes="remove-dead")
    assert not shapes and "no value_info" in result.report.notes[0]
    assert_same(model, result.model, {"x": np.ones((2, 3), "f"), "c": np.array(True)})


def test_the_file_grows_by_a_tenth_and_64_kb_at_most():
    chain = " ".join(f"v{index + 1} = Sin(v{index})" for index in range(1500))
    model = parse(f"g (float[batch_size,channels,image_height,image_width] v0) => (float[] v1500) {{ {chain} }}")
    shapes, result = declared(model, passes="remove-dead")
    assert 500 < len(shapes) < 1499 and "left out" in result.report.notes[0]
    assert result.model.ByteSize() <= 1.1 * model.ByteSize() + 65536


def test_subgraphs_are_declared_too():
    model = parse("""g (float[N,3] x, bool c) => (float[N,3] y) { y = If(c) <
        then_branch = t () => (float[N,3] p) { a = Sin(x) p = Cos(a) },
        else_branch = e () => (float[N,3] q) { q = Tan(x) }> }""")
    after = declared(model)[1].model
    onnx.checker.check_model(after, full_check=True)
    assert [info.name for each in after.graph.node[0].attribute for info in each.g.value_info] == ["a"]
