"""What a Resize does to each axis, and the same Resize of another tensor."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from untranspose.ir import Node, Value
from untranspose.ir.sizes import exact_div
from untranspose.rewrite import Builder, DeclinedError, parameter, require
from untranspose.shapes.narrow import takes_scales

_HALF = Fraction(1, 2)
# An output position p is read at (p + before) / scale - after.
_SHIFTS: dict[str, tuple[Fraction | int, Fraction | int]] = {
    "asymmetric": (0, 0),
    "half_pixel": (_HALF, _HALF),
    "half_pixel_symmetric": (_HALF, _HALF),
    "pytorch_half_pixel": (_HALF, _HALF),
    "tf_half_pixel_for_nn": (_HALF, 0),
}


def scales_of(node: Node) -> tuple[float | None, ...]:
    """For each axis, with None where a size is given that is no whole multiple. Crops and `axes` decline."""
    before, after = node.operand().shape, node.output.shape
    if before is None or after is None:
        raise DeclinedError("the rank of the Resize is unknown")
    require(_coordinates(node) != "tf_crop_and_resize" and "axes" not in node.attributes, "it crops or has axes")
    if not _has_sizes(node):
        scales = tuple(node.attributes.get("scales") or _given_scales(node))
        require(len(scales) == len(before), "it has no scale for each axis")
        return scales
    require(parameter(node, "keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio")
    ratios = (exact_div(new, old) if old != 0 else None for old, new in zip(before, after, strict=True))
    return tuple(ratio if isinstance(ratio, int) and ratio > 0 else None for ratio in ratios)


def leaves_alone(node: Node, axis: int) -> bool:
    return scales_of(node)[axis] == 1 and (
        _coordinates(node) != "tf_half_pixel_for_nn" or (is_nearest(node) and _repeats(node, 1))
    )


def is_nearest(node: Node) -> bool:
    """Whether each element of its result is one of its input."""
    return node.attributes.get("mode", "nearest") == "nearest" and _coordinates(node) != "tf_crop_and_resize"


def repeats_of(node: Node) -> tuple[int, ...] | None:
    """How many times each element is repeated along each axis, if that is all that a Resize does."""
    scales = scales_of(node)
    counts = tuple(int(scale) for scale in scales if scale and scale % 1 == 0)
    is_repeating = is_nearest(node) and len(counts) == len(scales) and all(_repeats(node, count) for count in counts)
    return counts if is_repeating else None


def resized(node: Node, x: Value, axis: int, build: Builder) -> Value:
    """`node` applied to `x`, which may have another size along an axis that is left alone."""
    if not _has_sizes(node):
        return build.like(node, x, *node.inputs[1:])
    shape, size = list(node.output.shape or ()), (x.shape or ())[axis]
    wanted = [*shape[:axis], size, *shape[axis:][1:]]
    if None not in scales_of(node) and takes_scales(wanted):
        return build.like(node, x, node.input(1), np.array(scales_of(node), np.float32))
    if size == shape[axis]:
        return build.like(node, x, *node.inputs[1:])
    return build.like(node, x, node.input(1), node.input(2), build.vector(wanted, x))


def _has_sizes(node: Node) -> bool:
    return (sizes := node.input(3)) is not None and sizes.shape != (0,)


def _given_scales(node: Node) -> list[float]:
    scales = node.input(1 if len(node.inputs) == 2 else 2)
    return scales.tensor.numpy().ravel().tolist() if scales and scales.tensor else []


def _coordinates(node: Node) -> str:
    return str(parameter(node, "coordinate_transformation_mode", "asymmetric"))


def _repeats(node: Node, count: int) -> bool:
    """Whether the first `count` positions of the result all fall on the first of the input."""
    if _coordinates(node) not in _SHIFTS:
        return count == 1
    before, after = _SHIFTS[_coordinates(node)]
    places = [Fraction(position + before) / count - after for position in (0, count - 1)]
    match parameter(node, "nearest_mode", "floor"):
        case "round_prefer_floor":
            return all(math.ceil(place - _HALF) == 0 for place in places)
        case "round_prefer_ceil":
            return all(math.floor(place + _HALF) == 0 for place in places)
        case mode:
            return all((math.ceil if mode == "ceil" else math.floor)(place) == 0 for place in places)
