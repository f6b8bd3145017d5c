"""How an axis rule describes an operator.

As in an einsum string, each axis of each operand has a one-character *label*, and axes that line up share theirs.
Labels lie in *zones*, and each operand lists its zones from outermost to innermost: a Conv reads "ncs" and writes
"nms". Within a zone any order goes, the same for all operands, and axes may be split and merged. Between zones nothing
moves.
"""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple

from untranspose.layout.memory.orders import Dims


class Operand(NamedTuple):
    """One tensor of an operator. A label of size 1 here and more elsewhere is broadcast."""

    labels: str
    sizes: Dims  # of each label; only their product need agree with the tensor's shape
    zones: str = "b"
    min_rank: int | None = None  # leading axes of size 1 are left off, down to this rank


class Axes(NamedTuple):
    """Which layouts a form accepts, and what they cost."""

    # Pairs of zones and the labels that may lie in them. Other labels may lie in any zone that is not named here.
    zones: tuple[tuple[str, str], ...] = ()
    single: str = ""  # zones that are exactly one axis
    spans: tuple[tuple[str, int, int], ...] = ()  # zones with the fewest and the most axes that they may have
    along: str = ""  # labels that the operator works along; they never merge with others
    whole: str = ""  # labels that are neither split nor merged, as are those whose size differs between operands
    fixed: str = ""  # labels that are not split and keep their order among themselves
    ragged: str = ""  # labels whose size differs between operands, but whose common inner factors may move
    rigid: bool = False  # only the order of the axes changes, not their number or sizes
    loop: Literal["broadcast", "copy", "reduce", "columns", "gather", ""] = (
        ""  # the kind of inner loop, whose length sets its speed
    )
    strided: float = 0  # extra time, in moves of the largest operand, unless the `along` labels are innermost
    surcharge: float = 0  # extra time, in moves of the output, for taking this form at all


def zoned(**labels_by_zones: str) -> tuple[tuple[str, str], ...]:
    return tuple(labels_by_zones.items())


@cache
def labels(count: int, start: int = 0) -> str:
    """Distinct labels for `count` axes, none of them a lower-case letter: rules keep those for axes with a role."""
    return "".join(chr(0x100 + start + axis) for axis in range(count))
