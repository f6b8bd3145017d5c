"""The pass `remove-dead`."""

from __future__ import annotations

from dataclasses import dataclass

from untranspose.ir import Graph, Model, Node
from untranspose.ops.operands import OPTIONAL_OUTPUTS
from untranspose.passes.base import Context, Pass


@dataclass
class RemoveDead(Pass):
    """Remove the nodes, weights, optional outputs and outputs of an If that no output depends on."""

    name = "remove-dead"
    phase = "canonicalize"

    def run(self, model: Model, context: Context) -> None:
        _sweep(model.graph)


def _sweep(graph: Graph) -> None:
    for node in reversed(list(graph)):
        # A node without outputs must be there for its side effects.
        if node.outputs and not any(value.uses for value in node.outputs):
            graph.remove(node)
            continue
        if node.op == "If":
            _drop_unread_outputs(node)
        elif node.op in OPTIONAL_OUTPUTS:
            _drop_last_outputs(node)
        for inner in node.subgraphs:
            _sweep(inner)
    inputs = set(graph.inputs)
    for weights in (graph.initializers, graph.sparse_initializers):
        for value in [value for value in weights if not value.uses and value not in inputs]:
            del weights[value]
            graph.model.revision += 1


def _drop_last_outputs(node: Node) -> None:
    while len(node.outputs) > 1 and not node.outputs[-1].uses:
        node.outputs = node.outputs[:-1]
        node.touch()


def _drop_unread_outputs(node: Node) -> None:
    kept = [position for position, value in enumerate(node.outputs) if value.uses]
    if len(kept) < len(node.outputs) and all(len(branch.outputs) == len(node.outputs) for branch in node.subgraphs):
        node.outputs = tuple(node.outputs[position] for position in kept)
        for branch in node.subgraphs:
            branch.sink.set_inputs([branch.sink.inputs[position] for position in kept])
