import random

import numpy as np
import pytest

from untranspose.errors import BadInputError
from untranspose.ir import load
from untranspose.shapes import Inferred, broadcast_rule, infer_shapes, nominal_sizes, register_shape_rule
from untranspose.shapes.rules import RULES

from shape_oracle import check_at, graph, inferred, random_chain
from support import parse
from versions import skip_if_too_new

SIZES = [{"N": n, "H": h, "W": w} for n, h, w in [(1, 1, 1), (2, 2, 2), (3, 5, 1), (1, 8, 3), (2, 12, 12), (4, 7, 10)]]
IMAGE = "float[N,4,H,W] x"
DEEP = "float[N,64,H,W] x"
END = 2**63 - 1


def floats(*numbers):
    return np.array(numbers, np.float32)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def text(sizes):
    return None if sizes is None else " ".join("?" if str(size).startswith("?") else str(size) for size in sizes)


def case(body, expected, inputs=IMAGE, opset=18, **constants):
    return pytest.param(graph(inputs, body, opset, **constants), expected, id=" ".join(body.split())[-60:])


SHAPES = [
    case("y = Add(x, z)", "broadcast(H, N)", "float[N] x, float[H] z"),
    case("y = Add(x, z)", "N 3", "float[N,H] x, float[3] z"),
    case("y = Slice(x, a, b)", "min(H, 8)", "float[H] x", a=[0], b=[8]),
    case("y = Slice(x, a, b, c, d)", "N 4 H//2 W", a=[1, -1], b=[END, -END], c=[2, -1], d=[2, -1]),
    case("y = Slice<starts=[0], ends=[-1], axes=[2]>(x)", "N 4 H-1 W", opset=9),
    case("y = Transpose(x)", "W H 4 N"),
    case("y = Reshape(x, s)", "N 2 2*H*W", s=[0, 2, -1]),
    case("y = Flatten<axis=-1>(x)", "4*H*N W"),
    case("y = Squeeze(x)", None),
    case("u = Unsqueeze(x, a) y = Squeeze(u, b)", "N 4 H W 1", a=[-1, 0], b=[0]),
    case("y = Conv<strides=[2,1], pads=[1,0,1,0], dilations=[1,2]>(x, w)", "N 6 (H+1)//2 W-4", w=ones(6, 4, 3, 3)),
    case('y = Conv<strides=[2,3], auto_pad="SAME_LOWER">(x, w)', "N 6 (H+1)//2 (W+2)//3", w=ones(6, 4, 3, 3)),
    case("y = ConvTranspose<strides=[2,2], pads=[1,0,1,0], group=2>(x, w)", "N 6 2*H 2*W+2", w=ones(4, 3, 4, 4)),
    case("y = MaxPool<kernel_shape=[2,3], strides=[2,2], pads=[0,1,0,1]>(x)", "N 4 max(1, H//2) (W+1)//2"),
    case("y = MaxPool<kernel_shape=[3,1], strides=[2,1]>(x)", "N 4 trunc(H-3, 2)+1 W"),
    case("y = AveragePool<kernel_shape=[2,1], strides=[2,3], ceil_mode=1>(x)", "N 4 (H+1)//2 (W+2)//3", opset=19),
    case("y = GlobalAveragePool(x)", "N 4 1 1"),
    case("y = Resize(x, , s)", "N 64 2*H W//2", DEEP, s=floats(1, 1, 2, 0.5)),
    case("y = Resize(x, , s)", "N 4 ? ?", s=floats(1, 1, 2, 0.5)),  # a side could reach 2^24
    case("y = Resize<axes=[3,2]>(x, , s)", "N 64 3*H ?", DEEP, s=floats(1.1, 3)),
    case("y = Pad(x, p, , a)", "N 4 H+3 W", p=[1, 2], a=[-2]),
    case("y = Tile(x, r)", "N 8 H 3*W", r=[1, 2, 1, 3]),
    case("y = DepthToSpace<blocksize=2>(x)", "N 1 2*H 2*W"),
    case("y = SpaceToDepth<blocksize=2>(x)", "N 16 H//2 W//2"),
    case("z, y = Split<axis=2, num_outputs=2>(x)", "N 4 H-((H+1)//2) W"),
    case("y = Concat<axis=-2>(x, z)", "N 4 H+2 3", f"{IMAGE}, float[N,4,2,3] z"),
    case("y = Concat<axis=1>(z, x)", "N 4 H W", f"{IMAGE}, float[7,0,7,7] z"),
    case("z = Slice(x, a, b) y = Concat<axis=1>(z, w)", "N-1 W+H", "float[N,H] x, float[0,W] w", a=[1], b=[END]),
    case("z = Slice(x, a, b) y = Concat<axis=0>(z, w)", "N-1 ?", "float[N,H] x, float[0,W] w", a=[1], b=[END]),
    case("y = Gather<axis=1>(x, i)", "N 1 2 H W", i=[[0, 3]]),
    case("n = NonZero(x) i = Transpose(n) y = GatherND(x, i)", "?"),
    case("v, y = TopK<axis=1>(x, k)", "N 2 H W", k=[2]),
    case("y = ReduceMean<keepdims=0>(x, a)", "N W", a=[1, -2]),
    case("y = ReduceSum<noop_with_empty_axes=1>(x)", "N 4 H W"),
    case("y = ArgMax<axis=-1>(x)", "N 4 H 1"),
    case("y = MatMul(x, z)", "N 4 H", f"{IMAGE}, float[W] z"),
    case("y = Gemm<transA=1, transB=1>(x, w)", "N 5", "float[3,N] x", w=ones(5, 3)),
    case('y = Einsum<equation="...ij, ...kj">(x, x)', "N 4 H H"),
    case("y = LSTM<hidden_size=2>(x, w, r)", "H 1 N 2", "float[H,N,3] x", w=ones(1, 8, 3), r=ones(1, 8, 2)),
    case("y = STFT(x, step, , length)", "N (H//2)-1 3 2", "float[N,H,1] x", step=2, length=4),
    case("y = com.microsoft.FastGelu(x)", "N 4 H W"),
    case("y = com.microsoft.FusedMatMul<transB=1>(x, x)", "N 4 H H"),
    case("q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", "N 4 H W", s=np.float32(0.1)),
    case("y = GridSample(x, g)", "N 4 5 K", f"{IMAGE}, float[N,5,K,2] g"),
    case("y = Attention<q_num_heads=1, kv_num_heads=1>(x, x, x)", "N H ?", "float[N,H,W] x", opset=23),
    # A computed entry of a target may turn out to be 0, which copies a dim, or -1.
    case("s = Shape(z) d = Sub(s, a) y = Reshape(x, d)", "? ?", "float[2,1] x, float[N,H] z", a=[1, 1]),
    case(
        "c = Conv(x, w) s = Shape(c) t = Gather(s, p) y = Reshape(c, t)",
        "W-1 H-1 N 2",
        w=ones(2, 4, 2, 2),
        p=[3, 2, 0, 1],
    ),
    case(  # PyTorch's expand(-1, ...)
        """s = Shape<end=1>(x) t = Concat<axis=0>(s, m) l = Shape(t) o = ConstantOfShape<value=int64[1] {1}>(l)
        n = Mul(o, m) e = Equal(t, n) u = Where(e, o, t) y = Expand(w, u)""",
        "N 3",
        m=[-1],
        w=ones(1, 3),
    ),
    case(  # PyTorch's pad
        """s = Shape<start=2>(x) r = Mod(s, k) d = Sub(k, r) m = Mod(d, k) u = Unsqueeze(m, one)
        both = Concat<axis=1>(zeros, u) t = Transpose(both) p = Reshape(t, flat) y = Pad(x, p, , axes)""",
        "N 4 7*((H+6)//7) 7*((W+6)//7)",
        k=7,
        one=[1],
        zeros=[[0], [0]],
        flat=[-1],
        axes=[2, 3],
    ),
    case("s = Size(x) y = Range(one, s, two)", "2*H*N*W", one=1, two=2),
]


@pytest.mark.parametrize(("proto", "expected"), SHAPES)
def test_shapes(proto, expected):
    skip_if_too_new(proto)
    assert text(inferred(proto).graph.outputs[0].shape) == expected
    assert check_at(proto, SIZES)


SIDES = "s = Shape<start=2>(x)"
FLOATS, DEEPER = f"{SIDES} f = Cast<to=1>(s)", "float[N,300,H,W] x"
CONTENTS = [
    case("s = Size(x) f = Cast<to=1>(s) r = Pow(f, k) y = Cast<to=7>(r)", "14", "float[196] x", k=floats(0.5)),
    case("s = Size(x) f = Cast<to=1>(s) r = Sqrt(f) y = Cast<to=7>(r)", None, "float[197] x"),
    case(f"{SIDES} y = Pow(s, k)", "H*H W*W", k=2),
    case(f"{SIDES} i = Cast<to=6>(s) y = ReduceProd(i)", "H*W"),
    case(f"{FLOATS} d = Div(f, k) c = Ceil(d) y = Cast<to=7>(c)", "(H+2)//3 (W+2)//3", DEEPER, k=floats(3)),
    case(f"{FLOATS} d = Mul(f, k) y = Cast<to=7>(d)", "H//2 4*W", DEEPER, k=floats(0.5, 4)),
    case(f"{FLOATS} y = Cast<to=7>(f)", None),  # a side could reach 2^24
    case(f"{SIDES} f = Cast<to=1>(s) d = Mul(f, k) y = Cast<to=7>(d)", None, k=floats(160)),
    case(f"{SIDES} f = Cast<to=1>(s) d = Mul(f, k) y = Cast<to=7>(d)", None, k=floats(0.7)),
    case(f"{SIDES} f = Cast<to=1>(s) d = Div(f, k) m = Mul(d, k) y = Cast<to=7>(m)", None, k=floats(41)),
    case(f"{SIDES} d = Sub(k, s) y = Div(d, two)", "trunc(5-H, 2) -((W+1)//2)", k=[5, -1], two=2),
    case(f"{SIDES} i = Cast<to=6>(s) m = Mul(i, k) y = Div(m, k)", None, k=np.int32(2**30)),
    case(f"{SIDES} m = Max(s, k) y = Cast<to=6>(m)", None, k=2**40),
    case(f"{SIDES} y = Less(s, k)", "0 ?", k=[0, 3]),
    case(f"{SIDES} y = Less(s, k)", "0 ?", k=[1, 3]),
    case("y = Div(a, b)", "-3 -3 3", a=[-7, 7, -7], b=[2, -2, -2]),
    case("y = Mod(a, b)", "1 -1", a=[-7, 7], b=[2, -2]),
    case("y = Mod<fmod=1>(a, b)", "-1 1", a=[-7, 7], b=[2, -2]),
    case("y = Cast<to=1>(a)", "16777216", a=[2**24 + 1]),
    case("y = Cast<to=7>(a)", "-2 2", a=floats(-2.5, 2.9)),
    case("y = Neg(a)", None, a=floats(0)),
    case("c = Concat<axis=0>(i, a) m = Mul(c, c) y = Div(m, c)", "? 3", "int64[1] i", a=[3]),
]


@pytest.mark.parametrize(("proto", "expected"), CONTENTS)
def test_contents(proto, expected):
    assert text(inferred(proto).graph.outputs[0].contents) == expected
    assert check_at(proto, SIZES)


def branches(then, otherwise):
    return f"y = If(c) <then_branch = a () => (t) {{ {then} }}, else_branch = b () => (t) {{ {otherwise} }}>"


def loop(step, outputs="y, z", limit="n", going_on="Identity(on)"):
    return f"""{outputs} = Loop({limit}, , x) <body = b (int64 i, bool on, v) => (more, w, each) {{
        more = {going_on} w = {step} each = Relu(x) }}>"""


COUNTING = """t, y = Loop(n, go, zero) <body = b (int64 i, bool on, int64 k) => (more, next, each) {
    next = Add(k, step) more = Less(next, n) each = Relu(x) }>"""
MATRIX = "float[N,H] x, bool c"
CONTROL = [
    case(branches("t = Relu(x)", "t = Concat<axis=1>(x, x)"), "N ?", MATRIX),
    case(branches("t = Relu(x)", "t = ReduceMax<keepdims=0>(x)"), None, MATRIX),
    case(loop("Relu(v)"), "N H", MATRIX, n=3),
    case(loop("Concat<axis=1>(v, x)"), "N ?", MATRIX, n=3),
    case(loop("Transpose(v)"), "? ?", MATRIX, n=3),
    case(loop("Unsqueeze(v, a)"), None, MATRIX, n=3, a=[0]),
    case(loop("Relu(v)", "z, y"), "3 N H", MATRIX, n=3),
    case(loop("Relu(v)", "z, y"), None, MATRIX, n=0),
    case(COUNTING, "6 N H", MATRIX, n=6, go=np.array(True), zero=0, step=1),
    case(COUNTING, "? N H", MATRIX, n=6, go=np.array(True), zero=0, step=2),
    case(COUNTING, "? N H", MATRIX, n=6, go=np.array(True), zero=1, step=1),
    case(
        """z, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
        body = b (float[3] sum, float[3] column) => (float[3] new, float[3] out) {
        new = Add(sum, column) out = Relu(new) }>(first, x)""",
        "3 H",
        "float[3] first, float[3,H] x",
    ),
]


@pytest.mark.parametrize(("proto", "expected"), CONTROL)
def test_control_flow(proto, expected):
    assert text(inferred(proto).graph.outputs[0].shape) == expected
    assert check_at(proto, SIZES)


def test_branches_that_use_one_name_do_not_share_its_sizes():
    model = inferred(graph(MATRIX, branches("t = NonZero(x)", "n = Relu(x) t = NonZero(n)")))
    first, second = (branch.outputs[0].shape for branch in model.graph.outputs[0].producer.subgraphs)
    assert first[1] != second[1]


def test_declared_shapes_of_other_values_are_ignored():
    model = inferred(parse("g (float[N] x) => (float[5] y) <float[7] t> { t = Relu(x) y = Relu(t) }"))
    assert [text(node.output.shape) for node in model.graph] == ["N", "N"]


def test_all_input_dims_are_different():
    proto = graph('float[?, "?", "None", -1, N, N] x', "y = Relu(x)")
    assert text(inferred(proto).graph.outputs[0].shape) == "x[0] x[1] x[2] x[3] N N@x[5]"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[turn] t = Transpose<perm=[0,2,1]>(x)", r"Transpose 'turn'.*\[0, 2, 1\].*'x' of shape \[N, 3\]"),
        ("[join] t = Concat<axis=0>(x, z)", r"Concat 'join'.*'x' of shape \[N, 3\] and 'z' of shape \[2, 4\]"),
        ("[join] t = Concat<axis=0>(x, v)", r"Concat 'join'.*\[N, 3\] and 'v' of shape \[3\]"),
        ("[join] t = Concat<axis=2>(x, x)", r"Concat 'join'.*axis 2"),
    ],
)
def test_misfits_are_errors_only_where_they_surely_run(body, message):
    inputs = "float[N,3] x, float[2,4] z, float[3] v, bool c"
    with pytest.raises(BadInputError, match=message):
        inferred(graph(inputs, f"{body} y = Relu(t)"))
    assert inferred(graph(inputs, branches(body, "t = Relu(x)"))).graph.outputs[0].shape is None


def test_an_edit_is_followed_as_far_as_it_changes_things(monkeypatch):
    model = inferred(
        graph(MATRIX, f"u = Transpose<perm=[1,0]>(x) s = Size(u) r = Relu(s) {branches('t = Abs(u)', 't = Neg(u)')}")
    )
    seen = []
    for op, rule in list(RULES.items()):
        monkeypatch.setitem(RULES, op, lambda node, rule=rule: seen.append(node.op) or rule(node))
    infer_shapes(model)
    assert not seen
    next(iter(model.graph)).set_attributes(perm=(0, 1))
    revision = model.revision
    infer_shapes(model)
    assert seen == ["Transpose", "Size", "If", "Abs", "Neg"]
    assert (text(model.graph.outputs[0].shape), model.revision) == ("N H", revision)


@pytest.mark.parametrize(("rule", "expected"), [(broadcast_rule, "N H"), (lambda node: Inferred(1, [2, None]), "2 ?")])
def test_a_rule_for_a_custom_operator(rule, expected, monkeypatch):
    proto = graph("float[N,1] x, float[H] z", "y = com.microsoft.Blend(x, z)")
    assert inferred(proto).graph.outputs[0].shape is None
    monkeypatch.setitem(RULES, "com.microsoft::Blend", None)  # so that it is taken out again
    register_shape_rule("com.microsoft::Blend", rule)
    assert text(inferred(proto).graph.outputs[0].shape) == expected


def test_nominal_sizes():
    inputs = (
        "float[a,3,b,c] image, int64[d,e] ids, float[f,g] audio, float[2,h,8] state, float[8,batch] odd, float[?,5] x"
    )
    model = load(graph(inputs, "y = Relu(x)"))
    guessed = {"a": 1, "b": 224, "c": 224, "d": 1, "e": 128, "f": 1, "g": 16000, "h": 1, "batch": 1, "x[0]": 1}
    assert nominal_sizes(model, {}) == guessed
    assert nominal_sizes(model, {"image": (2, 3, 40, 60)}) == guessed | {"a": 2, "b": 40, "c": 60}


def test_a_waveform_is_long_even_if_its_length_is_called_a_sequence():
    inputs = "float[batch,sequence] x, float[batch,mask_sequence] mask, float[4,1,400] w"
    model = load(graph(inputs, "a = Constant<value_ints=[1]>() u = Unsqueeze(x, a) y = Conv(u, w)"))
    assert nominal_sizes(model) == {"batch": 1, "sequence": 16000, "mask_sequence": 128}


@pytest.mark.parametrize(("name", "size"), [("past + seq", 41), ("past+1", 41), ("total_seq", 41), ("past + s9", 128)])
def test_a_mask_is_as_long_as_the_cache_and_the_new_tokens(name, size):
    model = load(graph("float[1,seq] x, float[1,4,past,8] keys, int64[1,L] mask", "y = Relu(x)"))
    model.graph.inputs[2].declared.type.tensor_type.shape.dim[1].dim_param = name
    assert nominal_sizes(model, {"x": (1, 1), "keys": (1, 4, 40, 8)})[name] == size
    assert nominal_sizes(model, {"mask": (1, 7)})[name] == 7


def test_random_chains(rounds=120):
    rng = random.Random(0)
    sizes = [{"N": 1 + side % 2, "H": side} for side in (1, 2, 3, 4, 5, 8, 13, 30)]
    assert sum(check_at(random_chain(rng), sizes) for _ in range(rounds)) > rounds * 2
