"""The scales and shifts that must stay as they are."""

from __future__ import annotations

from collections.abc import Iterator

from untranspose.ir import Model, Node, Value
from untranspose.ops.traits import MULTIPLICATIVE, SCALINGS, VIEWS
from untranspose.passes.fuse.weights.affine import Affine, step_of
from untranspose.rewrite import Builder, require
from untranspose.rewrite.idioms.attention import ATTENTION
from untranspose.rewrite.idioms.normalizations import fusable_normalizations
from untranspose.rewrite.patterns import occurrences

_REACH = 8  # nodes between a projection and attention's product


def movable_step(node: Node, build: Builder) -> tuple[Value, Affine]:
    """Like `step_of`, but declines for a node that must stay."""
    step = step_of(node)
    require_editable(node, build)
    require(not is_part_of_normalization(node, build), "runtimes fuse it into a normalization")
    return step


def require_editable(node: Node, build: Builder) -> None:
    require(node not in build.kept or is_part_of_normalization(node, build), "other tools fuse it as it is spelled")
    is_attention = "attention" in build.target.keeps and node in build.once(_attention)
    require(not is_attention, "tools match attention by it")


def is_part_of_normalization(node: Node, build: Builder) -> bool:
    """Whether it is the scale or the bias of a spelled-out normalization, even if a rule has just rebuilt it."""
    scales = [value.producer for value in node.inputs if value] if node.op == "Add" else [node]
    return any(each and each.op == "Mul" and not build.once(_normalized).isdisjoint(each.inputs) for each in scales)


def _normalized(model: Model) -> set[Value]:
    return {match["unit"] for match in fusable_normalizations(model)}


def _attention(model: Model) -> set[Node]:
    """The nodes of attention, with the scale that onnxruntime's transformers optimizer expects on its scores or query.

    That optimizer does not fuse attention with constant scales on both the query and the key, so those may be folded.
    """
    kept: set[Node] = set()
    for match in occurrences(model, ATTENTION):
        kept.update(match.nodes)
        of_query, of_key = (list(_scales_of(match[name])) for name in ("query", "key"))
        if not (of_query and of_key):
            kept.update(of_query, of_key)
    return kept


def _scales_of(value: Value) -> Iterator[Node]:
    for _ in range(_REACH):
        if (node := value.producer) is None or node.op not in VIEWS | SCALINGS:
            return
        if node.op in MULTIPLICATIVE:
            yield node
        value = node.operand(node.op in SCALINGS and node.op != "Neg" and node.operand().tensor is not None)
