"""Simplify Concats with what inference knows of their inputs. Inference itself sizes them and refuses misfits."""

from __future__ import annotations

from untranspose.ir import Model, Node, Value
from untranspose.passes.base import Context, RulePass
from untranspose.passes.canonicalize.fold_shapes import fold_to_constant, shorten_vector, sweep
from untranspose.rewrite import Builder, Match, Replacement, op, require, rule
from untranspose.shapes import SizeWriter, infer_shapes
from untranspose.shapes.rules import is_filled

_CONCAT = op.Concat(...)


@rule(_CONCAT, "float[N,2] a, float[N,3] b: c = Concat<axis=1>(a, b)  y = Concat<axis=-1>(b, c, a)")
def merge_concats(m: Match, build: Builder) -> Replacement:
    """Nested Concats on one axis are one, and that axis is counted from the front."""
    require(not any(_is_nested(m.root.output, reader) for reader in m.root.output.readers), "an outer Concat takes it")
    inputs, axis = _flattened(m.root), _axis(m.root)
    is_same = tuple(inputs) == m.root.inputs and axis == m.root.attributes.get("axis", 1)
    return None if is_same else build.Concat(*inputs, axis=axis)


@rule(_CONCAT, "float[N,2] a, float[N,0] b: y = Concat<axis=1>(a, b, a)")
def drop_empty_inputs(m: Match, build: Builder) -> Replacement:
    """An empty input of a Concat adds nothing, and a Concat of one input is that input."""
    inputs = _without_empty(list(filter(None, m.root.inputs)), _axis(m.root))
    if len(inputs) == 1:
        return inputs[0]
    return build.like(m.root, *inputs) if len(inputs) < len(m.root.inputs) else None


class InferConcatShapes(RulePass):
    """Simplify Concats: drop empty inputs, merge nested ones, and fold those of shape vectors."""

    name = "infer-concat-shapes"
    phase = "canonicalize"
    sharpens_shapes = True
    rules = (merge_concats, drop_empty_inputs)

    def run(self, model: Model, context: Context) -> None:
        super().run(model, context)
        if not self.only and any(node.op == "Concat" and node.output.contents for node in model.graph.walk()):
            infer_shapes(model)
            sweep(model, _fold_shape_vector)


def _fold_shape_vector(node: Node, writer: SizeWriter) -> None:
    if node.op == "Concat" and not fold_to_constant(node.output):
        shorten_vector(node.output, writer)


def _axis(node: Node) -> int:
    """Counted from the front where the rank is known."""
    axis: int = node.attributes.get("axis", 1)
    return axis + len(node.output.shape or ()) if axis < 0 else axis


def _is_nested(value: Value, reader: Node) -> bool:
    """Whether `value` is a Concat that only `reader` reads, a Concat on the same axis."""
    inner = value.producer
    return bool(inner and value.only_reader and inner.op == reader.op == "Concat" and _axis(inner) == _axis(reader))


def _flattened(node: Node) -> list[Value]:
    """The inputs, with those of each nested Concat in its place."""
    inputs = []
    pending = list(filter(None, reversed(node.inputs)))
    while pending:
        value = pending.pop()
        if value.producer is not None and _is_nested(value, node):
            pending.extend(filter(None, reversed(value.producer.inputs)))
        else:
            inputs.append(value)
    return inputs


def _without_empty(inputs: list[Value], axis: int) -> list[Value]:
    """Drop empty inputs. An empty first one stays if all may be empty, since it then sets the other dims."""

    def others(value: Value) -> object:
        return value.shape and (value.shape[:axis], value.shape[axis + 1 :])

    kept = [value for value in inputs if not (0 <= axis < len(value.shape or ()) and (value.shape or ())[axis] == 0)]
    if not kept or kept[0] is inputs[0]:
        return kept or inputs[:1]
    if any(is_filled(value.shape) for value in kept) or others(kept[0]) == others(inputs[0]):
        return kept
    return [inputs[0], *kept]
