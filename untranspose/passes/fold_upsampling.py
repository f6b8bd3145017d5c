"""Upsampling that is spelled with Tile or Expand, as one nearest Resize."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from untranspose.ir import Model, Node, Value
from untranspose.layout.codes import SizeCodes
from untranspose.layout.orders import Dims
from untranspose.layout.tidy import take_over
from untranspose.layout.views import MEASURES, RESHAPES, move_of
from untranspose.passes.base import Context, Pass

_REPEATERS = ("Tile", "Expand")
_TYPES = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8)
_LONGEST = 12  # nodes in one upsampling


@dataclass
class FoldUpsampling(Pass):
    """Turn an image's upsampling by Tile or Expand into a nearest Resize, which is fast with channels first."""

    name = "fold-upsampling"

    def run(self, model: Model, context: Context) -> None:
        if model.opset < 11:
            return
        codes = SizeCodes(context.sizes, lambda size: True)
        for node in model.graph.walk():
            if node.op in _REPEATERS and node.output.dtype in _TYPES:
                for image in _images_before(node, codes):
                    if (found := _upsampling(image, node, codes)) is not None:
                        _write_resize(image, *found)
                        break


def _is_reshape(node: Node | None, codes: SizeCodes) -> bool:
    return node is not None and node.op in RESHAPES and move_of(node, codes) is not None


def _images_before(repeater: Node, codes: SizeCodes) -> Iterator[Value]:
    value = repeater.operand()
    while value.producer is not None and _is_reshape(value.producer, codes):
        yield (value := value.producer.operand())


def _upsampling(image: Value, node: Node, codes: SizeCodes) -> tuple[Value, Dims] | None:
    """Follow Reshapes and repeats from `node` to the last value that is `image` upsampled; give its scales too."""
    dims, found = codes.dims(image), None
    repeats: list[tuple[int, int]] = []  # how many elements each repeat copies at a time, and how often
    for _ in range(_LONGEST):
        before, after = codes.dims(node.operand()), codes.dims(node.output)
        if dims is None or before is None or after is None:
            break
        if node.op in _REPEATERS and len(before) == len(after):
            grown = [axis for axis in reversed(range(len(after))) if before[axis] != after[axis]]
            if any(before[axis] != 1 or not codes.is_static(after[axis]) for axis in grown):
                break
            repeats += [(math.prod(after[axis + 1 :]), after[axis]) for axis in grown]
        elif not _is_reshape(node, codes):
            break
        if (scales := _scales(dims, after, repeats)) is not None:
            found = node.output, scales
        readers = [use for use in node.output.uses if use[0].op not in MEASURES]
        if len(readers) != 1 or readers[0][1] or readers[0][0].graph is not node.graph or not readers[0][0].outputs:
            break
        node = readers[0][0]
    return found


def _scales(image: Dims, result: Dims, repeats: list[tuple[int, int]]) -> Dims | None:
    if len(image) != len(result) or len(image) not in (4, 5):
        return None
    grown = list(image)
    for block, count in repeats:
        axes = (axis for axis in range(len(image)) if math.prod(grown[axis + 1 :]) == block)
        axis = next((axis for axis in axes if result[axis] % (grown[axis] * count) == 0), None)
        if axis is None:
            return None
        grown[axis] *= count
    scales = tuple(size // old for size, old in zip(grown, image, strict=True))
    # Repeating one axis alone, as attention does with its heads, is a plain copy and faster as it is.
    is_image = scales[0] == 1 and 1 in (scales[1], scales[-1]) and sum(scale > 1 for scale in scales) >= 2
    return scales if is_image and tuple(grown) == result else None


def _write_resize(image: Value, result: Value, scales: Dims) -> None:
    graph = result.graph
    region = graph.constant(np.zeros(0, np.float32), "roi") if graph.model.opset < 13 else None
    factors = graph.constant(np.array(scales, np.float32), "scales")
    resized = graph.add(
        "Resize",
        image,
        region,
        factors,
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    resized.dtype, resized.shape = result.dtype, result.shape
    take_over(result, resized, is_new=True)
