"""Small graphs on which a property once failed, or which the random ones seldom reach."""

import numpy as np
import pytest

from layout_oracle import Setup, assert_sound
from support import ops, parse, random_feed

SELECTED = """
g (float[n,3,4,5] x, bool[3] mask) => (float[?,?,?,?] y) {
    kept = Compress<axis=1>(x, mask)
    y = Transpose<perm=[0,3,1,2]>(kept)
}"""


def with_masks(model):
    return [{**random_feed(model), "mask": np.arange(3) < count} for count in (2, 0, 3)]


def test_a_transpose_stays_behind_a_selection():
    model = parse(SELECTED)
    assert ops(assert_sound(model, with_masks(model))) == ["Compress", "Transpose"]


def test_a_computed_reshape_of_an_empty_tensor_survives_the_runtimes_fusion():
    model = parse("""
        g (float[3,n,3,3,3] x, bool[3] mask) => (float[?,?,?,?,?] y) {
            kept = Compress<axis=2>(x, mask)
            y = Transpose<perm=[4,3,2,0,1]>(kept)
        }""")
    assert "Reshape" in ops(assert_sound(model, with_masks(model), Setup("fold-flattenable{always=true}")))


def test_a_transpose_goes_behind_a_reduction_over_the_batch():
    model = parse("""
        g (float[batch,5,3,2] x) => (float[?,?,?] y) {
            t = Transpose<perm=[2,0,1,3]>(x)
            y = ReduceMax<axes=[1], keepdims=0>(t)
        }""", opset=13)  # fmt: skip
    assert ops(assert_sound(model, [random_feed(model)])) == ["ReduceMax", "Transpose"]


@pytest.mark.parametrize("dims", [[2, 3, 4], [2, 3, 5, 4], [2, 1, 3, 4], [2, 3, 1, 4], [2, 3, 5, 2, 4]])
@pytest.mark.parametrize("from_end", [0, 1])
def test_no_transpose_ends_where_onnxruntime_dies_on_it(dims, from_end):
    """The move goes to the narrow type, but not directly ahead of the Cast."""
    perm = list(range(1, len(dims)))
    perm.insert(len(perm) - from_end, 0)
    model = parse(f"""
        g (float16{dims} x, float[{dims[perm[-1]]},4] w) => (float[{",".join("?" * len(dims))}] y) {{
            wide = Cast<to=1>(x)
            t = Transpose<perm={perm}>(wide)
            y = MatMul(t, w)
        }}""")
    assert ops(assert_sound(model, [random_feed(model)]))[-4:] == ["Transpose", "Reshape", "Cast", "MatMul"]


def test_a_wide_concat_loses_every_transpose():
    count = range(40)
    model = parse(f"""
        g ({", ".join(f"float[n,3,2,c{i}] x{i}" for i in count)}) => (float[?,?,?,?] y) {{
            {" ".join(f"t{i} = Transpose<perm=[0,3,1,2]>(x{i})" for i in count)}
            joined = Concat<axis=1>({", ".join(f"t{i}" for i in count)})
            y = Transpose<perm=[0,2,3,1]>(joined)
        }}""")
    assert ops(assert_sound(model, [random_feed(model)])) == ["Concat"]


def test_a_turned_pad_names_no_axes():
    """onnxruntime's optimizer would push the new Transpose through it as if it had none."""
    model = parse("""
        g (float[4,n,4,1] x) => (float[?,?,?,?] y, float[?,?,?,?] z) <int64[4] by = {0,2,0,1}, int64[2] axes = {2,3}> {
            padded = Pad(x, by, "", axes)
            y = Transpose<perm=[2,1,3,0]>(padded)
            z = Transpose<perm=[1,3,0,2]>(padded)
        }""")
    after = assert_sound(model, [random_feed(model)])
    assert [len(node.input) for node in after.graph.node if node.op_type == "Pad"] == [2]


def test_many_unknown_sizes_do_not_outweigh_what_is_forbidden():
    model = parse("""
        g (float[2,3,2,3,2,3,2] x, int64[7] sizes) => (float[?,?,?,?,?,?,?] y) {
            r = Reshape(x, sizes)
            t = Transpose<perm=[4,6,5,1,2,3,0]>(r)
            y = Transpose<perm=[2,0,6,3,4,1,5]>(t)
        }""")
    feed = {**random_feed(model), "sizes": np.array([3, 3, 3, 2, 2, 2, 2])}
    assert ops(assert_sound(model, [feed], Setup("normalize-permutations"))) == ["Reshape", "Transpose"]


def test_a_layout_reaches_a_reduction_from_its_output():
    model = parse("""
        g (float[1,6,1,4] x) => (float[?,?,?,?] y) <int64[4] repeats = {2,1,1,1}> {
            tiled = Tile(x, repeats)
            peak = ReduceMax<axes=[3]>(tiled)
            y = Transpose<perm=[2,1,0,3]>(peak)
        }""", opset=13)  # fmt: skip
    assert ops(assert_sound(model, [random_feed(model)])) == ["Tile", "ReduceMax"]


def test_a_new_output_of_a_scan_body_has_a_rank():
    model = parse("""
        g (float[2,3] x, float[4,1] rows) => (float[?,?,?] y) <int64 trips = {2}, bool yes = {1}> {
            y = Scan(rows) <num_scan_inputs=1, body = scanned (float[1] row) => (float[?,?] back) <float[] last> {
                last = Loop(trips, yes, x) <body = looped (int64 i, bool go, float[?,?] s) => (bool on, float[?,?] n) {
                    on = Identity(go)
                    n = Concat<axis=1>(s, x)
                }>
                there = Transpose(last)
                back = Transpose(there)
            }>
        }""")
    assert "Transpose" not in ops(assert_sound(model, [random_feed(model)]))
