"""The numbers that a model treats specially. Random inputs would never hit or exceed them."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from untranspose.ir import Model, Node, Value
from untranspose.ir.sizes import Size, nominal, symbols
from untranspose.ir.tensor import Array
from untranspose.ops.operands import LIMIT_OPERANDS, THRESHOLD_ATTRIBUTES
from untranspose.ops.traits import CASTS, CLAMPS, COMPARISONS, ELEMENTWISE, MAXIMA, MEANS, MEASURES, ROUNDINGS
from untranspose.ops.values import INTERLEAVING, KEEPING_VALUES, ORDER_FREE
from untranspose.verify.inputs.uses import constant_behind
from untranspose.verify.inputs.workload import MOST_ELEMENTS

_SUMMARIES = MAXIMA | MEANS | ORDER_FREE
_TIES = (0.5, 1.5, 2.5, -0.5, -1.5)
_LARGEST_WHOLE: dict[int, int] = {
    TensorProto.INT8: 2**7,
    TensorProto.UINT8: 2**8,
    TensorProto.BFLOAT16: 2**8,
    TensorProto.FLOAT16: 2**11,
    TensorProto.INT16: 2**15,
    TensorProto.UINT16: 2**16,
}
_MOST_NUMBERS = 64  # a larger constant is taken to be a weight
_LARGEST_VALUE = 1e6  # a larger one stands for infinity


class Bound(NamedTuple):
    """A constant that a size is compared with, or cut off at."""

    size: Size | None  # None if inference cannot tell
    number: int
    is_limit: bool  # a limit is tested with one size past it; a comparison below, at and above the number

    def crossings(self, sizes: Mapping[str, int], suspects: Iterable[str]) -> dict[str, int]:
        """For each input size that `size` depends on, the least value at which `size` reaches `number`.

        If inference knows of no such input size, each of the `suspects` gets `number` itself.
        """
        size, found, tried = self.size or 0, dict[str, int](), range(1, MOST_ELEMENTS)
        for name in set(symbols(size)) & sizes.keys():
            at = bisect.bisect_left(tried, self.number, key=lambda one: nominal(size, {**sizes, name: one}))
            found |= {name: tried[at]} if at < len(tried) else {}
        return dict(sorted(found.items())) or dict.fromkeys(suspects, self.number)


class Level(NamedTuple):
    """A value of an input that meets one of the model's constants."""

    input: str
    value: float
    is_flat: bool = False  # the input passes through a maximum or a mean first, so all its elements need the value


Landmark = Bound | Level


def find_landmarks(model: Model) -> list[Landmark]:
    """The shapes of `model` must be inferred."""
    levels = (level for value in model.graph.inputs for level in _levels(value))
    return list(dict.fromkeys([*_bounds(model), *levels]))


def sizes_decide_branches(model: Model) -> bool:
    return any(node.op == "If" for node in _size_arithmetic(model))


def _size_arithmetic(model: Model) -> Iterator[Node]:
    """The nodes that compute from nothing but sizes and constants."""
    from_sizes: set[Value] = set()
    for node in model.graph.walk():
        variables = [value for value in node.inputs if value is not None and constant_behind(value) is None]
        if node.op in MEASURES or (variables and from_sizes.issuperset(variables)):
            from_sizes.update(node.outputs)
            yield node


def _bounds(model: Model) -> Iterator[Bound]:
    found = [bound for node in _size_arithmetic(model) for bound in _bounds_in_arithmetic(node)]
    for node in model.graph.walk():
        if node.op == "Slice":
            found += _bounds_of_slice(node)
        elif node.op in LIMIT_OPERANDS and (reach := node.input(LIMIT_OPERANDS[node.op])):
            found += [Bound(None, abs(number), True) for number in reach.ints() or ()]
    return (bound for bound in found if 1 < bound.number < MOST_ELEMENTS and not isinstance(bound.size, int))


def _bounds_in_arithmetic(node: Node) -> Iterator[Bound]:
    operands = [value for value in node.inputs if value is not None]
    variable = next((value for value in operands if constant_behind(value) is None), None)
    sizes: tuple[Size | None, ...] = (variable and variable.contents) or (None,)
    if node.op in COMPARISONS or node.op in CLAMPS or node.op == "Mod":
        numbers = [int(number) for value in operands for number in _numbers(value) if abs(number) < MOST_ELEMENTS]
        pairs = zip(sizes, numbers, strict=True) if len(sizes) == len(numbers) else ((sizes[0], n) for n in numbers)
        yield from (Bound(size, number, node.op in CLAMPS) for size, number in pairs)
    elif node.op in CASTS and (largest := _LARGEST_WHOLE.get(node.output.dtype)):
        yield from (Bound(size, largest, True) for size in sizes)
    elif node.op in ("Gather", "Slice") and (table := constant_behind(operands[0])) and node.output.contents is None:
        kept = set(node.output.shape or ())  # a table of positions is tried up to its last row
        yield from (Bound(None, rows - 1, True) for rows in table.shape if rows not in kept)


def _bounds_of_slice(node: Node) -> Iterator[Bound]:
    def integers(position: int, attribute: str) -> list[int]:
        value = node.input(position)
        return list((value.ints() if value else node.attributes.get(attribute)) or ())

    shape = node.operand(0).shape
    for ends in (integers(1, "starts"), integers(2, "ends")):
        for axis, end in zip(integers(3, "axes") or range(len(ends)), ends, strict=False):
            yield Bound(shape[axis] if shape and -len(shape) <= axis < len(shape) else None, abs(end), True)


def _levels(source: Value) -> Iterator[Level]:
    """Follow an input while it is only moved, scaled and shifted, and solve for each constant that it meets."""
    pending, seen = [(source, np.ones(1), np.zeros(1), False)], {source}
    for value, scale, shift, is_flat in pending:
        for node, position in value.uses:
            others = [other for other in node.inputs if other is not None and other is not value]
            numbers = [found for found in map(_numbers, others) if found.size]
            if len({len(one) for one in (scale, shift, *numbers)} - {1}) > 1:
                continue
            with np.errstate(all="ignore"):
                met = [(one - shift) / scale for one in _thresholds(node, numbers)]
                moved = _scaled_and_shifted(node, position, numbers, scale, shift)
            if not is_flat or node.op in COMPARISONS:
                levels = (float(level) for one in met for level in one if abs(level) <= _LARGEST_VALUE)
                yield from (Level(source.name, level, is_flat) for level in levels)
            keeps_values = node.op in INTERLEAVING or (position == 0 and node.op in KEEPING_VALUES | _SUMMARIES)
            if keeps_values or (node.op in (ELEMENTWISE | CLAMPS) - COMPARISONS and len(numbers) == len(others)):
                pending += [(one, *moved, is_flat or node.op in _SUMMARIES) for one in node.outputs if one not in seen]
                seen.update(node.outputs)


def _thresholds(node: Node, numbers: list[Array]) -> list[Array]:
    """The values of its variable operand at which `node` changes its behaviour, or gives 0."""
    if node.op in ROUNDINGS:
        return [np.array([tie]) for tie in _TIES]
    if node.op == "Add":
        return [-one for one in numbers]
    stated = [node.attributes[name] for name in THRESHOLD_ATTRIBUTES.get(node.op, ()) if name in node.attributes]
    is_met = node.op in COMPARISONS or node.op in CLAMPS or node.op in ("Mod", "Sub")
    return [*numbers * is_met, *(np.array([sign * number]) for number in stated for sign in (1, -1))]


def _scaled_and_shifted(
    node: Node, position: int, numbers: list[Array], scale: Array, shift: Array
) -> tuple[Array, Array]:
    match node.op, position, numbers:
        case "Add", _, [number]:
            return scale, shift + number
        case "Sub", _, [number]:
            return (-scale, number - shift) if position else (scale, shift - number)
        case "Mul", _, [number]:
            return scale * number, shift * number
        case "Div", 0, [number]:
            return scale / number, shift / number
        case "Neg", _, _:
            return -scale, -shift
    return scale, shift


def _numbers(value: Value) -> Array:
    """The elements of a small constant; none for anything else."""
    tensor = constant_behind(value)
    is_small = tensor is not None and tensor.size <= _MOST_NUMBERS
    if tensor is None or not is_small or (array := tensor.numpy()).dtype.kind in "OUSc":
        return np.zeros(0)
    return array.astype(float).ravel()
