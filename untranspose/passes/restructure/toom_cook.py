"""The matrices of Winograd's convolution."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from untranspose.ir.tensor import Array

# With infinity as the last. Small points of both signs keep the rounding error low; more than these lose too much.
_POINTS = (1, -1, 0, 2, -0.5, -2, 0.5)
MOST_POINTS = len(_POINTS) + 1
LOSES_DIGITS = "wrote a Conv in Winograd's tiles, which lose most of their accuracy in int8"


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
