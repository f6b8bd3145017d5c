"""Valid models that once came out unloadable, different, or fatal to onnxruntime."""

import numpy as np
import onnx
import pytest

import untranspose

from layout_oracle import Setup, assert_sound_apart, rewritten
from support import assert_same, ops, parse, random_feed, run

SETUPS = [Setup(), Setup(target="npu"), Setup(target="ort-cpu"), Setup("normalize-permutations")]
every_setup = pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: setup.passes or setup.target)


def sound(model, setup=SETUPS[0], **feed):
    after = assert_sound_apart(model, [random_feed(model) | feed], setup)
    assert after is not None, "onnxruntime does not run the original"
    return after


@pytest.mark.parametrize("setup", [*SETUPS, Setup(max_rank=3)], ids=str)
@pytest.mark.parametrize(("dims", "perm"), [("n,t,4", [1, 0, 2]), ("2,3,5,4", [1, 2, 0, 3])])
def test_a_transpose_does_not_end_at_a_float16_matmul(dims, perm, setup):
    unknown, ones = ",".join("?" * len(perm)), ",".join(["15360"] * 32)
    text = f"""g (float16[{dims}] x) => (float16[{unknown}] y) <float16[4,8] w = {{{ones}}}> {{
        h = MatMul(x, w)
        y = Transpose<perm={perm}>(h)
    }}"""
    sound(parse(text), setup)


@every_setup
def test_a_transpose_does_not_end_at_a_cast_before_a_matmul(setup):
    model = parse("""g (float16[2,3,4] x, float[4,5] w) => (float[?,?,?] y) {
        wide = Cast<to=1>(x)
        t = Transpose<perm=[1,0,2]>(wide)
        y = MatMul(t, w)
    }""")
    assert ops(sound(model, setup))[-3:] == ["Reshape", "Cast", "MatMul"]


@pytest.mark.parametrize("setup", [Setup(target="npu"), Setup(max_rank=4)], ids=str)
def test_nor_does_it_once_its_rank_is_lowered(setup):
    model = parse("""g (float16[1,3,4,5,8] x, float[8,6] w) => (float[?,?,?,?,?] y) {
        t = Transpose<perm=[0,2,3,1,4]>(x)
        wide = Cast<to=1>(t)
        y = MatMul(wide, w)
    }""")
    sound(model, setup)


@every_setup
@pytest.mark.parametrize("join", ["Concat<axis=0>(x, x)", "Add(x, x)", "Max(x, x)"])
def test_nor_at_a_join_through_which_onnxruntime_pushes_it(join, setup):
    ones = ",".join(["15360"] * 32)
    text = f"""g (float16[4,n,2] x) => (float16[?,?,?] y) <float16[2,16] w = {{{ones}}}> {{
        joined = {join}
        h = MatMul(joined, w)
        y = Transpose<perm=[1,0,2]>(h)
    }}"""
    sound(parse(text), setup)


def test_a_transpose_stays_at_a_float16_matmul_of_equal_ranks():
    model = parse("""g (float16[2,3,4] x, float16[3,4,5] w) => (float16[?,?,?] y) {
        t = Transpose<perm=[1,0,2]>(x)
        y = MatMul(t, w)
    }""")
    assert ops(sound(model)) == ["Transpose", "MatMul"]


@every_setup
def test_an_einsum_that_may_get_nothing_keeps_its_equation(setup):
    model = parse("""g (float[3,2,4] x, bool[3] keep) => (float[2,?,?] y) {
        kept = Compress<axis=0>(x, keep)
        t = Transpose<perm=[1,0,2]>(kept)
        y = Einsum<equation="hnd,hmd->hnm">(t, t)
    }""")
    sound(model, setup, keep=np.zeros(3, bool))


DISPUTED = [
    "MaxPool<ceil_mode=1, kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1]>(t)",
    'LpPool<auto_pad="SAME_LOWER", ceil_mode=1, dilations=[2,2], kernel_shape=[3,1], strides=[1,2]>(t)',
    'Resize<axes=[-2,-1], keep_aspect_ratio_policy="not_larger">(t, "", "", to)',
    "Slice(t, back, top, back, back)",
]
CONSTANTS = "int64[2] to = {10,24}, int64[1] back = {-1}, int64[1] top = {2147483647}"


@every_setup
@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("node", DISPUTED, ids=lambda node: node.partition("<")[0][:7])
def test_no_rewrite_relies_on_a_disputed_size(node, is_declared, setup):
    model = parse(f"""g (float[2,5,12,4] x) => (float[?,?,?,?] y, float[?,?,?,?] z) <{CONSTANTS}> {{
        t = Transpose<perm=[0,3,1,2]>(x)
        p = {node}
        rows = Neg(p)
        shape = Shape(p)
        again = Reshape(rows, shape)
        y = Add(p, again)
        z = DepthToSpace<blocksize=2>(p)
    }}""")
    sound(onnx.shape_inference.infer_shapes(model) if is_declared else model, setup)


@pytest.mark.parametrize(
    ("node", "dims"),
    [
        ("MaxPool<ceil_mode=1, kernel_shape=[2,3], strides=[2,2], pads=[1,0,1,0]>(t)", [1, 2, 3, 3]),
        ("Slice(t, back, top, back, back)", [1, 2, 5, 6]),
        ('Pad(t, to, "", axes)', [1, 2, 5, 40]),
    ],
)
def test_folding_a_shape_shows_inference_nothing_that_it_gets_wrong(node, dims):
    model = parse(f"""g (float[1,2,5,6] x, float{dims} w) => (float[?,?,?,?] y) <{CONSTANTS}, int32[1] axes = {{3}}> {{
        shape = Shape(x)
        any = Identity(back)
        hidden = Reshape(shape, any)
        t = Reshape(x, hidden)
        p = {node}
        y = Add(p, w)
    }}""")
    assert ops(sound(model)) == [node.partition("(")[0].partition("<")[0], "Add"]


@pytest.mark.parametrize("batch", ["1", "n"])
def test_a_size_that_cannot_be_respelled_stays_hidden_from_inference(batch):
    before = parse(f"""g (float[{batch},2,9] x, float[1,2,7] z) => (float[?,?,?] y) {{ s = Shape(x)  u = Abs(s)
        r = Reshape(x, u)  p = MaxPool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(r)  y = Add(p, z) }}""")
    assert_same(before, untranspose.optimize(before, verify=False).model)


def test_a_slice_that_leaves_the_standard_for_onnxruntime_is_noted():
    model = parse(f"g (float[4] x) => (float[?] y) <{CONSTANTS}> {{ y = Slice(x, back, top, back, back) }}")
    assert "Slice `y` now runs backwards" in "".join(rewritten(model)[1])


@every_setup
@pytest.mark.parametrize("node", ['Resize<axes=[3,2]>(t, "", "", to)', 'Pad(t, by, "", axes)'])
def test_no_transpose_is_pushed_through_what_names_its_axes(node, setup):
    model = parse(f"""g (uint8[n,a,b,16] x, int64[1] axes) => (uint8[?,?,?,?] y, uint8[?,?,?,?] z)
        <int64[2] to = {{16,20}}, int64[2] by = {{1,2}}> {{
        t = Transpose<perm=[0,3,2,1]>(x)
        u = {node}
        y = Transpose<perm=[0,3,2,1]>(u)
        z = Transpose<perm=[0,1,3,2]>(u)
    }}""")
    sound(model, setup, axes=np.array([-1]))


def test_nor_one_that_a_lowering_wrote():
    model = parse("""g (float[12,16,6] x) => (float[?,?,?,?] y) <int64[4] to = {64,3,1,6}, float[1] by = {2}> {
        t = Transpose<perm=[1,0,2]>(x)
        r = Reshape(t, to)
        u = Transpose<perm=[1,3,2,0]>(r)
        v = Resize<axes=[2]>(u, "", by)
        y = Transpose<perm=[3,0,2,1]>(v)
    }""")
    sound(model, Setup(target="npu"))


@pytest.mark.parametrize("keepdims", [2, -1])
def test_only_a_keepdims_of_one_keeps(keepdims):
    model = parse(f"""g (float[2,3,4] x) => (float[?,?] y) <int64[1] axes = {{1}}> {{
        t = Transpose<perm=[2,1,0]>(x)
        sum = ReduceSum<keepdims={keepdims}>(t, axes)
        y = Transpose<perm=[1,0]>(sum)
    }}""")
    assert ops(sound(model)) == ["ReduceSum"]


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Mul(far, third) \n c = Cos(a)", ["Mul", "Cos", "Mul"]),
        ("a = Div(third, far) \n b = Mul(a, x) \n c = Floor(b)", ["Div", "Mul", "Floor", "Mul"]),
        ("a = Mul(far, far) \n c = Div(a, far)", ["Mul", "Div", "Mul"]),  # overflows float16 on the way
        ("a = Add(far, third) \n c = Sub(a, far)", ["Mul"]),
        ("a = Add(far, far) \n c = Cos(a)", ["Mul"]),
    ],
)
def test_float16_constants_fold_as_onnxruntime_computes_them(body, left):
    far, third = np.float16([1001, 1 / 3]).view(np.uint16)
    model = parse(f"""g (float16[4] x) => (float16[4] y) <float16 far = {{{far}}}, float16 third = {{{third}}}> {{
        {body}
        y = Mul(x, c)
    }}""")
    after, feed = sound(model), random_feed(model)
    assert ops(after) == left
    np.testing.assert_allclose(run(after, feed)[0], run(model, feed)[0], rtol=2e-3)
