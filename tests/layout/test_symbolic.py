"""Layouts through shapes that are only partly known."""

import numpy as np
import pytest

import untranspose

from support import assert_same, ops, parse

# The Gathers prove that `x` is not empty, and only then must its sides divide.
WINDOWS = """g (float[N,H,W,3] x) => (float[?,?,3] y, float[?,?,3] top, float[?,3] flat)
    <int64[4] by = {1,1,4,2}, int64[6] places = {0,1,2,4,3,5}, int64[2] window = {4,2}, int64[3] rows = {-1,8,3},
    int64 first = {0}> {
    a = Transpose <perm = [0,3,1,2]> (x)
    s = Shape(a)
    d = Div(s, by)
    all = Concat <axis = 0> (d, window)
    target = Gather(all, places)
    b = Relu(a)
    c = Reshape(b, target)
    e = Transpose <perm = [0,2,4,3,5,1]> (c)
    y = Reshape(e, rows)
    top = Gather <axis = 1> (x, first)
    flat = Gather <axis = 0> (top, first)
}"""


def optimized(model):
    result = untranspose.optimize(model, verify=False).model
    assert untranspose.optimize(result, verify=False).model.graph.node == result.graph.node
    return result


@pytest.mark.parametrize(("height", "width"), [(4, 2), (8, 10), (12, 6)])
def test_a_window_partition_of_any_size_is_a_view(height, width):
    model = parse(WINDOWS)
    result = optimized(model)
    assert ops(result).count("Transpose") == 1
    assert_same(model, result, H=height, W=width)


def test_a_minus_one_that_halves_a_size_is_a_view():
    model = parse("""g (float[N,K,7] x) => (float[N,?,2,7] y) <int64[4] s = {0,7,-1,2}> {
        a = Transpose <perm = [0,2,1]> (x)
        b = Reshape(a, s)
        y = Transpose <perm = [0,2,3,1]> (b)
    }""")
    result = optimized(model)
    assert ops(result) == ["Reshape"]
    assert_same(model, result, K=6)


def test_a_reshape_in_a_branch_proves_nothing():
    model = parse("""g (float[K,3] x, bool c) => (float[?,?] y, float[?,?] z)
        <int64[3] s = {3,-1,2}, int64[2] f = {2,-1}> {
        a = Transpose(x)
        z = Relu(a)
        y = If(c) <
            then_branch = t () => (float[?,?] r) {
                b = Reshape(z, s)
                d = Transpose <perm = [2,1,0]> (b)
                r = Reshape(d, f)
            },
            else_branch = e () => (float[?,?] q) { q = Neg(x) }>
    }""")
    result = optimized(model)
    for rows, taken in ((4, True), (5, False)):
        assert_same(model, result, {"x": np.arange(3.0 * rows, dtype="f").reshape(rows, 3), "c": np.array(taken)})


@pytest.mark.parametrize("source", ["r = Identity(x)", "s = SequenceConstruct(x, x) r = SequenceAt(s, first)"])
def test_a_transpose_tells_the_rank_of_its_input(source):
    model = parse(f"""g (float[] x) => (float[] y) <int64 first = {{0}}> {{
        {source}
        a = Transpose <perm = [1,2,0]> (r)
        b = Softmax(a)
        y = Transpose <perm = [2,0,1]> (b)
    }}""")
    result = optimized(model)
    assert "Transpose" not in ops(result)
    assert_same(model, result, {"x": np.random.default_rng(0).random((2, 3, 4), np.float32)})
