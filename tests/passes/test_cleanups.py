import numpy as np
import pytest

from untranspose.interface import freeze_initializers
from untranspose.ir import load, to_proto
from untranspose.passes import Context, build_pipeline

from support import assert_same, ops, parse, run


def between(body, constants="", shape="N,1,4"):
    """`body` takes `a` to `b`."""
    rank = ",".join("?" for _ in shape.split(","))
    return f"g (float[{shape}] x) => (float[{rank}] y) <{constants}> {{ a = Neg(x)  {body}  y = Abs(b) }}"


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("b = Identity(a)", ""),
        ("b = Dropout(a)", ""),
        ("b, mask = Dropout(a, ratio, no)", "float ratio = {0.5}, bool no = {0}"),
        ("b = Cast<to=1>(a)", ""),
        ("b = CastLike(a, x)", ""),
        ("wide = Cast<to=11>(a)  b = Cast<to=1>(wide)", ""),
        ("b = Reshape(a, s)", "int64[3] s = {0, 1, -1}"),
        ("s = Shape(x)  b = Reshape(a, s)", ""),
        ("b = Expand(a, s)", "int64[2] s = {1, 4}"),
        ("b = Slice(a, from, to)", "int64[1] from = {0}, int64[1] to = {9223372036854775807}"),
        ("b = Pad(a, pads)", "int64[6] pads = {0, 0, 0, 0, 0, 0}"),
        ("b = Tile(a, ones)", "int64[3] ones = {1, 1, 1}"),
        ('b = Resize<mode="linear">(a, , ones)', "float[3] ones = {1, 1, 1}"),
        ("s = Shape(x)  b = Resize(a, , , s)", ""),
        ("b = Transpose<perm=[0,1,2]>(a)", ""),
        ("b = Split<num_outputs=1>(a)", ""),
        ("b = Sum(a)", ""),
    ],
)
def test_no_ops_go(rewrite, body, constants):
    after = rewrite(between(body, constants), "remove-no-ops")
    assert (ops(after), len(after.graph.initializer)) == (["Neg", "Abs"], 0)


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("b = Dropout<seed=1>(a, ratio, yes)", "float ratio = {0.5}, bool yes = {1}"),
        ("d, mask = Dropout(a)  b = Where(mask, d, x)", ""),
        ("narrow = Cast<to=10>(a)  b = Cast<to=1>(narrow)", ""),
        ("i = Cast<to=7>(a)  d = Cast<to=11>(i)  j = Cast<to=7>(d)  b = Cast<to=1>(j)", ""),
        ("b = Slice(a, m, end, m, m)", "int64[1] m = {-1}, int64[1] end = {-99}"),
        ("b = Slice(a, from, to)", "int64[1] from = {0}, int64[1] to = {8}"),
        ("b = Pad(a, pads)", "int64[6] pads = {0, 0, 1, 0, 0, -1}"),
        ("b = Resize(a, , scales)", "float[3] scales = {1, 1, 1.2}"),
        ("b = Transpose<perm=[1,0,2]>(a)", ""),
    ],
)
def test_what_only_looks_like_a_no_op_stays(rewrite, body, constants):
    text = between(body, constants)
    assert ops(rewrite(text, "remove-no-ops")) == ops(parse(text))


def test_an_identity_stays_where_an_output_needs_its_name(rewrite):
    text = """g (float[2] x) => (float[2] same, float[2] y, float[2] twin, float[2] z) {
        same = Identity(x)  a = Neg(same)  y = Identity(a)  twin = Cast<to=1>(y)  z = Abs(twin) }"""
    after = rewrite(text, "remove-no-ops,merge-duplicates")
    assert sorted((node.op_type, *node.input, *node.output) for node in after.graph.node) == [
        ("Abs", "y", "z"),
        ("Identity", "x", "same"),
        ("Identity", "y", "twin"),
        ("Neg", "x", "y"),
    ]


@pytest.mark.parametrize(
    ("second", "left"), [("s, z", ["Identity"]), ("t, z", None), ("s, other", None), ("s, signed", None)]
)
def test_requantizing_goes_only_with_equal_parameters(rewrite, second, left):
    text = f"""g (uint8[256] x) => ({"int8" if "signed" in second else "uint8"}[256] y)
        <float s = {{0.0371}}, float t = {{0.04}}, uint8 z = {{7}}, uint8 other = {{8}}, int8 signed = {{7}}>
        {{ f = DequantizeLinear(x, s, z)  y = QuantizeLinear(f, {second}) }}"""
    after = rewrite(text, "remove-no-ops", feed={"x": np.arange(256, dtype=np.uint8)})
    assert ops(after) == (left or ["DequantizeLinear", "QuantizeLinear"])


def test_duplicates_merge_through_chains_and_equal_constants(rewrite):
    text = """g (float[2,3] x) => (float[3,2] y, float[3,2] z) <float c = {2}, float d = {2}> {
        a = Mul(x, c)  y = Transpose(a)  b = Mul(x, d)  z = Transpose(b) }"""
    after = rewrite(text, "merge-duplicates")
    assert (ops(after), len(after.graph.initializer)) == (["Mul", "Transpose", "Identity"], 1)


@pytest.mark.parametrize(
    "body",
    [
        "a = RandomUniformLike(x)  b = RandomUniformLike(x)",
        "a = my.Op(x)  b = my.Op(x)",
        "q = QuantizeLinear(x, one)  a = DequantizeLinear(q, one)  b = DequantizeLinear(q, one)",
        "a = Div(x, zero)  b = Div(x, minus_zero)",
        "a = Softmax<axis=0>(x)  b = Softmax<axis=1>(x)",
        "a = Sub(x, one)  b = Sub(one, x)",
    ],
)
def test_nodes_that_may_differ_stay_apart(rewrite, body):
    text = f"""<ir_version: 9, opset_import: ["": 18, "my": 1]> g (float[2,2] x) => (float[2,2] y)
        <float one = {{1}}, float zero = {{0.0}}, float minus_zero = {{-0.0}}> {{ {body}  y = Sub(a, b) }}"""
    assert ops(rewrite(text, "merge-duplicates", runs=False)) == ops(parse(text))


def test_clean_ups_reach_into_subgraphs(rewrite):
    text = """g (float[2] x, bool c) => (float[2] y) <float[2] w = {1, 2}, float[2] unread = {3, 4}> {
        captured_in_vain = Exp(x)
        y, spare = If(c) <
            then_branch = t () => (float[2] p, float[2] q) {
                v = Neg(w)  i = Identity(x)  a = Mul(i, v)  b = Mul(i, v)  p = Add(a, b)  q = Abs(captured_in_vain) },
            else_branch = e () => (float[2] r, float[2] s) { r = Identity(x)  s = Mul(x, unread) }> }"""
    after = rewrite(text, "remove-dead,remove-no-ops,merge-duplicates,fold-constants")
    assert (ops(after), len(after.graph.initializer)) == (["If", "Mul", "Add", "Identity"], 0)


OVERRIDABLE = """g (float[3,2] x, float[2,3] w, float[1] unread) => (float[3,2] y)
    <float[2,3] w = {1, 2, 3, 4, 5, 6}, float[1] unread = {0}> { t = Transpose(w)  y = Add(x, t) }"""


def test_overridable_weights_stay_and_the_summary_says_so():
    model, context = load(parse(OVERRIDABLE)), Context()
    build_pipeline("remove-dead,merge-duplicates,fold-constants").run(model, context)
    assert to_proto(model) == parse(OVERRIDABLE)
    assert context.notes == [
        "2 weights are also inputs and stay overridable; --freeze-initializers makes constants of such weights."
    ]


def test_frozen_weights_fold():
    model, context = load(parse(OVERRIDABLE)), Context()
    assert freeze_initializers(model) == 2
    build_pipeline("remove-dead,fold-constants").run(model, context)
    after = to_proto(model)
    assert (ops(after), [value.name for value in after.graph.input], context.notes) == (["Add"], ["x"], [])
    assert_same(parse(OVERRIDABLE), after, {"x": np.ones((3, 2), "f")})


def test_below_ir_version_4_weights_fold_and_the_new_ones_are_listed_as_inputs(rewrite):
    feed = {"x": np.zeros((3, 2), "f")}
    after = rewrite(OVERRIDABLE, "remove-dead,fold-constants", feed=feed, opset=8, ir_version=3)
    assert (ops(after), [value.name for value in after.graph.input]) == (["Add"], ["x", "t"])
    assert run(after, feed)[0].tolist() == [[1, 4], [2, 5], [3, 6]]


@pytest.mark.parametrize(
    ("use", "stays"),
    [("b = Div(a, e)", False), ("b = Sub(e, a)", False), ("b = Div(e, n)", True), ("b = Mul(e, e)", True)],
)
def test_an_expand_goes_where_its_reader_broadcasts_as_much(rewrite, use, stays):
    text = between(f"n = ReduceL2(a, last)  s = Shape(a)  e = Expand(n, s)  {use}", "int64[1] last = {-1}")
    assert ("Expand" in ops(rewrite(text, "broadcast-in-place"))) == stays


@pytest.mark.parametrize(("kind", "copies"), [("int8", 2), ("uint8", 1)])
def test_int8_quantizers_keep_one_reader_each(rewrite, kind, copies):
    branches = (f"r{n} = Relu(a)  q{n} = QuantizeLinear(r{n}, s, z)  d{n} = DequantizeLinear(q{n}, s, z)" for n in "12")
    text = between(f"{' '.join(branches)}  b = Add(d1, d2)", f"float s = {{0.1}}, {kind} z = {{3}}")
    after = ops(rewrite(text, "merge-duplicates"))
    assert after.count("Relu") == after.count("QuantizeLinear") == copies
