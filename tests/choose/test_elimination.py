"""The solver against brute force."""

import math
import os
import random
from functools import reduce

import numpy as np
import pytest

from untranspose import ir
from untranspose.choose.elimination import Table, minimize
from untranspose.layout.solver.assignment import Assignment
from untranspose.layout.solver.costs import FORBIDDEN
from untranspose.shapes import infer_shapes, nominal_sizes
from untranspose.targets import TARGETS

from random_graphs import random_case

COUNT = int(os.environ.get("UNTRANSPOSE_RANDOM_GRAPHS", "150"))


def random_problem(seed):
    rng, costs = random.Random(seed), np.random.default_rng(seed)
    domains = [rng.randint(1, 4) for _ in range(rng.randint(1, 7))]
    tables = []
    for _ in range(rng.randint(0, 12)):
        scope = tuple(sorted(rng.sample(range(len(domains)), rng.randint(1, min(3, len(domains))))))
        values = costs.choice([-3, 0, 0, 1, 2**-14, 5, 10**6, FORBIDDEN], [domains[each] for each in scope])
        values.flat[0] = rng.randint(0, 9)  # the present is always possible
        tables.append(Table(scope, values))
    return domains, tables


def cost(tables, values):
    return math.fsum(costs[tuple(values[each] for each in scope)] for scope, costs in tables)


def least(domains, tables):
    spread = (costs.reshape([size if at in scope else 1 for at, size in enumerate(domains)]) for scope, costs in tables)
    return reduce(np.add, spread, np.zeros(domains)).min()


def assert_solves(domains, tables):
    solution = minimize(domains, tables)
    assert not solution.frozen
    assert cost(tables, solution.values) == pytest.approx(least(domains, tables), rel=0, abs=1e-6)


def assert_never_worse(domains, tables):
    for max_table in (1, 4, 20, 300):
        solution = minimize(domains, tables, max_table)
        assert cost(tables, solution.values) <= cost(tables, [0] * len(domains))
        assert not any(solution.values[each] for each in solution.frozen)


def test_random_tables():
    for seed in range(COUNT):
        assert_solves(*random_problem(seed))
        assert_never_worse(*random_problem(seed))


def test_the_problems_of_random_graphs():
    compared = 0
    for seed in range(COUNT // 2):
        model = ir.load(random_case(seed, steps=3).model)
        infer_shapes(model)
        problem = Assignment(model, list(TARGETS.values())[seed % 3], nominal_sizes(model, {})).objective
        assert_never_worse(problem.domains, problem.tables)
        if len(problem.domains) > 1 and math.prod(problem.domains) <= 1 << 18:
            compared += 1
            assert_solves(problem.domains, problem.tables)
    assert compared > COUNT / 10


def test_ties_go_to_the_present():
    assert minimize([3, 3], [Table((0, 1), 1 - np.eye(3))]).values == [0, 0]


def test_a_hub_with_many_neighbours_is_solved_exactly():
    agree = [Table((0, leaf), 1 - np.eye(2)) for leaf in range(1, 500)]
    solution = minimize([2] * 500, [*agree, Table((7,), np.array([0.5, 0]))])
    assert (solution.values, solution.frozen) == ([1] * 500, [])


def test_a_graph_that_is_wide_throughout_gets_only_so_many_full_tables():
    """Each clique alone fits the cap."""

    def held(cliques):
        pairs = [(8 * at + i, 8 * at + j) for at in range(cliques) for j in range(8) for i in range(j)]
        return minimize([2] * 8 * cliques, [Table(pair, np.eye(2)) for pair in pairs], 256).frozen

    assert not held(10)
    assert held(100)
