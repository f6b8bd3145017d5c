"""What an axis rule is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from untranspose.ir import Node, Value
from untranspose.layout.forms.axes import Axes, Operand
from untranspose.layout.forms.editor import NodeEditor
from untranspose.layout.memory.codes import SizeCodes
from untranspose.layout.memory.orders import Code, Dims
from untranspose.targets import Target


@dataclass(frozen=True)
class Form:
    """One way to write an operator. An operand that is None is a parameter, whose layout stays as it is."""

    inputs: Sequence[Operand | None]
    outputs: Sequence[Operand | None]
    axes: Axes = Axes()  # noqa: RUF009
    rewrite: Callable[[NodeEditor], None] | None = None  # changes attributes and parameters to fit the new layout
    name: str = ""  # set by `Op.alternative`; empty for the operator as it is written

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(filter(None, (*self.inputs, *self.outputs)))


# Where an operator meets a tensor: the value that it writes, or the node and position at which it reads one.
Port = Value | tuple[Node, int]


def value_at(port: Port) -> Value:
    return port if isinstance(port, Value) else port[0].operand(port[1])


class PortGroup(NamedTuple):
    """Ports whose layouts are chosen together, and their forms, which have one operand for each port."""

    ports: Sequence[Port]
    forms: Sequence[Form]

    @classmethod
    def of(cls, node: Node, forms: Sequence[Form]) -> PortGroup:
        """All operands of `node` that the forms describe."""
        reads: list[Port] = [(node, position) for position, operand in enumerate(forms[0].inputs) if operand]
        writes = [value for value, operand in zip(node.outputs, forms[0].outputs, strict=False) if operand]
        return cls([*reads, *writes], forms)


class PinnedError(Exception):
    """Raised by a rule for a node that must keep its layout. The message says why."""


@dataclass
class Op:
    """A node as a rule sees it. A method raises `PinnedError` if what it should return is unknown."""

    node: Node
    codes: SizeCodes
    target: Target
    shows_rounding: bool  # then its sums must keep their order

    def alternative(self, name: str, *forms: Form, writes: Sequence[str] = ()) -> list[Form]:
        """`forms` at the target's price for `name`; none if it forbids that name or an operator in `writes`."""
        if (price := self.target.price_of(name, writes)) is None:
            return []
        return [replace(f, name=name, axes=f.axes._replace(surcharge=f.axes.surcharge + price)) for f in forms]

    @property
    def attributes(self) -> Mapping[str, object]:
        return self.node.attributes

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
        """The length of a 1-D input, which must be known and at most `most`."""
        dims = self.dims(position)
        require(len(dims) == 1 and self.is_at_most(dims[0], most), "has a list of unknown length among its inputs")
        return dims[0]

    def is_static(self, size: Code) -> bool:
        return self.codes.is_static(size)

    def is_at_most(self, size: Code, most: int) -> bool:
        return self.is_static(size) and size <= most

    def is_constant(self, position: int) -> bool:
        return (value := self.node.input(position)) is not None and value.tensor is not None

    def is_computed(self, position: int) -> bool:
        return self.has(position) and not self.is_constant(position)

    def integer(self, name: str, default: int) -> int:
        return int(self.node.attributes.get(name, default))

    def ints(self, name: str, position: int) -> list[int] | None:
        """A list that is an attribute in old opsets and an input in new ones; None if it is absent."""
        if name in self.attributes:
            return list(self.node.attributes[name])
        if not self.has(position):
            return None
        require(self.is_constant(position), f"has `{name}` that are only known at run time")
        return self.node.operand(position).ints()

    def pin_if_rounding_shows(self) -> None:
        require(
            not self.shows_rounding,
            "feeds a quantizer or a threshold, where a new order of summation would show",
        )

    @staticmethod
    def _known(dims: Dims | None) -> Dims:
        if dims is None:
            raise PinnedError("has an operand that is empty or of unknown rank")
        return dims


AxisRule = Callable[[Op], Sequence[Form]]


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
