"""Slices and Gathers move up only through what treats their axis independently."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import untranspose
from untranspose.passes.restructure import picks
from untranspose.rewrite.examples import example_model

from rule_examples import EXAMPLES
from rule_models import REFUSALS, Instance, applies, letters_of
from support import assert_same, ops, random_feed, run


def moved(model):
    result = untranspose.optimize(model, verify=False, passes="compute-what-is-read")
    return result.model, any(step.rules for step in result.report.steps)


@pytest.mark.parametrize("op", sorted(op for op in EXAMPLES if "::" in op or onnx.defs.has(op, 23)))
def test_a_pick_behind_any_operator_along_any_axis(op, monkeypatch):
    monkeypatch.setattr(picks, "require_less_work", lambda *arguments: None)
    rng = np.random.default_rng(0)
    for example in (example for example in EXAMPLES[op] if applies(op, example, 23) and len(example.outputs) == 1):
        instance = Instance(op, example, 23, letters_of(example), "cube", False, rng)
        try:
            (result,) = run(instance.bare(), instance.feed)
        except REFUSALS:
            continue
        for axis in range(result.ndim):
            model = instance.bare()
            model.graph.initializer.append(numpy_helper.from_array(np.array([-1]), "last"))
            model.graph.node.append(helper.make_node("Gather", ["out0", "last"], ["picked"], axis=axis))
            model.graph.output[0].name = "picked"
            assert_same(model, moved(model)[0], instance.feed)


LAYER = """float[N,T,256] x, weight[256,256] w, weight[256] g: k = MatMul(x, w)  t = Transpose<perm=[0,2,1]>(k)
    s = MatMul(x, t)  p = Softmax(s)  a = MatMul(p, x)  r = Add(a, x)  n = LayerNormalization(r, g)  m = MatMul(n, w)"""


@pytest.mark.parametrize(
    "pick", ["Gather<axis=1>(m, 0)", "Gather<axis=-2>(m, [-1, 0])", "Slice(m, [-1], [99999], [1])"]
)
def test_a_layer_runs_on_the_tokens_that_are_read(pick):
    before = example_model(f"{LAYER}  y = {pick}")
    after, has_moved = moved(before)
    assert has_moved
    assert ops(after).index(re.split(r"\W", pick)[0]) < ops(after).index("Softmax")
    assert_same(before, after)
    assert not moved(after)[1]


@pytest.mark.parametrize(
    "tail",
    [
        "u = Gather<axis=1>(m, 0)  v = ReduceMean<keepdims=0>(m, [1])  y = Add(u, v)",
        "u = Softmax<axis=1>(m)  y = Gather<axis=1>(u, 0)",
        "u = CumSum(m, 1)  y = Gather<axis=1>(u, -1)",
        "y = Slice(m, [-1], [-99999], [1], [-2])",
        "u = Gather<axis=1>(m, 0)  y = QuantizeLinear(u, 0.5)",
    ],
)
def test_it_stays_where_more_is_needed(tail):
    assert not moved(example_model(f"{LAYER}  {tail}"))[1]


@pytest.mark.parametrize(
    "heads",
    [
        "u = Unsqueeze(k, [1])  e = Expand(u, [2, 3, 2, 4, 5])  r = Reshape(e, [2, 6, 4, 5])",  # interleaved otherwise
        "u = Unsqueeze(k, [2])  e = Expand(u, [2, 2, 3, 4, 5])  r = Reshape(e, [2, 6, 5, 4])  r2 = Neg(r)",
    ],
)
def test_heads_that_are_repeated_in_another_way_stay(heads):
    before = example_model(
        f"float[2,6,4,4] q, float[2,2,4,5] k: {heads}  y = MatMul({'r2, q' if 'r2' in heads else 'q, r'})"
    )
    assert not moved(before)[1]


@pytest.mark.parametrize(
    ("merged", "perm", "is_swap"),
    [
        ("12, 5, 4", "0,2,1", True),
        ("12, 4, 5", "0,2,1", False),
        ("6, 10, 4", "0,2,1", False),
        ("5, 12, 4", "1,2,0", False),
    ],
)
def test_shared_keys_may_be_transposed_with_their_heads_merged(merged, perm, is_swap):
    before = example_model(f"""float[2,6,3,4] q, float[2,2,5,4] k: u = Unsqueeze(k, [2])  e = Expand(u, [2, 2, 3, 5, 4])
        r = Reshape(e, [2, 6, 5, 4])  f = Reshape(r, [{merged}])  t = Transpose<perm=[{perm}]>(f)
        b = Reshape(t, [2, 6, 4, 5])  y = MatMul(q, b)""")
    assert moved(before)[1] == is_swap


@pytest.mark.parametrize("batch", [3, "N"])
def test_a_pick_within_a_merged_axis_raises_no_rank_above_five(batch):
    before = example_model(f"""float[{batch},4,8,48] x, weight[8,64] w:
        r = Reshape(x, [0, 32, 6, 8])  m = MatMul(r, w)  y = Slice(m, [1], [2], [2])""")
    after, has_moved = moved(before)
    assert has_moved
    assert max(len(value.type.tensor_type.shape.dim) for value in after.graph.value_info) <= 5
    assert_same(before, after, random_feed(before, N=2))
