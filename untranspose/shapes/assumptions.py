"""The one thing that inference takes for granted: that sizes fit the narrow types in which a model computes them."""

from __future__ import annotations

from typing import NamedTuple

from onnx import TensorProto

from untranspose.ir.graph import InputDim, Model, Node
from untranspose.ir.sizes import symbols

# These refuse the negative size that an overflow gives.
_TAKE_SIZES = {("ConstantOfShape", 0), ("Expand", 1), ("Reshape", 1), ("Resize", 3), ("Tile", 1)}


class Assumption(NamedTuple):
    """The sizes that the model computes in the type `name` are small enough for that type to hold exactly."""

    kind: str  # "fits"
    name: str
    dims: tuple[InputDim, ...] = ()

    def __str__(self) -> str:
        return f"sizes computed in {self.name} are below 2^{24 if self.name == 'float32' else 31}"


def find_assumptions(model: Model) -> list[Assumption]:
    """Of an inferred model. Where it would fail on a size that has overflowed, nothing needs to be assumed."""
    narrow: set[Node] = set()
    for node in model.graph.walk():
        follows = any(value and value.producer in narrow for value in node.inputs)
        for value in node.outputs:
            if (follows or value.dtype == TensorProto.INT32) and any(map(symbols, value.contents or ())):
                narrow.add(node)
    for value in (value for node in narrow for value in node.outputs):
        for reader, position in value.uses:
            is_arithmetic = reader in narrow or (reader.outputs and reader.output.contents)
            if not is_arithmetic and (reader.op, position) not in _TAKE_SIZES:
                return [Assumption("fits", "int32")]
    return []
