from dataclasses import replace

import pytest
from onnx import TensorProto

from untranspose.choose.cost import Cost, Work, work
from untranspose.ir import load
from untranspose.rewrite.examples import example_model
from untranspose.rewrite.work import total_work
from untranspose.shapes import infer_shapes
from untranspose.targets import PORTABLE

from versions import skip_if_too_new


def work_in(text):
    skip_if_too_new(example_model(text))
    model = load(example_model(text))
    infer_shapes(model)
    return total_work(model, {"N": 2})


@pytest.mark.parametrize(
    ("text", "multiply_adds"),
    [
        ("float[N,4,7,9] x, weight[6,2,3,3] w: y = Conv<group=2>(x, w)", 2 * 6 * 5 * 7 * 2 * 9),
        ("float[N,4,7,9] x, weight[4,6,2,2] w: y = ConvTranspose<strides=[2,2]>(x, w)", 2 * 4 * 7 * 9 * 6 * 4),
        ("float[N,3,5] x, weight[5,7] w: y = MatMul(x, w)", 2 * 3 * 5 * 7),
        ("float[5,3] x, weight[5,7] w: y = Gemm<transA=1>(x, w)", 3 * 5 * 7),
        ('float[N,3,5] a, float[N,5,7] b: y = Einsum<equation="...ij,...jk->...ik">(a, b)', 2 * 3 * 5 * 7),
        ("float[3,N,5] x, weight[1,28,5] w, weight[1,28,7] r: y = LSTM<hidden_size=7>(x, w, r)", 3 * 2 * 28 * 12),
        ("opset 23; float[N,3,5,8] q, float[N,3,7,8] k: y = Attention(q, k, k)", 2 * (2 * 3 * 5 * 7 * 8)),
        ("float[N,3] x: y = Relu(x)", 0),
    ],
)
def test_multiply_adds(text, multiply_adds):
    assert work_in(text).multiply_adds == multiply_adds


def test_bytes_are_those_read_and_written():
    assert work_in("float[N,3] x, weight[3] b: y = Add(x, b)") == Work(0, 24 + 12 + 24, 1, 50_120)
    assert work_in("int64[N] i, weight[100,3] t: y = Gather(t, i)") == Work(0, 24 + 24, 1, 50_096)
    assert work_in("float[N,3] x: y = Reshape(x, [-1])") == Work(0, 0, 1, 50_000)


def test_what_follows_from_constants_is_free():
    folded = work_in("float[N,3] x, weight[3,3] w: a = MatMul(w, w)  b = Neg(a)  y = MatMul(x, b)")
    assert folded == work_in("float[N,3] x, weight[3,3] w: y = MatMul(x, w)")


def test_the_estimate_reads_the_target_and_the_type():
    model = load(example_model("float[N,4] x, weight[4,8] w: y = MatMul(x, w)"))
    infer_shapes(model)
    *_, node = model.graph
    target = replace(PORTABLE, work={"byte": 3, "node": 1000}, multiply_add={"int8": 0.25})
    assert work(node, {"N": 2}, target).time == 64 + 3 * 4 * (8 + 32 + 16) + 1000
    assert work(node, {"N": 2}, target, TensorProto.INT8).time == 16 + 3 * (8 + 32 + 16) + 1000


def test_errors_add_as_squares():
    assert Cost(1, 2, 3) + Cost(10, 20, 4) == Cost(11, 22, 5)
