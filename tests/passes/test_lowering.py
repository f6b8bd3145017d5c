"""The lower phase: ranks, operators that a target lacks, and shapes that suit an accelerator."""

import onnx
import pytest

import untranspose
from untranspose.rewrite.examples import example_model

from support import assert_same, ops
from versions import skip_if_too_new


def lowered(text, **options):
    before = example_model(text)
    skip_if_too_new(before)
    result = untranspose.optimize(before, verify=False, **options)
    assert_same(before, result.model)
    return result.model, result.report.notes


@pytest.mark.parametrize(
    ("text", "fused"),
    [
        ("opset 18; float[2,3] x: y = Mish(x)", "Mish"),
        ("opset 24; float[2,3] x: s = Sigmoid(x)  y = Mul(x, s)", "Swish"),
        ("float[2,3,4] x, weight[3,4] w: y = LayerNormalization<axis=1>(x, w)", "LayerNormalization"),
        (
            """opset 23; float[1,2,5,4] q, float[1,2,5,4] k, float[1,2,5,4] v: t = Transpose<perm=[0,1,3,2]>(k)
            s = MatMul(q, t)  a = Mul(s, 0.5)  p = Softmax(a)  y = MatMul(p, v)""",
            "Attention",
        ),
    ],
)
def test_npu_gets_the_parts_of_what_its_compiler_refuses_or_runs_slower(text, fused):
    assert fused not in ops(lowered(text, target="npu")[0])


def test_npu_keeps_the_weights_of_a_gemm_as_its_second_operand():
    text = "float[6,4] x, weight[4,5] w, weight[5] b: g = Gemm(x, w, b)  y = Transpose<perm=[1,0]>(g)"
    assert "Transpose" not in ops(lowered(text)[0])
    assert [node.input[0] for node in lowered(text, target="npu")[0].graph.node if node.op_type == "Gemm"] == ["x"]


def shapes(model, op=None):
    """Of all that the nodes of an operator read and write, by default of all but Reshapes."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    known = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in values}
    nodes = [node for node in graph.node if node.op_type == op or (op is None and node.op_type != "Reshape")]
    return [known[name] for node in nodes for name in (*node.input, *node.output) if name in known]


@pytest.mark.parametrize("limit", [3, 4])
@pytest.mark.parametrize(
    "body",
    [
        "a = Abs(x)  y = Sqrt(a)",
        "y = Max(x, w)",
        "y = ReduceMax(x, [2, 3])",
        "y = Slice(x, [1], [3], [2])",
        "y = Gather<axis=3>(x, [2, 0])",
        "a = Exp(x)  y = Concat<axis=1>(x, a)",
        "y = MatMul(x, m)",
        "y = Softmax<axis=2>(x)",
    ],
)
def test_every_operator_comes_down_to_the_rank(body, limit):
    after, notes = lowered(f"float[2,3,4,5,6,7] x, weight[6,7] w, weight[7,3] m: {body}", max_rank=limit)
    assert max(map(len, shapes(after))) <= limit
    assert all(note.startswith("Reshape") for note in notes)  # the input and the output keep their rank


def test_an_operator_that_needs_its_rank_is_named_with_the_reason():
    _, notes = lowered("float[2,3,4,5,6] x, weight[2,1,4,1,6] w: y = Max(x, w)", max_rank=4)
    assert notes == ("Max `y` has rank 5 and could not be lowered to 4: it has too few axes that it treats alike.",)


def test_the_default_target_writes_no_transpose_of_rank_6_where_a_lower_one_does():
    text = """float[1,8,12,5] x: a = Reshape(x, [1, 2, 4, 3, 4, 5])  b = Transpose<perm=[0,1,3,2,4,5]>(a)
    y = Reshape(b, [6, 16, 5])"""
    assert max(map(len, shapes(lowered(text)[0], "Transpose"))) <= 4


def test_what_cannot_be_spelled_is_named_in_the_summary_and_in_explain():
    text = """float[3,3] x: a = Einsum<equation="ii->i">(x)  b = Asinh(a)  y = Cast<to=11>(b)"""
    _, notes = lowered(text, target="npu")
    assert notes == (
        "the target lacks Einsum, and `a` stays: it takes a diagonal.",
        "the target lacks Asinh, and `b` stays: no rule spells it out.",
        "the target lacks double, which Cast `y` has; no other type gives its results.",
    )
    assert untranspose.explain(example_model(text), target="npu").report.notes == notes


def test_the_flag_that_pins_shapes_is_named():
    text = "float[N,3] x: y = Relu(x)"
    (note,) = lowered(text, target="npu")[1]
    assert "--input-shape x:1,3" in note
    assert not untranspose.optimize(example_model(text), verify=False, target="npu", input_shape="x:1,3").report.notes
    assert not lowered(text)[1]


def test_tokens_become_an_image_once_for_a_whole_block():
    text = """float[2,96,8] x, weight[8] s, weight[8,40] w, weight[40] b, weight[40,8] u:
    n = LayerNormalization(x, s, s)  p = MatMul(n, w)  q = Add(p, b)  r = Relu(q)  t = MatMul(r, u)  y = Add(t, x)"""
    after, _ = lowered(text, target="npu")
    assert ops(after).count("Reshape") == 2
    assert [1, 8, 24, 40] in shapes(after, "MatMul")
    assert "Reshape" not in ops(lowered(text)[0])
    assert "Reshape" not in ops(lowered(text, target="npu", max_rank=3)[0])


def test_a_channel_shuffle_stays_channels_last():
    text = """float[1,6,5,7] x, weight[6,6,3,3] w, weight[6,1,1,3] u: a = Conv(x, w)  t = Tanh(a)  s = Add(t, a)
    b = Reshape(s, [1, 2, 3, 3, 5])  c = Transpose<perm=[0,2,1,3,4]>(b)  d = Reshape(c, [1, 6, 3, 5])
    y = Conv<group=6>(d, u)"""
    after, notes = lowered(text, target="npu", passes="move-channels-last,limit-rank")
    assert [1, 3, 5, 3, 2] in shapes(after, "Transpose")
    assert not notes


@pytest.mark.parametrize(("opset", "expected"), [(13, "Conv Add Clip Mul Mul Conv"), (14, "Conv HardSwish Conv")])
def test_a_hard_swish_keeps_its_sixth_out_of_the_next_conv(opset, expected):
    text = f"""opset {opset}; float[1,4,5,6] x, weight[4,4,3,3] w, weight[2,4,1,1] u: a = Conv(x, w)  b = Add(a, 3.0)
    c = Clip(b, 0.0, 6.0)  d = Mul(a, c)  e = Div(d, 6.0)  y = Conv(e, u)"""
    assert ops(lowered(text, target="npu")[0]) == expected.split()
