"""Sizes on which onnxruntime's kernels and onnx's inference disagree.

onnxruntime checks and optimizes a model by the inferred size, and then runs it at the other. A rewrite that relies on
either may give a model that does not load, so such a size counts as unknown, and what follows it keeps its layout.
"""

from __future__ import annotations

from untranspose import quirks
from untranspose.ir.graph import Model, Node
from untranspose.ir.walks import reachable
from untranspose.shapes.fallback import infer_with_onnx
from untranspose.shapes.rules import Dims


def undisputed(node: Node, shape: Dims) -> Dims:
    """The shape of a node's first output, without the sizes for which onnx's inference has another number."""
    disputed = _disputed_axes(node, shape)
    return [None if axis in disputed else size for axis, size in enumerate(shape)]


def is_disputed(node: Node) -> bool:
    return bool(node.outputs and _disputed_axes(node, node.output.shape or ()))


def after_disputes(model: Model) -> set[Node]:
    """The nodes with a disputed size, and all that depend on them."""
    return set(reachable(filter(is_disputed, model.graph.walk()), _dependents))


def _dependents(node: Node) -> list[Node | None]:
    readers = [reader for value in node.outputs for reader in value.readers]
    bodies = [inner for graph in node.subgraphs for inner in graph]
    return [*readers, *bodies, node.graph.owner if node is node.graph.sink else None]


def _disputed_axes(node: Node, shape: Dims) -> list[int]:
    results = infer_with_onnx(node) if quirks.may_differ_from_inference(node) else []
    pairs = zip((results and results[0].shape) or (), shape, strict=False)
    return [axis for axis, (theirs, ours) in enumerate(pairs) if isinstance(theirs, int) and theirs != ours]
