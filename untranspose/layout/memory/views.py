"""Groups of values that are views of the same data."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from untranspose.ir import Model, Node, Value
from untranspose.layout.memory import orders
from untranspose.layout.memory.codes import SizeCodes
from untranspose.layout.memory.orders import Order, Perm
from untranspose.ops.traits import VIEWS


def perm_of(node: Node, rank: int) -> Perm:
    return tuple(node.attributes.get("perm") or reversed(range(rank)))


def move_of(node: Node, codes: SizeCodes) -> Order | None:
    """What a Reshape, Transpose or the like does to memory. None for other nodes, and where its shapes are unclear."""
    if node.op not in VIEWS:
        return None
    source, result = codes.dims(node.input(0)), codes.dims(node.output)
    if source is None or result is None or math.prod(source) != math.prod(result):
        return None
    if node.op == "Transpose":
        return orders.transposed(source, perm_of(node, len(source)))
    return orders.contiguous(source)


@dataclass(eq=False)
class ViewGroup:
    """A value, the root, and all Reshapes and Transposes of it. Orders are relative to the root's current layout."""

    root: Value
    members: dict[Value, Order]
    moves: dict[Node, Order] = field(default_factory=dict)  # the Transposes among them that move data
    no_ops: int = 0  # the number of Transposes that only shift axes of size 1

    def uses(self) -> Iterator[tuple[Value, Node, int]]:
        """Where the members are read, other than by one another."""
        for member in self.members:
            for node, position in member.uses:
                if position or node.op not in VIEWS or node.output not in self.members:
                    yield member, node, position


class Views:
    """The groups of a model. A group ends at a Transpose that cannot be composed with those before it."""

    def __init__(self, model: Model, codes: SizeCodes, kept: Collection[Node] = ()) -> None:
        self._codes = codes
        self._groups: dict[Value, ViewGroup] = {}
        self.moving: dict[ViewGroup, None] = {}  # those with a Transpose
        for node in model.graph.walk():
            if node in kept or (move := move_of(node, codes)) is None:
                continue
            source = node.operand()
            group = self.group(source)
            if (order := orders.compose(group.members[source], move)) is None:
                continue
            group.members[node.output] = order
            self._groups[node.output] = group
            if node.op == "Transpose":
                self.moving[group] = None
                if orders.is_identity(move):
                    group.no_ops += 1
                else:
                    group.moves[node] = move

    def group(self, value: Value) -> ViewGroup:
        if value not in self._groups:
            self._groups[value] = ViewGroup(value, {value: orders.contiguous(self._codes.dims(value) or ())})
        return self._groups[value]

    def is_view(self, node: Node) -> bool:
        return node.op in VIEWS and self.group(node.output).root is not node.output
