"""What inference assumed about the inputs, though no runtime checks it. For most models that is nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from onnx import TensorProto

from untranspose.ir.graph import InputDim, Model, Node, Tie
from untranspose.ir.sizes import symbols
from untranspose.ops.operands import UNSIGNED_OPERANDS
from untranspose.ops.traits import RESIZES


class Assumption(NamedTuple):
    """One claim.

    equal: the `dims`, which are all called `name`, have one size.
    broadcast: the second of two `dims` called `name` is 1 or equals the first.
    fits: the sizes that the model computes in the type `name` are small enough for that type to hold exactly.
    """

    kind: Literal["equal", "broadcast", "fits"]
    name: str
    dims: tuple[InputDim, ...] = ()

    def __str__(self) -> str:
        places = [f"{name}[{axis}]" for name, axis in self.dims]
        if self.kind == "fits":
            return f"sizes computed in {self.name} are below 2^{24 if self.name == 'float32' else 31}"
        if len(places) > 2:
            return f"{len(places)} dims named {self.name} are equal"
        return f"{places[1]} equals {places[0]}" + " or is 1" * (self.kind == "broadcast")


def find_assumptions(model: Model) -> set[Assumption]:
    """The assumptions behind the shapes of an inferred model."""
    return {*_ties(model), *(Assumption("fits", name) for name in _narrow_types(model))}


def _ties(model: Model) -> Iterator[Assumption]:
    shapes = {value.name: value.shape or () for value in model.graph.inputs}
    groups: dict[Tie, list[InputDim]] = {}
    for dim, tie in model.ties.items():
        groups.setdefault(tie, []).append(dim)
    for (leader, may_be_one), dims in groups.items():
        (name,) = symbols(shapes[leader[0]][leader[1]])
        if may_be_one:
            yield from (Assumption("broadcast", name, (leader, dim)) for dim in dims)
        else:
            yield Assumption("equal", name, (leader, *dims))


def _narrow_types(model: Model) -> Iterator[str]:
    """The types in which a size that was followed could overflow without making the model fail."""
    after_int32: set[Node] = set()
    for node in model.graph.walk():
        reads = [position for position, value in enumerate(node.inputs) if value and value.producer in after_int32]
        results = [value for value in node.outputs if value.contents]
        if not results and any((node.op, position) not in UNSIGNED_OPERANDS for position in reads):
            yield "int32"
        for value in (value for value in results if any(map(symbols, value.contents or ()))):
            if value.dtype == TensorProto.FLOAT:
                yield "float32"
            elif reads or value.dtype == TensorProto.INT32:
                after_int32.add(node)
        if node.op in RESIZES and node.input(3) is None:
            pairs = zip(node.operand().shape or (), node.output.shape or (), strict=False)
            yield from ("float32" for old, new in pairs if old != new and symbols(new))
    if any(value.producer in after_int32 for value in model.graph.outputs):
        yield "int32"
