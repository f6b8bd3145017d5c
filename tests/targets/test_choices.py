"""Each form and each decision of a target changes a graph, and results stay the same either way."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import untranspose
from untranspose.targets import TARGETS, files

from support import assert_same, ops, parse

FIRST, LAST, SWAP = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,2,1]>"
HEADS, TURN = "Transpose<perm=[0,2,1,3]>", "Transpose<perm=[0,1,3,2]>"


def graph(inputs, body, opset=18, **weights):
    model, rng = parse(f"g ({inputs}) => (y) {{ {body} }}", opset, 10), np.random.default_rng(0)
    for name, data in weights.items():
        array = rng.random(data, np.float32) if isinstance(data, tuple) else np.array(data)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def between(before, call, after, shape, opset=18, **weights):
    return graph(f"float{shape} x", f"a = {before}(x) b = {call} y = {after}(b)", opset, **weights)


# For each form: a graph that gains by it, and the operator that it introduces, if any.
FORMS = {
    "batch-norm-as-arithmetic": (
        between(FIRST, "BatchNormalization(a, w, w, w, w)", LAST, [1, 5, 6, 4], w=(4,)),
        "Mul",
    ),
    "channels-last-resize": (
        between(FIRST, 'Resize<mode="linear">(a, , by)', LAST, [1, 5, 6, 4], by=np.float32([1, 1, 2, 2])),
        None,
    ),
    "conv-as-matmul": (between(FIRST, "Conv(a, w)", LAST, [1, 5, 6, 4], w=(3, 4, 1, 1)), "MatMul"),
    "dense-as-conv": (between(LAST, "MatMul(a, w)", FIRST, [1, 4, 5, 6], w=(4, 3)), "Conv"),
    "einsum-as-matmul": (
        graph("float[4,40,50] x, float[4,50,60] w", 'y = Einsum<equation="bij,bjk->bik">(x, w)'),
        "MatMul",
    ),
    "layer-norm-as-arithmetic": (between(LAST, "LayerNormalization(a, w)", FIRST, [1, 4, 5, 6], w=(4,)), "ReduceMean"),
    "matmul-as-gemm": (graph("float[3,4] x, float[5,4] z", "t = Transpose(z) y = MatMul(x, t)"), "Gemm"),
    "mirrored-trilu": (between(SWAP, "Trilu(a)", SWAP, [2, 3, 4]), None),
    "move-as-swaps": (graph("float[20,30,40] x", "y = Transpose<perm=[2,1,0]>(x)"), None),
    "packed-heads": (between(HEADS, "Attention(a, a, a)", HEADS, [2, 5, 3, 4], 23), None),
    "per-head-matmul": (
        graph("float[2,5,8] x", f"a = MatMul(x, w) b = Reshape(a, s) y = {HEADS}(b)", w=(8, 12), s=[2, 5, 3, 4]),
        None,
    ),
    "planar-conv": (graph("float[1,16,600] x", "y = Conv(x, w)", w=(16, 16, 3)), None),
    "pool-as-reduction": (between(FIRST, "GlobalMaxPool(a)", "Neg", [1, 5, 6, 4]), "ReduceMax"),
    "sum-as-matmul": (graph("float[2,100,64] x", "y = ReduceSum(x, axes)", axes=[1]), "MatMul"),
    "swapped-matmul": (between(SWAP, "MatMul(a, w)", SWAP, [2, 4, 5], w=(2, 4, 3)), None),
    "turned-window": (between(TURN, "MaxPool<kernel_shape=[2,3]>(a)", TURN, [1, 2, 5, 6]), None),
}


def only(*forms):
    return {name: name in forms for name in FORMS}


def optimized(model, **keys):
    """The operators of the result for a variant of `ort-cpu`, which is read from a file."""
    Path("mine.toml").write_text(replace(TARGETS["ort-cpu"], **keys).to_toml(), encoding="utf-8")
    result = untranspose.optimize(model, verify=False, target="mine.toml", passes="normalize-permutations").model
    assert_same(model, result)
    return ops(result)


def test_every_form_has_an_example():
    assert files.built_in("portable")["forms"].keys() == FORMS.keys()


@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_used_only_if_the_target_allows_it_and_has_its_operators(form, workdir):
    model, introduced = FORMS[form]
    allowed, forbidden = optimized(model, forms=only(form), prices={form: -0.5}), optimized(model, forms=only())
    assert allowed != forbidden
    if introduced:
        assert introduced in set(allowed) - set(forbidden)
        assert optimized(model, forms=only(form), prices={form: -0.5}, lacks=frozenset([introduced])) == forbidden


@pytest.mark.parametrize(("target", "transposes"), [("portable", 2), ("ort-cpu", 0)])
def test_only_onnxruntime_gets_a_bilinear_resize_with_its_channels_last(target, transposes):
    model, _ = FORMS["channels-last-resize"]
    assert untranspose.optimize(model, verify=False, target=target).report.after.transposes == transposes


@pytest.mark.parametrize(("price", "expected"), [(1.9, ["Conv"]), (2.1, ["Transpose", "MatMul", "Transpose"])])
def test_a_price_is_in_moves_of_the_output(price, expected, workdir):
    model = between(LAST, "MatMul(a, w)", FIRST, [1, 16, 20, 30], w=(16, 16))
    found = optimized(model, forms=only("dense-as-conv"), prices={"dense-as-conv": price})
    assert [op for op in found if op != "Reshape"] == expected


@pytest.mark.parametrize(("cost", "transposes"), [(1.9, 0), (2.1, 2)])
def test_a_strided_operator_costs_what_the_target_says(cost, transposes, workdir):
    model = between(LAST, "Softmax(a)", FIRST, [1, 16, 20, 30])
    assert optimized(model, strided={"Softmax": cost}).count("Transpose") == transposes


@pytest.mark.parametrize("key", ["counts_saved_time", "searches_all_operators"])
def test_a_faster_form_needs_both_the_search_and_the_credit(key, workdir):
    model, _ = FORMS["sum-as-matmul"]
    assert "MatMul" in optimized(model)
    assert "MatMul" not in optimized(model, **{key: False})


def test_attention_and_normalizations_are_kept_apart(workdir):
    body = f"""a = {SWAP}(x) p = Pow(a, two) m = ReduceMean(p, last) e = Add(m, tiny) r = Sqrt(e) n = Div(a, r)
        y = {SWAP}(n)"""
    model = graph("float[2,4,6] x", body, two=np.float32(2), last=[-1], tiny=np.float32(1e-5))
    assert optimized(model, keeps=frozenset(["normalizations"])).count("Transpose") == 2
    assert optimized(model, keeps=frozenset(["attention"])).count("Transpose") == 0


def chosen(model, *forms, **place):
    entries = [{"name": form, "on": True, **place} for form in forms]
    Path("c.json").write_text(json.dumps({"format_version": 2, "choices": entries}))
    result = untranspose.optimize(model, verify=False, choices="c.json").model
    assert_same(model, result)
    return result


@pytest.mark.parametrize(
    ("form", "inputs", "call", "weights", "introduced"),
    [
        ("conv-as-matmul", "float[1,4,5,6] x", "Conv(x, w)", {"w": (3, 4, 1, 1)}, "MatMul"),
        ("dense-as-conv", "float[2,5,4] x", "MatMul(x, w)", {"w": (4, 3)}, "Conv"),
        ("dense-as-conv", "float[5,4] x", "Gemm(x, w, b)", {"w": (4, 3), "b": (3,)}, "Conv"),
        ("layer-norm-as-arithmetic", "float[2,5,4] x", "LayerNormalization(x, w)", {"w": (4,)}, "ReduceMean"),
        ("mirrored-trilu", "float[2,3,4] x", "Trilu(x)", {}, "Transpose"),
        ("sum-as-matmul", "float[2,5,4] x", "ReduceSum(x, axes)", {"axes": [1]}, "MatMul"),
        ("swapped-matmul", "float[2,5,4] x, float[2,4,3] z", "MatMul(x, z)", {}, "Transpose"),
    ],
)
def test_a_form_for_a_site_is_taken_though_no_transpose_is_near(form, inputs, call, weights, introduced, workdir):
    assert introduced in ops(chosen(graph(inputs, f"y = {call}", **weights), form, site="y"))


def test_a_form_that_is_chosen_is_taken_and_changes_nothing_else(workdir):
    model = graph("float[1,16,600] x", "c = Conv(x, w) y = ReduceSum(c, axes)", w=(16, 16, 3), axes=[1])
    assert "Reshape" in ops(chosen(model, "planar-conv"))
    assert "Reshape" not in ops(chosen(model))
    for model in (FORMS["sum-as-matmul"][0], Path(__file__).parents[2] / "models" / "tf_mlp_mixer.onnx"):
        model = onnx.load(model) if isinstance(model, Path) else model
        assert chosen(model, "mirrored-trilu") == chosen(model)
