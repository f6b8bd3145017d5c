"""The pass `unroll-loops`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from untranspose.analysis import rounding_of
from untranspose.choose.growth import Room, node_bytes
from untranspose.ir import Graph, Model, Node, Value, remove_unused, replace
from untranspose.ir.sizes import product
from untranspose.ops.traits import RANDOM
from untranspose.ops.values import INEXACT
from untranspose.passes.base import Context, Pass
from untranspose.passes.canonicalize.evaluate import can_evaluate
from untranspose.shapes.infer import count_rounds

_MOST_NODES = 4096  # that one Loop may become
_MOST_FOLDED = 1024  # elements; `fold-constants` always stores a result of this size


@dataclass
class UnrollLoops(Pass):
    """Unroll a Loop of a known count if the graph does not grow, it reads only constants, or the target lacks it."""

    name = "unroll-loops"
    phase = "canonicalize"
    sharpens_shapes = True

    def run(self, model: Model, context: Context) -> None:
        room = Room(model, context.size_limit)
        for loop in [node for node in model.graph.walk() if node.op == "Loop"]:
            if loop not in loop.graph or not is_regular_loop(loop) or (rounds := count_rounds(loop)) is None:
                continue
            if any(value.uses and value.shape is None for value in loop.subgraphs[0].inputs[:2]):
                continue  # quirk loop-counter-rank
            steps = [node for node in loop.subgraphs[0] if node.op not in ("Constant", "Identity")]
            stacks = len(loop.outputs) - len(loop.inputs[2:])
            count = rounds * (len(steps) + stacks) + stacks
            if max(count, rounds) > _MOST_NODES or not all(_can_repeat(node) for node in steps):
                continue
            is_free = count <= len(steps) + 1 or _folds(loop, steps)
            if is_free or ("Loop" in context.target.lacks and room.take(rounds * sum(map(node_bytes, steps)))):
                _unroll(loop, rounds)


def is_regular_loop(loop: Node) -> bool:
    """Whether the inputs and outputs of its body match its own, and none of them has a default."""
    body = loop.attributes.get("body")
    return (
        isinstance(body, Graph)
        and 2 <= len(body.inputs) == len(loop.inputs) <= len(loop.outputs) + 2
        and len(body.outputs) == len(loop.outputs) + 1
        and all(loop.inputs[2:])
        and not body.sparse_initializers
        and body.initializers.keys().isdisjoint(body.inputs)
    )


def _can_repeat(node: Node) -> bool:
    """Copies of a random operator with a seed would all draw the same, and one of another domain may have state."""
    return not node.subgraphs and node.op not in RANDOM and "::" not in node.op


def _folds(loop: Node, steps: list[Node]) -> bool:
    """Whether `fold-constants` will leave nothing of its copies."""
    if any(value.tensor is None for value in loop.needs()) or not all(map(can_evaluate, steps)):
        return False
    values = [value for node in (*steps, loop) for value in node.outputs if value.name]
    sizes = [None if value.shape is None else product(value.shape) for value in values]
    is_small = all(isinstance(size, int) and size <= _MOST_FOLDED for size in sizes)
    return is_small and not any(node.op in INEXACT and rounding_of(loop.graph.model).shows(node) for node in steps)


def _unroll(loop: Node, rounds: int) -> None:
    graph, body = loop.graph, loop.subgraphs[0]
    counter, condition, *carried = body.inputs
    constants = [*body.initializers, *(node.output for node in body if node.op == "Constant")]
    copies = {value: graph.constant(value.tensor, value.name) for value in constants if value.tensor is not None}
    copies[condition] = graph.constant(np.ones((1,) * len(condition.shape or ()), bool), condition.name)
    steps = [node for node in body if not node.outputs or node.output not in copies]
    state, history = list(filter(None, loop.inputs[2:])), []
    for index in range(rounds):
        copies[counter] = graph.constant(np.full((1,) * len(counter.shape or ()), index, np.int64), counter.name)
        copies.update(zip(carried, state, strict=True))
        for node in steps:
            inputs = [value and copies.get(value, value) for value in node.inputs]
            copy = graph.add_node(node.op, inputs, [value.name for value in node.outputs], **node.attributes)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        results = [copies.get(value, value) for value in body.outputs[1:]]
        state = results[: len(carried)]
        history.append(results[len(carried) :])
    stacks = [_stacked(graph, rows) for rows in zip(*history, strict=True)]
    for old, new in zip(loop.outputs, [*state, *stacks], strict=True):
        replace(old, new)
    remove_unused(loop)


def _stacked(graph: Graph, rows: tuple[Value, ...]) -> Value:
    if graph.model.opset < 13:
        return graph.add("Concat", *(graph.add("Unsqueeze", row, axes=(0,)) for row in rows), axis=0)
    axes = graph.constant([0], "axes")
    return graph.add("Concat", *(graph.add("Unsqueeze", row, axes) for row in rows), axis=0)
