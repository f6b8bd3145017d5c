"""Tells the user what the target cannot run in the finished model."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from onnx import TensorProto

from untranspose.ir import Model, Node
from untranspose.ir.sizes import nominal
from untranspose.passes.base import Context, Pass
from untranspose.passes.lower.spell_out import SpellOut
from untranspose.rewrite import why_not
from untranspose.shapes.inputs import input_shapes

MOST_NAMED = 10  # nodes that the summary lists for one cause
_CONTROL_FLOW = {
    "If": "its condition is only known at run time",
    "Loop": "its number of rounds is only known at run time, or its body cannot be repeated so often",
}


@dataclass
class NameLeftovers(Pass):
    """Name the operators and types that the target lacks and the model still has, and the sizes that need pinning."""

    name = "name-leftovers"
    phase = "lower"

    def run(self, model: Model, context: Context) -> None:
        for texts, rest in (_operators(model, context), "an operator"), (_types(model, context), "a type"):
            for text in islice(texts, MOST_NAMED):
                context.note(text)
            if more := sum(1 for _ in texts):
                context.note(f"{more} more nodes have {rest} that the target lacks.")
        if context.target.fixed_shapes and (flags := list(_pins(model, context))):
            context.note(f"the target needs fixed shapes; pin them with {' '.join(flags)}, or at your own sizes.")


def why_not_spelled(model: Model, context: Context) -> dict[Node, str]:
    """The nodes whose operator the target lacks, each with the reason why no rule spells it out."""
    left = [node for node in model.graph.walk() if node.op in context.target.lacks]
    rules = [rule for rule in SpellOut.rules if any(node.op in rule.pattern.roots for node in left)]
    misses = (miss for rule in rules for miss in why_not(model, rule, context.target, context.sizes))
    reasons = {node.output.name: reason for node, reason in misses}  # of nodes in a copy
    known = {op for rule in rules for op in rule.pattern.roots}
    usual = dict.fromkeys(known, "its rule is skipped") | _CONTROL_FLOW
    return {node: reasons.get(node.output.name, usual.get(node.op, "no rule spells it out")) for node in left}


def _operators(model: Model, context: Context) -> Iterator[str]:
    for node, reason in why_not_spelled(model, context).items():
        yield f"the target lacks {node.op}, and `{node.label}` stays: {reason}."


def _types(model: Model, context: Context) -> Iterator[str]:
    for node in model.graph.walk() if context.target.lacks_types else ():
        if lacking := sorted(_type_names(node) & context.target.lacks_types):
            yield f"the target lacks {lacking[0]}, which {node.op} `{node.label}` has; no other type gives its results."


def _type_names(node: Node) -> set[str]:
    values = (value for value in (*node.inputs, *node.outputs) if value and value.tensor is None)
    return {TensorProto.DataType.Name(value.dtype).lower() for value in values}


def _pins(model: Model, context: Context) -> Iterator[str]:
    """The flags that pin the inputs at their nominal sizes."""
    for value, shape in input_shapes(model):
        if value.dtype and shape is None:
            yield f"--input-shape {shlex.quote(value.name)}:SIZES"
        elif shape and not all(isinstance(size, int) for size in shape):
            sizes = ",".join(str(nominal(size, context.sizes)) for size in shape)
            yield f"--input-shape {shlex.quote(f'{value.name}:{sizes}')}"
