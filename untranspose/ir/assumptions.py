"""What inference may take for granted about a model's inputs, although a caller can feed otherwise."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Assumption(NamedTuple):
    """A claim that the model's file makes or suggests, and that onnxruntime does not enforce.

    nonempty: every input dim called `name` is at least 1. A dim without a name is called after its place, as `x[0]`.
    scalar: the input `name`, which is declared as a scalar, is fed one.
    fits: the sizes that the model computes in the type `name` are small enough for that type to hold exactly.
    """

    kind: Literal["nonempty", "scalar", "fits"]
    name: str
