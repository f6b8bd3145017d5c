"""The solver's work is bounded on graphs that are too wide to solve exactly, and the summary says so."""

import random

import untranspose
from untranspose import ir
from untranspose.layout.solver import objective
from untranspose.layout.solver.assignment import Assignment
from untranspose.passes.layout import normalize_permutations
from untranspose.shapes import infer_shapes
from untranspose.targets import TARGETS

from support import assert_same, parse


def grid(width, depth):
    """Each cell adds a random Transpose of the cell above to the neighbour of that cell."""
    rng, lines = random.Random(0), []
    for row in range(depth):
        for at in range(width):
            lines.append(f"t{row}_{at} = Transpose<perm={rng.sample(range(4), 4)}>(v{row}_{at})")
            lines.append(f"v{row + 1}_{at} = Add(t{row}_{at}, v{row}_{(at + 1) % width})")
    inputs, outputs = (", ".join(f"float[3,3,3,3] v{row}_{at}" for at in range(width)) for row in (0, depth))
    return parse(f"g ({inputs}) => ({outputs}) {{ {' '.join(lines)} }}")


def test_a_wide_grid_is_improved_in_few_rounds_and_the_summary_says_so(monkeypatch):
    monkeypatch.setattr(objective, "MAX_PAIRS", 0)  # which a grid of 800 reaches by itself
    monkeypatch.setattr(normalize_permutations, "MAX_LIMITED_SOLVES", 1)
    plans = []
    monkeypatch.setattr(
        normalize_permutations, "Assignment", lambda *given: plans.append(Assignment(*given)) or plans[-1]
    )
    model = grid(8, 12)
    first, second = (untranspose.optimize(model, verify=False) for _ in range(2))
    assert [bool(plan.changes) for plan in plans] == [True, True]  # without the limit, each change is solved again
    assert first.report.notes == (normalize_permutations.ONLY_IMPROVED,)
    assert first.report.after.transposes < first.report.before.transposes
    assert first.model == second.model
    assert_same(model, first.model)


def test_candidates_are_dropped_until_the_tables_are_small():
    model = ir.load(grid(10, 16))
    infer_shapes(model)
    plan = Assignment(model, TARGETS["portable"], {})
    nets = plan.sites.nets.values()
    pairs = sum(len(net.source.layouts) * len(end.layouts) for net in nets for end in net.readers)
    assert plan.objective.trimmed
    assert pairs <= objective.MAX_PAIRS + objective.PAIRS_PER_NET * len(nets)


def test_a_small_grid_is_solved_exactly_and_has_no_note():
    assert untranspose.optimize(grid(2, 2), verify=False).report.notes == ()
