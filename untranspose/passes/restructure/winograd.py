"""Winograd's convolution F(m, r): a tile of m results of a kernel of size r takes m + r - 1 products, not m * r.

It is written in Convs, which keeps the data in the runtime's own layout and needs no indices. Depthwise Convs take the
input's tiles to the values of a polynomial at m + r - 1 points, one grouped Conv multiplies and sums over channels at
each point, and a MatMul interpolates. The weights are transformed in the graph, for the runtime to fold at load.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from untranspose.choose.cost import is_fixed, work
from untranspose.ir import Value
from untranspose.ir.sizes import Size, product
from untranspose.ir.tensor import Array
from untranspose.rewrite import Builder, Match, Replacement, op, optional, parameter, require, rule, shape_of, var
from untranspose.rewrite.guards import require_free_order
from untranspose.rewrite.work import require_less_work

# The points of interpolation, besides infinity. Small ones of both signs round little, and more would round too much.
_POINTS = (1, -1, 0, 2, -0.5, -2, 0.5)
MOST_POINTS = len(_POINTS) + 1

_FEWEST_CHANNELS, _FEWEST_RESULTS = 192, 256  # with fewer, the time goes into reading the larger weights
_LEAST_SHARE = 0.1  # of the model's time, which a Conv must take to be tiled without a measurement


def _is_weight(value: Value) -> bool:
    return is_fixed(value) and value.shape is not None and all(isinstance(size, int) for size in value.shape)


_WEIGHTS, _BIAS = (var(name).where(_is_weight, "is not known at load") for name in ("w", "b"))
_CONV = op.Conv("x", _WEIGHTS, optional(_BIAS), group=1)
_TRANSPOSED = op.ConvTranspose("x", _WEIGHTS, optional(_BIAS), group=1, auto_pad="NOTSET")
_AHEAD = "float[N,4,H,W] s, weight[3,4,1,1] u"  # the examples start with a layer, whose results are finite
_EXAMPLE = f"{_AHEAD}, weight[5,3,3,3] w, weight[5] b: x = Conv(s, u)  y = Conv<pads=[1,2,1,1]>(x, w, b)"
_TRANSPOSED_EXAMPLE = (
    f"{_AHEAD}, weight[3,5,4,3] w, weight[5] b: x = Conv(s, u)"
    "  y = ConvTranspose<strides=[2,2], pads=[1,0,1,1]>(x, w, b)"
)
# A tile mixes pixels that the Conv keeps apart, so an infinity or NaN would spread.
_tiling = partial(
    rule, finite="x", is_on=False, caveat="wrote a Conv in Winograd's tiles, which lose most of their accuracy in int8"
)


# Those that win most often come first, as tuning tries them in this order.
@_tiling(_CONV, _EXAMPLE, f"{_AHEAD}, weight[5,3,5,3] w: x = Conv(s, u)  y = Conv(x, w)")
def winograd_4x4(m: Match, build: Builder) -> Replacement:
    """Winograd's convolution in tiles of 4×4 results, which for a 3×3 kernel takes a quarter of the products."""
    conv = _plain_conv(m, build)
    return _cropped(m, build, _tiled(build, conv, dict.fromkeys(conv.wide_axes(least=2), 4)))


@_tiling(_CONV, _EXAMPLE, f"{_AHEAD}, weight[5,3,1,5] w: x = Conv(s, u)  y = Conv<pads=[0,2,0,2]>(x, w)")
def winograd_4(m: Match, build: Builder) -> Replacement:
    """A Conv in tiles of 4 results along one axis, which saves fewer products and moves less data."""
    conv = _plain_conv(m, build)
    return _cropped(m, build, _tiled(build, conv, {conv.wide_axes(least=1)[0]: 4}))


@_tiling(_CONV, _EXAMPLE)
def winograd_6(m: Match, build: Builder) -> Replacement:
    """A Conv in tiles of 6 results along one axis."""
    conv = _plain_conv(m, build)
    return _cropped(m, build, _tiled(build, conv, {conv.wide_axes(least=1)[0]: 6}))


@_tiling(_CONV, _EXAMPLE)
def winograd_2x2(m: Match, build: Builder) -> Replacement:
    """A Conv in tiles of 2×2 results, which wastes less on a small image."""
    conv = _plain_conv(m, build)
    return _cropped(m, build, _tiled(build, conv, dict.fromkeys(conv.wide_axes(least=2), 2)))


@_tiling(_TRANSPOSED, _TRANSPOSED_EXAMPLE)
def winograd_by_phases(m: Match, build: Builder) -> Replacement:
    """A strided ConvTranspose as a Conv for each phase of the stride, in tiles of 5×5 results."""
    conv = _phases(m, build)
    return _from_phases(m, build, _tiled(build, conv, dict.fromkeys(conv.wide_axes(least=2), 5)))


@rule(
    _TRANSPOSED,
    _TRANSPOSED_EXAMPLE,
    finite="x",
    is_on=False,
    caveat="left a Conv whose weights are computed at load, where no quantizer finds them",
)
def conv_by_phases(m: Match, build: Builder) -> Replacement:
    """A strided ConvTranspose as a Conv with a set of filters for each phase of the stride, and an interleaving."""
    conv = _phases(m, build)
    return _from_phases(m, build, build.Conv(conv.data, conv.weights, *filter(None, [conv.bias]), pads=conv.pads))


@_tiling(
    _CONV,
    "float[N,4,258] s, weight[192,4,1] u, weight[200,192,5] w, weight[200] b: "
    "x = Conv(s, u)  y = Conv<pads=[2,1]>(x, w, b)",
)
def conv_in_tiles(m: Match, build: Builder) -> Replacement:
    """Winograd's convolution for a wide 1-D Conv that takes a tenth or more of the model's estimated time."""
    filters, channels, *taps = _sizes(m["w"])
    length = product(m.shape()[2:])
    require(min(filters, channels) >= _FEWEST_CHANNELS, "it has too few channels")
    require(isinstance(length, int) and length >= _FEWEST_RESULTS, "its length is short or unknown")
    require(2 < max(taps) == math.prod(taps) < MOST_POINTS, "it is no Conv of 3 to 7 taps along one axis")
    share = work(m.root, build.sizes, build.target).time / build.total_time
    require(share >= _LEAST_SHARE, "it takes too little of the model's time")
    conv = _plain_conv(m, build)
    (axis,) = conv.wide_axes(least=1)
    y = _cropped(m, build, _tiled(build, conv, {axis: min(4, MOST_POINTS + 1 - max(taps))}))
    return require_less_work(build, [m.root], y)


class _Conv(NamedTuple):
    """A 2-D Conv with no strides, dilations or groups."""

    data: Value
    weights: Value
    bias: Value | None
    pads: Sequence[int]

    @property
    def taps(self) -> list[int]:
        return _sizes(self.weights)[2:]

    def wide_axes(self, least: int) -> list[int]:
        """The axes of the image along which the kernel has several taps."""
        axes = [axis for axis, taps in enumerate(self.taps) if taps > 1]
        require(len(axes) >= least, "its kernel has another shape")
        return axes


def _sizes(weights: Value) -> list[int]:
    return [size for size in weights.shape or () if isinstance(size, int)]


def _require_plain(m: Match, build: Builder, ranks: Sequence[int] = (4,)) -> None:
    require(build.opset >= 11, "it needs opset 11")
    require(len(m.shape("w")) == len(m.shape("x")) in ranks, "it is not of an image")
    require(set(parameter(m.root, "dilations", ())) <= {1}, "it is dilated")
    require_free_order(m.root)


def _plain_conv(m: Match, build: Builder) -> _Conv:
    """The matched Conv. A 1-D one becomes a 2-D one of height 1."""
    _require_plain(m, build, ranks=(3, 4))
    require(set(parameter(m.root, "strides", ())) <= {1}, "it is strided")
    mode, extents = parameter(m.root, "auto_pad"), [taps - 1 for taps in _sizes(m["w"])[2:]]
    less, more = [each // 2 for each in extents], [each - each // 2 for each in extents]
    automatic = {"SAME_UPPER": less + more, "SAME_LOWER": more + less, "VALID": [0, 0] * len(extents)}
    pads = automatic.get(mode) or parameter(m.root, "pads", automatic["VALID"])
    if len(extents) == 1:
        x, w = (build.Unsqueeze(m[name], axes=[2]) for name in ("x", "w"))
        return _Conv(x, w, m.get("b"), [0, pads[0], 0, pads[1]])
    return _Conv(m["x"], m["w"], m.get("b"), pads)


def _phases(m: Match, build: Builder) -> _Conv:
    """The Conv that gives a ConvTranspose's results before its pads are cut, with the phases as outer channels."""
    _require_plain(m, build)
    channels, filters, *kernel = _sizes(m["w"])
    strides, pads = parameter(m.root, "strides", (1, 1)), parameter(m.root, "pads", [0] * 4)
    require(max(strides) > 1 and "output_shape" not in m.root.attributes, "it has no strides, or an output_shape")
    taps = [-(-size // stride) for size, stride in zip(kernel, strides, strict=True)]
    zeros = [count * stride - size for count, stride, size in zip(taps, strides, kernel, strict=True)]
    extra = parameter(m.root, "output_padding", (0, 0))
    require(all(extra[axis] <= pads[axis + 2] + zeros[axis] for axis in (0, 1)), "it pads beyond its last phase")

    filled = build.Pad(m["w"], [0] * 6 + zeros) if any(zeros) else m["w"]
    split = build.reshape(filled, (channels, filters, taps[0], strides[0], taps[1], strides[1]))
    weights = build.reshape(
        build.Transpose(split, perm=(5, 3, 1, 0, 2, 4)), (math.prod(strides) * filters, channels, *taps)
    )
    flipped = build.Slice(weights, [-1, -1], [-count - 1 for count in taps], [2, 3], [-1, -1])
    bias = build.Tile(m["b"], [math.prod(strides)]) if m.get("b") else None
    return _Conv(m["x"], flipped, bias, [count - 1 for count in taps] * 2)


def _from_phases(m: Match, build: Builder, phases: Value) -> Value:
    for axis, stride in reversed(list(enumerate(parameter(m.root, "strides")))):
        phases = _interleaved(build, phases, axis, stride)
    return _cropped(m, build, phases, parameter(m.root, "pads", [0] * 4)[:2])


def _cropped(m: Match, build: Builder, image: Value, starts: Sequence[int] = (0, 0)) -> Value:
    """The root's result, from an image that may be larger."""
    if len(m.shape()) == 3:
        image, starts = build.Squeeze(image, axes=[2]), [0]
    if image.shape == m.shape() and not any(starts):
        return image
    ends = [start + size for start, size in zip(starts, m.shape()[2:], strict=True)]
    return build.Slice(image, list(starts), build.vector(ends, m["x"]), [2, 3][: len(ends)])


def _tiled(build: Builder, conv: _Conv, tiles: Mapping[int, int]) -> Value:
    """The results of `conv`, rounded up to whole tiles. `tiles` gives the size of a tile for each tiled axis."""
    require(all(tile + conv.taps[axis] - 1 <= MOST_POINTS for axis, tile in tiles.items()), "its kernel is too large")
    by_axis = {axis: transforms(tile, conv.taps[axis]) for axis, tile in tiles.items()}
    pads, data = list(conv.pads), conv.data
    for axis, each in by_axis.items():
        results = shape_of(conv.data)[2 + axis] + pads[axis] + pads[axis + 2] - conv.taps[axis] + 1
        spare = -results % tiles[axis] if isinstance(results, int) else tiles[axis] - 1  # fills the last tile
        data = _at_points(build, data, axis, each, (pads[axis], pads[axis + 2] + spare))
        pads[axis] = pads[axis + 2] = 0

    points = math.prod(len(each.data) for each in by_axis.values())
    result = build.Conv(data, _weights(build, conv, by_axis), *_bias(build, conv, points), group=points, pads=pads)
    for axis, each in reversed(by_axis.items()):
        result = _interleaved(build, result, axis, len(each.data), each.result.astype(np.float32))
    return result


def _at_points(build: Builder, data: Value, axis: int, each: Transforms, pads: tuple[int, int]) -> Value:
    """Evaluate each tile along `axis` at each point. The points become the outer part of the channels."""
    channels = shape_of(data)[1]
    require(isinstance(channels, int) and channels, "its channels are not known")

    def along(size: int, other: int) -> list[int]:
        return [size, other] if axis == 0 else [other, size]

    window = {"strides": along(len(each.result), 1), "pads": along(pads[0], 0) + along(pads[1], 0), "group": channels}
    rows = (row.astype(np.float32).reshape(along(len(row), 1)) for row in each.data)
    return build.Concat(*(build.Conv(data, build.Expand(row, [channels, 1, 1, 1]), **window) for row in rows), axis=1)


def _weights(build: Builder, conv: _Conv, by_axis: Mapping[int, Transforms]) -> Value:
    """One group of filters for each point, with the points of the width outermost, as in the data."""
    filters, channels, *taps = _sizes(conv.weights)
    rows, columns = (
        by_axis[axis].kernel[:, None] if axis in by_axis else np.eye(size)[None] for axis, size in enumerate(taps)
    )
    matrix = np.einsum("pyi,qxj->qpyxij", rows, columns).astype(np.float32)
    points, left = len(rows) * len(columns), matrix.shape[2:4]
    by_tap = build.Transpose(build.reshape(conv.weights, (filters * channels, math.prod(taps))), perm=(1, 0))
    spread = build.MatMul(matrix.reshape(-1, math.prod(taps)), by_tap)
    if math.prod(left) > 1:
        spread = build.Transpose(build.reshape(spread, (points, math.prod(left), filters * channels)), perm=(0, 2, 1))
    return build.reshape(spread, (points * filters, channels, *left))


def _bias(build: Builder, conv: _Conv, points: int) -> list[Value]:
    """The bias is added at the first point only. That point is 1, so each result gets the bias once."""
    if conv.bias is None:
        return []
    return [build.Pad(conv.bias, [0, (points - 1) * _sizes(conv.weights)[0]])]


def _interleaved(build: Builder, values: Value, axis: int, parts: int, mixing: Array | None = None) -> Value:
    """Split the channels into `parts`, multiply those by `mixing` if given, and interleave them along `axis`."""
    batch, all_channels, *image = shape_of(values)
    assert isinstance(all_channels, int)
    channels, count = all_channels // parts, parts if mixing is None else len(mixing)
    outer: Size = product([channels, *image[: axis + 1]])
    inner = [size for size in image[axis + 1 :] if size != 1]
    if mixing is not None:
        values = build.MatMul(mixing, build.reshape(values, (batch, parts, product([outer, *inner]))))
    turns = build.Transpose(build.reshape(values, (batch, count, outer, *inner)), perm=(0, 2, 1, 3)[: 3 + len(inner)])
    image[axis] *= count
    return build.reshape(turns, (batch, channels, *image))


class Transforms(NamedTuple):
    """The results of a tile are `result @ ((kernel @ weights) * (data @ inputs))`."""

    data: Array
    kernel: Array
    result: Array


@cache
def transforms(tile: int, taps: int) -> Transforms:
    """The Toom-Cook product of two polynomials, transposed."""
    count = tile + taps - 1

    def powers(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[: count - 1], terms, increasing=True), np.eye(terms)[-1]])

    return Transforms(np.linalg.inv(powers(count)).T.round(14), powers(taps), powers(tile).T)
