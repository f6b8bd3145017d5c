"""How an axis rule describes an operator.

As in an einsum string, each axis of each operand has a one-character *label*, and axes that line up share theirs.
Labels lie in *zones*, and each operand lists its zones from outermost to innermost: a Conv reads "ncs" and writes
"nms". Within a zone any order goes, the same for all operands, and axes may be split and merged. Between zones nothing
moves.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple

from untranspose.ir import Node
from untranspose.layout.codes import SizeCodes
from untranspose.layout.orders import Dims
from untranspose.targets import Target

if TYPE_CHECKING:
    from untranspose.layout.rewrite import Rewrite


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


@dataclass(frozen=True)
class Form:
    """One way to compute an operator. An operand that is None is a parameter, whose layout stays as it is."""

    inputs: Sequence[Operand | None]
    outputs: Sequence[Operand | None]
    axes: Axes = Axes()  # noqa: RUF009
    rewrite: Callable[[Rewrite], None] | None = None  # changes attributes and parameters to fit the new layout

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(filter(None, (*self.inputs, *self.outputs)))


def zoned(**labels_by_zones: str) -> tuple[tuple[str, str], ...]:
    return tuple(labels_by_zones.items())


@cache
def labels(count: int, start: int = 0) -> str:
    """Distinct labels for `count` axes, none of them a lower-case letter: rules keep those for axes with a role."""
    return "".join(chr(0x100 + start + axis) for axis in range(count))


class PinnedError(Exception):
    """Raised by a rule for a node that must keep its layout. The message says why."""


@dataclass
class Op:
    """A node as a rule sees it. What a rule asks for and cannot be had pins the node."""

    node: Node
    codes: SizeCodes
    target: Target
    is_exact: bool  # its result reaches a quantizer, where a new order of summation would flip roundings
    attributes: Mapping[str, object] = field(init=False)

    def __post_init__(self) -> None:
        self.attributes = self.node.attributes

    @property
    def opset(self) -> int:
        return self.node.graph.model.opset

    def has(self, position: int) -> bool:
        return self.node.input(position) is not None

    def has_output(self, position: int) -> bool:
        return position < len(self.node.outputs) and bool(self.node.outputs[position].name)

    def dims(self, position: int = 0) -> Dims:
        return self._known(self.codes.dims(self.node.input(position)))

    def output_dims(self, position: int = 0) -> Dims:
        return self._known(self.codes.dims(self.node.outputs[position]))

    def length(self, position: int, most: int) -> int:
        """How many entries an input has that lists something for up to `most` axes."""
        dims = self.dims(position)
        require(len(dims) == 1 and dims[0] <= most, "has a list of unknown length among its inputs")
        return dims[0]

    def is_constant(self, position: int) -> bool:
        return (value := self.node.input(position)) is not None and value.tensor is not None

    def is_computed(self, position: int) -> bool:
        return self.has(position) and not self.is_constant(position)

    def integer(self, name: str, default: int) -> int:
        return int(self.node.attributes.get(name, default))

    def ints(self, name: str, position: int) -> list[int] | None:
        """A list that is an attribute in old opsets and an input in new ones; None where it is left out."""
        if name in self.attributes:
            return list(self.node.attributes[name])
        if not self.has(position):
            return None
        require(self.is_constant(position), f"has `{name}` that are only known at run time")
        return self.node.operand(position).ints()

    def reorders_sums(self) -> None:
        require(not self.is_exact, "feeds a quantizer, where a new order of summation would flip roundings")

    @staticmethod
    def _known(dims: Dims | None) -> Dims:
        if dims is None:
            raise PinnedError("has an operand that is empty or of unknown rank")
        return dims


Rule = Callable[[Op], Sequence[Form]]


def require(condition: object, reason: str) -> None:
    if not condition:
        raise PinnedError(reason)


def pick(axis_labels: str, axes: Sequence[int]) -> str:
    """The labels of some axes, which may count from the end."""
    require(all(-len(axis_labels) <= axis < len(axis_labels) for axis in axes), "has an axis out of range")
    return "".join(axis_labels[axis] for axis in axes)


def operand(axis_labels: str, dims: Dims, zones: str = "b") -> Operand:
    require(len(axis_labels) == len(dims), "has an operand of an unexpected rank")
    return Operand(axis_labels, dims, zones)


def broadcast(axis_labels: str, dims: Dims, zones: str = "b") -> Operand:
    """An operand whose axes line up with the last of `axis_labels`."""
    missing = len(axis_labels) - len(dims)
    require(missing >= 0, "has an operand of an unexpected rank")
    return Operand(axis_labels, (1,) * missing + dims, zones, len(dims) if missing else None)
