import numpy as np
import onnx
import pytest

from untranspose.errors import BadInputError
from untranspose.interface import change_edges, pin_sizes
from untranspose.interface.dim_order import dense_order, order_of, strides_of
from untranspose.ir import check, load, to_proto
from untranspose.passes import Context, build_pipeline

from support import ops, parse, random_feed, run


def relu(shape):
    return parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}")


def shapes(values):
    return {
        value.name: [dim.dim_param or dim.dim_value or None for dim in value.type.tensor_type.shape.dim]
        for value in values
    }


def changed(before, inputs=(), outputs=(), passes=""):
    """The changes and the new model, shown to compute the same on converted data."""
    model, context = load(before), Context()
    changes = change_edges(model, context, inputs, outputs)
    check(model)
    build_pipeline(passes).run(model, context)
    after = to_proto(model)
    onnx.checker.check_model(after, full_check=True)
    for seed in (0, 1):
        old = random_feed(before, seed)
        old |= zip([value.name for value in before.graph.output], run(before, old), strict=True)
        new = old | {change.name: change.to_new(old[change.name]) for change in changes}
        results = run(after, {value.name: new[value.name] for value in after.graph.input})
        for value, result in zip(after.graph.output, results, strict=True):
            assert (result.shape, result.dtype) == (new[value.name].shape, new[value.name].dtype)
            np.testing.assert_allclose(result, new[value.name], atol=1e-5)
        for change in changes:
            np.testing.assert_array_equal(change.to_old(new[change.name]), old[change.name])
            np.testing.assert_array_equal(eval(change.numpy_line, {"np": np, "x": old[change.name]}), new[change.name])
    return changes, after


def test_orders_and_strides():
    assert strides_of([2, 3, 4, 5], (0, 2, 3, 1)) == (60, 1, 15, 3)
    assert strides_of([2, 0, 4], [0, 1, 2]) == (4, 4, 1)
    assert order_of([5, 1, 15], [3, 5, 2]) == (2, 0, 1)
    assert order_of([4, 4, 4, 1], [1, 3, 1, 4]) == (1, 0, 2, 3)
    with pytest.raises(ValueError, match="no dim order"):
        strides_of([2, 3], [0, 0])


def test_the_strides_of_any_dense_numpy_array_give_its_order():
    rng = np.random.default_rng(0)
    for _ in range(200):
        stored = np.empty(rng.integers(1, 4, rng.integers(1, 6)), np.uint8)
        array = stored.transpose(rng.permutation(stored.ndim))
        assert array.transpose(dense_order(array.strides, array.shape)).flags.c_contiguous


@pytest.mark.parametrize(
    ("old", "layout", "new", "order", "strides"),
    [
        ("2,4,5,3", "NHWC-to-NCHW", [2, 3, 4, 5], (0, 3, 1, 2), (60, 5, 1, 20)),
        ("2,3,4,5", " nchw_to_nhwc ", [2, 4, 5, 3], (0, 2, 3, 1), (60, 1, 15, 3)),
        ("2,3,4,5", "order=0, 2,3,1", [2, 4, 5, 3], (0, 2, 3, 1), (60, 1, 15, 3)),
        ("2,3,4,5", "Strides=(60, 1, 15, 3)", [2, 4, 5, 3], (0, 2, 3, 1), (60, 1, 15, 3)),
        ("N,3,H,5", "strides=60,1,15,3", ["N", "H", 5, 3], (0, 2, 3, 1), ("15*H", 1, 15, 3)),
        ("N,T,8", "NTC-to-NCT", ["N", 8, "T"], (0, 2, 1), ("8*T", 1, "T")),
        ("?,?,3", "HWC-to-CHW", [3, None, None], (2, 0, 1), None),
        ("2,16,4,5", "NCHW-to-NCHW8c", [2, 2, 4, 5, 8], (0, 1, 3, 4, 2), (320, 160, 1, 40, 8)),
        ("N,H,W,32", "nhwc-to-nchw16c", ["N", 2, "H", "W", 16], (0, 3, 1, 2, 4), None),
        ("N,2,H,W,8", "NCHW8c-to-NCHW", ["N", 16, "H", "W"], (0, 1, 4, 2, 3), None),
        ("N,4,3,5,8", "NCHW8c-to-NCHW16c", ["N", 2, 3, 5, 16], (0, 1, 3, 4, 2), None),
    ],
)
def test_every_spelling_on_both_sides(old, layout, new, order, strides):
    changes, after = changed(relu(old), [layout], [f"y:{layout}"])
    assert shapes([*after.graph.input, *after.graph.output]) == {"x": new, "y": new}
    assert [(change.side, change.dim_order) for change in changes] == [("input", order), ("output", order)]
    assert strides in (None, changes[0].strides)


def test_blocks_hold_neighbouring_channels():
    [change], _ = changed(relu("1,16,2,3"), ["NCHW-to-NCHW8c"])
    x = np.arange(96).reshape(1, 16, 2, 3)
    assert change.to_new(x)[0, 1, 1, 2, 3] == x[0, 11, 1, 2]


TWO = """g (float[N,4,5,3] "in:0", float[N,4,5,3] b, float[3] c) => (float[N,4,5,3] "out:0", float[N,4,5,3] z) {
    s = Add("in:0", b)  "out:0" = Mul(s, c)  z = Neg("out:0") }"""


def test_a_layout_without_a_name_takes_all_of_its_rank_and_a_name_goes_first():
    _, after = changed(parse(TWO), ["NHWC-to-NCHW", "in:0:NHWC-to-NWHC"], ["out:0:NHWC-to-NCHW"])
    assert shapes(after.graph.input) == {"in:0": ["N", 5, 4, 3], "b": ["N", 3, 4, 5], "c": [3]}
    assert shapes(after.graph.output) == {"out:0": ["N", 3, 4, 5], "z": ["N", 4, 5, 3]}


def test_inputs_that_meet_in_a_concat_change_one_after_the_other():
    text = "g (float[N,16,H,W] a, float[N,8,H,W] b) => (float[N,24,H,W] y) { y = Concat<axis=1>(a, b) }"
    _, after = changed(parse(text), ["NCHW-to-NCHW8c"], ["NCHW-to-NCHW8c"], passes=None)
    assert shapes(after.graph.output) == {"y": ["N", 3, "H", "W", 8]}


def test_an_input_with_a_dynamic_number_of_blocks_is_refused():
    with pytest.raises(BadInputError, match="number of blocks is dynamic"):
        change_edges(load(relu("1,K,4,4,8")), Context(), ["NCHW8c-to-NCHW"])


def test_nominal_sizes_follow_their_axes():
    context = Context(sizes={"x[0]": 7, "x[1]": 9})
    change_edges(load(relu("?,?")), context, ["HW-to-WH"])
    assert context.sizes == {"x[0]": 9, "x[1]": 7}


def test_a_layout_that_moves_nothing_is_no_change():
    assert changed(relu("1,2,3,4,8"), ["NCHW8c-to-NCHW8c"], ["order=0,1,2,3,4"]) == ([], relu("1,2,3,4,8"))


CONVERTED = """g (float[N,4,5,2] x) => (float[N,4,5,2] y) <float[2,2,1,1] w = {1, 2, 3, 4}> {
    a = Transpose<perm=[0,3,1,2]>(x)  b = Conv<strides=[1,1], pads=[0,0,0,0]>(a, w)
    c = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(b)  y = Transpose<perm=[0,2,3,1]>(c) }"""


@pytest.mark.parametrize("layout", ["NHWC-to-NCHW", "auto"])
def test_the_passes_cancel_the_conversions(layout):
    changes, after = changed(parse(CONVERTED), [layout], [layout], passes=None)
    assert ops(after) == ["Conv", "MaxPool"]
    assert [change.shape for change in changes] == [("N", 2, 4, 5)] * 2


@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        (["NTC-to-NCT"], r"no input has rank 3 \('in:0' has rank 4"),
        (["c:NHWC-to-NCHW"], "the input 'c' has rank 1"),
        (["in:NHWC-to-NCHW"], "no input named 'in'; did you mean 'in:0'"),
        (["NCHW"], "cannot read the layout; write NHWC-to-NCHW"),
        (["NHWC-to-NCDW"], "the same axes"),
        (["NHHC-to-NCHH"], "the same axes"),
        (["NHWC-to-NCHW8d"], "the same axes"),
        (["NHWC-to-NCHW0c"], "cannot read"),
        (["NHWC-to-NCHW8c"], "blocks of 8 do not divide the size 3"),
        (["NHWC-to-NHWC2n"], "pin it with --dim"),
        (["NHW8w-to-NHW"], "its blocks have the size 3, not 8"),
        (["order=0,1,1,2"], "each axis from 0 to 3 once"),
        (["strides=240,60,12,4"], "gaps.* not in bytes"),
        (["strides=61,15,3,1"], "gaps"),
        (["strides=60,15,2,1"], "overlap"),
        (["strides=60,15,3,-1"], "overlap"),
        (["NHWC-to-NCHW", "NHWC-to-NWHC"], "both apply to 'in:0'"),
    ],
)
def test_a_layout_that_cannot_be_is_refused_before_any_edit(layouts, message):
    model = load(parse(TWO))
    with pytest.raises(BadInputError, match=message):
        change_edges(model, Context(), layouts, ["NHWC-to-NCHW"])
    assert to_proto(model) == parse(TWO)


SIZED = """g (float[batch,3,H,?] x, float[batch,K] v) => (float[batch,flat] y, float[batch,2] z)
    <float[3,2] w = {1, 2, 3, 4, 5, 6}> { y = Flatten(x)  z = MatMul(v, w) }"""


def pinned(input_shapes=None, **dims):
    model = load(parse(SIZED))
    pin_sizes(model, input_shapes or {}, dims)
    after = to_proto(model)
    onnx.checker.check_model(after, full_check=True)
    return shapes([*after.graph.input, *after.graph.output])


def test_pinned_sizes_reach_other_inputs_and_the_outputs():
    assert pinned({"x": (2, 3, 4, 5)}) == {"x": [2, 3, 4, 5], "v": [2, "K"], "y": [2, 60], "z": [2, 2]}
    assert pinned(batch=1) == {"x": [1, 3, "H", None], "v": [1, "K"], "y": [1, "flat"], "z": [1, 2]}


def test_an_input_that_is_an_output_too_is_pinned_on_both_sides():
    model = load(parse("g (float[N,3] x) => (float[N,3] x) {}"))
    pin_sizes(model, {}, {"N": 2})
    assert shapes(to_proto(model).graph.output) == {"x": [2, 3]}


@pytest.mark.parametrize(
    ("input_shapes", "dims", "message"),
    [
        ({"x": (1, 4, 4, 5)}, {}, r"contradicts the model, whose input 'x' is \[batch,3,H,"),
        ({"x": (1, 3, 4)}, {}, "contradicts the model"),
        ({"x": (1, 3, 4, 5), "v": (2, 3)}, {}, "makes the size 'batch' 2, but --input-shape x:1,3,4,5 makes it 1"),
        ({"x": (1, 3, 4, 5)}, {"H": 7}, "--dim H=7 makes it 7"),
        ({"X": (1, 3, 4, 5)}, {}, "did you mean 'x'"),
        ({"x": (-1, 3, 4, 5)}, {}, "-1 is no size"),
        ({}, {"bacth": 1}, "did you mean 'batch'"),
        ({}, {"K": 4}, r"MatMul 'z' cannot take \[batch@v\[0\],4\] and \[3,2\]"),
    ],
)
def test_sizes_that_contradict_the_model_are_refused(input_shapes, dims, message):
    with pytest.raises(BadInputError, match=message):
        pinned(input_shapes, **dims)


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ("y = Add(x, w)", 2, 3),
        ("y = Reshape(x, s)", 4, 5),
        ("y = Conv(x, w)", 2, 1),
        ("y = Concat<axis=0>(x, w)", 2, 3),
    ],
)
def test_sizes_that_an_operator_cannot_take_are_refused(body, good, bad):
    text = f"""g (float[1,1,N] x) => (float[?,?,?] y) <float[1,1,2] w = {{1, 2}}, int64[3] s = {{1, 2, -1}}>
        {{ {body} }}"""
    pin_sizes(load(parse(text)), {}, {"N": good})
    with pytest.raises(BadInputError, match=body[4:7]):
        pin_sizes(load(parse(text)), {}, {"N": bad})


@pytest.mark.parametrize(
    ("shape", "layout", "is_noted"),
    [
        ("1,8,9,3", "NCHW-to-NHWC", True),
        ("N,1,H,W", "nhwc-to-nchw", True),
        ("1,8,9,3", "NHWC-to-NCHW", False),
        ("1,4,4,3", "NCHW-to-NHWC", False),
        ("1,8,9,3", "NCHW-to-NCHW8c", False),
    ],
)
def test_a_layout_written_backwards_gets_a_note(shape, layout, is_noted):
    context = Context()
    change_edges(load(relu(shape)), context, [layout])
    assert any("did you mean" in note for note in context.notes) == is_noted
