import numpy as np
import pytest
from onnx import helper, numpy_helper

from untranspose.ir import Tensor, load
from untranspose.ops.runtimes import EVALUATED_BY_ONNX
from untranspose.ops.traits import VIEWS
from untranspose.passes import Context, build_pipeline
from untranspose.passes.canonicalize.evaluate import _BY_NUMPY

from support import assert_same, ops, parse, run

CONSTANTS = """
    float[2,3] f = {-2.5, -0.5, 0.5, 1.5, 2.5, 7}, float[3] p = {0.25, 2, 3}, float[3,2] m = {1, 2, 3, 4, 5, 6},
    float[1,4,1,2] deep = {1, 2, 3, 4, 5, 6, 7, 8}, float[1,1,2,2] wide = {1, 2, 3, 4}, float[1,3] row = {7, 8, 9},
    int64[4] i = {-7, 7, -7, 6}, int64[4] j = {2, -2, -2, 3}, int64[2] s = {2, 3}, int64[2] parts = {1, 2},
    int64[4] pads = {0, 1, 2, 0}, int64[1,3] picks = {1, 0, -1}, int64[1,1] place = {1},
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}, int64[1] far = {-99}, int64 axis = {1},
    float[1,1,3,4] image = {3, -1, 4, 1, -5, 9, 2, 6, -5, 3, 5, 8}, int64[4] sizes = {1, 1, 7, 1},
    float[4] scales = {1, 1, 1.7, 0.6},
    bool[3] b = {1, 0, 1}, bool[3] c = {1, 1, 0}, float lo = {0.1}, float hi = {2.2}, float big = {3e30}
"""
EXPRESSIONS = [
    *(f"{op}(f)" for op in ("Abs", "Ceil", "Cos", "Erf", "Exp", "EyeLike", "Floor", "IsNaN", "Neg", "Relu", "Round")),
    *(f"{op}(f)" for op in ("Sigmoid", "Sign", "Sin", "Softmax", "Tanh", "Trilu", "ArgMax", "ArgMin")),
    *(f"{op}(f)" for op in ("Identity", "Transpose", "Flatten<axis=0>", "Cast<to=6>", "Cast<to=9>", "Cast<to=10>")),
    *(f"{op}(p)" for op in ("Log", "Reciprocal", "Sqrt")),
    *(f"{op}(f, p)" for op in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean", "Mod<fmod=1>")),
    *(f"{op}(i, j)" for op in ("Div", "Mod", "Mod<fmod=1>", "Equal", "Less", "Greater", "Concat<axis=-1>")),
    *(f"{op}(i, j)" for op in ("LessOrEqual", "GreaterOrEqual")),
    *(f"{op}(b, c)" for op in ("And", "Or", "Xor")),
    *(f"Reduce{op}(f, one)" for op in ("Max", "Min", "Sum", "Prod", "Mean", "L2")),
    *(f"{op}(f, m)" for op in ("MatMul", "Gemm<alpha=2.0>", 'Einsum<equation="ij,jk->ki">')),
    *(f"{op}(f, picks)" for op in ("Gather<axis=1>", "GatherElements")),
    *("ReduceMean<keepdims=0>(i)", "ReduceSum<noop_with_empty_axes=1>(f)", "Pow(p, f)", "Pow(s, parts)", "Not(b)"),
    *("CastLike(f, i)", "Clip(f, lo, hi)", "Clip(f, , hi)", "CumSum<reverse=1>(f, axis)", "NonZero(b)"),
    *("ConstantOfShape(s)", "ConstantOfShape<value=int32[1]{7}>(s)", "Expand(p, s)", "Tile(f, parts)"),
    *("DepthToSpace<blocksize=2>(deep)", "SpaceToDepth<blocksize=2>(wide)", "GatherND(f, place)"),
    *("Pad(f, pads, lo)", "Range(lo, hi, lo)", "Reshape(f, last)", "Squeeze(deep)", "Unsqueeze(f, one)"),
    *("ScatterND(f, place, row)", "ScatterElements(f, picks, row)", "Where(b, f, p)", "Split<axis=1>(f, parts)"),
    *("Slice(f, last, far, one, last)", "Slice(f, zero, last)", "Split<axis=1, num_outputs=2>(f)"),
    'Resize<mode="linear">(wide, , , sizes)',
]


def computing(body, outputs="y"):
    model = parse(f"g () => () <{CONSTANTS}> {{ {body} }}")
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs.split(", ")))
    return model


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("f")


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_operators_fold_to_what_onnxruntime_computes(rewrite, expression):
    outputs = "y, z" if expression.startswith("Split") else "y"
    before = computing(f"{outputs} = {expression}", outputs)
    after = rewrite(before, "fold-constants", runs=False)
    assert set(ops(after)) == {"Constant"}
    for expected, node in zip(run(before, {}), after.graph.node, strict=True):
        actual = numpy_helper.to_array(node.attribute[0].t)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=0 if expression.startswith("Range") else 2e-6)


def test_every_operator_that_folds_is_tested():
    tested = {computing(f"y = {expression}").graph.node[0].op_type for expression in EXPRESSIONS}
    assert tested == {*_BY_NUMPY, *EVALUATED_BY_ONNX, *VIEWS}


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("y = RandomUniformLike(f)", ["RandomUniformLike"]),
        ("y = Div(i, zero)", ["Div"]),
        ("y = Cast<to=7>(big)", ["Cast"]),
        ("y = Gather(p, far)", ["Gather"]),
        ("n = Neg(f)  y = Gather(n, far)", ["Gather"]),
        ("q = QuantizeLinear(f, lo)  y = DequantizeLinear(q, lo)", ["QuantizeLinear", "DequantizeLinear"]),
        ("l = Log(p)  d = Div(l, lo)  y = Floor(d)", ["Log", "Div", "Floor"]),
    ],
)
def test_what_is_not_certain_is_left_to_the_runtime(rewrite, body, left):
    assert ops(rewrite(computing(body), "fold-constants", runs=False)) == left


@pytest.mark.parametrize("expression", ["Max(z, n)", "Min(n, z)", "Clip(n, lo)", "ReduceMax(c)", "ReduceMin(c)"])
def test_a_choice_between_the_two_zeros_is_left_to_the_runtime(rewrite, expression):
    text = f"g () => (float[?] y) {{ e = {expression}  y = Reciprocal(e) }}"
    zeros = {"z": [0.0] * 9, "n": [-0.0] * 9, "lo": 0.0, "c": [0.0, -0.0]}
    before = with_weights(text, **{name: np.array(data, "f") for name, data in zeros.items()})
    assert ops(rewrite(before, "fold-constants")) == ops(before)


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_narrow_weights_stay_narrow(rewrite, dtype):
    text = "g (float[3,2] x) => (float[3,2] y) { t = Transpose(w)  c = Cast<to=1>(t)  y = Add(x, c) }"
    after = rewrite(with_weights(text, w=np.arange(6, dtype=dtype).reshape(2, 3)), "fold-constants")
    assert ops(after) == ["Cast", "Add"]
    assert [numpy_helper.to_array(weight).dtype for weight in after.graph.initializer] == [dtype]


@pytest.mark.parametrize("op", ["ConstantOfShape(s)", "Expand(c, s)", "Tile(c, s)"])
def test_a_huge_result_is_never_allocated(rewrite, op):
    text = f"""g () => (float y) <int64[2] s = {{10000000, 10000000}}, float[1,1] c = {{1}}>
        {{ huge = {op}  y = ReduceSum<keepdims=0>(huge) }}"""
    assert ops(rewrite(text, "fold-constants", runs=False)) == ops(parse(text))


def test_a_mask_folds_through_a_large_value_to_a_small_one(rewrite):
    text = """g (float[300,300] x) => (float[300,300] y) <int64[2] s = {300, 300}, int64[1] axes = {1}> {
        ones = ConstantOfShape<value=float[1]{1}>(s)  lower = Trilu<upper=0>(ones)  counts = ReduceSum(lower, axes)
        row = Transpose(counts)  mask = Sub(counts, row)  y = Add(x, mask) }"""
    after = rewrite(text, "fold-constants")
    assert ops(after) == ["Sub", "Add"]
    assert after.ByteSize() < 3000


def test_a_tied_weight_is_not_stored_twice(rewrite):
    text = """g (int64[4] x) => (float[4,256] y) { e = Gather(w, x)  t = Transpose(w)  y = MatMul(e, t) }"""
    assert "Transpose" in ops(rewrite(with_weights(text, w=normal(256, 128)), "fold-constants"))


def test_a_tied_weight_that_is_a_small_part_of_the_file_is_copied(rewrite):
    text = """g (float[4,64] x) => (float[4,4096] y) {
        a = MatMul(x, w)  t = Transpose(w)  b = MatMul(a, t)  y = MatMul(b, large) }"""
    assert (
        ops(rewrite(with_weights(text, w=normal(64, 32), large=normal(64, 4096)), "fold-constants")) == ["MatMul"] * 3
    )


def test_many_small_results_do_not_add_up_to_a_large_file(rewrite):
    body = " ".join(f"c{n} = ConstantOfShape<value=float[1]{{{n}}}>(s)  x{n + 1} = Add(x{n}, c{n})" for n in range(50))
    before = parse(f"g (float[900] x0) => (float[900] x50) <int64[1] s = {{900}}> {{ {body} }}")
    assert rewrite(before, "fold-constants").ByteSize() <= 1.1 * before.ByteSize()


def test_slices_that_share_a_weight_fold_together(rewrite):
    text = """g (float[128,256] x) => (float[128,256] y) <int64[1] a = {0}, int64[1] b = {128}, int64[1] c = {256}> {
        top = Slice(w, a, b)  bottom = Slice(w, b, c)  scaled = Mul(x, top)  y = Add(scaled, bottom) }"""
    before = with_weights(text, w=normal(256, 256))
    after = rewrite(before, "fold-constants")
    assert ops(after) == ["Mul", "Add"]
    assert after.ByteSize() <= before.ByteSize()


def test_views_of_a_large_weight_fold_without_reading_it():
    text = "g () => (float[?] y) <int64[1] s = {-1}> { t = Transpose(w)  r = Reshape(t, s)  y = RandomNormalLike(r) }"
    data, reads = normal(200, 300), []
    model = load(with_weights(text, w=data))
    weight = next(value for value in model.graph.initializers if value.name == "w")
    weight.tensor = model.graph.initializers[weight] = Tensor(1, data.shape, lambda: reads.append(1) or data)
    build_pipeline("fold-constants").run(model, Context())
    [folded] = model.graph.initializers.values()
    assert not reads
    np.testing.assert_array_equal(folded.numpy(), data.T.ravel())


def test_a_long_chain_of_views_needs_no_deep_stack(rewrite):
    body = " ".join(f"w{n + 1} = Transpose(w{n})" for n in range(1201))
    text = f"g (float[129,128] x) => (float[129,128] y) {{ {body}  y = Add(x, w1201) }}"
    assert ops(rewrite(with_weights(text, w0=normal(128, 129)), "fold-constants")) == ["Add"]


def test_constant_nodes_become_initializers_under_their_own_names(rewrite):
    text = "g (float[2] x) => (float[2] y) { c = Constant<value_floats=[1.0, 2.0]>()  y = Add(x, c) }"
    after = rewrite(text, "fold-constants")
    assert (ops(after), [weight.name for weight in after.graph.initializer]) == (["Add"], ["c"])


@pytest.mark.parametrize(("flag", "left"), [(1, ["Add", "Neg", "If", "Mul", "Abs"]), (0, ["Mul", "Abs"])])
def test_an_if_with_a_known_condition_is_inlined_and_names_stay_unique(rewrite, flag, left):
    text = f"""g (float[2] x, bool open) => (float[2] z) <bool known = {{{flag}}}, float[2] w = {{1, 2}}> {{
        y = If(known) <
            then_branch = t () => (float[2] out) <float[2] own = {{3, 4}}> {{
                [twin] both = Add(w, own)  [sum] v = Add(x, both)
                out = If(open) <then_branch = p () => (float[2] r) {{ r = Neg(v) }},
                                else_branch = q () => (float[2] r) {{ r = Identity(own) }}> }},
            else_branch = e () => (float[2] out) {{ out = Identity(x) }}>
        z = If(known) <
            then_branch = t () => (float[2] out) {{ [sum] v = Mul(y, w)  out = Abs(v) }},
            else_branch = e () => (float[2] out) {{ [sum] v = Mul(y, y)  out = Abs(v) }}> }}"""
    after = ops(rewrite(text, "fold-constants,remove-no-ops"))
    assert sorted(op for op in after if op != "Constant") == sorted(left)


@pytest.mark.parametrize("target", ["scales", ", sizes"])
@pytest.mark.parametrize("placing", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_resized_constant_is_folded(rewrite, mode, placing, target):
    before = computing(f'y = Resize<mode="{mode}", coordinate_transformation_mode="{placing}">(image, , {target})')
    after = rewrite(before, "fold-constants", runs=False)
    assert ops(after) == ["Constant"]
    assert_same(before, after)
