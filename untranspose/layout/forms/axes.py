"""How an axis rule describes an operator's axes.

As in an einsum equation, each axis has a one-character *label*, and axes that correspond share a label. Labels are
grouped into *zones*, and each operand lists its zones from outermost to innermost: a Conv reads "ncs" (batch, channels,
space) and writes "nms". Inside a zone, axes may be reordered, split and merged, in the same way for all operands. The
order of the zones is fixed.
"""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple

from untranspose.layout.memory.orders import Dims


class Operand(NamedTuple):
    """One input or output. A label that has size 1 here and is longer in another operand is broadcast."""

    labels: str
    sizes: Dims  # one for each label; only their product must agree with the tensor's shape
    zones: str = "b"
    min_rank: int | None = None  # leading axes of size 1 are left off, down to this rank


class Axes(NamedTuple):
    """Which layouts a form accepts, and what decides its speed in them."""

    # Pairs of zones and the labels that may lie in them. Other labels may lie in any zone that is not named here.
    zones: tuple[tuple[str, str], ...] = ()
    single: str = ""  # zones that are exactly one axis
    spans: tuple[tuple[str, int, int], ...] = ()  # zones, each with its least and greatest number of axes
    along: str = ""  # labels that the operator works along, as a reduction does; they never merge with others
    whole: str = ""  # labels that are neither split nor merged; so are those whose size differs between operands
    fixed: str = ""  # labels that are not split, and that keep their order among themselves
    ragged: str = ""  # labels whose size differs between operands, as in Concat, but whose common factors may split off
    filled: tuple[str, int] = ("", 1)  # zones that must not be empty, and the product of the codes that may be 0
    rigid: bool = False  # axes are only permuted: none is split, merged, added or dropped
    loop: Literal["broadcast", "copy", "reduce", "columns", "gather", ""] = ""  # the kind of inner loop, for its cost
    strided: float = 0  # the default for the target's [strided] table
    surcharge: float = 0  # extra time in any layout, in moves of the output


def zoned(**labels_by_zones: str) -> tuple[tuple[str, str], ...]:
    return tuple(labels_by_zones.items())


@cache
def labels(count: int, start: int = 0) -> str:
    """Distinct labels for `count` axes, never a lower-case letter: rules use those for axes with a role."""
    return "".join(chr(0x100 + start + axis) for axis in range(count))
