"""Winograd's convolution along one axis, in a spelling that moves no data.

A tile of m results of a kernel with k taps takes m + k - 1 products rather than m * k. A Conv with one input channel
takes each tile of the signal to that many points, a MatMul mixes the channels at each point, and a ConvTranspose
interpolates the results.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from untranspose.analysis.layers import plain_layer
from untranspose.analysis.weights import computed, rounded
from untranspose.choose.cost import Work, total_work, work, work_of
from untranspose.ir import Model
from untranspose.passes.restructure.toom_cook import LOSES_DIGITS, MOST_POINTS, transforms
from untranspose.rewrite import Builder, Match, Replacement, const, op, require, rule
from untranspose.rewrite.guards import require_free_order
from untranspose.rewrite.work import built_for, require_less_work

_LONGEST_TILE = 4
_FEWEST_TILES = 64  # with fewer, the time goes into reading the larger weights
_FEWEST_CHANNELS = 192
_FEW_NODES = 64  # a smaller model counts as one of this size
_LANES = 8  # OpenVINO's ConvTranspose is no faster with fewer output channels, so it does this many blocks at once


class _Whole:
    """The model's work, summed once in a pass."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._work: Work | None = None

    def at(self, sizes: Mapping[str, int]) -> Work:
        self._work = self._work or total_work(self._model, sizes)
        return self._work


@rule(
    op.Conv("x", const("w"), ..., group=1),
    "float[N,4,258] s, weight[192,4,1] u, weight[200,192,5] w, weight[200] b: x = Conv(s, u)"
    "  y = Conv<pads=[2,1]>(x, w, b)",
    finite="x",  # a tile mixes frames that the Conv keeps apart
    is_on=False,
    caveat=LOSES_DIGITS,
)
def conv_in_tiles(m: Match, build: Builder) -> Replacement:
    """A wide Conv along a signal of known length, if it takes much of the model's time, is computed as Winograd's."""
    f = plain_layer(m.root.output)
    if f is None or f.window is None:
        return None
    require(min(f.inputs, f.outputs) >= _FEWEST_CHANNELS and f.outputs % _LANES == 0, "it has too few or odd channels")
    require({*f.window.strides, *f.window.dilations} == {1}, "it is strided or dilated")
    taps, (batch, _, *sides), (_, _, *results) = math.prod(f.kernel), m.shape("x"), m.shape()
    along = f.kernel.index(max(f.kernel))
    length, count = sides[along], results[along]
    across = {size for sizes in (f.kernel, sides, results) for axis, size in enumerate(sizes) if axis != along}
    require(across <= {1} and 2 < taps < MOST_POINTS, "it is no Conv of 3 to 7 taps along a signal")
    tile = min(_LONGEST_TILE, MOST_POINTS + 1 - taps)
    if not isinstance(count, int) or count < tile * _FEWEST_TILES:
        return None
    require_free_order(m.root)

    whole = build.once(_Whole).at(build.sizes)
    data, kernel, result = transforms(tile, taps)
    points, spare = len(data), -count % tile
    before, after = f.window.pads[along :: len(sides)]
    signal = build.reshape(m["x"], (batch, 1, f.inputs, length))
    values = build.Conv(
        signal, data[:, None, None].astype(np.float32), strides=[1, tile], pads=[0, before, 0, after + spare]
    )
    by_tap = computed((taps, f.outputs * f.inputs), lambda weights: weights.reshape(-1, taps).T, f.weights)
    weights = build.reshape(build.MatMul(kernel.astype(np.float32), rounded(by_tap)), (points, f.outputs, f.inputs))
    blocks = build.reshape(
        build.MatMul(weights, values), (batch, points * _LANES, f.outputs // _LANES, (count + spare) // tile)
    )
    spread = np.einsum("tp,gh->pght", result, np.eye(_LANES)).reshape(-1, _LANES, 1, tile).astype(np.float32)
    y = build.reshape(build.ConvTranspose(blocks, spread, strides=[1, tile], pads=[0, 0, 0, spare]), m.shape())
    if f.bias:
        y = build.Add(y, rounded(computed((f.outputs, *[1] * len(sides)), np.asarray, f.bias)))

    new = built_for(build, y)
    saved = work(m.root, build.sizes).time - work_of(new, build.sizes).time
    require(
        saved / whole.time > len(new) / max(whole.nodes, _FEW_NODES),
        "it would add a larger share of nodes than it saves of time",
    )
    return require_less_work(build, [m.root], y)
