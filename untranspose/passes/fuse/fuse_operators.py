"""The pass `fuse-operators`."""

from __future__ import annotations

from untranspose.passes.base import RulePass
from untranspose.passes.fuse import activations, attention, normalizations
from untranspose.rewrite import rules_in


class FuseOperators(RulePass):
    """Replace spelled-out activations, normalizations and attention by the standard operators that the opset has.

    `--opset 23` gives the smallest graph. The target's `slow_operators` stay spelled out, and so does attention whose
    masks, NaNs or empty inputs the operator would treat differently.
    """

    name = "fuse-operators"
    phase = "fuse"
    rules = rules_in(activations, normalizations, attention)
