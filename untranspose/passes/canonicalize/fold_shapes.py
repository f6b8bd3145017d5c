"""Replace the arithmetic that exporters write around shapes by constants, or by less of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

import numpy as np
from onnx import TensorProto

from untranspose.ir import Graph, Model, Node, Value, remove_unused, substitute
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.sizes import Size
from untranspose.ir.walks import reachable
from untranspose.ops.traits import MEASURES
from untranspose.passes.base import Context, Pass
from untranspose.rewrite.idioms.kept import kept_blocks
from untranspose.shapes import SizeWriter, UnwritableError, infer_node, infer_shapes, integers_of
from untranspose.shapes.contents import small_shape
from untranspose.shapes.reshaping import measured_axes

# For the output of a run of Transposes: the value that went in, and the order of its axes.
Origins: TypeAlias = dict[Value, tuple[Value, Sequence[int]]]
# The first Shape of each graph that gives these sizes.
Measures: TypeAlias = dict[tuple[Graph, tuple[Size, ...]], Node]

_MAX_ROUNDS = 16


@dataclass
class FoldShapes(Pass):
    """Fold shape arithmetic: known sizes become constants, and dynamic ones take the fewest nodes."""

    name = "fold-shapes"
    phase = "canonicalize"
    sharpens_shapes = True

    def run(self, model: Model, context: Context) -> None:
        origins: Origins = {}
        measures: Measures = {}
        kept = kept_blocks(model, context.target)

        def simplify(node: Node, writer: SizeWriter) -> None:
            if node.op == "Reshape":
                _rewrite_target(node, writer)
            elif node.op == "Transpose" and not node.output.contents:
                _trace(node, origins)
            elif node in kept:
                return
            elif node.op == "Shape":
                _measure_elsewhere(node, writer, origins)
                _measure_once(node, measures)
            elif len(node.outputs) == 1 and node.output.contents and _leaves_arithmetic(node.output):
                shorten_vector(node.output, writer)

        for _ in range(_MAX_ROUNDS):  # a rewrite may sharpen the shapes after it, and so allow another
            revision = model.revision
            for node in reversed(list(model.graph.walk())):  # from the end, so that only what is read gets a constant
                for value in node.outputs:
                    if value.contents is not None and node in node.graph and node not in kept:
                        fold_to_constant(value)
            origins.clear()
            measures.clear()
            sweep(model, simplify)
            if model.revision == revision:
                return
            infer_shapes(model)


def sweep(model: Model, simplify: Callable[[Node, SizeWriter], None]) -> None:
    """Visit the nodes in order, with a writer that may measure what came before."""
    writer = SizeWriter(model)
    for node in model.graph.walk():
        simplify(node, writer)
        if node in node.graph:
            for value in node.outputs:
                writer.offer(value)


def fold_to_constant(value: Value) -> bool:
    """Make a constant of a value whose elements are all known."""
    node = value.producer
    if value.tensor is not None or node is None or not value.uses or (numbers := integers_of(value)) is None:
        return False
    if node.op == "Identity" and node.operand().tensor is not None and value.is_output:
        return False  # that is how a graph returns a constant
    array = np.array(numbers, numpy_dtype(value.dtype)).reshape(small_shape(value.shape) or ())
    substitute(value, node.graph.constant(array, value.name))
    return True


def _leaves_arithmetic(value: Value) -> bool:
    """Whether it has a reader other than shape arithmetic and Reshape targets, which are folded themselves."""
    return any(
        not (node.op == "Reshape" and position == 1) and not any(output.contents for output in node.outputs)
        for node, position in value.uses
    )


def _takes_more_than(value: Value, count: int) -> bool:
    """Whether more than `count` nodes go into computing these sizes."""

    def producers(values: Iterable[Value | None]) -> list[Node]:
        return [each.producer for each in values if each and each.producer and each.tensor is None]

    nodes = reachable(producers([value]), lambda node: () if node.op in MEASURES else producers(node.inputs))
    return any(islice(nodes, count, None))


def shorten_vector(value: Value, writer: SizeWriter) -> None:
    """Write a vector of known sizes anew, if that takes fewer nodes."""
    if value.dtype == TensorProto.INT64 and value.contents and len(value.shape or ()) == 1 and value.uses:
        with suppress(UnwritableError):
            plan = writer.plan_vector(value.graph, value.contents)
            if _takes_more_than(value, writer.cost(plan)) and not value.is_output:
                substitute(value, writer.write(value.graph, plan))


def _rewrite_target(node: Node, writer: SizeWriter) -> None:
    old, shape = node.input(1), node.output.shape
    if old is None or shape is None:
        return
    if old.tensor is not None:  # some runtimes fail on a 0 or a -1, which a fixed shape has no need of
        sizes = [size for size in shape if isinstance(size, int) and size > 0]
        if len(sizes) == len(shape) and old.ints() != sizes and node.operand().tensor is None:
            node.set_input(1, writer.vector(node.graph, sizes))
        return
    try:
        target = writer.plan_reshape(node.graph, node.operand(), shape)
    except UnwritableError:
        return
    if target.detour is None and _takes_more_than(old, writer.cost(target.plan)):
        node.set_input(1, writer.write(node.graph, target.plan))
        node.set_attributes(allowzero=1 if target.allowzero else None)
        remove_unused(old.producer)


def _trace(node: Node, origins: Origins) -> None:
    value, perm = node.operand(), node.attributes.get("perm")
    if value.shape is not None and node.output.shape is not None:
        origin, axes = origins.get(value) or (value, range(len(value.shape)))
        origins[node.output] = origin, [axes[axis] for axis in perm] if perm else axes[::-1]


def _measure_once(node: Node, measures: Measures) -> None:
    """Share one Shape among values of the same shape, so that the arithmetic on it is shared too."""
    if node in node.graph and (sizes := node.output.contents) and not node.output.is_output:
        first = measures.get((node.graph, sizes))
        if first is not None and first in node.graph:
            substitute(node.output, first.output)
        else:
            measures[node.graph, sizes] = node


def _measure_elsewhere(node: Node, writer: SizeWriter, origins: Origins) -> None:
    """Point a Shape at another value if its input is a Transpose, or is computed only for this Shape."""
    graph, value, sizes = node.graph, node.operand(), node.output.contents
    if value.producer is None or not node.output.uses:
        return
    if value in origins:
        origin, axes = origins[value]
        whole = graph.add_node("Shape", [origin], ["size"])
        picked = graph.add_node("Gather", [whole.output, graph.constant(axes[measured_axes(node)], "axes")], ["size"])
        infer_node(whole)
        infer_node(picked)
        substitute(node.output, picked.output)
    elif sizes and all(map(writer.derivable, sizes)) and all(reader.op in MEASURES for reader, _ in value.uses):
        substitute(node.output, writer.vector(graph, sizes))
