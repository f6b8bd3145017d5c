"""The pattern language. A pattern describes a value by how it is computed, and reads like the graph:

    op.Relu(op.Conv("x", const("w"), optional("b"), group=1).named("conv") * 0.5)

A text stands for any value and names it; a name that is used twice stands for one value. A number stands for a scalar
constant. Commutative operators match either way round. Nothing outside the pattern may read its inner values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice, permutations
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto

from untranspose.ir import Model, Node, Value
from untranspose.ops.schemas import check_spelling
from untranspose.ops.traits import COMMUTATIVE, ELEMENTWISE, MULTIPLICATIVE
from untranspose.rewrite.match import DeclinedError, Match, parameter
from untranspose.rewrite.outline import STORED, Outline, outline_of

Operand: TypeAlias = "Pattern | str | float"
Matches: TypeAlias = Iterator[Match]

# The relative error that a constant may have if its type cannot hold the wanted number exactly.
_TOLERANCE: dict[int, float] = {TensorProto.FLOAT16: 1e-3, TensorProto.BFLOAT16: 8e-3, TensorProto.DOUBLE: 1e-12}
_FLOAT_TOLERANCE = 4e-6
_LONGEST_PRODUCT = 6  # nodes
_LONGEST_TAIL = 5  # nodes


class Trace:
    """Keeps the reason of the attempt that got furthest."""

    def __init__(self) -> None:
        self.depth, self.reason = -1, ""

    def fail(self, match: Match, reason: str) -> None:
        if (depth := len(match.nodes) + len(match.bound)) >= self.depth:
            self.depth, self.reason = depth, reason


class Pattern:
    def matches(self, value: Value | None, reader: Node | None, match: Match, trace: Trace | None) -> Matches:
        """Each way in which `value`, as read by `reader`, extends `match`."""
        raise NotImplementedError

    @property
    def roots(self) -> frozenset[str]:
        """The operators that may compute a value which it matches."""
        return frozenset()

    def may_match(self, outline: Outline | None) -> bool:
        """False only if it matches no value with this outline. None is an input that is left out."""
        return outline is not None

    def named(self, name: str) -> Pattern:
        return _Named(self, name)

    def where(self, test: Callable[[Value], object], otherwise: str) -> Pattern:
        """The same, for values that pass `test`. `otherwise` completes a sentence about one that does not."""
        return _Tested(self, test, otherwise)

    def __or__(self, other: Operand) -> Pattern:
        return either(self, other)

    def __neg__(self) -> OpPattern:
        return op.Neg(self)

    def __add__(self, other: Operand) -> OpPattern:
        return op.Add(self, other)

    def __sub__(self, other: Operand) -> OpPattern:
        return op.Sub(self, other)

    def __rsub__(self, other: Operand) -> OpPattern:
        return op.Sub(other, self)

    def __mul__(self, other: Operand) -> OpPattern:
        return op.Mul(self, other)

    def __truediv__(self, other: Operand) -> OpPattern:
        return op.Div(self, other)

    def __rtruediv__(self, other: Operand) -> OpPattern:
        return op.Div(other, self)

    __radd__, __rmul__ = __add__, __mul__


def find(pattern: Pattern, node: Node, trace: Trace | None = None) -> Matches:
    """Each way in which `pattern` matches with `node` as its root."""
    for match in pattern.matches(node.output, None, Match(node), trace):
        inner = (each for each in match.nodes if each is not node and each not in match.shared)
        uses = ((value, reader) for each in inner for value in each.outputs for reader, _ in value.uses)
        if (escape := next((value for value, reader in uses if reader not in match.nodes), None)) is None:
            yield match
        elif trace:
            trace.fail(match, f"{escape.name!r} is read outside the pattern too")


def occurrences(model: Model, pattern: Pattern, after: Collection[str] = ()) -> Matches:
    """The first match at each node. One may lie within another that ends further on."""
    return (match for node in likely_roots(model, pattern, after) for match in islice(find(pattern, node), 1))


def likely_roots(model: Model, pattern: Pattern, after: Collection[str] = ()) -> Iterator[Node]:
    """The nodes at which `pattern` is worth trying.

    To save time, `after` names operators of which each match has one, a few nodes ahead of its root.
    """
    roots, may_match = pattern.roots, cache(pattern.may_match)
    reach: dict[Node | None, int] = {}  # for each node: how many steps after it a root may still lie
    for node in model.graph.walk():
        op = node.op
        if op in after or not after:
            reach[node] = _LONGEST_TAIL
        elif op in ELEMENTWISE:
            reach[node] = max(reach.get(value.producer, 0) for value in node.inputs if value) - 1
        if op in roots and reach.get(node, 0) > 0 and may_match(outline_of(node)):
            yield node


class _Anything(Pattern):
    def matches(self, value: Value | None, reader: Node | None, match: Match, trace: Trace | None) -> Matches:
        if value is not None:
            yield match
        elif trace and reader:
            trace.fail(match, f"{reader.op} {reader.label!r} leaves an input out")


@dataclass(frozen=True)
class _Wrapper(Pattern):
    """A pattern that restricts or names `inner`."""

    inner: Pattern

    @property
    def roots(self) -> frozenset[str]:
        return self.inner.roots

    def may_match(self, outline: Outline | None) -> bool:
        return self.inner.may_match(outline)


@dataclass(frozen=True)
class _Named(_Wrapper):
    name: str

    def matches(self, value: Value | None, reader: Node | None, match: Match, trace: Trace | None) -> Matches:
        if self.name not in match.bound:
            yield from self.inner.matches(value, reader, match.binding(self.name, value), trace)
        elif (earlier := match.bound[self.name]) is value:
            yield match
        elif trace and value and earlier:
            trace.fail(match, f"{self.name} would be both {earlier.name!r} and {value.name!r}")


@dataclass(frozen=True)
class _Tested(_Wrapper):
    test: Callable[[Value], object]
    otherwise: str

    def matches(self, value: Value | None, reader: Node | None, match: Match, trace: Trace | None) -> Matches:
        for longer in self.inner.matches(value, reader, match, trace):
            if value is None or self.test(value):
                yield longer
            elif trace:
                trace.fail(longer, f"{value.name!r} {self.otherwise}")


class _Constant(Pattern):
    def may_match(self, outline: Outline | None) -> bool:
        return outline is not None and outline.op == STORED

    def matches(self, value: Value | None, reader: Node | None, match: Match, trace: Trace | None) -> Matches:
        if value is not None and value.tensor is not None:
            yield match
        elif trace and value:
            trace.fail(match, f"{value.name!r} is no constant")


@dataclass(frozen=True)
class _Scalar(_Constant):
    wanted: float | None = None

    def matches(self, value: Value | None, reader: Node | None, match: Match, trace: Trace | None) -> Matches:
        found = number_in(value, reader)
        if value and found is not None and (self.wanted is None or _is_spelling_of(found, self.wanted, value.dtype)):
            yield match
        elif trace and value:
            problem = "is no scalar constant" if found is None else f"is {found:.9g}, not {self.wanted:.9g}"
            trace.fail(match, f"{value.name!r} {problem}")


def number_in(value: Value | None, reader: Node | None = None) -> float | None:
    """What a constant of one element holds, unless it has axes that would raise the rank of `reader`'s result."""
    tensor = value and value.tensor
    if (
        not tensor
        or tensor.size != 1
        or tensor.dtype in (TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128)
    ):
        return None
    if tensor.shape and reader is not None and reader.op in ELEMENTWISE:
        others = (other for other in reader.inputs if other is not None and other is not value)
        if all(len(other.shape or ()) < len(tensor.shape) for other in others):
            return None
    return float(tensor.numpy().item())


def is_close(found: float, wanted: float, dtype: int) -> bool:
    """Whether two numbers differ by no more than exporters and this type round a constant."""
    return math.isclose(found, wanted, rel_tol=_TOLERANCE.get(dtype, _FLOAT_TOLERANCE))


def _is_spelling_of(found: float, wanted: float, dtype: int) -> bool:
    """Whether a constant stands for this number. One such as 1 or 0.5 must be exact: 1.000001 is not neutral."""
    is_short = abs(wanted) < 2**15 and np.float16(wanted).item() == wanted
    return found == wanted or (not is_short and is_close(found, wanted, dtype))


@dataclass(frozen=True)
class _Either(Pattern):
    options: Sequence[Pattern]

    @property
    def roots(self) -> frozenset[str]:
        return frozenset().union(*(option.roots for option in self.options))

    def may_match(self, outline: Outline | None) -> bool:
        return any(option.may_match(outline) for option in self.options)

    def matches(self, value: Value | None, reader: Node | None, match: Match, trace: Trace | None) -> Matches:
        for option in self.options:
            yield from option.matches(value, reader, match, trace)


class _Absent(Pattern):
    def may_match(self, outline: Outline | None) -> bool:
        return outline is None

    def matches(self, value: Value | None, reader: Node | None, match: Match, trace: Trace | None) -> Matches:
        if value is None:
            yield match


@dataclass(frozen=True)
class OpPattern(Pattern):
    """The first output of one of `ops`, in the graph of the root."""

    ops: frozenset[str]
    inputs: Sequence[Pattern]
    parameters: dict[str, Any] = field(default_factory=dict)
    takes_more: bool = False
    is_shared: bool = False

    @property
    def roots(self) -> frozenset[str]:
        return self.ops

    def may_match(self, outline: Outline | None) -> bool:
        if outline is None or (outline.op not in self.ops and (outline.op != STORED or "Constant" not in self.ops)):
            return False
        if outline.inputs is None:
            return True
        absent = (None,) * len(self.inputs)
        orders = [outline.inputs[::step] + absent for step in (1, -1)[: 1 + (outline.op in COMMUTATIVE)]]
        return any(all(each.may_match(at) for each, at in zip(self.inputs, order, strict=False)) for order in orders)

    def shared(self) -> OpPattern:
        """The same, but others may read its result too. It then stays in the graph for them."""
        return replace(self, is_shared=True)

    def matches(self, value: Value | None, reader: Node | None, match: Match, trace: Trace | None) -> Matches:
        node = value and value.producer
        if not node or node.op not in self.ops or node.output is not value or node.graph is not match.root.graph:
            if trace and value:
                trace.fail(match, f"{value.name!r} is not the result of {' or '.join(sorted(self.ops))} in this graph")
            return
        match = match.covering(node, is_shared=self.is_shared)
        if problem := self._misfit(node):
            if trace:
                trace.fail(match, f"{node.op} {node.label!r} {problem}")
            return
        operands = [node.input(position) for position in range(len(self.inputs))]
        yield from _match_all(self.inputs, [(operand, node) for operand in operands], match, trace)
        if node.op in COMMUTATIVE and len(operands) == len(node.inputs) == 2 and operands[0] is not operands[1]:
            yield from _match_all(self.inputs, [(operand, node) for operand in operands[::-1]], match, trace)

    def _misfit(self, node: Node) -> str:
        if "broadcast" in node.attributes:
            return "broadcasts by the rules of an opset before 7"
        if not self.takes_more and any(node.inputs[len(self.inputs) :]):
            return "has further inputs; end the pattern's with `...` to allow them"
        try:
            wrong = (name for name, wanted in self.parameters.items() if parameter(node, name) != wanted)
            return next((f"does not have {name}={self.parameters[name]}" for name in wrong), "")
        except DeclinedError:
            return "has a parameter that is no constant"


_Read: TypeAlias = tuple[Value | None, Node]


def _match_all(patterns: Sequence[Pattern], reads: Sequence[_Read], match: Match, trace: Trace | None) -> Matches:
    if not patterns:
        yield match
        return
    for longer in patterns[0].matches(*reads[0], match, trace):
        yield from _match_all(patterns[1:], reads[1:], longer, trace)


@dataclass(frozen=True)
class _Product(Pattern):
    factors: Sequence[Pattern]
    coefficient: float | str

    @property
    def roots(self) -> frozenset[str]:
        return MULTIPLICATIVE

    def may_match(self, outline: Outline | None) -> bool:
        return all(_may_be_factor(factor, outline) for factor in self.factors)

    def matches(self, value: Value | None, reader: Node | None, match: Match, trace: Trace | None) -> Matches:
        if value is None:
            return
        for reads, coefficient, nodes in _factorings(value, reader, _LONGEST_PRODUCT, len(self.factors)):
            longer = match.covering(*nodes)
            if len(reads) != len(self.factors):
                continue
            if isinstance(self.coefficient, str):
                longer = longer.binding(self.coefficient, coefficient)
            elif not is_close(coefficient, self.coefficient, value.dtype):
                if trace:
                    trace.fail(longer, f"{value.name!r} is scaled by {coefficient:.9g}, not {self.coefficient:.9g}")
                continue
            for order in permutations(reads):
                yield from _match_all(self.factors, order, longer, trace)


def _may_be_factor(factor: Pattern, outline: Outline | None) -> bool:
    if outline is None or outline.op not in MULTIPLICATIVE or factor.may_match(outline):
        return factor.may_match(outline)
    return outline.inputs is None or any(_may_be_factor(factor, each) for each in outline.inputs)


def _factorings(
    value: Value, reader: Node | None, depth: int, most: int
) -> Iterator[tuple[tuple[_Read, ...], float, tuple[Node, ...]]]:
    """Ways to read `value` as `most` factors or fewer times a number, with the nodes that multiply. Longest first."""
    if reader is not None and (number := number_in(value, reader)) is not None:
        yield (), number, ()
        return
    node = value.producer
    is_private = reader is None or (len(value.uses) == 1 and value.graph is reader.graph)
    if depth and node and node.op in MULTIPLICATIVE and is_private and "broadcast" not in node.attributes:
        is_real = "FLOAT" in TensorProto.DataType.Name(value.dtype) or value.dtype == TensorProto.DOUBLE
        divisor = number_in(node.operand(1), node) if is_real else None
        if node.op == "Mul" or divisor:
            for reads, coefficient, nodes in _factorings(node.operand(0), node, depth - 1, most):
                if node.op == "Div" and divisor:
                    yield reads, coefficient / divisor, (node, *nodes)
                    continue
                for more, scale, others in _factorings(
                    node.operand(1), node, depth - 1 - len(nodes), most - len(reads)
                ):
                    yield (*reads, *more), coefficient * scale, (node, *nodes, *others)
    if reader is not None and most:
        yield ((value, reader),), 1.0, ()


def _as_pattern(operand: Operand) -> Pattern:
    return operand if isinstance(operand, Pattern) else var(operand) if isinstance(operand, str) else _Scalar(operand)


def var(name: str) -> Pattern:
    """Any value. Inside another pattern the bare name says the same."""
    return ANY.named(name)


def const(name: str) -> Pattern:
    """Any constant. A weight that callers may override does not count."""
    return CONSTANT.named(name)


def scalar(name: str) -> Pattern:
    """A constant of one element that does not raise the rank of the result. `Match.number` reads it."""
    return _Scalar().named(name)


def optional(operand: Operand) -> Pattern:
    """An input that may be left out."""
    return either(operand, _Absent())


def either(*options: Operand) -> Pattern:
    """Any of these, tried in order. `a | b` says the same."""
    return _Either(tuple(map(_as_pattern, options)))


def product(*factors: Operand, coefficient: float | str = 1.0) -> Pattern:
    """These factors times a number, in any order and grouping, and with any scalar Muls and Divs that make that number.

    A text as `coefficient` takes any number, and names it. Inside another pattern, one factor needs no node at all.
    """
    return _Product(tuple(map(_as_pattern, factors)), coefficient)


class _Operators:
    """`op.Relu(...)`, or `op("Add", "Sub")(...)` for any of several and for `domain::Name`.

    The arguments are patterns for the inputs, and `...` at the end allows more. Keywords are values that attributes
    must have, with the standard's defaults filled in.
    """

    def __call__(self, *ops: str | Collection[str]) -> Callable[..., OpPattern]:
        names = frozenset().union(*([each] if isinstance(each, str) else each for each in ops))
        for name in sorted(names):
            check_spelling(name)

        def pattern(*inputs: Operand | EllipsisType, **parameters: Any) -> OpPattern:
            given = tuple(_as_pattern(each) for each in inputs if not isinstance(each, EllipsisType))
            return OpPattern(names, given, parameters, takes_more=len(given) < len(inputs))

        return pattern

    def __getattr__(self, name: str) -> Callable[..., OpPattern]:
        if name.startswith("_"):
            raise AttributeError(name)
        return self(name)


op = _Operators()
ANY = _Anything()  # any value, without a name
CONSTANT: Pattern = _Constant()
