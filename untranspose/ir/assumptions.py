"""What inference may take for granted about a model's inputs, although a caller can feed otherwise."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

InputDim: TypeAlias = tuple[str, int]  # an input's name and an axis
TOTAL = " + "


class Assumption(NamedTuple):
    """A claim that the model's file makes or suggests, and that onnxruntime does not enforce.

    nonempty: every input dim called `name` is at least 1. A dim without a name is called after its place, as `x[0]`.
        Names joined by `TOTAL` stand for the sum of those dims.
    equal: the `dims`, which are all called `name`, have one size.
    broadcast: the second of two `dims` called `name` is 1 or equals the first.
    scalar: the input `name`, which is declared as a scalar, is fed one.
    fits: the sizes that the model computes in the type `name` are small enough for that type to hold exactly.
    """

    kind: Literal["nonempty", "equal", "broadcast", "scalar", "fits"]
    name: str
    dims: tuple[InputDim, ...] = ()

    def __str__(self) -> str:
        places = [f"{name}[{axis}]" for name, axis in self.dims]
        match self.kind:
            case "nonempty":
                return f"{self.name} is at least 1"
            case "equal" if len(places) > 2:
                return f"{len(places)} dims named {self.name} are equal"
            case "equal" | "broadcast":
                return f"{places[1]} equals {places[0]}" + " or is 1" * (self.kind == "broadcast")
            case "scalar":
                return f"the input {self.name} is a scalar"
        return f"sizes computed in {self.name} are below 2^{24 if self.name == 'float32' else 31}"
