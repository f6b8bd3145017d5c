"""A copy of a model that edits to the original do not reach."""

from __future__ import annotations

import copy

from untranspose.ir.graph import Attribute, Graph, Model, Node, Value
from untranspose.ir.protos import bulk_allocation
from untranspose.ir.write import defined_values


def clone(model: Model) -> Model:
    """Copy the graphs with all that is inferred of them. Tensors, which never change, are shared."""
    twin = Model(copy.deepcopy(model.proto))
    twin.opsets, twin.ir_version, twin.names = dict(model.opsets), model.ir_version, dict(model.names)
    twin.revision, twin.loaded_revision = model.revision, model.loaded_revision
    twin.source, twin.has_external_data = model.source, model.has_external_data
    twin.take_sizes(model)
    values: dict[Value, Value] = {}
    nodes: dict[Node, Node] = {}
    with bulk_allocation():
        _copy_graph(model.graph, twin.graph, values, nodes)
        for value, new in values.items():  # in the same order, so that a pass does the same to both models
            new.uses = {(nodes[node], position): None for node, position in value.uses}
    return twin


def _copy_graph(graph: Graph, twin: Graph, values: dict[Value, Value], nodes: dict[Node, Node]) -> None:
    for value in defined_values(graph):
        values[value] = _copy_value(value, twin)
    twin.inputs = [values[value] for value in graph.inputs]
    twin.initializers.load({values[value]: tensor for value, tensor in graph.initializers.items()})
    twin.sparse_initializers = {values[value]: sparse for value, sparse in graph.sparse_initializers.items()}
    twin.proto, twin.output_count = graph.proto, graph.output_count
    for node in (*graph, graph.sink):
        nodes[node] = new = twin.sink if node is graph.sink else Node(twin, node.op, node.name)
        new.inputs = tuple([value and values[value] for value in node.inputs])
        new.outputs = tuple([values.get(value) or _copy_value(value, twin) for value in node.outputs])
        for value in new.outputs:
            value.producer = new
        new.attributes.load(node.attributes)
        new.proto, new.in_proto, new.stale = node.proto, node.in_proto, node.stale
        if node.subgraphs:
            graphs = {inner: Graph(twin.model, new) for inner in node.subgraphs}
            for inner, inner_twin in graphs.items():
                _copy_graph(inner, inner_twin, values, nodes)
            new.subgraphs = tuple(graphs.values())
            new.attributes.load({name: _swap_graphs(content, graphs) for name, content in node.attributes.items()})
        if new is not twin.sink:
            twin.append_sorted(new)
    for value in (*twin.inputs, *twin.outputs):  # the declarations that passes edit in place
        value.declared = copy.deepcopy(value.declared)


def _copy_value(value: Value, graph: Graph) -> Value:
    new = Value(graph, value.name)
    new.tensor, new.declared = value.tensor, value.declared
    new.dtype, new.shape, new.contents = value.dtype, value.shape, value.contents
    return new


def _swap_graphs(content: Attribute, graphs: dict[Graph, Graph]) -> Attribute:
    if isinstance(content, tuple):
        return tuple(_swap_graphs(item, graphs) for item in content)
    return graphs[content] if isinstance(content, Graph) else content
