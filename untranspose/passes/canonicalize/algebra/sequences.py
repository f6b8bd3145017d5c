"""Sequences and optionals whose elements are known, which then need not be built."""

from __future__ import annotations

import numpy as np

from untranspose.ir import Node, Value
from untranspose.ir.sizes import Size
from untranspose.passes.canonicalize.algebra.parts import Window, sliced
from untranspose.rewrite import Builder, DeclinedError, Match, Replacement, op, parameter, require, rule, scalar

_MOST_EDITS = 256


def _elements(sequence: Value) -> list[Value]:
    """The elements of a sequence that is built from tensors, at constant positions."""
    edits: list[Node] = []
    while (node := sequence.producer) and node.op in ("SequenceInsert", "SequenceErase") and len(edits) < _MOST_EDITS:
        edits.append(node)
        sequence = node.operand()
    if node is None or node.op not in ("SequenceConstruct", "SequenceEmpty"):
        raise DeclinedError("its elements are unknown")
    elements = list(filter(None, node.inputs))
    for edit in reversed(edits):
        last = len(elements) - (edit.op == "SequenceErase")
        position = np.asarray(parameter(edit, "position", last)).item()
        require(-len(elements) <= position <= last, "a position is out of range")
        if edit.op == "SequenceInsert":
            elements.insert(position, edit.operand(1))
        else:
            del elements[position]
    return elements


def _lengths(split: Node) -> list[int]:
    """The lengths of the parts of a SplitToSequence."""
    given, shape = parameter(split, "split", 1), split.operand().shape
    if isinstance(given, tuple):
        return list(given)
    length: Size | None = shape[parameter(split, "axis")] if shape else None
    if not isinstance(length, int) or given < 1 or length > given * _MOST_EDITS**2:
        raise DeclinedError("the number of its parts is unknown")
    return [given] * (length // given) + [length % given] * (length % given > 0)


@rule(
    op.SequenceAt(op.SplitToSequence("x", ...).shared().named("parts"), scalar("position")),
    "float[N,7] x: q = SplitToSequence<axis=1>(x, 3)  y = SequenceAt(q, -1)",
    "float[N,7] x: q = SplitToSequence<axis=1>(x, [2, 5])  y = SequenceAt(q, 1)",
    "float[N,7] x: q = SplitToSequence<keepdims=0>(x)  y = SequenceAt(q, -1)",
    exact=True,
)
def element_as_slice(m: Match, build: Builder) -> Replacement:
    """An element of a SplitToSequence is a Slice, or a Gather."""
    split, position = m.node("parts"), int(m.number("position"))
    axis, given = parameter(split, "axis"), parameter(split, "split", 1)
    if not parameter(split, "keepdims"):
        require(split.input(1) is None, "runtimes differ on whether the axis stays")
        return build.Gather(m["x"], np.array(position, np.int64), axis=axis)
    if isinstance(given, int) and position >= 0:
        start, length = position * given, given
    else:
        lengths = _lengths(split)
        require(-len(lengths) <= position < len(lengths), "the position is out of range")
        start, length = sum(lengths[:position]), lengths[position]
    return sliced(m["x"], {axis % len(m.shape("x")): Window(start, start + length, 1)}, build)


@rule(
    op.SequenceAt("sequence", scalar("position")),
    "float[N] a, float[2] b: q = SequenceConstruct(a, a)  r = SequenceInsert(q, b, 1)  y = SequenceAt(r, -2)",
    exact=True,
)
def element_as_value(m: Match, build: Builder) -> Replacement:
    """A SequenceAt at a constant position is the tensor that was inserted there."""
    elements, position = _elements(m["sequence"]), int(m.number("position"))
    return elements[position] if -len(elements) <= position < len(elements) else None


@rule(
    op.SequenceLength("sequence"),
    "float[N,7] x: q = SplitToSequence<axis=1>(x, 3)  n = SequenceLength(q)  y = Neg(n)",
    exact=True,
)
def count_elements(m: Match, build: Builder) -> Replacement:
    """The length of a sequence whose elements are known is a constant."""
    node = m["sequence"].producer
    count = len(_lengths(node) if node and node.op == "SplitToSequence" else _elements(m["sequence"]))
    return build.constant(np.array(count, np.int64))


@rule(
    op.ConcatFromSequence("sequence"),
    "float[N,2] a, float[N,3] b: q = SequenceConstruct(a, b)  y = ConcatFromSequence<axis=1>(q)",
    "float[N,2] a, float[N,2] b: q = SequenceConstruct(a, b)  y = ConcatFromSequence<axis=-1, new_axis=1>(q)",
    exact=True,
)
def sequence_as_concat(m: Match, build: Builder) -> Replacement:
    """A ConcatFromSequence of known tensors is a Concat, which copies them only once."""
    elements, axis = _elements(m["sequence"]), parameter(m.root, "axis")
    require(elements, "it is empty")
    if parameter(m.root, "new_axis"):
        elements = [build.Unsqueeze(element, axes=[axis]) for element in elements]
    return build.Concat(*elements, axis=axis)


@rule(
    op("OptionalGetElement", "OptionalHasElement")(op.Optional(...).shared().named("optional")),
    "float[N] x: o = Optional(x)  e = OptionalGetElement(o)  y = Neg(e)",
    "float[N] x: o = Optional(x)  h = OptionalHasElement(o)  n = Neg(x)  y = Where(h, n, x)",
    exact=True,
)
def open_optional(m: Match, build: Builder) -> Replacement:
    """Reading an optional that the graph itself builds gives its element, or whether it has one."""
    element = m.node("optional").input(0)
    return element if m.root.op == "OptionalGetElement" else build.constant(np.array(element is not None))
