"""The scales and shifts that must stay as they are."""

from __future__ import annotations

from collections.abc import Iterator

from untranspose.ir import Model, Node, Value
from untranspose.layout.fusions import feeding_quantizers
from untranspose.passes.fuse.weights.affine import STEPS, Affine, step_of
from untranspose.rewrite import ANY, Builder, find, op, product, require
from untranspose.rewrite.idioms import ATTENTION, NORMALIZATION, occurrences
from untranspose.rewrite.traits import VIEWS

_GELU = product(ANY, op("Erf", "Tanh")(ANY) + 1.0, coefficient=0.5)
_REACH = 8  # nodes between a projection and attention's product


def movable_step(node: Node, build: Builder) -> tuple[Value, Affine]:
    """`step_of` for a node that may go."""
    step = step_of(node)
    require_editable(node, build)
    require(not is_part_of_normalization(node), "runtimes fuse it into a normalization")
    return step


def require_editable(node: Node, build: Builder) -> None:
    require(node not in build.once(feeding_quantizers), "a quantizer would see other roundings")
    require(node not in build.once(_gelus), "runtimes fuse it into a Gelu")
    require(not build.target.keeps_attention or node not in build.once(_attention), "tools know attention by it")


def is_part_of_normalization(node: Node) -> bool:
    return any(find(NORMALIZATION, node))


def _gelus(model: Model) -> set[Node]:
    return {node for match in occurrences(model, _GELU) for node in match.nodes}


def _attention(model: Model) -> set[Node]:
    """onnxruntime's transformers optimizer wants one scale, on the scores or on the query. Two it does not know."""
    kept: set[Node] = set()
    for match in occurrences(model, ATTENTION):
        kept.update(match.nodes)
        of_query, of_key = (list(_scales_of(match[name])) for name in ("query", "key"))
        if not (of_query and of_key):
            kept.update(of_query, of_key)
    return kept


def _scales_of(value: Value) -> Iterator[Node]:
    for _ in range(_REACH):
        if (node := value.producer) is None or node.op not in VIEWS | STEPS:
            return
        if node.op in ("Mul", "Div"):
            yield node
        value = node.operand(node.op in STEPS and node.op != "Neg" and node.operand().tensor is not None)
