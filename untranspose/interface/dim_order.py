"""Dim orders and strides. A dim order lists axes from outermost to innermost in memory; strides count elements."""

from __future__ import annotations

from collections.abc import Sequence

from untranspose.ir.sizes import Size


def is_dim_order(order: Sequence[int]) -> bool:
    """Whether `order` names each axis once."""
    return sorted(order) == list(range(len(order)))


def contiguous(rank: int) -> tuple[int, ...]:
    return tuple(range(rank))


def strides_of(sizes: Sequence[Size], order: Sequence[int]) -> tuple[Size, ...]:
    """The stride of each axis of a dense buffer in `order`. An empty axis counts as 1."""
    if len(order) != len(sizes) or not is_dim_order(order):
        raise ValueError(f"{list(order)} is no dim order of rank {len(sizes)}")
    strides: list[Size] = [1] * len(sizes)
    step: Size = 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * (1 if sizes[axis] == 0 else sizes[axis])
    return tuple(strides)


def order_of(strides: Sequence[int], sizes: Sequence[Size]) -> tuple[int, ...]:
    """The axes by falling stride, then by falling size, else as they come. A symbolic size ranks just above 1."""
    ranks = [size if isinstance(size, int) else 1.5 for size in sizes]
    return tuple(sorted(range(len(strides)), key=lambda axis: (-strides[axis], -ranks[axis])))


def dense_order(strides: Sequence[int], sizes: Sequence[Size]) -> tuple[int, ...]:
    """The dim order of a buffer with these strides. Raises ValueError if it has gaps or overlaps.

    A symbolic size is whatever the next stride implies. The stride of an axis of size 1 is never used, so any will do.
    """
    order = order_of(strides, sizes)
    step, may_be_multiple = 1, False
    for axis in reversed(order):
        size, stride = sizes[axis], strides[axis]
        if size in (0, 1):
            continue
        if stride < step:
            raise ValueError(f"elements overlap: axis {axis} has the stride {stride}, where a dense buffer has {step}")
        if stride != step and not (may_be_multiple and stride % step == 0):
            raise ValueError(f"they leave gaps: axis {axis} has the stride {stride}, where a dense buffer has {step}")
        step, may_be_multiple = (stride * size, False) if isinstance(size, int) else (stride, True)
    return order
