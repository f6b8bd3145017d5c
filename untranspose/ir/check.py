"""Checks the IR invariants that every pass must preserve."""

from __future__ import annotations

from untranspose.errors import BadInputError
from untranspose.ir.graph import Graph, Model, Node, Value


class InvariantError(AssertionError):
    """The IR is inconsistent, which is a fault of the code that last edited it."""


def check(model: Model) -> None:
    """Raise InvariantError unless def-use links match, names are unique, values are in scope and there is no cycle."""
    try:
        graphs = list(model.graphs())
    except BadInputError as error:
        raise InvariantError(str(error).partition(";")[0]) from None
    live = {node for graph in graphs for node in (*graph, graph.sink)}
    defined: set[Value] = set()
    for graph in graphs:
        _check_definitions(graph, defined, live)
        for node in (*graph, graph.sink):
            _check_node(node, graph, defined)


def _check_definitions(graph: Graph, defined: set[Value], live: set[Node]) -> None:
    if len(set(graph.inputs)) != len(graph.inputs):
        raise InvariantError("a value is listed twice among a graph's inputs")
    sources = dict.fromkeys([*graph.inputs, *graph.initializers, *graph.sparse_initializers])
    names = set()
    for value, producer in (*sources.items(), *((value, node) for node in graph for value in node.outputs)):
        if value.graph is not graph or value.producer is not producer or value in defined:
            raise InvariantError(f"value {value.name!r} does not know where it is defined")
        if value.name in names:
            raise InvariantError(f"two values of one graph are named {value.name!r}")
        if value.name:
            names.add(value.name)
        elif value.uses:
            raise InvariantError(f"an output without a name is read, by {value.readers[0]!r}")
        defined.add(value)
        for node, position in value.uses:
            if node not in live or node.input(position) is not value:
                raise InvariantError(f"value {value.name!r} lists {node!r} as a reader, which it is not")
    for value, tensor in graph.initializers.items():
        if value.tensor is not None and (value.tensor.dtype, value.tensor.shape) != (tensor.dtype, tensor.shape):
            raise InvariantError(f"constant {value.name!r} differs from its initializer")


def _check_node(node: Node, graph: Graph, defined: set[Value]) -> None:
    if node.graph is not graph or any(inner.owner is not node for inner in node.subgraphs):
        raise InvariantError(f"{node!r} is not linked to its graph or its subgraphs")
    for position, value in enumerate(node.inputs):
        if value is None:
            if node is graph.sink:
                raise InvariantError(f"output {position} of a graph is missing")
        elif value not in defined or not value.graph.encloses(graph):
            raise InvariantError(f"{node!r} reads {value.name!r}, which is not defined where it can see it")
        elif (node, position) not in value.uses:
            raise InvariantError(f"{node!r} reads {value.name!r}, which does not list it as a reader")
    perm = node.attributes.get("perm") if node.op == "Transpose" else None
    if perm is not None and sorted(perm) != list(range(len(perm))):
        raise InvariantError(f"{node!r} has the perm {list(perm)}, which is no permutation")
