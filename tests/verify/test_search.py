"""With no flags, inputs are found for models that accept only some."""

import numpy as np
import onnx
import pytest

from untranspose.errors import CannotVerifyError
from untranspose.verify import verify_models

from support import parse


def shapes_for(text, **weights):
    model = parse(text, opset=21, ir_version=10)
    for name, shape in weights.items():
        data = np.random.default_rng(0).standard_normal(shape).astype("f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    verification = verify_models(model, model)
    assert verification.warnings == ()
    assert len(verification.input_shapes) >= 2
    return verification.input_shapes[:2]  # the edges follow


def test_sizes_are_distinct_above_one_and_differ_between_runs():
    first, second = (run["x"] for run in shapes_for("g (float[N,3,?,C] x) => (float[] y) { y = Relu(x) }"))
    assert len(set(first)) == len(set(second)) == 4
    assert min(first + second) > 1
    assert all(first[axis] != second[axis] for axis in (0, 2, 3))


def test_sides_that_must_be_multiples():
    runs = shapes_for("""g (float[N,1,H,W] x) => (float[] y) <float[4] s = {1, 1, 64, 64}> {
        p = MaxPool<kernel_shape=[64,64], strides=[64,64]>(x)  u = Resize(p, , s)  y = Concat<axis=1>(x, u) }""")
    assert runs[0] != runs[1]
    assert all(run["x"][2] != run["x"][3] for run in runs)


def test_sizes_that_are_declared_free_but_fixed_by_weights():
    runs = shapes_for(
        """g (float[N,C,H,W] x) => (float[] y) <int64[3] s = {0, 4, -1}> {
        p = Conv<strides=[16,16]>(x, w)  t = Reshape(p, s)  y = Add(t, positions) }""",
        w=(4, 3, 16, 16),
        positions=(4, 196),
    )
    assert runs[0]["x"][1:] == (3, 224, 224)


def test_features_and_frames_fixed_by_weights():
    runs = shapes_for(
        "g (float[N,F,T] x) => (float[] y) { c = Conv<strides=[2], pads=[1,1]>(x, w)  y = Add(c, positions) }",
        w=(4, 80, 3),
        positions=(4, 1500),
    )
    assert runs[0]["x"][1:] == (80, 3000)


def test_a_dense_layer_on_a_free_size():
    assert shapes_for("g (float[N,K] x) => (float[] y) { y = MatMul(x, w) }", w=(37, 2))[0]["x"][1] == 37


def test_long_audio():
    runs = shapes_for("g (float[N,1,T] x) => (float[] y) { y = Conv<dilations=[10000]>(x, w) }", w=(1, 1, 3))
    assert runs[0]["x"][2] > 20000


@pytest.mark.parametrize("dims", ["B,4,P,8", "?,4,?,8", "?,?,?,?"])
def test_a_decoder_with_caches_and_a_mask_over_past_and_present(dims):
    layers = range(6)
    caches = ", ".join(f"float[{dims}] past{layer}" for layer in layers)
    body = " ".join(
        f"""k{i} = Concat<axis=2>(past{i}, h{i})  t{i} = Transpose<perm=[0,1,3,2]>(k{i})  s{i} = MatMul(h{i}, t{i})
        m{i} = Add(s{i}, bias)  p{i} = Softmax(m{i})  h{i + 1} = MatMul(p{i}, k{i})"""
        for i in layers
    )
    runs = shapes_for(
        f"""g (int64[B,S] ids, int64[B,T] mask, {caches}) => (float[] h6) <int64[2] axes = {{1, 2}}> {{
        e = Gather(table, ids)  h0 = Transpose<perm=[0,2,1,3]>(e)  u = Unsqueeze(mask, axes)  bias = Cast<to=1>(u)
        {body} }}""",
        table=(11, 4, 8),
    )
    assert all(run["mask"][1] == run["ids"][1] + run["past0"][2] for run in runs)


def test_a_batch_that_must_be_one():
    text = "g (float[N,6] x) => (float[2,3] y) <int64[2] s = {2, 3}> { y = Reshape(x, s) }"
    assert shapes_for(text) == ({"x": (1, 6)},) * 2


def test_indices_into_computed_data_and_lengths_stay_in_range():
    shapes_for("g (float[3,4] x, int64[5,6] i) => (float[] y) { r = Relu(x)  y = Gather(r, i) }")
    shapes_for("g (float[T,N,2] x, int64[N] n) => (float[] y) { y = ReverseSequence(x, n) }")
    shapes_for("g (float[3,4] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }")


def test_values_on_which_results_are_finite_are_preferred():
    shapes_for("g (float[50,2] x) => (float[2] y) <int64[1] a = {0}> { l = Log(x) y = ReduceSum<keepdims=0>(l, a) }")


def test_an_input_of_unknown_rank():
    runs = shapes_for("g (float[] x) => (float[] y) { y = Transpose<perm=[1,0]>(x) }")
    assert len(runs[0]["x"]) == 2


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        ("g (float[N] x) => (float[] y) <int64[2] s = {97, 89}> { y = Reshape(x, s) }", "--test-input-shape"),
        (
            "g (float[3] x) => (float[] y) <int64[1] s = {4}> { n = Neg(s) i = Add(n, n) y = Gather(x, i) }",
            "--test-data",
        ),
        ('<ir_version: 9, opset_import: ["lab" : 1]> g (float[2] x) => (float[2] y) { y = lab.Op(x) }', "--custom-ops"),
        (f"g (float[2] x) => (float[2] {'y' * 400}) {{ {'y' * 400} = Erfc(x) }}", ": This is an .* for Erfc"),
    ],
)
def test_an_original_that_does_not_run(text, flag, capfd):
    with pytest.raises(CannotVerifyError, match=flag) as caught:
        verify_models(parse(text), parse(text))
    assert "--no-verify" in str(caught.value)
    assert "onnxruntime::" not in str(caught.value)
    assert capfd.readouterr() == ("", "")
