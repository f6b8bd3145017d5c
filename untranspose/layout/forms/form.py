"""What an axis rule is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from untranspose.ir import Node
from untranspose.layout.forms.axes import Axes, Operand
from untranspose.layout.forms.editor import Rewrite
from untranspose.layout.memory.codes import SizeCodes
from untranspose.layout.memory.orders import Dims
from untranspose.targets import Target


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
