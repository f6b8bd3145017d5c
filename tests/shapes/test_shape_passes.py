import random

import numpy as np
import pytest

from untranspose.ir import check, to_proto
from untranspose.passes.base import Context
from untranspose.passes.canonicalize.fold_shapes import FoldShapes
from untranspose.passes.canonicalize.infer_concat_shapes import InferConcatShapes

from shape_oracle import REFUSALS, graph, inferred, random_chain
from support import assert_same, ops, random_feed, run

IMAGE = "float[N,4,H,W] x"


def rewritten(rewrite, proto):
    """The result of a pass, which must compute the same and leave nothing for a second run."""
    model = inferred(proto)
    rewrite.run(model, Context())
    check(model)
    result = to_proto(model)
    assert_same(proto, result)
    assert_same(proto, result, N=1, H=1, W=1)
    for again in (model, inferred(result)):
        revision = again.revision
        rewrite.run(again, Context())
        assert again.revision == revision
    return result


def case(body, expected, inputs=IMAGE, opset=18, **constants):
    return pytest.param(graph(inputs, body, opset, **constants), expected, id=" ".join(body.split())[-60:])


def picked(source, axis):
    return f"s{axis} = Shape({source}) g{axis} = Gather(s{axis}, i{axis}) d{axis} = Unsqueeze(g{axis}, front)"


AXES = {"i0": 0, "i1": 1, "i2": 2, "i3": 3, "front": [0], "rest": [-1]}
FOLDS = [
    case(f"{picked('x', 0)} t = Concat<axis=0>(d0, rest) y = Reshape(x, t)", "Reshape", **AXES),
    case(f"{picked('x', 1)} p = Concat<axis=0>(d1, d1) y = Pad(x, p, , rest)", "Pad", **AXES),
    case(f"{picked('x', 1)} y = Slice(x, front, d1, rest)", "Slice", **AXES),
    case("s = Shape(x) g1 = Gather(s, i1) y = Range(i0, g1, i1)", "Identity", **AXES),
    case("y = Shape<start=1, end=2>(x)", "Identity"),
    case("y = Shape(x)", "Shape"),
    case("t = Transpose<perm=[0,2,3,1]>(x) y = Shape(t)", "Shape Gather"),
    case(
        "t = Transpose(x) r = Relu(t) s = Shape(r) y = ConstantOfShape(s)", "Shape Gather Shape Concat ConstantOfShape"
    ),
    case("n = NonZero(x) t = Transpose(n) y = Shape(t)", "NonZero Shape Gather"),
    case(
        f"""t = Transpose<perm=[0,2,3,1]>(x) {picked("t", 1)} {picked("t", 2)}
        c = Concat<axis=0>(d2, d1, rest) y = Reshape(x, c)""",
        "Shape Gather Concat Reshape",
        **AXES,
    ),
    case(  # with two sizes that may be 0, neither 0 nor -1 can stand for them
        """e = Slice(x, a, b, axes) s = Shape(e) i = Cast<to=6>(s) l = Cast<to=7>(i) t = Gather(l, swap)
        y = Reshape<allowzero=1>(e, t)""",
        "Slice Shape Cast Cast Gather Reshape",
        a=[1, 1],
        b=[99, 99],
        axes=[2, 3],
        swap=[3, 2, 1, 0],
    ),
    case(
        f"""s = Shape(x) g1 = Gather(s, i1) c = Equal(g1, four) y = If(c) <then_branch = a () => (t) {{
        {picked("x", 0)} k = Concat<axis=0>(d0, rest) t = Reshape(x, k) }},
        else_branch = b () => (t) {{ t = Flatten(x) }}>""",
        "If Reshape Flatten",
        four=4,
        **AXES,
    ),
]


@pytest.mark.parametrize(("proto", "expected"), FOLDS)
def test_fold_shapes(proto, expected):
    assert sorted(ops(rewritten(FoldShapes(), proto))) == sorted(expected.split())


def test_an_initializer_that_can_be_overridden_is_not_folded():
    proto = graph("float[6] x, int64[2] s", "t = Identity(s) y = Reshape(x, t)", s=[2, 3])
    model = inferred(proto)
    FoldShapes().run(model, Context())
    assert_same(proto, to_proto(model), {"x": np.ones(6, np.float32), "s": np.array([3, 2])})


PARTS = "float[N,2] a, float[N,3] b, float[N,0] e"
CONCATS = [
    case("y = Concat<axis=-1>(a, b)", [(1, "a b")], PARTS),
    case("y = Concat<axis=1>(e, a, e, b)", [(1, "a b")], PARTS),
    case("t = Concat<axis=1>(e, a) y = Relu(t)", [], PARTS),
    case("y = Concat<axis=1>(e, e)", [], PARTS),
    case("y = Concat<axis=0>(e, e)", [(0, "e e")], PARTS),
    case("t = Concat<axis=-1>(a, b) u = Concat<axis=1>(b, t) y = Concat<axis=1>(u, a)", [(1, "b a b a")], PARTS),
    case("t = Concat<axis=0>(a, a) y = Concat<axis=1>(t, t)", [(0, "a a"), (1, "t t")], PARTS),
    case("t = Concat<axis=1>(a, b) y = Concat<axis=1>(t, t)", [(1, "a b"), (1, "t t")], PARTS),
    case("s = Shape<start=1>(a) t = Concat<axis=0>(s, k) y = ConstantOfShape(t)", [], PARTS, k=[3]),
    case(
        "s = Shape<end=1>(x) r = Shape<start=1>(x) t = Concat<axis=0>(s, r) y = ConstantOfShape(t)", [], "float[N,H] x"
    ),
]


@pytest.mark.parametrize(("proto", "expected"), CONCATS)
def test_infer_concat_shapes(proto, expected):
    result = rewritten(InferConcatShapes(), proto)
    concats = [node for node in result.graph.node if node.op_type == "Concat"]
    assert [(node.attribute[0].i, " ".join(node.input)) for node in concats] == expected


def test_random_chains(rounds=40):
    rng, compared = random.Random(5), 0
    for _ in range(rounds):
        proto = random_chain(rng)
        model = inferred(proto)
        for rewrite in (InferConcatShapes(), FoldShapes()):
            rewrite.run(model, Context())
            result = to_proto(model)
            again = inferred(result)
            revision = again.revision
            rewrite.run(again, Context())
            assert again.revision == revision
        for side in (1, 2, 5, 14):
            feed = random_feed(proto, N=2, H=side)
            try:
                run(proto, feed)
            except REFUSALS:
                continue
            assert_same(proto, result, feed)
            compared += 1
    assert compared > rounds
