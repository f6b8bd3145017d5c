"""Simplify Concats with what inference knows of their inputs. Inference itself sizes them and refuses misfits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from untranspose.ir import Model, Node, Value, remove_unused, replace
from untranspose.passes.base import Context, Pass
from untranspose.passes.canonicalize.fold_shapes import fold_to_constant, shorten_vector, sweep, until_settled
from untranspose.shapes import SizeWriter
from untranspose.shapes.rules import is_filled


@dataclass
class InferConcatShapes(Pass):
    """Simplify Concats: drop empty inputs, merge nested ones, and fold those of shape vectors."""

    name: ClassVar[str] = "infer-concat-shapes"

    def run(self, model: Model, context: Context) -> None:
        def fold(node: Node, writer: SizeWriter) -> None:
            if node.op == "Concat" and not fold_to_constant(node.output):
                shorten_vector(node.output, writer)

        def one_round() -> None:
            concats = [node for node in model.graph.walk() if node.op == "Concat" and "axis" in node.attributes]
            for node in reversed(concats):  # the outermost first, so that a long nest is flattened in one go
                if node in node.graph:
                    _simplify(node)
            if any(node.outputs[0].contents is not None for node in concats):
                sweep(model, fold)

        until_settled(model, one_round)


def _axis(node: Node) -> int:
    """Counted from the front where the rank is known."""
    axis: int = node.attributes["axis"]
    return axis + len(node.output.shape or ()) if axis < 0 else axis


def _simplify(node: Node) -> None:
    axis, before = _axis(node), list(filter(None, node.inputs))
    if axis != node.attributes["axis"]:
        node.set_attributes(axis=axis)
    inputs = _without_empty(_flattened(node, axis), axis)
    if len(inputs) == 1:
        replace(node.output, inputs[0])
        remove_unused(node)
    elif inputs != before:
        node.set_inputs(inputs)
        for value in before:
            remove_unused(value.producer)


def _flattened(node: Node, axis: int) -> list[Value]:
    """The inputs, with those of each Concat on the same axis that nothing else reads in its place."""
    inputs = []
    pending = list(filter(None, reversed(node.inputs)))
    while pending:
        value = pending.pop()
        inner = value.producer
        is_nested = inner is not None and inner.op == "Concat" and inner.graph is node.graph and len(value.uses) == 1
        if inner is not None and is_nested and "axis" in inner.attributes and _axis(inner) == axis:
            pending.extend(filter(None, reversed(inner.inputs)))
        else:
            inputs.append(value)
    return inputs


def _without_empty(inputs: list[Value], axis: int) -> list[Value]:
    """If all inputs are empty the first gives the other dims, so it goes only beside one that is filled or agrees."""

    def others(value: Value) -> object:
        return value.shape and (value.shape[:axis], value.shape[axis + 1 :])

    kept = [value for value in inputs if not (0 <= axis < len(value.shape or ()) and (value.shape or ())[axis] == 0)]
    if not kept or kept[0] is inputs[0]:
        return kept or inputs[:1]
    if any(is_filled(value.shape) for value in kept) or others(kept[0]) == others(inputs[0]):
        return kept
    return [inputs[0], *kept]
