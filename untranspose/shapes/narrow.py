"""Sizes that pass through int32 or float32, which hold every whole number only up to a limit.

Such a size is followed only if a tensor would need 2^30 elements or more to take it past that limit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx import TensorProto

from untranspose.ir.graph import Model
from untranspose.ir.sizes import Size, evaluate, highest, lowest, symbols
from untranspose.shapes.contents import EXACT_BELOW, fraction

NARROW_TYPES = (TensorProto.FLOAT, TensorProto.INT32)

_MOST_ELEMENTS = 2**30


def fits(element: Size, dtype: int, model: Model) -> bool:
    """Whether a narrow type holds `element` exactly. It tries the extremes: each input with just one long axis."""
    limit = EXACT_BELOW[dtype]
    for size in (part for part in fraction(element) if max(highest(part), -lowest(part)) >= limit):
        names = set(symbols(size))
        longest, neighbours = dict.fromkeys(names, 1), {name: set[str]() for name in names}
        for shape in (value.shape or () for value in model.graph.inputs):
            own = names.intersection(name for dim in shape for name in symbols(dim))
            for name in own:
                longest[name] = max(longest[name], _MOST_ELEMENTS // _smallest(shape))
                neighbours[name] |= own - {name}
        corners = [longest | dict.fromkeys(neighbours[name], 1) for name in names] or [{}]
        if any(abs(evaluate(size, corner, _MOST_ELEMENTS)) >= limit for corner in corners):
            return False
    return True


def takes_scales(result: Sequence[Size]) -> bool:
    """Whether a rewrite may write a Resize by scales for a result of this shape."""
    return all(resizes_exactly(result, axis) for axis in range(len(result)))


def resizes_exactly(result: Sequence[Size], axis: int) -> bool:
    """Quirk resize-float32: whether a Resize by scales gives this axis of its `result` the length that it should."""
    limit, others = EXACT_BELOW[TensorProto.FLOAT], [*result[:axis], *result[axis:][1:]]
    size = result[axis]
    return highest(size) < limit or (lowest(size) < limit and _smallest(others) * limit >= _MOST_ELEMENTS)


def _smallest(shape: Sequence[Size]) -> int:
    """How many elements it has with every symbol at 1."""
    return math.prod(max(evaluate(size, {}, 1), 1) for size in shape)
