"""Random graphs keep their answers on special values. UNTRANSPOSE_SEEDS=5000 runs more of them."""

import os

import numpy as np
from special_graphs import SpecialGraph

import untranspose

from support import ops, run, runs
from versions import IS_NEWEST

SEEDS = int(os.environ.get("UNTRANSPOSE_SEEDS", "80"))
TARGETS = ("portable", "ort-cpu", "npu")


def check(seed):
    """Returns whether the graph was rewritten."""
    graph = SpecialGraph(seed)
    if graph.opset > 21 and not IS_NEWEST:
        return False
    before = graph.model()
    # From opset 19 on, onnxruntime's AveragePool sums in another order.
    opset = 23 if seed % 4 == 0 and IS_NEWEST and "AveragePool" not in ops(before) else None
    after = untranspose.optimize(before, verify=False, target=TARGETS[seed % 3], opset=opset).model
    for feed in graph.feeds():
        if feed["x"].size or runs(before, feed):
            (expected,), (actual,) = run(before, feed), run(after, feed)
            # An edge gives another answer altogether. Without one, terms of the input's size may cancel.
            peak = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            assert actual.shape == expected.shape
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-3 * peak)
    return ops(after) != ops(before)[:-1]


def test_random_graphs_keep_their_answers_on_special_values():
    rewritten = 0
    for seed in range(SEEDS):
        try:
            rewritten += check(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert rewritten >= SEEDS // 4
