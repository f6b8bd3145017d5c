"""Updating a node's attributes and parameter inputs for its new layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from onnx import defs

from untranspose.ir import Node, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.graph import Attribute
from untranspose.layout.forms.frames import REST, Factor, Frame

T = TypeVar("T")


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

    def set_ints(self, name: str, position: int, values: Sequence[int]) -> None:
        """Set a list that is an attribute in old opsets and an input in new ones."""
        if self._takes_attribute(self.node.op, name):
            self.node.set_attributes(**{name: tuple(values)})
        else:
            self.set_constant(position, values, self.node.input(position))

    def set_constant(self, position: int, values: Sequence[float] | float, like: Value | None) -> None:
        dtype = np.int64 if like is None else numpy_dtype(like.dtype)
        self.node.set_input(position, self.node.graph.constant(np.array(values, dtype), self._name("parameter")))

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
                self.node.set_input(position, self.add("Concat", value, self.scalar([fill], value), axis=0))
            self.pick_from_input(position, picks, axis=0)

    def pick_from_input(self, position: int, picks: Sequence[int], axis: int) -> None:
        indices = self.node.graph.constant(picks, self._name("axes"))
        self.node.set_input(position, self.add("Gather", self.node.operand(position), indices, axis=axis))

    def scalar(self, number: float | list[int], like: Value) -> Value:
        array = np.array(number, numpy_dtype(like.dtype))
        return self.node.graph.constant(array, self._name("parameter"))

    def add(self, op: str, *inputs: Value | None, **attributes: Attribute) -> Value:
        """A new node ahead of this one."""
        return self.node.graph.add(op, *inputs, name=self._name(op.lower()), **attributes)

    def become(self, op: str, *inputs: Value | None, **attributes: Attribute) -> None:
        """Make this node another operator with the same outputs."""
        self.node.op = op
        self.node.set_inputs(inputs)
        self.node.set_attributes(**(dict.fromkeys(self.node.attributes) | attributes))

    def with_axes(self, data: Value, axes: Sequence[int]) -> tuple[list[Value], dict[str, Attribute]]:
        """The inputs and attributes of a ReduceMean or ReduceMax in this model's opset."""
        if self._takes_attribute("ReduceMean", "axes"):
            return [data], {"axes": tuple(axes)}
        return [data, self.node.graph.constant(axes, self._name("axes"))], {}

    def _takes_attribute(self, op: str, name: str) -> bool:
        return name in defs.get_schema(op, self.node.graph.model.opset).attributes

    def _name(self, what: str) -> str:
        return f"{self.node.output.name}_{what}"
