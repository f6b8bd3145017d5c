"""Where a rounding error would show.

A difference of one step becomes NaN, an infinity or another answer when it meets an edge: a comparison, a Floor, 0
under a Sqrt or a divisor. Real inputs sit on these edges all the time, as black pixels, silence and padding do. The
danger ends at a value that trained weights have scattered. A quantizer alone reaches back past those, since it has so
many steps that some value always lies beside one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property

from onnx import TensorProto as Type
from onnx import defs

from untranspose.analysis.ranges import exponent_of, range_of
from untranspose.analysis.trained import is_scattered
from untranspose.ir import Model, Node, Value, analysis
from untranspose.ir.graph import OUTPUTS
from untranspose.ops.edges import BLIND_TO_DIGITS, EDGES, Edge
from untranspose.ops.traits import CASTS, COPIES, ELEMENTWISE, LAYERS, MEASURES, QUANTIZERS, REDUCTIONS
from untranspose.ops.types import TINY_FLOATS, may_round

_MARGIN = 1e-3  # from a pole, at which one step of a number near 1 is still a small share of the result
_LARGEST_ANGLE = 64.0
_LARGEST_FACTOR = 4096.0  # for a difference, whose error does not shrink with it
_NEARBY = 8  # nodes


class Rounding:
    """Knows the values of a model whose last digit counts. After an edit, `follow` brings it up to date."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def why_shown(self, value: Value, *, with_quantizers: bool = True) -> str:
        """What would magnify a rounding error in `value`, or an empty text if nothing would."""
        node = self._edges.get(value) or (self._quantizers.get(value) if with_quantizers else None)
        return f"{node.op} {node.label!r} would magnify a rounding error in {value.name!r}" if node else ""

    def shows(self, node: Node) -> bool:
        """Whether `node` must compute its results to the last bit."""
        return any(value in self._edges or value in self._quantizers for value in node.outputs)

    def follow(self, changes: Mapping[Value, Value]) -> None:
        """Each value has taken the place of its key. What nobody has asked for yet needs no update."""
        for old, new in changes.items():
            for name, spread in (("_edges", _spread_from_edge), ("_quantizers", _spread_from_quantizer)):
                if old in (marked := vars(self).get(name, {})):
                    spread(marked, new, marked[old])

    @cached_property
    def _edges(self) -> dict[Value, Node]:
        marked: dict[Value, Node] = {}
        for node in self._model.graph.walk():
            for value in _on_edges(node):
                _spread_from_edge(marked, value, node)
        return marked

    @cached_property
    def _quantizers(self) -> dict[Value, Node]:
        marked: dict[Value, Node] = {}
        for node in filter(_quantizes, self._model.graph.walk()):
            for value in filter(None, (*node.inputs, *node.outputs)):
                _spread_from_quantizer(marked, value, node)
        return marked


@analysis
def rounding_of(model: Model) -> Rounding:
    """For a pass that asks before it edits."""
    return Rounding(model)


def feeding_quantizers(model: Model) -> set[Node]:
    """The quantizers, and all nodes that they depend on."""
    return {value.producer for value in rounding_of(model)._quantizers if value.producer}


def _spread_from_edge(marked: dict[Value, Node], start: Value, edge: Node) -> None:
    pending = [start]
    while pending:
        value = pending.pop()
        if value not in marked and value.tensor is None and may_round(value.dtype) and not is_scattered(value):
            marked[value] = edge
            pending += _sources(value)


def _spread_from_quantizer(marked: dict[Value, Node], start: Value, quantizer: Node) -> None:
    pending = [start]
    while pending:
        if (value := pending.pop()) not in marked:
            marked[value] = quantizer
            pending += _sources(value)


def _sources(value: Value) -> Iterator[Value]:
    """The values whose elements it is computed from. A body's input comes from its node or from the last round."""
    node = value.producer or (value.graph.owner if value in value.graph.inputs else None)
    if node is not None and node.op not in MEASURES:
        yield from filter(None, node.inputs)
        for graph in node.subgraphs:
            yield from graph.outputs


def _on_edges(node: Node) -> Iterator[Value]:
    """The inputs of `node` that may sit on one of its edges."""
    if node.subgraphs or node.op in BLIND_TO_DIGITS or node.op in QUANTIZERS:
        return
    decides = any(value.uses and not may_round(value.dtype) for value in node.outputs)
    is_unknown = node.op not in ELEMENTWISE and not defs.has(node.op)
    edges = EDGES.get(node.op, {})
    if decides or is_unknown or edges:
        for position, value in enumerate(node.inputs):
            edge = Edge.STEPS if decides or is_unknown else edges.get(position)
            if edge and value and value.tensor is None and may_round(value.dtype) and _may_meet(value, edge, node):
                yield value
    elif node.op == "Exp" and node.output.dtype == Type.FLOAT16:  # one step of its argument is up to 1% of its result
        yield node.operand()
    elif node.op == "Mul" and any(value and _is_huge(value) for value in node.inputs):  # as in (1 - mask) * -1e9
        yield from (value for value in node.inputs if value and value.producer and value.producer.op in ("Add", "Sub"))


def _is_huge(value: Value) -> bool:
    return value.tensor is not None and value.tensor.size == 1 and range_of(value).magnitude > _LARGEST_FACTOR


def _may_meet(value: Value, edge: Edge, node: Node) -> bool:
    if edge is Edge.STEPS:
        return True
    if node.op == "Pow" and (exponent := exponent_of(node)) is not None and exponent >= 1 and exponent % 1 == 0:
        return False
    held = range_of(value)
    match edge:
        case Edge.ONE if node.op == "Acosh":
            return held.low < 1 + _MARGIN
        case Edge.ONE:
            return held.magnitude > 1 - _MARGIN
        case Edge.LARGE:
            return held.magnitude > _LARGEST_ANGLE
    return held.distance_from_zero < _MARGIN and not (held.low > 0 and _is_statistic(value, node))


def _is_statistic(value: Value, reader: Node) -> bool:
    """Whether it is a variance or a norm that something is divided by. An epsilon keeps that off the pole."""
    if reader.op == "Log":
        return False
    for _ in range(_NEARBY):
        if (node := value.producer) is None:
            break
        if node.op in REDUCTIONS or node.op == "GlobalAveragePool":
            return True
        computed = [each for each in node.inputs if each and each.tensor is None]
        if not computed or node.op not in ELEMENTWISE | COPIES | {"Clip"}:
            break
        value = computed[0]
    return False


def _quantizes(node: Node) -> bool:
    if node.op in CASTS:
        return node.output.dtype in TINY_FLOATS
    return node.op in QUANTIZERS or (node.op == "Round" and _feeds_layer(node.output, _NEARBY))


def _feeds_layer(value: Value, reach: int) -> bool:
    """A Round between layers is a quantizer that is spelled out."""
    readers = [node for node in value.readers[:_NEARBY] if node.op != OUTPUTS]
    onward = (node.output for node in readers if node.op in ELEMENTWISE | COPIES | {"Clip"})
    return any(node.op in LAYERS for node in readers) or (
        reach > 0 and any(may_round(each.dtype) and _feeds_layer(each, reach - 1) for each in onward)
    )
