"""`--opset` going down, against onnxruntime on the unconverted model."""

import numpy as np
import onnx
import pytest

import untranspose
from untranspose import BadInputError
from untranspose.rewrite.examples import example_model

from support import assert_same, parse
from versions import skip_if_too_new

X = "opset 21; float[N,4,5,6] x, weight[6] w, weight[4] c, int64[1] i:"


def converted(before, opset):
    skip_if_too_new(before)
    return untranspose.optimize(before, verify=False, opset=opset, passes="remove-dead").model


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize(
    "body",
    [
        "a = LayerNormalization(x, w, w)  b = Gelu(a)  y = HardSwish(b)",
        "y = GroupNormalization<num_groups=2>(x, c, c)",
        "a = ReduceSum<keepdims=0>(x, [1])  b = Unsqueeze(a, [-1])  d = ReduceMax(b, [1])  y = Squeeze(d, [1])",
        "y = Softmax<axis=1>(x)",
        "y = LogSoftmax(x)",
        "s = Shape(x)  a = Clip(s, 3, 5)  b = Min(a, i, [30])  y = Max(b, [4])",
        "a, y = Split<axis=2, num_outputs=2>(x)",
        "a, y = Split<num_outputs=2>(x)",
        "y = Unsqueeze(x, 1)",
        "y = ReduceMax<noop_with_empty_axes=1>(x)",
        'y = Resize<mode="linear", axes=[2, 3]>(x, , , [10, 7])',
        'y = Resize<coordinate_transformation_mode="tf_crop_and_resize", axes=[3]>(x, [0.2, 0.9], , [4])',
        "a = Slice(x, [0], [0], [3])  s = Shape(a)  t = Gather(s, [3, 0, 2, 1])  y = Reshape<allowzero=1>(a, t)",
        "a = QuantizeLinear<output_dtype=3>(x, [0.1])  y = DequantizeLinear(a, [0.1])",
        "y = Pad(x, [1, 0, 2, 1], , [-1, 1])",
        'y = Resize<mode="linear", axes=[3, 2]>(x, , [2.0, 1.5])',
        "s = Shape<start=1, end=-1>(x)  y = ConstantOfShape(s)",
        "s = Shape<end=1>(x)  t = Concat<axis=0>(s, [120])  y = Reshape<allowzero=1>(x, t)",
        "a = Trilu(x)  b = GreaterOrEqual(a, 0.0)  d = CastLike(b, x)  e = Pow(x, 2)  y = Add(d, e)",
        'y = Einsum<equation="nabc,ndbc->nda">(x, x)',
    ],
)
def test_results_stay(body, opset):
    before = example_model(f"{X} {body}")
    after = converted(before, opset)
    assert (after.opset_import[0].version, after.ir_version) == (opset, 6 if opset == 11 else 7)
    assert {onnx.defs.get_schema(node.op_type, opset).since_version <= opset for node in after.graph.node} == {True}
    assert_same(before, after)


def test_branches_and_functions_follow():
    before = parse(
        """g (float[N,3] x, bool c) => (float[N,1] y) {
            y = If(c) <then_branch = t () => (float[N,1] a) { a = local.total(x) },
                else_branch = e () => (float[N,1] b) { k = Constant<value_ints=[1]>()  b = ReduceMin(x, k) }> }
        <domain: "local", opset_import: ["" : 18]>
        total (v) => (r) { k = Constant<value_ints=[1]>()  r = ReduceSum(v, k) }""",
        18,
    )
    before.opset_import.add(domain="local", version=1)
    after = converted(before, 11)
    onnx.checker.check_model(after, full_check=True)
    assert_same(before, after)


@pytest.mark.parametrize(
    ("body", "opset", "words"),
    [
        ("y = ReduceMax(x, i)", 13, "ReduceMax 'y' .* its axes input is computed at run time"),
        ("y = BitwiseNot(i)", 13, "opset 13 does not have it, and no rule spells it out"),
        ('y = Pad<mode="wrap">(x, [0, 0, 1, 1, 0, 0, 1, 1])', 18, "the mode wrap is newer"),
        ("y = ArgMax<select_last_index=1>(x)", 11, "its attribute 'select_last_index'"),
        ("y = QuantizeLinear(x, c)", 11, "a scale for each channel"),
        ("y = Cast<to=16>(x)", 12, "Cast 'y' .* it gives no bfloat16 in opset 12"),
        ("h = Cast<to=10>(c)  y = BatchNormalization(x, h, h, c, c)", 14, "it does not mix float and float16"),
        ("d = Cast<to=11>(x)  y = Clip(d)", 11, "onnxruntime has no Clip for double before opset 12"),
        ("y = Squeeze(x, [])", 12, "the standard squeezes none"),
        ("y = Relu(x)", 10, "none is lowered below 11"),
    ],
)
def test_what_the_opset_cannot_say_is_refused(body, opset, words):
    with pytest.raises(BadInputError, match=words):
        converted(example_model(f"{X} {body}"), opset)


def test_a_reshape_whose_sizes_are_fed_still_takes_zeros():
    before = parse("g (float[N,6] x, int64[K] sizes) => (float[] y) { y = Reshape<allowzero=1>(x, sizes) }")
    after = converted(before, 11)
    for batch, sizes in ((2, [3, -1, 2]), (0, [5, 3, 0]), (0, [0, 7]), (0, [3, 0, 2]), (1, [6])):
        assert_same(before, after, {"x": np.arange(6 * batch, dtype="f").reshape(-1, 6), "sizes": np.array(sizes)})


@pytest.mark.parametrize("opset", [11, 17])
def test_the_last_part_of_a_split_may_be_shorter(opset):
    before = parse("g (float[N] x) => (float[?] a, float[?] b, float[?] c) { a, b, c = Split<num_outputs=3>(x) }")
    after = converted(before, opset)
    for size in (3, 7, 8, 9):
        assert_same(before, after, N=size)


def test_a_sequence_where_only_a_tensor_may_be_is_named():
    before = parse("g (seq(float[2]) x) => (bool y) { y = OptionalHasElement(x) }")
    with pytest.raises(BadInputError, match=r"checker would refuse .* node name: y"):
        converted(before, 17)
    with pytest.raises(BadInputError, match="opset 17 needs its input"):
        converted(parse('g () => (bool y) { y = OptionalHasElement("") }'), 17)


def test_an_operand_of_unknown_type_is_refused_by_name():
    before = parse("g (float[2,3] x) => (float[?,?] y) { s = my.Scales(x)  y = Resize<axes=[1]>(x, , s) }")
    before.opset_import.add(domain="my", version=1)
    with pytest.raises(BadInputError, match=r"Resize 'y' .* unknown"):
        converted(before, 13)
