"""Our work grows in step with the width of a node. It is counted in calls, which no busy machine changes."""

import cProfile
import pstats

import pytest
from wide_graphs import NAMES, wide_graph

import untranspose

from support import assert_same


def calls(name, width):
    before = wide_graph(name, width)
    with cProfile.Profile() as profile:
        after = untranspose.optimize(before, verify=False).model
    assert_same(before, after)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", NAMES)
def test_three_times_the_width_takes_about_three_times_the_work(name):
    calls(name, 2)  # for the imports
    assert calls(name, 60) < 3.2 * calls(name, 20)
