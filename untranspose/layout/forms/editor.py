"""Updating a node's attributes and parameter inputs for its new layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from untranspose.ir import Node, Tensor, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.tensor import Array
from untranspose.layout.forms.frames import REST, Factor, Frame
from untranspose.rewrite.arguments import Arguments, Input, arguments

T = TypeVar("T")


def typed(numbers: Sequence[float] | float, like: Value) -> Array:
    return np.array(numbers, numpy_dtype(like.dtype))


@dataclass
class NodeEditor:
    """A node whose operands already have their new layouts. Operands are counted as in `Form.operands`."""

    node: Node
    frame: Frame

    def axes(self, labels: str, operand: int = 0) -> tuple[int, ...]:
        """The axes that now hold these labels, label by label."""
        slots = self.frame.slots_of(operand)
        found = (axis for label in labels for axis, slot in enumerate(slots) if any(f.label == label for f in slot))
        return tuple(dict.fromkeys(found))

    def top(self, label: str, operand: int = 0) -> tuple[int, Factor]:
        """The axis and the factor that hold the outermost part of a whole or ragged label."""
        slots = enumerate(self.frame.slots_of(operand))
        return next((axis, slot[0]) for axis, slot in slots if slot and slot[0][:2] == (label, REST))

    def rank(self, zone: str) -> int:
        """How many axes a zone has."""
        return len(self.frame.slots[zone])

    def arrange(self, values: Sequence[T], labels: str, fill: T, operand: int = 0) -> tuple[T, ...]:
        """A list with one entry for each of `labels`, rearranged to have one for each axis."""
        by_label = dict(zip(labels, values, strict=True))
        return tuple(by_label.get(slot[0].label, fill) if slot else fill for slot in self.frame.slots_of(operand))

    def set(self, **parameters: Any) -> None:
        """Set attributes, or the inputs of those names in opsets that have them."""
        inputs, attributes = self._arguments(self.node.op, self.node.inputs, parameters)
        self.node.set_inputs(inputs)
        self.node.set_attributes(**attributes)

    def set_constant(self, position: int, values: Sequence[float] | float, like: Value) -> None:
        self.node.set_input(position, self._constant(typed(values, like)))

    def arrange_input(self, position: int, labels: str, fill: int, parts: int = 1) -> None:
        """`arrange` an input, each of its equal `parts` in turn. One that is computed is rearranged at run time."""
        value, count = self.node.operand(position), len(labels)
        places = self.arrange(range(count), labels, -1)
        picks = [part * count + place if place >= 0 else parts * count for part in range(parts) for place in places]
        if value.tensor is not None:
            entries = [*value.tensor.numpy().ravel().tolist(), fill]
            self.set_constant(position, [entries[pick] for pick in picks], value)
        elif picks != list(range(parts * count)):
            if -1 in places:
                self.node.set_input(position, self.add("Concat", value, typed([fill], value), axis=0))
            self.pick_from_input(position, picks, axis=0)

    def pick_from_input(self, position: int, picks: Sequence[int], axis: int) -> None:
        self.node.set_input(
            position, self.add("Gather", self.node.operand(position), np.array(picks, np.int64), axis=axis)
        )

    def add(self, op: str, *inputs: Input, **parameters: Any) -> Value:
        """A new node ahead of this one. Its arguments are those of the rules' builder."""
        values, attributes = self._arguments(op, inputs, parameters)
        return self.node.graph.add(op, *values, name=self._name(op.lower()), **attributes)

    def become(self, op: str, *inputs: Input, **parameters: Any) -> None:
        """Make this node another operator with the same outputs."""
        values, attributes = self._arguments(op, inputs, parameters)
        self.node.op = op
        self.node.set_inputs(values)
        self.node.set_attributes(**(dict.fromkeys(self.node.attributes) | attributes))

    def _arguments(self, op: str, inputs: Sequence[Input], parameters: Mapping[str, Any]) -> Arguments:
        graph, like = self.node.graph, self.node.operand().dtype
        return arguments(op, graph.model.opset, inputs, parameters, like, self._constant)

    def _constant(self, data: Tensor | Array) -> Value:
        return self.node.graph.constant(data, self._name("parameter"))

    def _name(self, what: str) -> str:
        return f"{self.node.output.name}_{what}"


def follows_axis(label: str, parameter: str = "axis", operand: int = 0) -> Callable[[NodeEditor], None]:
    """The rewrite of an operator whose `parameter` names the axis that has this label."""
    return lambda new: new.set(**{parameter: new.top(label, operand)[0]})
