"""How large a model is on disk, and how much larger passes may make it."""

from __future__ import annotations

from untranspose.ir import Model, Node, Tensor, Value
from untranspose.rewrite import Builder, require

_LEAST_NODE_BYTES = 32
_COPIED_BYTES = 256  # a copy of this size takes about the room of the node that it saves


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


def replaceable(constant: Value, build: Builder, spare_bytes: int = _COPIED_BYTES) -> Tensor:
    """The data of a constant that leaves the file when its reader does, or is small enough to be stored twice."""
    assert constant.tensor is not None
    stays = len(constant.uses) > 1 or constant in build.once(listed_inputs)
    require(not stays or constant.tensor.nbytes <= spare_bytes, f"{constant.name!r} is shared, so the file would grow")
    return constant.tensor


def listed_inputs(model: Model) -> set[Value]:
    """Below IR version 4 they include the weights, which then stay even if nothing reads them."""
    return {value for graph in model.graphs() for value in graph.inputs}
