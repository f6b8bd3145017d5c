"""Near misses of the algebra rules, and what only shows in the whole pipeline."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import untranspose
from untranspose.rewrite.examples import example_model

from support import assert_same, ops, parse, run


def optimized(model, **options):
    return untranspose.optimize(model, verify=False, **options).model


NEAR_MISSES = {
    "ones that raise the rank": "float[3] x, positive[1,1] p: w = Sign(p)  a = Mul(x, w)  y = Exp(a)",
    "zeros that enlarge": "float[N,1] x: a = Add(x, [0.0, 0.0])  y = Exp(a)",
    "zero minus": "float[N] x: a = Sub(0.0, x)  y = Exp(a)",
    "nearly one": "float[N] x: a = Mul(x, 1.000001)  y = Exp(a)",
    "a small last term": """float[2,2] x, positive[2,2] p: w = Mul(p, 1e-8)  a = Sub(x, p)  y = Add(a, w)""",
    "terms that cancel": "float[2,2] x, weight[2,2] w: a = Add(x, w)  y = Sub(a, w)",
    "scales ahead of a Floor": "float[2,2] x, weight[2,2] w: a = Mul(x, w)  b = Mul(a, w)  y = Floor(b)",
    "integer divisions": "int64[N] x: a = Div(x, 4)  y = Mul(a, 4)",
    "a Cast that truncates": "float[N] x: a = Cast<to=6>(x)  y = Cast<to=11>(a)",
    "the sign of a whole number": "float[N] x: a = Floor(x)  y = Sign(a)",
    "a comparison that may meet NaN": "float[N] x: a = Less(x, 0.0)  y = Not(a)",
    "crossed bounds": "float[N] x: a = Clip(x, 1.0, -1.0)  y = Relu(a)",
    "a Pad after a crop": "float[N,4] x: a = Pad(x, [0, -1, 0, 0])  y = Pad(a, [0, 1, 0, 0])",
    "Pads with two constants": "float[N,4] x: a = Pad(x, [0, 1, 0, 0], 1.0)  y = Pad(a, [0, 1, 0, 0])",
    "Slices from both ends": "float[N] x: a = Slice(x, [0], [5])  y = Slice(a, [0], [-1])",
    "a roll of short rows": """float[N,5,4] x: a, b = Split<axis=1>(x, [2, 3])  y = Concat<axis=1>(b, a)""",
    "Slices with a gap": "float[N,5] x: a = Slice(x, [0], [2], [1])  b = Slice(x, [3], [5], [1])  y = Mul(a, b)",
    "a Scatter backwards": "float[2,1] x: u = Exp(x)  i = Unsqueeze([1, 0], [1])  y = ScatterND(x, i, u)",
    "a sum over another number": "float[N,4] x: s = ReduceSum(x, [1])  y = Div(s, 3.0)",
    "many divisions": "float[N,4096] x, float[N,1] s: e = Exp(s)  r = Reciprocal(e)  y = Mul(x, r)",
    "a Resize by a fraction": """float[N,2,4,4] x: n = Shape<end=1>(x)  s = Concat<axis=0>(n, [2, 6, 6])
        y = Resize(x, , , s)""",
}


@pytest.mark.parametrize("text", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses_stay(text):
    before = optimized(example_model(text), passes="fold-constants")
    assert ops(optimized(before, passes="simplify-algebra,combine-operators")) == ops(before)


def test_a_small_last_term_survives_all_passes():
    model = example_model("float[N] x: a = Sub(1.0, x)  b = Add(a, 1e-8)  y = Log(b)")
    assert_same(model, optimized(model), {"x": np.ones(2, np.float32)})


@pytest.mark.parametrize("first", ["Relu(x)", "Max(x, -1.0)", "Min(x, 3.0)", "Clip(x, -2.0)", "Clip(x, , 2.0)"])
@pytest.mark.parametrize("second", ["Relu(a)", "Max(a, 0.5)", "Min(a, 1.0)", "Clip(a, -0.5)"])
def test_merged_bounds_treat_infinities_and_nan_as_before(first, second):
    before = example_model(f"float[N] x: a = {first}  y = {second}")
    after, feed = optimized(before), {"x": np.array([-np.inf, -5, 0.7, 5, np.inf, np.nan] * 3, np.float32)}
    assert len(ops(after)) == 1
    np.testing.assert_array_equal(run(after, feed), run(before, feed))


def test_layers_share_one_shape(rewrite):
    layer = "s{0} = Shape(v{0})  f{0} = Flatten(v{0})  n{0} = Softmax(f{0})  v{1} = Reshape(n{0}, s{0})"
    layers = " ".join(layer.format(at, at + 1) for at in range(3))
    before = parse(f"g (float[N,H,W] x) => (float[N,H,W] v3) {{ v0 = Exp(x) {layers} }}")
    assert ops(rewrite(before, "fold-shapes")).count("Shape") == 1


def test_pinning_leaves_only_positive_reshape_targets():
    before = example_model("float[N,6,T] x: a = Reshape(x, [0, 2, 3, -1])  y = Softmax<axis=2>(a)")
    after = optimized(before, input_shape={"x": [2, 6, 5]})
    assert [numpy_helper.to_array(each).tolist() for each in after.graph.initializer] == [[2, 2, 3, 5]]


@pytest.mark.parametrize(("rows", "is_folded"), [(1 << 14, True), (64, False)])
def test_a_mask_is_folded_if_it_is_small_beside_the_model(rows, is_folded):
    before = example_model(f"""float[N,{rows}] x, weight[{rows},64] w, weight[64] p: m = MatMul(x, w)
        c = Unsqueeze(p, [1])  d = Sub(p, c)  t = Abs(d)  y = MatMul(m, t)""")
    assert ("Sub" not in ops(optimized(before, passes="fold-constants"))) == is_folded


def test_unread_optional_outputs_go():
    before = example_model("float[N,2,4] x: y, where = MaxPool<kernel_shape=[2]>(x)")
    after = optimized(before)
    assert list(after.graph.node[0].output) == ["y"]
    assert_same(before, after)


@pytest.mark.parametrize("is_external", [False, True])
def test_equal_large_weights_merge_and_others_do_not(tmp_path, is_external):
    before = example_model("float[N,64] x: a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w)")
    weights = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
    other = weights.copy()
    other[-1, -1] += 1
    before.graph.initializer.extend(map(numpy_helper.from_array, (weights, other, weights), "uvw"))
    onnx.save(
        onnx.load_from_string(before.SerializeToString()), tmp_path / "in.onnx", save_as_external_data=is_external
    )
    untranspose.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", verify=False, passes="merge-weights")
    after = onnx.load(tmp_path / "out.onnx")
    assert [each.name for each in after.graph.initializer] == ["u", "v"]
    assert_same(before, after)
