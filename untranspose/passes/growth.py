"""Changing a constant without storing it twice."""

from __future__ import annotations

from untranspose.ir import Tensor, Value
from untranspose.rewrite import Builder, require

_COPIED_BYTES = 256  # a copy of this size takes about the room of the node that it saves


def replaceable(constant: Value, build: Builder, spare_bytes: int = _COPIED_BYTES) -> Tensor:
    """The data of a constant that leaves the file when its reader does, or is small enough to be stored twice."""
    assert constant.tensor is not None
    stays = len(constant.uses) > 1
    require(not stays or constant.tensor.nbytes <= spare_bytes, f"{constant.name!r} is shared, so the file would grow")
    return constant.tensor
