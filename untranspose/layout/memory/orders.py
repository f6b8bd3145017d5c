"""Memory orders, in a normal form.

An order is a strided view of a contiguous buffer: a list of (size, stride) pairs, outermost first, here called digits.
[2,3,4] transposed by (2,0,1) is ((4, 1), (6, 4)). Digits of size 1 are dropped and contiguous neighbours are merged, so
equal orders are equal tuples. A Reshape changes no order, and a chain of Reshapes and Transposes is a single order.
A *move* is the order of a result relative to its input.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal

Code = int  # a size, maybe symbolic: multiply, divide and test it for equality, and ask `SizeCodes` for all else
Dims = tuple[Code, ...]
Perm = tuple[int, ...]
Digit = tuple[Code, Code]  # size, stride
Order = tuple[Digit, ...]
MoveKind = Literal["identity", "2-D", "batched", "general"]

memoized = lru_cache(maxsize=1 << 14)


def normal(digits: Iterable[Digit]) -> Order:
    merged: list[Digit] = []
    for size, stride in digits:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size != 1:
            merged.append((size, stride))
    return tuple(merged)


def contiguous(dims: Sequence[int]) -> Order:
    """The order that moves nothing."""
    return normal([(math.prod(dims), 1)])


def is_identity(order: Order) -> bool:
    return len(order) <= 1


def elements(order: Order) -> int:
    return math.prod(size for size, _ in order)


@memoized
def axis_digits(dims: Dims) -> tuple[Digit, ...]:
    """One digit for each axis of a contiguous tensor."""
    digits, stride = [], 1
    for size in reversed(dims):
        digits.append((size, stride))
        stride *= size
    return tuple(reversed(digits))


@memoized
def transposed(dims: Dims, perm: Perm) -> Order:
    digits = axis_digits(dims)
    return normal(digits[axis] for axis in perm)


@memoized
def cut(dims: Dims, digit: Digit) -> tuple[tuple[int, int, int], ...] | None:
    """The parts of `digit` that lie in each axis, as (axis, size, stride within the axis), outermost first.

    None if it does not split evenly among the axes, as with the 8 of [3, 8] in [4, 6].
    """
    size, stride = digit
    parts = []
    for axis, (axis_size, axis_stride) in enumerate(axis_digits(dims)):
        low, high = max(stride, axis_stride), min(size * stride, axis_size * axis_stride)
        if low < high:
            if low % axis_stride or high % low or axis_size * axis_stride % high:
                return None
            parts.append((axis, high // low, low // axis_stride))
    return tuple(parts)


@memoized
def compose(first: Order, second: Order) -> Order | None:
    """The order after both moves, or None where no single Transpose does both."""
    if is_identity(first) or is_identity(second):
        return second if is_identity(first) else first
    sizes = tuple(size for size, _ in first)
    digits: list[Digit] = []
    for digit in second:
        if (parts := cut(sizes, digit)) is None:
            return None
        digits += [(size, stride * first[index][1]) for index, size, stride in parts]
    return normal(digits)


@memoized
def as_transpose(order: Order) -> tuple[Dims, Perm]:
    """The input shape and the permutation of the Transpose of lowest rank that makes this move."""
    source = sorted(order, key=lambda digit: -digit[1])
    return tuple(size for size, _ in source), tuple(source.index(digit) for digit in order)


def invert_perm(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


@memoized
def inverse(order: Order) -> Order:
    return transposed(tuple(size for size, _ in order), invert_perm(as_transpose(order)[1]))


def between(source: Order, wanted: Order) -> Order | None:
    """The move that takes data from one order to another."""
    return compose(inverse(source), wanted)


def kind(order: Order) -> MoveKind:
    """A move is a 2-D transpose, a batch of those under untouched leading axes, or general."""
    if len(order) <= 2:
        return "identity" if is_identity(order) else "2-D"
    return "batched" if as_transpose(order)[1] == (0, 2, 1) else "general"


@memoized
def perm_on(dims: Dims, order: Order, wanted: Dims) -> Perm | None:
    """The permutation of the axes `dims` that makes this move, if there is one.

    Axes of size 1 can go anywhere. They go where the shape `wanted` has them, if that makes the result that shape.
    """
    perm: list[int] = []
    for digit in order:
        parts = cut(dims, digit)
        if parts is None or any(size != dims[axis] for axis, size, _ in parts):
            return None
        perm += [axis for axis, _, _ in parts]
    units = [axis for axis, size in enumerate(dims) if size == 1]
    fits = len(wanted) == len(dims) and [dims[axis] for axis in perm] == [size for size in wanted if size != 1]
    places = [place for place, size in enumerate(wanted) if size == 1] if fits else units
    for place, axis in zip(places, units, strict=True):
        perm.insert(place, axis)
    return tuple(perm)
