"""What a pattern found, and how a rule reads it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from untranspose.ir import Node, Tensor, Value
from untranspose.ir.sizes import Shape
from untranspose.ops.schemas import schema_of


class DeclinedError(Exception):
    """A rule does not apply here after all. The message says why, and whatever the rule has built is discarded."""


def require(condition: object, reason: str) -> None:
    """Decline unless `condition` holds. `reason` says what is wrong otherwise."""
    if not condition:
        raise DeclinedError(reason)


def shape_of(value: Value) -> Shape:
    """The shape of `value`. The rule declines if its rank is unknown."""
    if value.shape is None:
        raise DeclinedError(f"the rank of {value.name!r} is unknown")
    return value.shape


def parameter(node: Node, name: str, default: Any = None) -> Any:
    """An attribute, or the constant input of that name in newer opsets, as a number, a text or a tuple.

    If it is left out, the standard's default applies, or else `default`. If it is no constant, the rule declines.
    """
    if name in node.attributes:
        return node.attributes[name]
    schema = schema_of(node.op, node.graph.model.opset)
    if schema is not None and name in schema.inputs and (value := node.input(schema.inputs.index(name))) is not None:
        if value.tensor is None:
            raise DeclinedError(f"the {name} of {node.op} {node.label!r} is no constant")
        array = value.tensor.numpy()
        return tuple(array.ravel().tolist()) if array.ndim else array.item()
    standard = None if schema is None else schema.defaults.get(name)
    return default if standard is None else standard


@dataclass(slots=True)
class Match:
    """The values that a pattern's names stand for, and the nodes that it covers. `root` is the last of those to run."""

    root: Node
    bound: Mapping[str, Any] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()
    shared: tuple[Node, ...] = ()  # those of the nodes that others may read too

    def __getitem__(self, name: str) -> Value:
        if name not in self.bound:
            raise KeyError(f"the match has no {name}, only {', '.join(self.bound) or 'its root'}")
        value: Value = self.bound[name]
        return value

    def get(self, name: str) -> Value | None:
        """None for an optional input that is left out, and for a name in an alternative that was not taken."""
        return self.bound.get(name)

    def node(self, name: str) -> Node:
        """The node of an operator pattern that was `named`."""
        producer = self[name].producer
        assert producer is not None, f"{name} names no operator"
        return producer

    def tensor(self, name: str) -> Tensor:
        tensor = self[name].tensor
        assert tensor is not None, f"{name} names no constant"
        return tensor

    def number(self, name: str) -> float:
        """What a `scalar` holds, or the coefficient of a `product`."""
        found = self.bound[name]
        return found if isinstance(found, float) else float(self.tensor(name).numpy().item())

    def shape(self, name: str = "") -> Shape:
        """The shape of a named value, or else of the root's result. The rule declines if its rank is unknown."""
        return shape_of(self[name] if name else self.root.output)

    def binding(self, name: str, content: object) -> Match:
        return Match(self.root, {**self.bound, name: content}, self.nodes, self.shared)

    def covering(self, *nodes: Node, is_shared: bool = False) -> Match:
        return Match(self.root, self.bound, self.nodes + nodes, self.shared + nodes * is_shared)
