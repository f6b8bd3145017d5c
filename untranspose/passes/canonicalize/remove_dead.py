"""The pass `remove-dead`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from untranspose.ir import Graph, Model, Node, Value
from untranspose.ir.walks import reachable
from untranspose.ops.operands import OPTIONAL_OUTPUTS
from untranspose.passes.base import Context, Pass
from untranspose.passes.canonicalize.unroll_loops import is_regular_loop


@dataclass
class RemoveDead(Pass):
    """Remove the nodes, weights, optional outputs, and results of an If or a Loop that no output depends on."""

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
        elif node.op == "Loop" and is_regular_loop(node):
            _drop_unread_state(node)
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


def _drop_unread_state(loop: Node) -> None:
    """A carried value stays if it is read afterwards, or if the condition or a result that stays depends on it."""
    body = loop.subgraphs[0]
    (condition, *results), carried = body.outputs, {value: at for at, value in enumerate(body.inputs[2:])}

    def needs(value: Value) -> Iterable[Value]:
        if value in carried:
            return [results[carried[value]]]
        return value.producer.needs() if value.producer and value.graph is body else ()

    kept = {at for at, value in enumerate(loop.outputs) if value.uses}
    effects = [value for node in body if not node.outputs for value in node.needs()]
    needed = reachable([condition, *(results[at] for at in kept), *effects], needs)
    kept |= {carried[value] for value in needed if value in carried}
    if len(kept) < len(results) and (body.model.opset >= 11 or min(kept) < len(carried)):  # older ones must carry one
        loop.outputs = tuple(loop.outputs[at] for at in sorted(kept))
        loop.set_inputs([*loop.inputs[:2], *(loop.inputs[2 + at] for at in carried.values() if at in kept)])
        body.sink.set_inputs([condition, *(results[at] for at in sorted(kept))])
        body.inputs[2:] = [value for value, at in carried.items() if at in kept]
