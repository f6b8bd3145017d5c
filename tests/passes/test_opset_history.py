"""Every step of ONNX's changelog is judged, and onnx's own cases bear the judgement out."""

import random

import numpy as np
import onnx
import pytest
from onnx import defs, helper
from operator_cases import FAMILIES, cases_of, conversions, convert, is_valid, opset_of

import untranspose
from untranspose import BadInputError
from untranspose.ops import history, runtimes
from untranspose.passes.lower.opsets.downgrades import DOWNGRADES, LOWEST_OPSET
from untranspose.passes.lower.opsets.upgrades import UPGRADES

from support import assert_same, parse, run
from versions import needs_newest

STEPS = [
    (schema.name, schema.since_version)
    for schema in defs.get_all_schemas_with_history()
    if not schema.domain and defs.has(schema.name, schema.since_version - 1)
]


@pytest.fixture
def any_opset(monkeypatch):
    """As if onnxruntime had every kernel."""
    monkeypatch.setattr(runtimes, "LAST_OPSET", {})


def test_every_step_of_the_installed_onnx_is_judged():
    """If this fails on a new onnx, read its changelog. List each version in ops/history.py, or give it steps."""
    up = [step for step in STEPS if step not in UPGRADES and not history.keeps_meaning(*step, is_raised=True)]
    down = [step for step in STEPS if step not in DOWNGRADES and not history.keeps_meaning(*step, is_raised=False)]
    assert up == []
    assert [step for step in down if step[1] > LOWEST_OPSET] == []


@needs_newest
def test_nothing_is_judged_that_onnx_does_not_have():
    tables = history.COMPATIBLE, history.EXTENDED
    listed = {(op, version) for table in tables for version, ops in table.items() for op in ops}
    assert {*listed, *UPGRADES, *DOWNGRADES} == set(STEPS)


def test_a_version_that_keeps_the_meaning_keeps_the_signature():
    for op, version in STEPS:
        if version > 7 and history.keeps_meaning(op, version, is_raised=True):
            old, new = defs.get_schema(op, version - 1), defs.get_schema(op, version)
            for name, attribute in old.attributes.items():
                assert new.attributes[name].default_value == attribute.default_value, (op, version)
            assert new.min_input <= old.min_input, (op, version)
            assert not new.deprecated, (op, version)


@pytest.mark.parametrize(("old", "new"), [(13, 18), (18, 13)])
def test_a_step_that_nobody_judged_is_refused(monkeypatch, old, new):
    monkeypatch.setitem(history.COMPATIBLE, 14, frozenset())
    with pytest.raises(BadInputError, match=r"Relu 'y' .* opset 14 changed Relu in a way"):
        untranspose.optimize(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", old), opset=new, verify=False)


def test_an_opset_that_onnx_does_not_know_is_not_lowered():
    with pytest.raises(BadInputError, match="does not know opset 99"):
        untranspose.optimize(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", 99), opset=13, verify=False)


@needs_newest
def test_a_sample_of_onnxs_own_cases():
    chooser, outcomes = random.Random(0), {}
    for family in chooser.sample(FAMILIES, 40):
        cases = [case for case in cases_of(family) if "expanded" not in case.name]
        if cases and (options := list(conversions(case := chooser.choice(cases)))):
            model, feed, opset = chooser.choice(options)
            outcomes[case.name, opset_of(model), opset] = convert(model, feed, opset)
    assert {key: outcome for key, outcome in outcomes.items() if outcome not in ("converted", "refused")} == {}
    assert list(outcomes.values()).count("converted") > 20


@needs_newest
@pytest.mark.parametrize(
    ("name", "old", "new", "outcome"),
    [
        ("hammingwindow", 28, 29, "converted"),
        ("hammingwindow_alpha_beta", 29, 28, "converted"),
        ("attention_4d_diff_heads_mask4d_padded_kv", 25, 24, "converted"),
        ("attention_4d_with_past_and_present_qk_matmul_bias_4d_mask_causal", 24, 25, "converted"),  # it stops at 24
        ("attention_4d_with_past_and_present_qk_matmul_bias_4d_mask_causal", 25, 24, "refused"),
        ("cast_FLOAT_to_FLOAT8E4M3FNUZ", 23, 24, "refused"),
        ("cast_no_saturate_FLOAT_to_FLOAT8E4M3FNUZ", 23, 24, "converted"),
        ("bitshift_left_uint8", 28, 27, "refused"),
    ],
)
def test_the_newest_steps(any_opset, name, old, new, outcome):
    [case] = (case for case in cases_of(name.partition("_")[0]) if case.name == f"test_{name}")
    model, feed = next((model, feed) for model, feed, _ in conversions(case) if opset_of(model) == old)
    assert convert(model, feed, new) == outcome


@needs_newest
@pytest.mark.parametrize(
    ("inputs", "body", "rank"),
    [
        ("float[2,4,3] a, float[5,4] b, float[5] c", "Gemm<transA=1, transB=1, alpha=2.0, beta=0.5>(a, b, c)", 3),
        ("float[2,3,4] a", "MeanVarianceNormalization<axes=[0,2], epsilon=0.5>(a)", 3),
        ("float[4] a, float[4,5] b", "Gemm<transA=1>(a, b)", 1),
        ("float[4,3] a, int32[1,1] b", "GatherND(a, b)", 2),
    ],
)
def test_what_opset_29_added_is_lowered(inputs, body, rank):
    model = parse(f"g ({inputs}) => (float[{','.join('?' * rank)}] y) {{ y = {body} }}", 29, 14)
    tensors, rng = {info.name: info.type.tensor_type for info in model.graph.input}, np.random.default_rng(0)
    feed = {
        name: rng.integers(0, 4, [dim.dim_value for dim in tensor.shape.dim]).astype(
            helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        )
        for name, tensor in tensors.items()
    }
    assert convert(model, feed, 28) == "converted"


@needs_newest
@pytest.mark.parametrize(("old", "new"), [(23, 25), (24, 25), (25, 24), (25, 23)])
@pytest.mark.parametrize(
    ("call", "differs"),
    [
        ("y = Attention(q, k, k, m)", True),
        ("y, a, b = Attention<is_causal=1>(q, k, k, , k, k)", True),
        ("y, a, b = Attention<is_causal=1>(q, q, q, , k, k)", False),
    ],
)
def test_attention_gives_the_same_answers_across_opset_25(old, new, call, differs):
    model = parse(f"g (float[1,1,1,2] q, float[1,1,3,2] k, float[1,3] m) => (float[1,1,1,2] y) {{ {call} }}", old, 11)
    keys = np.arange(6, dtype="f").reshape(1, 1, 3, 2) / 5
    feed = {"q": np.ones((1, 1, 1, 2), "f"), "k": keys, "m": np.full((1, 3), np.finfo("f").min)}
    after = untranspose.optimize(model, opset=new, verify=False).model
    assert_same(model, after, feed)
    assert opset_of(after) == (min(new, 24) if differs else new)


@needs_newest
def test_a_mask_of_one_column_is_still_broadcast():
    """Neither onnxruntime nor onnx's evaluator does that in opset 23, so the mask is given in full to compare."""
    text = "g (float[1,1,3,2] x, float[3,K] m) => (float[1,1,3,2] y) { y = Attention(x, x, x, m) }"
    model, x = parse(text, 23, 11), np.arange(6, dtype="f").reshape(1, 1, 3, 2) / 5
    after = untranspose.optimize(model, opset=24, verify=False).model
    expected = run(model, {"x": x, "m": np.zeros((3, 3), "f")})
    np.testing.assert_allclose(run(after, {"x": x, "m": np.zeros((3, 1), "f")}), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("opset", "text", "flags"),
    [
        (8, "g (float[2,7] x) => (int64[2] y) { y = Shape(x) }", {}),
        (8, "g (float[2,3,4,5,6] x) => (float[5,6,2,3,4] y) { y = Transpose<perm=[3,4,0,1,2]>(x) }", {"max_rank": 3}),
        (6, "g (float[A,B,C,D,E] x) => (float[D,E,A,B,C] y) { y = Transpose<perm=[3,4,0,1,2]>(x) }", {"max_rank": 4}),
        (
            7,
            "g (float[2,7] x, bool c) => (int64[2] y) { y = If(c) <then_branch = t () => (int64[2] a) { a = Shape(x) },"
            " else_branch = e () => (int64[2] b) { v = Transpose(x) b = Shape(v) }> }",
            {},
        ),
    ],
)
def test_passes_write_nothing_that_an_old_opset_lacks(opset, text, flags):
    model = parse(text, opset, 3)
    after = untranspose.optimize(model, verify=False, **flags).model
    assert is_valid(model)
    onnx.checker.check_model(after, full_check=True)
    assert after.ir_version == 3
    assert_same(model, after)
