"""Where a rounding error would show.

A last-bit difference becomes NaN, an infinity or another answer at an *edge*: a comparison, a Floor, or 0 under a Sqrt
or a divisor. Real inputs hit edges exactly, with black pixels, silence and padding. A trained layer's outputs do not,
so rounding before such a layer is safe, unless a quantizer follows: some value always lies near one of its steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, permutations

from onnx import TensorProto as Type
from onnx import defs

from untranspose.analysis.ranges import exponent_of, range_of
from untranspose.analysis.trained import is_flat_along, is_raw, is_scattered, is_trained_layer
from untranspose.ir import Model, Node, Value, analysis
from untranspose.ir.graph import OUTPUTS
from untranspose.ir.walks import origin, reachable, sources
from untranspose.ops.edges import BLIND_TO_DIGITS, EDGES, Edge
from untranspose.ops.traits import (
    CASTS,
    COPIES,
    ELEMENTWISE,
    IMAGE_NORMALIZATIONS,
    LAYERS,
    MEASURES,
    NORMALIZATIONS,
    POINTWISE,
    QUANTIZERS,
    REDUCTIONS,
)
from untranspose.ops.types import TINY_FLOATS, may_round

_MARGIN = 1e-3  # this far from a pole, one rounding step of a number near 1 changes the result only a little
_LARGEST_ANGLE = 64.0
_LEAST_EPSILON = 1e-7  # with a smaller one, a normalization makes a rounding error in a flat input visible
_LARGEST_FACTOR = 4096.0  # a larger one makes the rounding error of a small difference visible
_NEARBY = 8  # nodes
_LONGEST_READ = 4096  # elements of a factor or a term
_POINTWISE = ELEMENTWISE | POINTWISE | COPIES


class Rounding:
    """The values of a model whose last bit matters. After an edit, `follow` brings it up to date."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def why_shown(self, value: Value, *, with_quantizers: bool = True) -> str:
        """What would magnify a rounding error in `value`, or an empty text if nothing would."""
        node = self._edges.get(value) or self._ties.get(value)
        node = node or (self._quantizers.get(value) if with_quantizers else None)
        return f"{node.op} {node.label!r} would magnify a rounding error in {value.name!r}" if node else ""

    def shows(self, node: Node) -> bool:
        """Whether `node` must compute its results to the last bit."""
        return any(map(self.why_shown, node.outputs))

    def follow(self, changes: Mapping[Value, Value]) -> None:
        """Move the marks from old values to their replacements. Analyses that have not run yet are skipped."""
        for old, new in changes.items():
            for name, step in ("_edges", _delicate_sources), ("_quantizers", _sources), ("_ties", _sources):
                if old in (marked := vars(self).get(name, {})) and (name != "_edges" or _is_computed_float(new)):
                    _mark(marked, new, marked[old], step)

    @cached_property
    def _edges(self) -> dict[Value, Node]:
        marked: dict[Value, Node] = {}
        for node in self._model.graph.walk():
            for value in _delicate(list(_on_edges(node))):
                _mark(marked, value, node, _delicate_sources)
        return marked

    @cached_property
    def _quantizers(self) -> dict[Value, Node]:
        marked: dict[Value, Node] = {}
        for node in filter(_quantizes, self._model.graph.walk()):
            for value in filter(None, (*node.inputs, *node.outputs)):
                _mark(marked, value, node)
        return marked

    @cached_property
    def _ties(self) -> dict[Value, Node]:
        """The values before a comparison or difference of neighbouring pixels, which may tie even after a layer."""
        marked: dict[Value, Node] = {}
        for value, edge in self._edges.items():  # as in Equal(h, MaxPool(h))
            if (pool := value.producer) and pool.op == "MaxPool" and _is_unstrided(pool):
                _mark(marked, value, edge)
        for node in filter(_normalizes_positions, self._model.graph.walk()):
            _mark(marked, node.output, node)
        return marked


@analysis
def rounding_of(model: Model) -> Rounding:
    """For a pass that asks before it edits."""
    return Rounding(model)


def feeding_quantizers(model: Model) -> set[Node]:
    """The quantizers, and all nodes that they depend on."""
    return {value.producer for value in rounding_of(model)._quantizers if value.producer}


def _sources(value: Value) -> list[Value]:
    return sources(value, stop=MEASURES)


def _delicate_sources(value: Value) -> list[Value]:
    return _delicate(_sources(value))


def _mark(
    marked: dict[Value, Node], start: Value, cause: Node, step: Callable[[Value], list[Value]] = _sources
) -> None:
    """Mark `start` and the values before it with `cause`. Earlier marks stay, and end the search."""
    found = reachable([start], lambda value: () if value in marked else step(value))
    marked.update({value: cause for value in found if value not in marked})


def _delicate(operands: Sequence[Value]) -> list[Value]:
    """The operands that may sit on an edge: those that are not scattered, or that can cancel: `2 * y - 2 * min(y)`."""
    computed = list(filter(_is_computed_float, operands))
    found = [value for value in computed if not is_scattered(value)]
    if len(found) < len(computed) == 2:
        first, second = map(_since_layers, computed)
        if not {*first}.isdisjoint(second):
            found += [value for value in first + second if (value in first) != (value in second)]
    return found


def _since_layers(value: Value) -> list[Value]:
    """`value` and the nearby values that it is computed from, back to the results of trained layers."""

    def step(each: Value) -> Iterable[Value]:
        return (
            filter(_is_computed_float, _sources(each)) if each.producer and not is_trained_layer(each.producer) else ()
        )

    return list(islice(reachable([value], step), 2 * _NEARBY + 1))


def _is_computed_float(value: Value) -> bool:
    return value.tensor is None and may_round(value.dtype)


def _is_unstrided(pool: Node) -> bool:
    return set(pool.attributes.get("strides", ())) <= {1}


def _on_edges(node: Node) -> Iterator[Value]:
    """The values that may sit on an edge of `node`, or whose error it multiplies."""
    if node.subgraphs or node.op in BLIND_TO_DIGITS or node.op in QUANTIZERS:
        return
    decides = any(value.uses and not may_round(value.dtype) for value in node.outputs)
    if decides or (node.op not in ELEMENTWISE and not defs.has(node.op)):
        yield from filter(None, node.inputs)
    elif node.op in NORMALIZATIONS - {"BatchNormalization"}:  # they magnify any noise on a flat input
        source = node.operand().producer
        is_residual = source is not None and source.op == "Add" and all(v and v.tensor is None for v in source.inputs)
        is_mild = is_residual and node.attributes.get("epsilon", 1e-5) >= _MARGIN**2
        if is_raw(node.operand(), depth=1) if is_mild else is_raw(node.operand()):
            yield node.operand()
    elif node.op == "Exp" and node.output.dtype == Type.FLOAT16:  # one step of its argument is up to 1% of its result
        yield node.operand()
    elif node.op in ("Add", "Mul", "Sub"):
        for value, other in permutations(filter(None, node.inputs), 2):
            is_factor = node.op == "Mul"  # as in (1 - mask) * -1e9, or else as in mask * 1e9 - 1e9
            if (_is_huge(other) and (is_factor or is_raw(value))) or (is_factor and _is_at_pole(other)):
                yield value
    else:
        yield from _on_listed_edges(node)


def _on_listed_edges(node: Node) -> Iterator[Value]:
    for position, edge in EDGES.get(node.op, {}).items():
        if (value := node.input(position)) is None or not may_round(value.dtype):
            continue
        if value.tensor is not None:
            if node.op == "Div" and _is_short(value) and abs(value.tensor.numpy()).min() < 1 / _LARGEST_FACTOR:
                yield node.operand()
        elif _may_meet(value, edge, node):
            if edge is Edge.ZERO and (measured := _measured_by(value, node)):
                yield from [measured] * (_is_difference(measured) or is_raw(measured))
            else:  # a dividend may be 0 together with its divisor
                yield from (value, node.operand()) if node.op == "Div" else (value,)


def _normalizes_positions(node: Node) -> bool:
    """Whether it is a normalization with a tiny epsilon over a layer's positions, or the root of a spelled-out one."""
    if node.op not in NORMALIZATIONS | {"Pow", "Sqrt"} or (shape := node.operand().shape) is None:
        return False
    if node.op in NORMALIZATIONS:
        first = IMAGE_NORMALIZATIONS.get(node.op, node.attributes.get("axis", -1))
        is_tiny = node.attributes.get("epsilon", 1e-5) < _LEAST_EPSILON and node.op != "BatchNormalization"
        return is_tiny and is_flat_along(node.operand(), range(len(shape))[first:])
    measured = _measured_by(node.operand(), node) if range_of(node.operand()).low < _LEAST_EPSILON else None
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    return measured is not None and len(measured.shape or ()) == len(shape) and is_flat_along(measured, axes)


def _is_short(constant: Value) -> bool:
    return constant.tensor is not None and 0 < constant.tensor.size <= _LONGEST_READ and may_round(constant.dtype)


def _is_huge(value: Value) -> bool:
    return _is_short(value) and range_of(value).magnitude > _LARGEST_FACTOR


def _is_at_pole(factor: Value) -> bool:
    """Whether it is the inverse of something that may be about 0."""
    node = origin(factor, COPIES).producer
    if node is None or not (node.op in ("Div", "Reciprocal") or (node.op == "Pow" and (exponent_of(node) or 0) < 0)):
        return False
    divisor = node.operand(node.op == "Div")
    return divisor.tensor is None and _may_meet(divisor, Edge.ZERO, node) and not _measured_by(divisor, node)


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
    return held.distance_from_zero < _MARGIN


def _measured_by(value: Value, reader: Node) -> Value | None:
    """If `value` is a variance or a norm with an epsilon: the tensor that it measures, whose error is magnified."""
    if reader.op == "Log" or range_of(value).low <= 0:
        return None
    is_reduced = False
    for _ in range(2 * _NEARBY):
        if (node := value.producer) is None:
            break
        computed = [each for each in node.inputs if each and _is_computed_float(each)]
        if node.op in REDUCTIONS or node.op == "GlobalAveragePool":
            is_reduced = True
        elif not computed or not (_is_part_of_variance(node) if is_reduced else node.op in _POINTWISE):
            break
        value = node.operand() if node.op in REDUCTIONS or not computed else computed[0]
    return value if is_reduced else None


def _is_difference(value: Value) -> bool:
    """Whether it is a function of the difference of two values, which may be equal."""
    for _ in range(_NEARBY):
        if (node := value.producer) is None or node.op not in _POINTWISE:
            break
        if len(computed := list(filter(_is_computed_float, _sources(value)))) != 1:
            return node.op == "Sub"
        value = computed[0]
    return False


def _is_part_of_variance(node: Node) -> bool:
    if node.op == "Sub":  # of the mean
        return node.operand() in _since_layers(node.operand(1))
    return node.op == "Pow" or (node.op == "Mul" and node.inputs[0] is node.inputs[1])


def _quantizes(node: Node) -> bool:
    if node.op in CASTS:
        return node.output.dtype in TINY_FLOATS
    return node.op in QUANTIZERS or (node.op == "Round" and _feeds_layer(node.output, _NEARBY))


def _feeds_layer(value: Value, reach: int) -> bool:
    """Whether it feeds a layer. A Round between layers is a spelled-out quantizer."""
    readers = [node for node in value.readers[:_NEARBY] if node.op != OUTPUTS]
    onward = (node.output for node in readers if node.op in _POINTWISE)
    return any(node.op in LAYERS for node in readers) or (
        reach > 0 and any(may_round(each.dtype) and _feeds_layer(each, reach - 1) for each in onward)
    )
