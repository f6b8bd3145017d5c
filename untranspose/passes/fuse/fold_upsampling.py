"""Upsampling that is spelled with Tile or Expand, as one nearest Resize."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from untranspose.ir import Node, Value
from untranspose.layout.memory import orders
from untranspose.layout.memory.codes import SizeCodes, codes_of_all_sizes
from untranspose.layout.memory.orders import Dims
from untranspose.layout.memory.views import move_of
from untranspose.ops.traits import MEASURES, REPEATS, RESHAPES
from untranspose.passes.base import RulePass
from untranspose.rewrite import Builder, Match, Replacement, op, require, rule
from untranspose.shapes.narrow import takes_scales

_TYPES = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8)
_NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_LONGEST = 12  # nodes in one upsampling


@rule(
    op(REPEATS)("x", ...),
    "float[N,3,4,5] x: a = Unsqueeze(x, [3, 5])  b = Tile(a, [1, 1, 1, 2, 1, 2])  y = Reshape(b, [0, 3, 8, 10])",
    exact=True,
)
def repeats_as_resize(m: Match, build: Builder) -> Replacement:
    """Views and repeats that together enlarge an image's sides are a nearest Resize."""
    require(m.root.output.dtype in _TYPES and build.opset >= 11, "Resize has no kernel for this type or opset")
    codes = build.once(codes_of_all_sizes)
    found = next(filter(None, (_upsampling(image, m.root, codes) for image in _images_before(m.root, codes))), None)
    if found is None:
        return None
    require(takes_scales(found.result.shape or ()), "an axis may be too long for float32")
    region = np.zeros(0, np.float32) if build.opset < 13 else None
    value = build.Resize(found.image, region, np.array(found.scales, np.float32), **_NEAREST)
    return {found.result: value if found.perm == tuple(sorted(found.perm)) else build.Transpose(value, perm=found.perm)}


class FoldUpsampling(RulePass):
    """Turn an image's upsampling by Tile or Expand into a nearest Resize, which is fast with channels first."""

    name = "fold-upsampling"
    phase = "fuse"
    rules = (repeats_as_resize,)


class _Upsampling(NamedTuple):
    """`result` is `image` scaled and then transposed."""

    image: Value
    scales: Dims
    perm: Dims
    result: Value


def _images_before(repeater: Node, codes: SizeCodes) -> Iterator[Value]:
    value = repeater.operand()
    while value.producer is not None and value.producer.op in RESHAPES and move_of(value.producer, codes) is not None:
        yield (value := value.producer.operand())


def _upsampling(image: Value, node: Node, codes: SizeCodes) -> _Upsampling | None:
    """Follow views and repeats from `node` for as long as they only scale and reorder the axes of `image`."""
    dims, found = codes.dims(image), None
    if dims is None or len(dims) not in (4, 5):
        return None
    scales, perm = [1] * len(dims), tuple(range(len(dims)))

    def grown() -> Dims:
        return tuple(dims[axis] * scales[axis] for axis in perm)

    for _ in range(_LONGEST):
        if (move := move_of(node, codes)) is not None:
            if (turn := orders.perm_on(grown(), move, codes.dims(node.output) or ())) is None:
                break
            perm = tuple(perm[place] for place in turn)
        elif (repeats := _repeats(node, codes)) is None:
            break
        else:
            for block, count in repeats:
                place = next((at for at in range(1, len(dims)) if math.prod(grown()[at + 1 :]) == block), None)
                if place is None:
                    return found
                scales[perm[place]] *= count
        # Repeating one axis alone, as attention does with its heads, is a plain copy and faster as it is.
        is_image = 1 in (scales[1], scales[-1]) and sum(scale > 1 for scale in scales) >= 2
        if is_image and grown() == codes.dims(node.output):
            found = _Upsampling(image, tuple(scales), perm, node.output)
        readers = [use for use in node.output.uses if use[0].op not in MEASURES]
        if len(readers) != 1 or readers[0][1] or readers[0][0].graph is not node.graph:
            break
        node = readers[0][0]
    return found


def _repeats(node: Node, codes: SizeCodes) -> list[tuple[int, int]] | None:
    """For each axis of size 1 that `node` repeats, innermost first: how many elements it copies, and how often."""
    if node.op not in REPEATS:
        return None
    before, after = codes.dims(node.operand()), codes.dims(node.output)
    if before is None or after is None or len(before) != len(after):
        return None
    changed = [axis for axis in reversed(range(len(after))) if before[axis] != after[axis]]
    if any(before[axis] != 1 or not codes.is_static(after[axis]) for axis in changed):
        return None
    return [(math.prod(after[axis + 1 :]), after[axis]) for axis in changed]
