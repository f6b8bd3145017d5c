"""Equivalent forms, quantization and control flow, in graphs of several operators."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import untranspose

from support import FEWEST_BYTES, assert_same, nodes, ops, parse, random_feed, run
from wrapping import moves_in

FIRST, LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"  # where they put the channels
SWAP = "Transpose<perm=[0,2,1]>"


def build(text, opset=18, **weights):
    """A model with constants: arrays, or shapes to fill at random. `FIRST`, `LAST` and `SWAP` are Transposes."""
    text = re.sub("FIRST|LAST|SWAP", lambda found: {"FIRST": FIRST, "LAST": LAST, "SWAP": SWAP}[found[0]], text)
    model, rng = parse(text, opset, 10), np.random.default_rng(0)
    for name, data in weights.items():
        array = rng.standard_normal(data).astype(np.float32) if isinstance(data, tuple) else np.asarray(data)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def optimized(model, feed=None, **options):
    result = untranspose.optimize(model, verify=False, **options).model
    assert_same(model, result, feed)
    run(result, feed or random_feed(model), optimized=True)
    return result


def attributes(model, op):
    found = [node for node in nodes(model.graph) if node.op_type == op]
    return [{each.name: helper.get_attribute_value(each) for each in node.attribute} for node in found]


def assert_same_bits(before, after):
    feed = random_feed(before)
    for expected, actual in zip(run(before, feed), run(after, feed), strict=True):
        np.testing.assert_array_equal(actual, expected)


# Products


@pytest.mark.parametrize("opset", [9, 11, 13])
@pytest.mark.parametrize("turned", ["a", "b", "ab", "y", "ay", "by", "aby"])
def test_gemm_flags_take_any_transpose(turned, opset):
    a, b, y = ("Transpose" if name in turned else "Identity" for name in "aby")
    body = f"p = {a}(a)  q = {b}(b)  r = Gemm<alpha=0.5>(p, q, c)  y = {y}(r)"
    model = build(f"g (float[4,4] a, float[4,4] b) => (float[4,4] y) {{ {body} }}", opset, c=(4,))
    assert ops(optimized(model)) == ["Gemm"]


@pytest.mark.parametrize(("dtype", "opset", "left"), [("float", 13, 0), ("float", 10, 1), ("int32", 13, 1)])
def test_matmul_becomes_gemm_where_there_is_one(dtype, opset, left):
    text = f"g ({dtype}[3,4] a, {dtype}[5,4] b) => ({dtype}[3,5] y) {{ t = Transpose(b)  y = MatMul(a, t) }}"
    assert moves_in(optimized(build(text, opset))) == left


def test_swapped_operands_broadcast_as_before():
    text = """g (float[N,2,4,3] a, float[5,4] b) => (float[N,2,5,3] y) {
        p = Transpose<perm=[0,1,3,2]>(a)  q = Transpose(b)  r = MatMul(p, q)  y = Transpose<perm=[0,1,3,2]>(r) }"""
    assert ops(optimized(build(text))) == ["MatMul"]


def test_a_dense_layer_between_convs_becomes_one():
    text = """g (float[N,3,H,W] x) => (float[N,2,?,?] y) {
        a = Conv(x, w1)  b = LAST(a)  c = MatMul(b, dense)  d = Add(c, bias)  e = FIRST(d)  y = Conv(e, w2) }"""
    result = optimized(build(text, w1=(4, 3, 2, 2), dense=(4, 5), bias=(5,), w2=(2, 5, 2, 1)))
    assert set(ops(result)) == {"Conv"}


def test_a_dense_layer_on_rows_that_may_be_none_stays_a_matmul():
    text = """g (float[1,3,6] x, bool[6] keep) => (float[1,4,?] y) {
        a = Compress<axis=2>(x, keep)  b = SWAP(a)  c = MatMul(b, w)  y = SWAP(c) }"""
    feed = {"x": np.ones((1, 3, 6), np.float32), "keep": np.zeros(6, bool)}
    assert "Conv" not in ops(optimized(build(text, w=(3, 4)), feed))


def test_the_rows_of_a_dense_layer_take_the_move_before_a_flatten():
    text = "g (float[N,4,2,3] x) => (float[N,5] y) { a = LAST(x)  b = Flatten(a)  y = Gemm<transB=1>(b, w, c) }"
    assert moves_in(optimized(build(text, w=(5, 24), c=(5,)))) == 0


@pytest.mark.parametrize(("groups", "left"), [(1, 0), (2, 1)])
def test_weights_take_a_channel_shuffle(groups, left):
    text = f"""g (float[N,4,5,4] x) => (float[N,4,4,4] y) {{
        a = Conv<group={groups}>(x, w1, b1)  b = Reshape(a, split)  c = Transpose<perm=[0,2,1,3,4]>(b)
        d = Reshape(c, join)  e = Conv<group=6>(d, depthwise)  y = Conv<group={groups}>(e, w2) }}"""
    weights = {"w1": (6, 4 // groups, 1, 1), "b1": (6,), "depthwise": (6, 1, 2, 1), "w2": (4, 6 // groups, 1, 1)}
    assert moves_in(optimized(build(text, split=[0, 2, 3, 5, 4], join=[0, 6, 5, 4], **weights))) == left


@pytest.mark.parametrize(("target", "left"), [("portable", 1), (FEWEST_BYTES, 0)])
def test_heads_come_from_a_stack_of_matrices_on_an_npu(target, left):
    text = """g (float[N,5,8] x) => (float[N,3,5,4] y) {
        a = MatMul(x, w)  b = Reshape(a, heads)  y = Transpose<perm=[0,2,1,3]>(b) }"""
    assert moves_in(optimized(build(text, w=(8, 12), heads=[0, 5, 3, 4]), target=target)) == left


@pytest.mark.parametrize("opset", [23, 24])
def test_attention_and_its_rotary_embedding_take_packed_heads(opset):
    text = """g (float[2,5,16] q, float[2,5,8] k, float[2,5,8] v) => (float[2,5,16] y) {
        q1 = Reshape(q, heads)  q2 = Transpose<perm=[0,2,1,3]>(q1)  q3 = RotaryEmbedding(q2, cos, sin)
        k1 = Reshape(k, heads)  k2 = Transpose<perm=[0,2,1,3]>(k1)  k3 = RotaryEmbedding(k2, cos, sin)
        v1 = Reshape(v, heads)  v2 = Transpose<perm=[0,2,1,3]>(v1)
        a = Attention<is_causal=1>(q3, k3, v2)  b = Transpose<perm=[0,2,1,3]>(a)  y = Reshape(b, packed) }"""
    result = optimized(build(text, opset, heads=[2, 5, -1, 4], packed=[2, 5, 16], cos=(2, 5, 2), sin=(2, 5, 2)))
    assert ops(result) == ["RotaryEmbedding", "RotaryEmbedding", "Attention"]


# Normalizations and images


@pytest.mark.parametrize(
    ("shape", "expected"), [("2,3,4,16", "Mul Add"), ("2,32,32,16", "Reshape BatchNormalization Reshape")]
)
def test_batch_normalization_of_channels_last_needs_no_move(shape, expected):
    text = f"""g (float[{shape}] x) => (float[{shape}] y) {{
        a = FIRST(x)  b = BatchNormalization(a, s, t, m, v)  y = LAST(b) }}"""
    result = optimized(build(text, s=(16,), t=(16,), m=(16,), v=np.linspace(1, 2, 16, dtype=np.float32)))
    assert ops(result) == expected.split()


@pytest.mark.parametrize(("target", "left"), [("portable", 2), ("ort-cpu", 2), (FEWEST_BYTES, 0)])
def test_only_an_npu_spells_out_a_layer_normalization(target, left):
    text = "g (float[N,16,H,W] x) => (float[N,16,H,W] y) { a = LAST(x)  b = LayerNormalization(a, s, t)  y = FIRST(b) }"
    result = optimized(build(text, s=(16,), t=(16,)), target=target)
    assert (moves_in(result), "LayerNormalization" in ops(result)) == (left, bool(left))


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space_is_a_view(mode):
    split, perm = {"DCR": ([2, 2, 2, 3, 4, 5], [0, 3, 4, 1, 5, 2]), "CRD": ([2, 3, 2, 2, 4, 5], [0, 1, 4, 2, 5, 3])}[
        mode
    ]
    text = f"""g (float[2,3,8,10] x) => (float[2,3,8,10] y) {{
        a = Reshape(x, wide)  b = Transpose<perm={np.argsort(perm).tolist()}>(a)  c = Reshape(b, deep)  d = Relu(c)
        y = DepthToSpace<blocksize=2, mode="{mode}">(d) }}"""
    assert moves_in(optimized(build(text, wide=[split[axis] for axis in perm], deep=[2, 12, 4, 5]))) == 0


def test_depth_to_space_joins_the_transposes_around_it():
    text = (
        "g (float[N,4,5,12] x) => (float[N,8,10,3] y) { a = FIRST(x)  b = DepthToSpace<blocksize=2>(a)  y = LAST(b) }"
    )
    assert moves_in(optimized(build(text))) == 1


def test_space_to_depth_undoes_depth_to_space():
    text = """g (float[N,12,4,5] x) => (float[N,12,4,5] y) {
        a = DepthToSpace<blocksize=2>(x)  b = Relu(a)  y = SpaceToDepth<blocksize=2>(b) }"""
    assert moves_in(optimized(build(text))) == 0


@pytest.mark.parametrize("fill", ["ConstantOfShape<value=float[1] {2}>(s)", "Expand(one, s)"])
def test_a_tensor_made_from_a_shape_turns_with_what_it_measures(fill):
    text = f"""g (float[N,C,H,W] x) => (float[N,?,H,W] y) {{
        a = LAST(x)  s = Shape(a)  b = {fill}  c = Concat<axis=3>(a, b)  y = FIRST(c) }}"""
    assert moves_in(optimized(build(text, one=np.float32(1)))) == 0


@pytest.mark.parametrize("opset", [7, 8])
def test_scales_in_an_attribute_follow_their_axes(opset):
    text = """g (float[1,4,5,3] x) => (float[1,8,15,3] y) {
        a = FIRST(x)  b = Upsample<scales=[1.0,1.0,2.0,3.0]>(a)  y = LAST(b) }"""
    assert attributes(optimized(build(text, opset)), "Upsample") == [{"scales": [1, 2, 3, 1]}]


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("count", [1, 3, 40])
def test_a_sort_along_an_inner_axis_keeps_its_ties_and_nans(count, largest):
    text = f"""g (float[3,40,50] x) => (float[3,{count},50] values, int64[3,{count},50] places) {{
        a = SWAP(x)  b, c = TopK<largest={largest}>(a, k)  values = SWAP(b)  places = SWAP(c) }}"""
    x = np.random.default_rng(0).choice(np.array([0, -0.0, 1, 2, np.inf, -np.inf, np.nan], np.float32), (3, 40, 50))
    result = optimized(build(text, k=[count]), {"x": x})
    assert (ops(result), attributes(result, "TopK")[0]["axis"]) == (["TopK"], 1)


# Quantization

SCALES = {"s1": np.float32(0.02), "s2": np.float32(0.05), "s3": np.float32(0.03), "z": np.uint8(120)}


def test_each_concat_input_keeps_its_scale():
    text = """g (uint8[2,4,5,3] a, uint8[2,4,5,2] b) => (uint8[2,4,5,5] y) {
        a1 = FIRST(a)  a2 = DequantizeLinear(a1, s1, z)  b1 = FIRST(b)  b2 = DequantizeLinear(b1, s2, z)
        c = Concat<axis=1>(a2, b2)  d = QuantizeLinear(c, s3, z)  y = LAST(d) }"""
    result = optimized(build(text, **SCALES))
    assert ops(result) == ["DequantizeLinear", "DequantizeLinear", "Concat", "QuantizeLinear"]
    assert [node.input[1] for node in result.graph.node if "Linear" in node.op_type] == ["s1", "s2", "s3"]


@pytest.mark.parametrize(
    ("signature", "body", "expected"),
    [
        ("(float[2,4,5,3] x) => (uint8[2,3,4,5] y)", "a = FIRST(x)  y = QuantizeLinear(a, s, z)", "Q T"),
        ("(uint8[2,3,4,5] x) => (float[2,4,5,3] y)", "a = DequantizeLinear(x, s, z)  y = LAST(a)", "T D"),
    ],
)
def test_a_move_goes_to_the_narrow_type_and_the_axis_follows(signature, body, expected):
    model = build(
        f"g {signature} {{ {body} }}", s=np.array([0.1, 0.2, 0.3], np.float32), z=np.arange(3, dtype=np.uint8)
    )
    result = optimized(model)
    assert [op[0] for op in ops(result)] == expected.split()
    assert [each["axis"] for each in attributes(result, ops(model)[expected[0] == "Q"])] == [3]


@pytest.mark.parametrize("dtype", [TensorProto.INT8, TensorProto.INT4, TensorProto.UINT4])
def test_blocked_weights_turn_with_their_scales(dtype):
    text = """g (float[3,10] x) => (float[3,10] y) {
        a = Transpose(x)  b = DequantizeLinear<axis=0, block_size=4>(w, s, z)  c = Mul(a, b)  y = Transpose(c) }"""
    rng, kind = np.random.default_rng(0), helper.tensor_dtype_to_np_dtype(dtype)
    w, z = rng.integers(0, 8, (10, 3)).astype(kind), rng.integers(0, 8, (3, 3)).astype(kind)
    result = optimized(build(text, 21, w=w, s=(3, 3), z=z))
    assert ops(result) == ["DequantizeLinear", "Mul"]
    assert attributes(result, "DequantizeLinear") == [{"axis": 1, "block_size": 4}]


def test_quantized_weights_take_a_shuffle_of_their_filters():
    text = """g (uint8[1,16,9,9] x) => (uint8[1,24,7,7] y) {
        a = DequantizeLinear(x, s1, z)  f = DequantizeLinear<axis=0>(w, scales)  b = Conv(a, f)
        c = QuantizeLinear(b, s2, z)  d = Reshape(c, split)  e = Transpose<perm=[0,2,1,3,4]>(d)
        y = Reshape(e, join) }"""
    w = np.random.default_rng(0).integers(-9, 9, (24, 16, 3, 3), np.int8)
    scales = np.linspace(0.001, 0.003, 24, dtype=np.float32)
    model = build(text, w=w, scales=scales, split=[1, 2, 12, 7, 7], join=[1, 24, 7, 7], **SCALES)
    assert ops(optimized(model)) == ["DequantizeLinear", "DequantizeLinear", "Conv", "QuantizeLinear"]


@pytest.mark.parametrize(
    ("line", "perm", "left"),
    [
        ("ReduceSum(a, axis)", [0, 1, 3, 2], 1),
        ("ReduceMax(a, axis)", [0, 1, 3, 2], 0),
        ("MatMul(a, matrix)", [0, 2, 1, 3], 0),
        ("MatMul(a, matrix)", [0, 1, 3, 2], 2),
        ("Conv(a, kernel)", [0, 1, 3, 2], 2),
        ("AveragePool<kernel_shape=[3,3]>(a)", [0, 1, 3, 2], 2),
        ("MaxPool<kernel_shape=[3,3]>(a)", [0, 1, 3, 2], 0),
        ("Softmax(a)", [0, 2, 1, 3], 0),
        ("LRN<size=3>(a)", [0, 1, 3, 2], 0),
        ("LayerNormalization<axis=2>(a, matrix)", [1, 0, 2, 3], 0),
        ("LayerNormalization<axis=2>(a, matrix)", [0, 1, 3, 2], 2),
    ],
)
def test_a_sum_that_feeds_a_quantizer_keeps_every_bit(line, perm, left):
    text = f"""g (float[2,3,21,21] x) => (float[?,?,?,?] y, uint8[?,?,?,?] q) {{
        a = Transpose<perm={perm}>(x)  b = {line}  y = Transpose<perm={perm}>(b)  q = QuantizeLinear(y, s1, z) }}"""
    model = build(text, axis=[3], matrix=(21, 21), kernel=(4, 3, 3, 3), **SCALES)
    result = optimized(model)
    assert_same_bits(model, result)
    assert moves_in(result) == left


@pytest.mark.parametrize(
    ("line", "kernel"),
    [
        ("Conv<pads=[1,1,1,1]>(x, w)", (24, 24, 3, 3)),
        ("Conv(x, w)", (24, 24, 1, 1)),
        ("Conv<group=24, pads=[1,1,1,1]>(shuffled, w)", (24, 1, 3, 3)),
        ("ConvTranspose<pads=[1,1,1,1]>(x, w)", (24, 24, 3, 3)),
        ("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(shuffled)", (1,)),
    ],
)
def test_a_new_order_of_the_results_ahead_of_a_quantizer_keeps_every_bit(line, kernel):
    text = f"""g (float[2,24,19,19] x) => (float[2,24,19,19] y, uint8[2,24,19,19] q) {{
        a = Reshape(x, many)  b = Transpose<perm=[0,2,1,3]>(a)  shuffled = Reshape(b, join)  c = {line}
        d = Reshape(c, few)  e = Transpose<perm=[0,2,1,3]>(d)  y = Reshape(e, join)  q = QuantizeLinear(y, s1, z) }}"""
    model = build(text, w=kernel, many=[2, 8, 3, -1], few=[2, 3, 8, -1], join=[2, 24, 19, 19], **SCALES)
    result = optimized(model)
    assert_same_bits(model, result)
    assert moves_in(result) == 0


# Control flow


CONTROL_OPSETS = [9, 11, 13, 16, 19, 21, 23, 24, 25]


@pytest.mark.parametrize("opset", CONTROL_OPSETS)
def test_if_passes_a_layout_through_both_branches(opset):
    size, other = (4, "Add") if opset < 11 else (8, "Concat<axis=1>")  # since then their shapes may differ
    text = f"""g (float[2,3,4] x, bool c) => (float[2,3,?] y) {{
        a = SWAP(x)
        b = If(c) <then_branch = yes () => (float[2,4,3] p) {{ p = Relu(a) }},
                   else_branch = no () => (float[2,{size},3] q) {{ q = {other}(a, a) }}>
        y = SWAP(b) }}"""
    assert moves_in(optimized(build(text, opset))) == 0


@pytest.mark.parametrize("opset", CONTROL_OPSETS)
def test_loop_turns_what_it_carries_and_what_it_stacks(opset):
    text = """g (float[2,3,4] x) => (float[2,3,4] y, float[3,2,3,4] z) {
        a = SWAP(x)
        b, c = Loop(n, go, a) <body = step (int64 i, bool more, float[2,4,3] p)
            => (bool again, float[2,4,3] q, float[2,4,3] r) { again = Identity(more)  q = Add(p, a)  r = Mul(q, w) }>
        y = SWAP(b)  z = Transpose<perm=[0,1,3,2]>(c) }"""
    assert moves_in(optimized(build(text, opset, n=np.int64(3), go=np.True_, w=(3,)))) == 0


@pytest.mark.parametrize("trips", [0, 2])
def test_a_loop_that_may_not_run_turns_only_what_it_carries(trips):
    """With no iteration, the runtime makes up the shape of what would have been stacked."""
    text = """g (float[A,B,C] x, int64 n) => (float[A,B,C] y, float[?,?,?,?] z) {
        a = SWAP(x)
        b, c = Loop(n, go, a) <body = step (int64 i, bool more, float[A,C,B] p)
            => (bool again, float[A,C,B] q, float[?,?,?] r) { again = Identity(more)  q = Add(p, p)  r = Relu(x) }>
        y = SWAP(b)  z = Transpose<perm=[0,1,3,2]>(c) }"""
    model = build(text, go=np.True_)
    assert moves_in(optimized(model, random_feed(model) | {"n": np.array(trips)})) == 1


@pytest.mark.parametrize("opset", CONTROL_OPSETS)
@pytest.mark.parametrize(
    ("settings", "left"),
    [("scan_input_directions=[1]", 0), ("scan_input_axes=[0]", 0), ("scan_input_axes=[1], scan_output_axes=[1]", 4)],
)
def test_scan_turns_its_state_and_its_slices(settings, left, opset):
    text = f"""g (float[3,3] h, float[3,3,3] x) => (float[3,3] y, float[3,3,3] z) {{
        a = Transpose(h)  b = SWAP(x)
        c, d = Scan(a, b) <num_scan_inputs=1, {settings}, body = step (float[3,3] p, float[3,3] e)
            => (float[3,3] q, float[3,3] r) {{ q = Add(p, e)  r = Mul(q, w) }}>
        y = Transpose(c)  z = SWAP(d) }}"""
    assert moves_in(optimized(build(text, opset, w=(3,)))) == left
