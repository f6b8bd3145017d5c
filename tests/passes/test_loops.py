"""Loops that are unrolled, and the state that a Loop need not carry."""

import pytest

from support import ops

LOOP = """g (float[2] x) => (float[2] y) <int64 n = {{{rounds}}}, bool go = {{1}}, float[2] k = {{1, 2}}> {{
    p, q, r = Loop(n, go, {start}, {start}, {start}) <body = b (int64 i, bool c, float[2] u, float[2] v, float[2] w)
        => (bool d, float[2] e, float[2] f, float[2] h) {{ d = Identity(c)  e = Add(u, v)  f = Neg(v)  h = Abs(w) }}>
    y = Mul(p, x)
}}"""


def test_state_stays_only_if_a_result_depends_on_it(rewrite):
    after = rewrite(LOOP.format(rounds=3, start="x"), "remove-dead")
    assert ops(after) == ["Loop", "Identity", "Add", "Neg", "Mul"]
    assert list(after.graph.node[0].output) == ["p", "q"]


@pytest.mark.parametrize(("rounds", "start", "stays"), [(1, "x", False), (3, "k", False), (3, "x", True)])
def test_a_loop_is_unrolled_where_the_graph_will_not_grow(rewrite, rounds, start, stays):
    after = rewrite(LOOP.format(rounds=rounds, start=start), "unroll-loops")
    assert ("Loop" in ops(after)) == stays
