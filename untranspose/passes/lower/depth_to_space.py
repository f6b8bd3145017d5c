"""The pass `fuse-depth-to-space`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from math import isqrt
from operator import mul

from untranspose.ir.sizes import Shape, Size
from untranspose.passes.base import RulePass
from untranspose.rewrite import Builder, Match, Replacement, op, require, rule


def _simplest(sizes: Shape, perm: Sequence[int]) -> tuple[list[Size], list[int]]:
    """A Transpose without axes of size 1 and with those that travel together merged: its result's sizes and order."""
    kept = [axis for axis in range(len(sizes)) if sizes[axis] != 1]
    order = [kept.index(axis) for axis in perm if axis in kept]
    runs = [[axis for _, axis in run] for _, run in groupby(enumerate(order), key=lambda pair: pair[1] - pair[0])]
    return [reduce(mul, (sizes[kept[axis]] for axis in run)) for run in runs], [sorted(runs).index(run) for run in runs]


@rule(
    op.Reshape(op.Transpose(op.Reshape("x", ...).named("blocks")).named("moved"), ...),
    """float[N,12,5,7] x: a = Reshape(x, [0, 2, 2, 3, 5, 7])  b = Transpose<perm=[0,3,4,1,5,2]>(a)
    y = Reshape(b, [0, 3, 10, 14])""",
    """float[N,12,5,7] x: a = Reshape(x, [-1, 2, 2, 5, 7])  b = Transpose<perm=[0,3,1,4,2]>(a)
    y = Reshape(b, [-1, 3, 10, 14])""",
    """float[N,3,4,6] x: a = Reshape(x, [0, 3, 2, 2, 3, 2])  b = Transpose<perm=[0,3,5,1,2,4]>(a)
    y = Reshape(b, [0, 12, 2, 3])""",
    exact=True,
)
def move_as_depth_to_space(m: Match, build: Builder) -> Replacement:
    """A Transpose between Reshapes that trades channels for pixels is a DepthToSpace or a SpaceToDepth."""
    require("DepthToSpace" not in build.target.slow_operators, "the target runs it no faster")
    source, result, perm = m.shape("x"), m.shape(), m.node("moved").attributes.get("perm")
    require(len(source) == len(result) == 4 and source[0] == result[0] and perm, "it is not between images")
    if not isinstance(source[1], int) or not isinstance(result[1], int) or not 0 < source[1] != result[1] > 0:
        return None
    deep, wide = (source, result) if source[1] > result[1] else (result, source)
    block = isqrt(max(source[1], result[1]) // min(source[1], result[1]))
    (batch, _, height, width), channels = deep, wide[1]
    require(deep[1] == channels * block * block and wide[2:] == (height * block, width * block), "it has no blocks")
    move = _simplest(m.shape("blocks"), perm or ())
    if deep is result:
        is_it = move == _simplest((batch, channels, height, block, width, block), (0, 3, 5, 1, 2, 4))
        return build.SpaceToDepth(m["x"], blocksize=block) if is_it else None
    if move == _simplest((batch, block, block, channels, height, width), (0, 3, 4, 1, 5, 2)):
        return build.DepthToSpace(m["x"], blocksize=block)
    is_it = move == _simplest((batch, channels, block, block, height, width), (0, 1, 4, 2, 5, 3))
    return build.DepthToSpace(m["x"], blocksize=block, mode="CRD") if is_it else None


class FuseDepthToSpace(RulePass):
    """Write DepthToSpace and SpaceToDepth, once layouts are chosen and the Transposes can merge no further."""

    name = "fuse-depth-to-space"
    phase = "lower"
    rules = (move_as_depth_to_space,)
