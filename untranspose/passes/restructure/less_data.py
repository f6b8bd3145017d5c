"""The pass `compute-what-is-read`."""

from untranspose.passes.base import RulePass
from untranspose.passes.restructure import broadcasts, orientation, picks
from untranspose.rewrite import rules_in


class ComputeWhatIsRead(RulePass):
    """Move Slices and Gathers ahead of the work that they discard, and leave broadcasts to their readers."""

    name = "compute-what-is-read"
    phase = "restructure"
    rules = rules_in(picks, broadcasts, orientation)
