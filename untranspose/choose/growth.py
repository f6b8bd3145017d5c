"""How much larger a file may get: by a tenth, and by a fixed amount for the sake of small models."""

from __future__ import annotations

from collections.abc import Iterable

from untranspose.ir import Model, Node, Value

# Shares of the allowance. Tuning and `value_info` may use the rest.
REWRITES = 0.5  # for folded constants and restructured weights
COPIES = 0.4  # for shared constants that are stored in a second layout

_SLACK = 60_000  # a little under 64 KiB, as sizes are estimates until the file is written
_LEAST_NODE_BYTES = 32


def allowance(size: int, share: float = 1) -> int:
    """The bytes that may be added to a file of this size."""
    return int(share * (size // 10 + _SLACK))


def size_limit(model: Model) -> int:
    """The largest `stored_bytes` that rewrites may cause."""
    size = stored_bytes(model)
    return size + allowance(size, REWRITES)


class Room:
    """What is left of a limit on `stored_bytes`. The model is measured once, when first needed."""

    def __init__(self, model: Model, limit: int | None) -> None:
        self._model, self._limit = model, limit
        self._size = 0

    def has(self, growth: int, drafts: Iterable[Value] = ()) -> bool:
        """Whether the model may grow by `growth`. `drafts` are tentative constants, which do not count yet."""
        self._size = self._size or stored_bytes(self._model) - constant_bytes(drafts)
        return growth <= 0 or self._limit is None or self._size + growth <= self._limit

    def take(self, growth: int, drafts: Iterable[Value] = ()) -> bool:
        """Like `has`, but a growth that fits is also subtracted from the room."""
        if fits := self.has(growth, drafts):
            self._size += growth
        return fits


def stored_bytes(model: Model) -> int:
    """Roughly the size of its file."""
    total = 0
    for graph in model.graphs():
        total += sum(tensor.nbytes for tensor in graph.initializers.values()) + _LEAST_NODE_BYTES * len(graph)
        total += constant_bytes(node.output for node in graph if node.op == "Constant")
    return total


def constant_bytes(values: Iterable[Value]) -> int:
    return sum(value.tensor.nbytes for value in values if value.tensor is not None)


def node_bytes(node: Node) -> int:
    """Roughly what a node takes in the file, not counting the names of its outputs."""
    return _LEAST_NODE_BYTES + len(node.name) + sum(len(value.name) for value in node.inputs if value)
