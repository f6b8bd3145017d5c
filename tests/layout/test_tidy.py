"""`remove-unit-dims`, `fold-flattenable` and `--max-rank`."""

import onnx
import pytest

from layout_oracle import Setup, assert_sound, rewritten
from support import ops, parse, random_feed

UNITS, FOLD = "remove-unit-dims", "fold-flattenable"
ALWAYS = "{always=true}"


def lone(dims, perm, opset=18):
    rank = ",".join("?" * len(perm))
    return parse(f"g (float[{dims}] x) => (float[{rank}] y) {{ y = Transpose<perm={perm}>(x) }}", opset)


def tidied(model, passes=None, **setup):
    return assert_sound(model, [random_feed(model, seed) for seed in (0, 1)], Setup(passes, **setup))


def transposes(model):
    """The input shape and the permutation of each, with 0 for a symbol."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {each.name: each.type.tensor_type.shape.dim for each in (*graph.input, *graph.value_info, *graph.output)}
    found = (node for node in graph.node if node.op_type == "Transpose")
    return [([dim.dim_value for dim in shapes[node.input[0]]], list(node.attribute[0].ints)) for node in found]


@pytest.mark.parametrize("opset", [7, 11, 18])
@pytest.mark.parametrize(
    ("dims", "perm", "expected"),
    [
        ("2,1,1,5", [0, 3, 1, 2], ["Reshape"]),
        ("n,1,1,5", [0, 3, 1, 2], ["Reshape"]),
        ("1,n,m,1,k", [1, 2, 0, 4, 3], ["Squeeze", "Unsqueeze"]),
        ("1,1,5", [1, 0, 2], ["Identity"]),
        ("2,0,5", [2, 1, 0], ["Reshape"]),
    ],
)
def test_a_transpose_that_moves_nothing_goes(dims, perm, expected, opset):
    assert ops(tidied(lone(dims, perm, opset), UNITS)) == expected


@pytest.mark.parametrize("name", [UNITS, FOLD])
def test_by_default_no_node_is_added_to_lower_a_rank(name):
    model = lone("1,56,56,96", [0, 3, 1, 2])
    assert tidied(model, name).graph.node == model.graph.node


@pytest.mark.parametrize(
    ("name", "dims", "perm", "expected"),
    [
        (UNITS, "1,56,56,96", [0, 3, 1, 2], ([56, 56, 96], [2, 0, 1])),
        (FOLD, "1,56,56,96", [0, 3, 1, 2], ([3136, 96], [1, 0])),
        (FOLD, "2,3,4,5", [2, 3, 0, 1], ([6, 20], [1, 0])),
        (FOLD, "2,3,4,5", [0, 1, 3, 2], ([6, 4, 5], [0, 2, 1])),
        (FOLD, "n,4,5,6", [0, 3, 1, 2], ([0, 20, 6], [0, 2, 1])),
        (FOLD, "2,3,4,5", [3, 2, 1, 0], ([2, 3, 4, 5], [3, 2, 1, 0])),
    ],
)
def test_always_lowers_the_rank(name, dims, perm, expected):
    for passes in (name + ALWAYS, f"default,{name}{ALWAYS}"):
        assert transposes(tidied(lone(dims, perm), passes)) == [expected]


@pytest.mark.parametrize(("name", "expected"), [(UNITS, ([2, 3, 4], [2, 0, 1])), (FOLD, ([6, 4], [1, 0]))])
def test_between_reshapes_the_rank_falls_for_free(name, expected):
    model = parse("""
        g (float[24] x) => (float[2,12] y) <int64[4] a = {1,2,3,4}, int64[2] b = {2,12}> {
            r = Reshape(x, a)
            t = Transpose<perm=[0,3,1,2]>(r)
            y = Reshape(t, b)
        }""")
    after = tidied(model, name)
    assert (ops(after), transposes(after)) == (ops(model), [expected])


CHAIN = """
g (float[n,6,4] x) => (float[?,?,?] y{outputs}) <int64[4] a = {{0,2,3,4}}, int64[3] b = {{0,4,6}}> {{
    r = Reshape(x, a)
    t = Transpose<perm=[0,3,2,1]>(r)
    u = Transpose<perm=[0,1,3,2]>(t)
    y = Reshape(u, b)
}}"""


def test_a_chain_becomes_its_shortest_form():
    after = tidied(parse(CHAIN.format(outputs="")), FOLD)
    assert (ops(after), transposes(after)) == (["Transpose"], [([0, 6, 4], [0, 2, 1])])


def test_a_value_that_is_an_output_parts_a_chain():
    assert len(transposes(tidied(parse(CHAIN.format(outputs=", float[?,?,?,?] t")), FOLD))) == 2


def test_two_transposes_with_no_common_refinement_stay_two():
    model = parse("""
        g (float[2,3] x) => (float[3,2] y) <int64[2] a = {2,3}> {
            t = Transpose(x)
            r = Reshape(t, a)
            y = Transpose(r)
        }""")
    assert ops(tidied(model)) == ops(model)


@pytest.mark.parametrize("dims", ["2,3,4,5,6,7", "n,h,4,w,6,7"])
@pytest.mark.parametrize(
    "setup", [{"max_rank": 3}, {"max_rank": 5}, {"target": "npu"}, {"target": "ort-cpu", "max_rank": 4}]
)
def test_a_rank_cap_splits_a_general_move(dims, setup):
    ranks = [len(perm) for _, perm in transposes(tidied(lone(dims, [0, 5, 3, 1, 4, 2]), **setup))]
    assert len(ranks) > 1
    assert max(ranks) <= setup.get("max_rank", 4)


def test_a_rank_cap_splits_nothing_that_merging_axes_brings_under_it():
    assert transposes(tidied(lone("2,3,4,5,6", [0, 3, 4, 1, 2]), max_rank=3)) == [([2, 12, 30], [0, 2, 1])]


def test_split_transposes_share_their_first_step():
    model = parse("""
        g (float[2,3,3,4] x) => (float[3,3,4,2] y) {
            a = Transpose<perm=[1,2,3,0]>(x)
            b = Transpose<perm=[2,1,3,0]>(x)
            y = Max(a, b)
        }""")
    assert len(transposes(tidied(model, max_rank=3))) == 2


def test_what_cannot_be_lowered_is_named():
    after, notes = rewritten(lone("2,3,4", [0, 2, 1]), Setup(max_rank=2))
    assert ops(after) == ["Transpose"]
    assert notes == ["Transpose `y` has rank 3 and could not be lowered to 2."]
