"""Sizes that pass through int32 or float32, which hold every whole number only up to a limit.

Such a size is followed only if a tensor would need 2^30 elements or more to take it past that limit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx import TensorProto

from untranspose.ir.graph import InputDim, Model, Node
from untranspose.ir.sizes import Size, evaluate, highest, lowest, symbols
from untranspose.shapes.contents import EXACT_BELOW, fraction

NARROW_TYPES: dict[int, str] = {TensorProto.FLOAT: "float32", TensorProto.INT32: "int32"}

_MOST_ELEMENTS = 2**30
# These refuse the negative size that an overflow of int32 gives.
_TAKE_SIZES = {("ConstantOfShape", 0), ("Expand", 1), ("Reshape", 1), ("Resize", 3), ("Tile", 1)}


def fits(element: Size, dtype: int, model: Model) -> bool:
    """Whether a narrow type holds `element` exactly. A product of sizes is largest with one long axis in each input."""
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


class Assumption(NamedTuple):
    """The sizes that the model computes in the type `name` are small enough for that type to hold exactly."""

    kind: str  # "fits"
    name: str
    dims: tuple[InputDim, ...] = ()

    def __str__(self) -> str:
        return f"sizes computed in {self.name} are below 2^{24 if self.name == 'float32' else 31}"


def find_assumptions(model: Model) -> set[Assumption]:
    """What inference took for granted. Nothing is listed where the model would fail on a size that has overflowed."""
    return {Assumption("fits", NARROW_TYPES[dtype]) for dtype in _types_that_matter(model)}


def _types_that_matter(model: Model) -> Iterator[int]:
    after_int32: set[Node] = set()
    for node in model.graph.walk():
        reads = [position for position, value in enumerate(node.inputs) if value and value.producer in after_int32]
        results = [value for value in node.outputs if value.contents]
        if not results and any((node.op, position) not in _TAKE_SIZES for position in reads):
            yield TensorProto.INT32
        for value in (value for value in results if any(map(symbols, value.contents or ()))):
            if value.dtype == TensorProto.FLOAT:
                yield TensorProto.FLOAT
            elif reads or value.dtype == TensorProto.INT32:
                after_int32.add(node)
        if node.op in ("Resize", "Upsample") and node.input(3) is None:
            pairs = zip(node.operand().shape or (), node.output.shape or (), strict=False)
            yield from (TensorProto.FLOAT for old, new in pairs if old != new and symbols(new))
    if any(value.producer in after_int32 for value in model.graph.outputs):
        yield TensorProto.INT32
