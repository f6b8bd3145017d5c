"""Winograd's convolution F(m, r): a tile of m results of a kernel of size r takes m + r - 1 products, not m * r.

It is written in Convs, which keeps the data in the runtime's own layout and needs no indices. Depthwise Convs take the
input's tiles to the values of a polynomial at m + r - 1 points, one grouped Conv multiplies and sums over channels at
each point, and a MatMul interpolates. The weights are transformed in the graph, for the runtime to fold at load.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from untranspose.ir import Value
from untranspose.ir.sizes import Size, product
from untranspose.layout.fusions import feeding_quantizers
from untranspose.passes.restructure.toom_cook import MOST_POINTS, Transforms, transforms
from untranspose.rewrite import Builder, Match, Replacement, const, op, optional, parameter, require, rule

_CONV = op.Conv("x", const("w"), optional(const("b")), group=1)
_EXAMPLE = "float[N,3,H,W] x, weight[5,3,3,3] w, weight[5] b: y = Conv<pads=[1,2,1,1]>(x, w, b)"


@rule(_CONV, _EXAMPLE, "float[2,3,14,11] x, weight[5,3,5,3] w: y = Conv(x, w)", is_on=False)
def winograd_4x4(m: Match, build: Builder) -> Replacement:
    """A Conv in tiles of 4×4 results, which for a 3×3 kernel takes a quarter of the products."""
    return _tiled(m, build, dict.fromkeys(_wide_axes(m, least=2), 4))


@rule(_CONV, _EXAMPLE, is_on=False)
def winograd_2x2(m: Match, build: Builder) -> Replacement:
    """A Conv in tiles of 2×2 results, which wastes less on a small image."""
    return _tiled(m, build, dict.fromkeys(_wide_axes(m, least=2), 2))


@rule(_CONV, _EXAMPLE, "float[N,3,1,W] x, weight[5,3,1,5] w: y = Conv<pads=[0,2,0,2]>(x, w)", is_on=False)
def winograd_4(m: Match, build: Builder) -> Replacement:
    """A Conv in tiles of 4 results along one axis, which saves fewer products and moves less data."""
    return _tiled(m, build, {_wide_axes(m, least=1)[0]: 4})


@rule(_CONV, _EXAMPLE, is_on=False)
def winograd_6(m: Match, build: Builder) -> Replacement:
    """A Conv in tiles of 6 results along one axis."""
    return _tiled(m, build, {_wide_axes(m, least=1)[0]: 6})


def _wide_axes(m: Match, least: int) -> list[int]:
    """The axes of the image along which the kernel has several taps."""
    axes = [axis for axis, taps in enumerate(m.tensor("w").shape[2:]) if taps > 1]
    require(len(m.tensor("w").shape) == 4 and len(axes) >= least, "its kernel has another shape")
    return axes


def _tiled(m: Match, build: Builder, tiles: Mapping[int, int]) -> Value:
    """The Conv with tiles of these sizes along these axes of the image. Along any other it stays a Conv."""
    conv, taps = m.root, m.tensor("w").shape[2:]
    require(m["x"].dtype == TensorProto.FLOAT and build.opset >= 10, "it needs float32 and opset 10")
    require({*parameter(conv, "strides", ()), *parameter(conv, "dilations", ())} <= {1}, "it is strided or dilated")
    require(all(tile + taps[axis] - 1 <= MOST_POINTS for axis, tile in tiles.items()), "its kernel is too large")
    require(conv not in build.once(feeding_quantizers), "its result is quantized")
    by_axis = {axis: transforms(tile, taps[axis]) for axis, tile in tiles.items()}
    pads, data = _pads(m), m["x"]
    for axis, each in by_axis.items():
        size = m.shape()[2 + axis]
        spare = -size % tiles[axis] if isinstance(size, int) else tiles[axis] - 1  # fills the last tile
        data = _at_points(build, data, axis, each, (pads[axis], pads[axis + 2] + spare))
        pads[axis] = pads[axis + 2] = 0

    points = math.prod(len(each.data) for each in by_axis.values())
    result = build.Conv(data, _weights(m, build, by_axis), *_bias(m, build, points), group=points, pads=pads)
    for axis, each in reversed(by_axis.items()):
        result = _interpolated(build, result, axis, each)
    if result.shape == m.shape():
        return result
    return build.Slice(result, [0, 0], build.vector(m.shape()[2:], m["x"]), [2, 3])


def _pads(m: Match) -> list[int]:
    mode, extents = parameter(m.root, "auto_pad"), [taps - 1 for taps in m.tensor("w").shape[2:]]
    if not mode.startswith("SAME"):
        return list(parameter(m.root, "pads", [0] * 4))
    less, more = [each // 2 for each in extents], [each - each // 2 for each in extents]
    return less + more if mode == "SAME_UPPER" else more + less


def _at_points(build: Builder, data: Value, axis: int, each: Transforms, pads: tuple[int, int]) -> Value:
    """Each tile along `axis` at each point. The points become the outer part of the channels."""
    channels = (data.shape or (0, 0))[1]
    require(isinstance(channels, int) and channels, "its channels are not known")

    def along(size: int, other: int) -> list[int]:
        return [size, other] if axis == 0 else [other, size]

    window = {"strides": along(len(each.result), 1), "pads": along(pads[0], 0) + along(pads[1], 0), "group": channels}
    rows = (row.astype(np.float32).reshape(along(len(row), 1)) for row in each.data)
    return build.Concat(*(build.Conv(data, build.Expand(row, [channels, 1, 1, 1]), **window) for row in rows), axis=1)


def _weights(m: Match, build: Builder, by_axis: Mapping[int, Transforms]) -> Value:
    """One group of filters for each point, with the points of the width outermost, as in the data."""
    filters, channels, *taps = m.tensor("w").shape
    rows, columns = (
        by_axis[axis].kernel[:, None] if axis in by_axis else np.eye(size)[None] for axis, size in enumerate(taps)
    )
    matrix = np.einsum("pyi,qxj->qpijyx", rows, columns).astype(np.float32)
    points, left = len(rows) * len(columns), matrix.shape[-2:]
    flat = build.reshape(m["w"], (filters * channels, math.prod(taps)))
    spread = build.MatMul(flat, matrix.reshape(points, math.prod(taps), -1))
    return build.reshape(spread, (points * filters, channels, *left))


def _bias(m: Match, build: Builder, points: int) -> list[Value]:
    """It goes to the first point, which is 1, and so is added once to each result."""
    if (bias := m.get("b")) is None:
        return []
    zeros = build.Expand(np.float32(0), [(points - 1) * m.tensor("b").size])
    return [build.Concat(bias, zeros, axis=0)]


def _interpolated(build: Builder, values: Value, axis: int, each: Transforms) -> Value:
    """From the points, which are the outer part of the channels, to the results of each tile along `axis`."""
    tile, points = each.result.shape
    batch, all_channels, *image = values.shape or ()
    assert isinstance(all_channels, int)
    channels = all_channels // points
    outer: Size = product([channels, *image[: axis + 1]])
    inner = [size for size in image[axis + 1 :] if size != 1]
    rows = build.reshape(values, (batch, points, product([outer, *inner])))
    results = build.reshape(build.MatMul(each.result.astype(np.float32), rows), (batch, tile, outer, *inner))
    image[axis] *= tile
    return build.reshape(build.Transpose(results, perm=(0, 2, 1, 3)[: 3 + len(inner)]), (batch, channels, *image))
