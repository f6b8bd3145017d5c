"""What a shape rule is, the table of them, and the small helpers that rules share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from untranspose.ir.graph import Node, Value
from untranspose.ir.sizes import Size, broadcast, lowest, unknown
from untranspose.ops.traits import names

Dims: TypeAlias = Sequence[Size | None]


class Inferred(NamedTuple):
    """What is certain of one output. A type of 0 and None, for the whole or for one entry, mean "unknown"."""

    dtype: int = 0
    shape: Dims | None = None
    contents: Dims | None = None


# It returns what it knows of the first output, or a list for the leading outputs. For a node that cannot run it raises
# MalformedError, or in a plugin any ValueError or LookupError, which leaves the outputs unknown.
ShapeRule: TypeAlias = Callable[[Node], Inferred | list[Inferred]]

RULES: dict[str, ShapeRule] = {}


class MalformedError(ValueError):
    """A node cannot run with these operands or attributes, so nothing is known of its outputs."""


class MisfitError(MalformedError):
    """A node cannot run. This is an error for the user, unless the node is in a subgraph, which may never run."""


def register_shape_rule(op: str, rule: ShapeRule) -> None:
    """Teach inference an operator, named `domain::Name` outside the default domain."""
    RULES[op] = rule


def rule(ops: str | Iterable[str] = "", *, microsoft: str = "") -> Callable[[ShapeRule], ShapeRule]:
    """Register a rule for a family of operators, or for names separated by spaces. `microsoft` adds onnxruntime's."""
    listed = (names(ops) if isinstance(ops, str) else frozenset(ops)) | names(microsoft, "com.microsoft::")

    def register(function: ShapeRule) -> ShapeRule:
        RULES.update(dict.fromkeys(listed, function))
        return function

    return register


def broadcast_rule(node: Node) -> list[Inferred]:
    """Every output has the broadcast shape of the inputs, and the type of the first."""
    shape = broadcast_shapes([value.shape for value in node.inputs if value is not None])
    return [Inferred(node.operand().dtype, shape)] * len(node.outputs)


def broadcast_shapes(shapes: Sequence[Sequence[Size] | None]) -> Sequence[Size] | None:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape is None or result is None:
            return None
        if shape and shape != result:
            short, long = (shape, result) if len(shape) <= len(result) else (result, shape)
            extra = len(long) - len(short)
            pairs = list(zip(long[extra:], short, strict=True))
            if any(isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b) for a, b in pairs):
                return None
            result = (*long[:extra], *(broadcast(a, b) for a, b in pairs))
    return result


def expect(condition: object) -> None:
    """State what holds for every valid node. If it does not hold, the outputs stay unknown."""
    if not condition:
        raise MalformedError


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    expect(-rank <= axis < rank)
    return axis % rank


def changed(shape: Dims, axis: int, size: Size | None) -> Dims:
    dims = list(shape)
    dims[axis_of(axis, len(dims))] = size
    return dims


def is_filled(shape: Sequence[Size] | None) -> bool:
    """Whether a tensor of this shape surely has elements."""
    return shape is not None and all(lowest(dim) >= 1 for dim in shape)


def shape_text(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def unknown_of(value: Value, position: int, *, is_element: bool = False, most: float = math.inf) -> Size:
    """The atom that stands for an unknown dim or element of `value`."""
    scope, graph = [], value.graph
    while (owner := graph.owner) is not None:  # two subgraphs may use the same name for different values
        scope.append((next((out.name for out in owner.outputs if out.name), ""), owner.subgraphs.index(graph)))
        graph = owner.graph
    label = f"{value.name}[{position}]" if is_element else f"{value.name}.{position}"
    return unknown(f"{scope}{label}", label, signed=is_element, most=most)
