"""How large a model is on disk, and how much larger passes may make it."""

from __future__ import annotations

from untranspose.ir import Model, Node

_LEAST_NODE_BYTES = 32


def stored_bytes(model: Model) -> int:
    """Roughly the size of its file."""
    total = 0
    for graph in model.graphs():
        total += sum(tensor.nbytes for tensor in graph.initializers.values())
        for node in graph:
            tensor = node.output.tensor if node.op == "Constant" else None
            total += _LEAST_NODE_BYTES + (0 if tensor is None else tensor.nbytes)
    return total


def size_limit(model: Model) -> int:
    """What `stored_bytes` may grow to: a twentieth more, and a little for the sake of tiny models."""
    return stored_bytes(model) * 21 // 20 + 16384


def node_bytes(node: Node) -> int:
    """Roughly what a node takes in the file, not counting the names of its outputs."""
    return _LEAST_NODE_BYTES + len(node.name) + sum(len(value.name) for value in node.inputs if value)
