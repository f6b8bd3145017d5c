"""Convs for an accelerator that computes on tiles of pixels and channels, and pays for each tile in full."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from untranspose.analysis import range_of, spoils_all_outputs
from untranspose.analysis.layers import Window, plain_layer
from untranspose.analysis.weights import computed
from untranspose.choose.cost import tile_count
from untranspose.ir import Value
from untranspose.ir.tensor import Array
from untranspose.layout.ranks import tiles
from untranspose.passes.base import RulePass
from untranspose.passes.restructure.linear.maps import applied
from untranspose.rewrite import Builder, DeclinedError, Match, Replacement, const, op, require, rule
from untranspose.rewrite.guards import require_free_order

_MOVE_TAPS = 24  # what moving the input into blocks costs, in taps of a kernel


def _cut_or_padded(x: Value, sides: list[int], wanted: list[int], build: Builder) -> Value:
    spare = [new - old for old, new in zip(sides, wanted, strict=True)]
    if min(spare) < 0:
        x = build.Slice(x, starts=[0] * len(sides), ends=wanted, axes=range(2, len(sides) + 2))
    return build.Pad(x, pads=[0] * (len(sides) + 4) + [max(each, 0) for each in spare]) if max(spare) > 0 else x


@rule(
    op.Conv("x", const("w"), ..., group=1),
    "float[N,3,20,14] x, weight[5,3,7,7] w, weight[5] b:"
    "  c = Conv<strides=[4,4], pads=[2,3,2,1]>(x, w, b)  y = GlobalAveragePool(c)",
    "float[N,2,63] x, weight[3,2,40] w: y = Conv<strides=[5], pads=[5,0]>(x, w)",
    "float[N,2,5,22] x, weight[3,2,3,18] w: y = Conv<strides=[1,3], pads=[1,3,0,2]>(x, w)",
)
def stride_into_channels(m: Match, build: Builder) -> Replacement:
    """A strided Conv with few channels becomes a space-to-depth and a Conv with a smaller kernel."""
    require(build.target.tile_depth > 1, "the target does not compute in tiles")
    f = plain_layer(m.root.output)
    sides, counts = ([size for size in shape[2:] if isinstance(size, int)] for shape in (m.shape("x"), m.shape()))
    if f is None or (window := f.window) is None or not len(sides) == len(counts) == len(f.kernel) or 0 in sides:
        raise DeclinedError("its sizes or its padding are not known")
    require_free_order(m.root)
    steps, rank = window.strides, len(sides)
    is_square = rank == 2 and steps[0] == steps[1]
    require(
        set(window.dilations) == {1} and rank <= 2 and (is_square or math.prod(steps[:-1]) == 1), "it has no blocks"
    )
    require(not is_square or f.kernel != steps, "compilers do this by themselves for patches")

    # Pad the kernel with zeros, so that it starts and ends at the border of a block.
    before = [tiles(pad, step) for pad, step in zip(window.pads, steps, strict=False)]
    ahead = [blocks * step - pad for blocks, step, pad in zip(before, steps, window.pads, strict=False)]
    kernel = [tiles(zeros + taps, step) for zeros, taps, step in zip(ahead, f.kernel, steps, strict=True)]
    behind = [
        size * step - zeros - taps for size, step, zeros, taps in zip(kernel, steps, ahead, f.kernel, strict=True)
    ]
    is_harmless = not any((*ahead, *behind)) or range_of(m["x"]).is_finite or spoils_all_outputs(m.root.output)
    require(is_harmless, "a tap of zero might turn an infinity into a NaN further off")
    channels = f.inputs * math.prod(steps)
    old = math.prod(f.kernel) * tile_count(build.target, channels=f.inputs)
    new = math.prod(kernel) * tile_count(build.target, channels=channels)
    require(max(2 * new, new + _MOVE_TAPS) <= old, "it would save too few taps")

    read = [count + taps - 1 - pad for count, taps, pad in zip(counts, kernel, before, strict=True)]
    blocks = [min(tiles(side, step), most) for side, step, most in zip(sides, steps, read, strict=True)]
    after = [most - size for most, size in zip(read, blocks, strict=True)]
    require(min(blocks) > 0, "it reads nothing but padding")

    def in_blocks(weights: Array) -> Array:
        padded = np.pad(weights, [(0, 0), (0, 0), *zip(ahead, behind, strict=True)])
        split = padded.reshape(f.outputs, f.inputs, *np.ravel([kernel, steps], "F"))
        return np.asarray(split.transpose(0, *range(3, split.ndim, 2), 1, *range(2, split.ndim, 2)))

    weights = computed((f.outputs, channels, *kernel), in_blocks, f.weights)
    require(build.room.take(4 * (weights.size - f.weights.size)), "the file would grow too much")
    x = _cut_or_padded(m["x"], sides, [size * step for size, step in zip(blocks, steps, strict=True)], build)
    if is_square:
        x = build.SpaceToDepth(x, blocksize=steps[0])
    else:
        x = build.reshape(build.Transpose(x, perm=(0, *range(2, rank + 2), 1)), (m.shape()[0], *blocks, channels))
        x = build.Transpose(x, perm=(0, rank + 1, *range(1, rank + 1)))
    return applied(replace(f, weights=weights, window=Window((1,) * rank, (1,) * rank, (*before, *after))), x, build)


class FillTiles(RulePass):
    """For a target that computes in tiles, give a Conv enough channels to fill them."""

    name = "fill-tiles"
    phase = "lower"
    rules = (stride_into_channels,)
