"""`--opset`: each operator that changed, against onnxruntime on the unconverted model."""

import numpy as np
import onnx
import pytest
from onnx import helper

import untranspose
from untranspose import BadInputError, ir
from untranspose.passes import Context
from untranspose.passes.lower.opsets import change_opset

from support import assert_same, ops, parse, run
from versions import IS_NEWEST, needs_newest


def graph(body, result="float[?,?,?,?]", x="float[N,4,5,6]"):
    return f"g ({x} x) => ({result} y) {{ {body} }}"


def floats(name, *numbers):
    return f"{name} = Constant<value = float[{len(numbers)}] {{{','.join(map(str, numbers))}}}>()"


def raised(model, opset):
    edited = ir.load(model)
    change_opset(edited, Context(), opset)
    proto = ir.to_proto(edited)
    onnx.checker.check_model(proto, full_check=True)
    assert proto.opset_import[0].version == opset
    return proto


STATISTICS = " ".join(floats(name, 1.0, 2.0, 3.0, 0.5) for name in "sbmv")
NEAREST_TF = 'coordinate_transformation_mode = "tf_half_pixel_for_nn"'
FLOOR_TF = f'{NEAREST_TF}, nearest_mode = "floor"'
EMPTY = "e = Constant<value = float[0] {}>()"
CONVERTED = [
    *((11, graph(f"y = {op}{axis}(x)")) for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in ("", "<axis=-2>")),
    (11, graph("y = Softmax<axis=3>(x)")),
    (11, graph("y = Softmax(x)", x="float[N,4,1,1]")),
    (7, graph("y = Upsample<scales=[1.0,1.0,1.7,3.0]>(x)")),
    (9, graph(floats("s", 1.0, 1.0, 2.5, 2.0) + ' y = Upsample<mode="linear">(x, s)')),
    *(
        (10, graph(f'{floats("s", 1.0, 1.0, *scales)} {by} = Identity(s) y = Resize<mode="{mode}">(x, {used})'))
        for scales in ((1.7, 3.0), (0.7, 0.4), (0.7, 1.7))
        for mode, by, used in (("nearest", "t", "s"), ("nearest", "t", "t"), ("linear", "t", "s"))
    ),
    (11, graph(f'{EMPTY} {floats("s", 1.0, 1.0, 0.7, 1.7)} y = Resize<{NEAREST_TF}, nearest_mode="floor">(x, e, s)')),
    (10, graph(f"{floats('s', 1.0, 1.0, 0.5, 1.05)} y = Resize(x, s)")),  # the last axis keeps its size
    (10, graph(f"{floats('s', 1.0, 1.0, 0.5, 1.05)} t = Identity(s) y = Resize(x, t)")),
    (10, graph(f"{floats('s', 1.0, 1.0, 0.7, 2.5)} y = Resize(x, s)")),
    (9, graph(floats("s", 1.0, 1.0, 2.5, 1.1) + " t = Identity(s) y = Upsample(x, t)")),
    (11, graph(f"{EMPTY} {floats('s', 1.0, 1.0, 0.5, 1.5)} y = Resize<{FLOOR_TF}>(x, e, s)", x="float[N,4,H,W]")),
    (
        11,
        graph(
            f"{EMPTY} k = Constant<value = int64[4] {{1,1,2,3}}>() s = Shape(x) t = Mul(s, k)"
            f" y = Resize<{FLOOR_TF}>(x, e, e, t)",
            x="float[N,4,H,W]",
        ),
    ),
    (11, graph(f"{EMPTY} s = Constant<value = int64[4] {{2,4,7,3}}>() y = Resize(x, e, e, s)", x="float[2,4,5,6]")),
    (9, graph("a = Slice<starts=[1], ends=[-1], axes=[2]>(x) y, i = TopK<k=2>(a)")),
    (9, graph("a = Clip<max=0.5>(x) y = Pad<pads=[0,0,1,2,0,1,0,0], value=1.5>(a)")),
    (9, graph("y = Clip<min=-0.5, max=3e38>(x)", "float16[N,3]", "float16[N,3]")),
    (7, graph(f"{STATISTICS} a = BatchNormalization<spatial=1>(x, s, b, m, v) y, mask = Dropout<ratio=0.3>(a)")),
    (9, graph("i = ArgMax<axis=1>(x) u = ReduceMin<axes=[1]>(x) y = Scatter<axis=1>(x, i, u)")),
    (11, graph("a = ReduceSum<axes=[1]>(x) b = Squeeze<axes=[1]>(a) y = Unsqueeze<axes=[-1]>(b)")),
    (11, graph("a, b = Split<axis=1>(x) c, d = Split<axis=2, split=[2,3]>(b) y = ReduceL2(d)")),
    (
        11,
        graph(
            "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)"
        ),
    ),
    (17, graph("y = DFT(x)", x="float[N,4,5,2]")),
    (16, graph('y = GridSample<mode="bicubic">(x, x)', x="float[N,4,5,2]")),
    (18, graph(f"{floats('s', 1.0, 2.0)} {floats('b', 3.0, -1.0)} y = GroupNormalization<num_groups=2>(x, s, b)")),
    (
        10,
        graph(
            "r = Constant<value = float[1,4] {0.5,1.0,4.0,3.5}>() i = Constant<value = int64[1] {1}>()"
            "y = RoiAlign<output_height=2, output_width=3>(x, r, i)"
        ),
    ),
    (
        11,
        "g (float[N,3,4] x, bool c) => (float[N,3,4] y) { y = If(c) <"
        "then_branch = a () => (float[N,3,4] p) { p = Softmax(x) },"
        "else_branch = b () => (float[N,3,4] q) { m = ReduceMean<axes=[1]>(x) q = Sub(x, m) }> }",
    ),
]


@pytest.mark.parametrize(("old", "text"), CONVERTED)
def test_the_meaning_stays(old, text):
    model = parse(text, old)
    for opset in (9, 10, 11, 13, 21, 23) if IS_NEWEST else (9, 10, 11, 13, 21):
        if opset > old and not (opset > 21 and "RoiAlign" in text):
            assert_same(model, raised(model, opset))


@pytest.mark.parametrize("opset", [13, 14])
@pytest.mark.parametrize("axis", [0, 1, -2])
@pytest.mark.parametrize("dims", ["2,3,4,K", "N,3,4,K", "N,3,K,K", "2,3,4,0", "0,3,K,0"])
def test_a_softmax_over_several_axes_still_takes_an_empty_tensor(dims, axis, opset):
    """The total is never empty, so no size may be assumed to be at least 1."""
    text = f"g (float[{dims}] x) => (float[] y, int64 total) {{ y = Softmax<axis={axis}>(x) total = Size(y) }}"
    model = parse(text, 11)
    after = untranspose.optimize(model, opset=opset, verify=False).model
    for batch, length in ((2, 5), (2, 0), (0, 5), (0, 0)):
        assert_same(model, after, N=batch, K=length)


def test_a_softmax_of_unknown_rank_still_takes_an_empty_tensor():
    model = parse("g (float[] x) => (float[] y) { y = Softmax(x) }", 11)
    after = untranspose.optimize(model, opset=13, verify=False).model
    for shape in ((2, 3, 4), (2, 3, 0), (0, 3, 4), (2, 0, 4), (3, 2)):
        assert_same(model, after, {"x": np.random.default_rng(0).random(shape, np.float32)})


@needs_newest
@pytest.mark.parametrize("pads", ["0,0,0,0", "0,1,1,0"])
@pytest.mark.parametrize(("old", "new"), [(17, 19), (19, 17)])
def test_an_average_pool_that_sticks_out_divides_as_before(pads, old, new):
    pool = f"y = AveragePool<kernel_shape=[3,4], strides=[3,4], pads=[{pads}], count_include_pad=1>(x)"
    model = parse(graph(pool, x="float[1,2,H,W]"), old)
    after = raised(model, new)
    for height, width in ((1, 2), (7, 1), (7, 9)):
        assert_same(model, after, H=height, W=width)
    assert ops(raised(parse(graph(pool), old), new)) == ["AveragePool"]


def test_a_clip_keeps_the_limits_of_float32():
    model = raised(parse(graph("y = Clip<min=0.0>(x)", "double[2]", "double[2]"), 9), 13)
    assert run(model, {"x": np.array([-1, 1e300])})[0].tolist() == [0, np.finfo(np.float32).max]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Selu(x)", [[[[-1.0507 * 1.6732, 1.0507]]]]),
        (f"{floats('s', 0.5, 2.0)} y = PRelu(x, s)", [[[[-49.5, 1]]]]),
        ("y = GlobalLpPool<p=1.0>(x)", [[[[100]]]]),
        ("y = Upsample<height_scale=2.0, width_scale=1.0>(x)", [[[[-99, 1], [-99, 1]]]]),
        ("a = Concat(x, x) y = Dropout<is_test=1, consumed_inputs=[0]>(a)", [[[[-99, 1]], [[-99, 1]]]]),
    ],
)
def test_the_first_opset(body, expected):
    model = parse(graph(body, x="float[1,1,1,2]"), 1, 3)
    raised(model, 3)
    np.testing.assert_allclose(run(raised(model, 13), {"x": np.float32([[[[-99, 1]]]])})[0], expected, rtol=1e-6)


def test_a_softmax_over_one_real_axis_stays_one_node():
    assert ops(raised(parse(graph("y = Softmax(x)", x="float[N,4,1,1]"), 11), 13)) == ["Softmax"]


@needs_newest
def test_it_stops_at_the_last_opset_that_onnxruntime_runs():
    result = untranspose.optimize(parse(graph("a = RandomNormalLike(x) y = Add(x, a)"), 11), opset=23)
    assert result.model.opset_import[0].version == 21
    assert "opset 21, not 23: onnxruntime cannot run RandomNormalLike" in result.report.notes[0]


def test_broadcasting_before_opset_7():
    model = raised(parse(graph(f"{floats('b', 1.0, 2.0, 3.0, 4.0)} y = Add<broadcast=1, axis=1>(x, b)"), 6), 13)
    [y] = run(model, {"x": np.zeros((2, 4, 5, 6), np.float32)})
    assert y[1, :, 2, 3].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("old", "body", "message"),
    [
        (7, f"{STATISTICS} y = BatchNormalization<spatial=0>(x, s, b, m, v)", "BatchNormalization 'y' cannot be"),
        (9, f"{STATISTICS} y, p, q, r, t = BatchNormalization(x, s, b, m, v)", "training mode"),
        (10, "a, m = Dropout(x) y = Where(m, a, x)", "its mask is read"),
        (11, f"{EMPTY} {STATISTICS} y = Resize<{NEAREST_TF}>(x, e, s)", "tf_half_pixel_for_nn"),
        (
            11,
            f"{EMPTY} s = Constant<value = int64[4] {{1,4,5,6}}>() y = Resize<{FLOOR_TF}>(x, e, e, s)",
            "other pixels",
        ),
        (11, f"{EMPTY} {floats('s', 1.0, 1.0, 1.0, 0.75000006)} y = Resize<{FLOOR_TF}>(x, e, s)", "other pixels"),
        (6, "y = Dropout(x)", "Dropout 'y' .* training mode"),
        (1, "y = Pad<paddings=[0,0,0,0,1,1,1,1]>(x)", "its operands have changed their meaning"),
        (13, "i = Cast<to=6>(x) s = Constant<value_float=2.0>() y = QuantizeLinear(i, s)", "mix int32 and float"),
        (8, "y = ImageScaler(x)", "ImageScaler 'y' cannot be converted from opset 8"),
        (9, "i = Cast<to=6>(x) e = Erf(i) y = Cast<to=1>(e)", "it takes no int32"),
    ],
)
def test_what_cannot_be_converted_is_named(old, body, message):
    with pytest.raises(BadInputError, match=message):
        untranspose.optimize(parse(graph(body), old), opset=21, verify=False)


@needs_newest
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_a_last_window_in_the_padding_is_neither_kept_nor_dropped(op):
    """The standard has 4 windows on a side of 5 before opset 22, and onnxruntime has 3."""
    pool = f"y = {op}<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)"
    for side in ("5", "L"):
        with pytest.raises(BadInputError, match=f"{op} 'y' .* its last window may start in the padding"):
            raised(parse(graph(pool, "float[1,1,?]", f"float[1,1,{side}]")), 22)
    even = parse(graph(pool, "float[1,1,4]", "float[1,1,6]"))
    assert_same(even, raised(even, 22))
    newer = parse(graph(pool, "float[1,1,3]", "float[1,1,5]"), 22)
    assert_same(newer, raised(newer, 21))


def test_an_opset_that_does_not_exist_is_refused_first():
    with pytest.raises(BadInputError, match="no such opset"):
        untranspose.optimize("missing.onnx", opset=230)


@needs_newest
def test_metadata_stays_and_old_weights_stay_constant():
    model = parse("g (float[N,2] x, float[2] w) => (float[N,2] y) <float[2] w = {1,2}> { y = Mul(x, w) }", 8, 3)
    model.doc_string, model.graph.node[0].doc_string = "about", "scales"
    helper.set_model_props(model, {"labels": "cat dog"})
    result = untranspose.optimize(model, opset=23)
    assert (result.model.ir_version, [value.name for value in result.model.graph.input]) == (11, ["x"])
    assert (result.model.doc_string, result.model.metadata_props) == ("about", model.metadata_props)
    assert result.model.graph.node[0].doc_string == "scales"
    assert result.report.verification.max_error == 0


def test_functions_stay_unless_they_need_their_callers():
    header = '<domain: "local", opset_import: ["" : 11, "local" : 1]>'
    model = parse(f"""<ir_version: 8, opset_import: ["" : 11, "local" : 1]>
        {graph("a = local.Own(x) b = local.Outer(a) y = local.Leaky<alpha=0.3>(b)")}
        {header} Own (x) => (y) {{ a = Neg(x) y = Softmax<axis=2>(a) }}
        {header} Outer (x) => (y) {{ y = local.Given<axes=[1]>(x) }}
        {header} Given <axes> (x) => (y) {{ y = ReduceMean<axes: ints = @axes>(x) }}
        {header} Leaky <alpha> (x) => (y) {{ y = LeakyRelu<alpha: float = @alpha>(x) }}""")
    after = raised(model, 21)
    assert [function.name for function in after.functions] == ["Own", "Leaky"]
    assert_same(model, after)
