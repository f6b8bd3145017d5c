"""Random graphs keep their results. UNTRANSPOSE_SEEDS=5000 runs more of them."""

import os
from collections import Counter

from algebra_graphs import AlgebraGraph

import untranspose
from untranspose.passes import available_passes

from support import assert_same, ops, runs

SEEDS = int(os.environ.get("UNTRANSPOSE_SEEDS", "150"))


def check(seed):
    """Returns how often each rule fired."""
    graph = AlgebraGraph(seed)
    before = graph.model()
    feeds = [feed for feed in graph.feeds() if runs(before, feed)]
    if not feeds:
        return Counter()
    result = untranspose.optimize(before, verify=False)
    for feed in feeds:
        assert_same(before, result.model, feed)
    assert ops(untranspose.optimize(result.model, verify=False).model) == ops(result.model)
    assert not any("was stopped" in note for note in result.report.notes)
    return sum((Counter(step.rules) for step in result.report.steps), Counter())


def test_random_graphs_keep_their_results_and_reach_most_rules():
    fired = Counter()
    for seed in range(SEEDS):
        try:
            fired += check(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    rules = {rule.name for name in ("simplify-algebra", "combine-operators") for rule in available_passes()[name].rules}
    assert len(rules & set(fired)) >= 0.6 * len(rules)
