"""Gains that users ask for, each beside the case in which it would be wrong."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from untranspose.rewrite.examples import example_model

from support import assert_same, operators_in_onnxruntime, ops, parse, run
from versions import needs_newest, skip_if_too_new


@pytest.fixture
def optimized(workdir, cli):
    def optimized(model, *flags, verify=False):
        skip_if_too_new(model)
        onnx.save(model, "in.onnx")
        ended = cli("optimize", "in.onnx", "out.onnx", "--no-time" if verify else "--no-verify", *flags)
        assert ended.code == 0, ended.err
        optimized.summary = ended.out
        return onnx.load("out.onnx")

    return optimized


def in_int8(zero):
    return f"z = Constant<value=int8{{{zero}}}>()  y = QuantizeLinear(r, 0.25, z)"


STATE = (
    "float[T,N,3] x, weight[1,8,3] w, weight[1,8,2] r: s = Shape<start=1, end=2>(x)  t = Concat<axis=0>([1], s, [2])"
)
HALVES = "float16[N,2] x, float[N,2] z: a = Cast<to=1>(x)"
EVEN = "float[6,2] x, float[3,2] u: i = Reshape({}, [3, 1])  y = ScatterND(x, i, u)"


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"{STATE}  h = ConstantOfShape(t)  y = LSTM<hidden_size=2>(x, w, r, , , h, h)", "LSTM"),
        (f"{STATE}  h = ConstantOfShape(t)  o, y = LSTM<hidden_size=2>(x, w, r, , , h)", "LSTM"),
        (
            f"{STATE}  h = Expand(0.5, t)  y = LSTM<hidden_size=2>(x, w, r, , , h)",
            "Shape Concat Expand LSTM",
        ),
        (f"{HALVES}  c = Concat<axis=1>(a, a)  y = Cast<to=10>(c)", "Concat"),
        (f"{HALVES}  c = Concat<axis=1>(a, z)  y = Cast<to=10>(c)", "Cast Concat Cast"),
        (f"float[N,4] x: r = Relu(x)  {in_int8(-128)}", "QuantizeLinear"),
        (f"float[N,4] x: r = Relu(x)  {in_int8(-127)}", "Relu QuantizeLinear"),
        (f"float[N,4] x: r = Clip(x, 0.0, 1.0)  {in_int8(-128)}", "Clip QuantizeLinear"),
        ("int64[3] x, int64[3] z: k = Mul(z, 0)  y = Add(k, x)", "Identity"),
        ("float[3] x, float[3] z: k = Mul(z, 0.0)  y = Add(k, x)", "Mul Add"),
        (EVEN.format([1, 3, 5]), "Reshape Reshape Slice Concat Reshape"),
        (EVEN.format([0, 2, 5]), "ScatterND"),
        (EVEN.format([2, 4, 6]).replace("[6,2]", "[9,2]"), "ScatterND"),
        ("float[2,3,4] x: s = ReduceMax(x, [2])  y = ReduceMax(s, [1])", "ReduceMax"),
        ("float[2,3,4] x: s = ReduceMax(x, [2])  y = ReduceSum(s, [1])", "ReduceMax ReduceSum"),
        ("float[2] x: o = Optional(x)  e = OptionalGetElement(o)  y = Sin(e)", "Sin"),
    ],
)
def test_what_is_left(optimized, text, left):
    after = optimized(before := example_model(text))
    assert sorted(ops(after)) == sorted(left.split())
    assert_same(before, after)


@pytest.mark.parametrize(
    ("text", "target", "left"),
    [
        ("float[8400,4] x, weight[4] g, weight[4] b: a = Mul(x, g)  y = Add(a, b)", "ort-cpu", "BatchNormalization"),
        ("float[1,2,8,8] x: y = Mish(x)", "npu", "Softplus Tanh Mul"),
    ],
)
def test_what_a_target_leaves(optimized, text, target, left):
    assert ops(optimized(example_model(text), "--target", target)) == left.split()


NORMALIZED = """float[N,8,3] x, weight[8,8,1] w, positive[8] g, weight[8] b, weight[8] m, positive[8] v:
    c = Conv(x, w)  y = BatchNormalization(c, g, b, m, v)"""


def test_weights_that_ir_version_3_lists_as_inputs_are_folded(optimized):
    before = onnx.shape_inference.infer_shapes(example_model(f"opset 8; {NORMALIZED}"))
    before.ir_version = 3
    before.graph.input.extend(helper.make_tensor_value_info(w.name, 1, w.dims) for w in before.graph.initializer)
    after = optimized(before)
    onnx.checker.check_model(after)
    assert (ops(after), after.ir_version, len(after.graph.initializer)) == (["Conv"], 3, 2)
    assert_same(before, after, {"x": np.random.default_rng(0).random((2, 8, 3), np.float32)})


@pytest.mark.parametrize(("name", "factor", "left"), [("g", 1, 1), ("g", 1e-5, 2), ("g", 1e3, 2), ("m", 100, 2)])
def test_a_float16_scale_is_folded_unless_digits_would_be_lost(optimized, name, factor, left):
    before = example_model(NORMALIZED.replace("float", "float16"))
    for tensor in before.graph.initializer:
        array = numpy_helper.to_array(tensor) * (factor if tensor.name == name else 1)
        tensor.CopyFrom(numpy_helper.from_array(array.astype(np.float16), tensor.name))
    after, feed = optimized(before), {"x": np.random.default_rng(0).random((2, 8, 3)).astype(np.float16)}
    assert len(ops(after)) == left
    np.testing.assert_allclose(run(after, feed), run(before, feed), rtol=2e-3, atol=4e-3)


@needs_newest
def test_transposed_int4_weights_reach_the_4_bit_kernel(optimized, workdir):
    before = parse(
        """g (float[N,64] x) => (float[N,6] y) {
            d = DequantizeLinear<axis=1, block_size=32>(w, s, z)  t = Transpose(d)  y = MatMul(x, t) }""",
        opset=21,
        ir_version=10,
    )
    rng = np.random.default_rng(0)
    for name, shape in {"w": (6, 64), "z": (6, 2)}.items():
        before.graph.initializer.append(helper.make_tensor(name, TensorProto.INT4, shape, rng.integers(-8, 8, shape)))
    before.graph.initializer.append(numpy_helper.from_array(rng.random((6, 2), np.float32), "s"))
    after = optimized(before, verify=True)
    assert "rounds its input to int8" in optimized.summary
    assert operators_in_onnxruntime(after, workdir) == ["MatMulNBits"]
    assert_same(before, after)


def loop(count, start="x", going_on="Identity(c)", results="y", step="Tanh(a)"):
    """It carries `s`, and `z`, which `s` reads only if `step` says so. Each round adds a row to `rows`."""
    outputs = {"y": "float[2] y", "last": "float[2] last", "rows": "float[?,2] rows"}
    return parse(f"""g (float[2] x, int64 n) => ({", ".join(map(outputs.get, results.split()))})
    <int64 zero = {{0}}, int64 one = {{1}}, int64 three = {{3}}, bool yes = {{1}}, float[2] k = {{0.5, -2}}> {{
        y, last, rows = Loop({count}, yes, {start}, {start}) <body = b (int64 i, bool c, float[2] s, float[2] z)
            => (bool c2, float[2] s2, float[2] z2, float[2] row) {{
            f = Cast<to=1>(i)  a = Add(s, f)  s2 = {step}  z2 = Mul(z, k)  row = Exp(z2)
            next = Add(i, one)  peak = ReduceMax<keepdims=0>(z2)  c2 = {going_on}
        }}>
    }}""")


NPU = "--target", "npu"


@pytest.mark.parametrize(
    ("before", "flags", "kept", "gone"),
    [
        (lambda: loop("n"), (), "Loop Tanh", "Mul Exp"),
        (lambda: loop("n", results="rows"), (), "Loop Mul Exp", "Tanh"),
        (lambda: loop("n", step="Max(a, z)"), (), "Loop Mul", "Exp"),
        (lambda: loop("three", going_on="Less(f, peak)"), NPU, "Loop Mul", "Exp"),
        (lambda: loop("zero", results="y rows"), NPU, "Loop", ""),
        (lambda: loop("one", results="y last"), (), "Tanh Mul", "Loop"),
        (lambda: loop("three"), (), "Loop", ""),
        (lambda: loop("three", start="k", results="y rows"), (), "", "Loop Add Tanh Mul Exp"),
        (lambda: loop("three", results="y last rows"), NPU, "Tanh Exp", "Loop"),
        (lambda: loop("three", going_on="Less(next, three)"), NPU, "Tanh", "Loop Less"),
        (lambda: loop("three", going_on="Less(i, one)"), NPU, "Loop", ""),
    ],
)
def test_loops(optimized, before, flags, kept, gone):
    after = optimized(model := before(), *flags)
    onnx.checker.check_model(after, full_check=True)
    assert set(kept.split()) <= set(ops(after)) and set(gone.split()).isdisjoint(ops(after))
    assert ("the target lacks Loop, and `" in optimized.summary) == (flags == NPU and "Loop" in kept)
    for rounds in (1, 4):
        assert_same(model, after, {"x": np.array([-0.3, 0.7], np.float32), "n": np.array(rounds)})


def test_both_branches_share_one_weight_and_the_if_is_named(optimized):
    before = parse("""g (float[2,40] x, bool c) => (float[2,40] y) { y = If(c) <
        then_branch = a () => (float[2,40] p) { t = Transpose(w)  p = MatMul(x, t) },
        else_branch = b () => (float[2,40] q) { t = Transpose(w)  r = Relu(x)  q = MatMul(r, t) }> }""")
    weight = numpy_helper.from_array(np.random.default_rng(0).random((40, 40), np.float32), "w")
    for branch in before.graph.node[0].attribute:
        branch.g.initializer.append(weight)
    after = optimized(before, *NPU)
    assert after.ByteSize() < 0.6 * before.ByteSize()
    assert "the target lacks If, and `y` stays: its condition is only known at run time" in optimized.summary
    assert_same(before, after)
