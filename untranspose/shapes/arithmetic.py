"""Plans that compute sizes at run time from the Shape of values. Making a plan adds nothing to a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from itertools import groupby, islice
from typing import NamedTuple, TypeAlias

from untranspose.ir.graph import Graph, Model, Value
from untranspose.ir.polynomial import Atom, as_atom, atoms_of, of_atom
from untranspose.ir.sizes import Expr, Size, exact_div, factorize, lowest, maximum, may_be_zero, minimum, product

_MAX_DIMS_TRIED = 16
_FIRST_ARITHMETIC = 7  # the first opset in which runtimes compute with int64


class UnwritableError(Exception):
    """A size cannot be computed from the values at hand."""


class Term(NamedTuple):
    """One node of a plan, giving an int64 vector. "Constant" has its integers for `numbers`, "Measure" its axes."""

    op: str
    inputs: tuple[Term | Value, ...] = ()
    numbers: tuple[int, ...] = ()


Dim: TypeAlias = tuple[Value, int]


def constant(*numbers: int) -> Term:
    return Term("Constant", (), numbers)


def _binary(op: str, a: Term, b: Term) -> Term:
    return Term(op, (a, b))


def is_live(value: Value) -> bool:
    return value.producer is None or value.producer in value.producer.graph


class Planner:
    """Knows where each size can be measured. It prefers the model's inputs, since measuring keeps a value alive."""

    def __init__(self, model: Model) -> None:
        self._opset = model.opset
        self._inputs: dict[Size, Dim] = {}
        for value in model.graph.inputs:
            for axis, dim in enumerate(value.shape or ()):
                self._inputs.setdefault(dim, (value, axis))
        # For each factor that the inputs do not give: the dims that have it, and the values with each such dim.
        self._offers: dict[Expr, dict[Expr, list[Dim]]] = {}
        self.derivable = lru_cache(maxsize=None)(self._derivable)

    def _derivable(self, size: Size) -> bool:
        if self._opset < _FIRST_ARITHMETIC:
            return size in self._inputs or not isinstance(size, Expr)
        return all(map(self._is_atom_derivable, atoms_of(size)))

    def _is_atom_derivable(self, atom: Atom) -> bool:
        if not atom.args:
            return of_atom(atom) in self._inputs
        return self._can_apply(atom) and all(map(self.derivable, atom.args))

    def _can_apply(self, atom: Atom) -> bool:
        if atom.kind == "floor":
            return lowest(atom.args[1]) >= 0 and (lowest(atom.args[0]) >= 0 or self._opset >= 10)
        return atom.kind in ("trunc", "min", "max", "broadcast")

    def offer(self, value: Value, axis: int, dim: Expr) -> None:
        for factor in factorize(dim)[1]:
            if not self.derivable(factor):
                self._offers.setdefault(factor, {}).setdefault(dim, []).append((value, axis))

    def vector(self, graph: Graph, sizes: Sequence[Size], source: Value | None) -> Term:
        failed: set[Size] = set()
        steps = [self._size(size, graph, source, failed) for size in sizes]
        if self._opset < _FIRST_ARITHMETIC and any(step.op not in ("Constant", "Measure") for step in steps):
            raise UnwritableError(f"runtimes have no arithmetic on sizes before opset {_FIRST_ARITHMETIC}")
        pieces = []
        for (op, inputs), group in groupby(steps, lambda step: (step.op, step.inputs)):
            if op in ("Constant", "Measure"):
                pieces.append(Term(op, inputs, tuple(number for step in group for number in step.numbers)))
            else:
                pieces.extend(group)
        return Term("Concat", tuple(pieces)) if len(pieces) > 1 else pieces[0] if pieces else constant()

    def _dims_with(self, factors: Iterable[Expr], graph: Graph, source: Value | None) -> Iterator[tuple[Size, Dim]]:
        for factor in factors:
            for dim, places in islice(self._offers.get(factor, {}).items(), _MAX_DIMS_TRIED):
                for value, axis in places:
                    if (
                        value.graph.encloses(graph)
                        and is_live(value)
                        and (value.shape or ())[axis : axis + 1] == (dim,)
                    ):
                        yield dim, (value, axis)
                        break
        if source is not None:
            yield from ((dim, (source, axis)) for axis, dim in enumerate(source.shape or ()))

    def _size(self, size: Size, graph: Graph, source: Value | None, failed: set[Size]) -> Term:
        if not isinstance(size, Expr):
            return constant(size)
        if size in self._inputs:
            return _measure(self._inputs[size])
        plan = partial(self._size, graph=graph, source=source, failed=failed)
        if size in failed:
            raise UnwritableError(f"nothing at hand gives the size {size}")
        integer, factors = factorize(size)
        if not self.derivable(size):
            failed.add(size)
            dims = [entry for entry in self._dims_with(factors, graph, source) if not self.derivable(entry[0])]
            for dim, place in sorted(dims, key=lambda entry: entry[0] != size):
                known = 1 if dim == size else self._known_part(dim)
                rest = exact_div(size * known, dim)
                if rest is not None:
                    try:
                        step = _measure(place) if known == 1 else _binary("Div", _measure(place), plan(known))
                        step = step if rest == 1 else _binary("Mul", step, plan(rest))
                    except UnwritableError:
                        continue
                    failed.remove(size)
                    return step
        atom = as_atom(size)
        if atom is not None:
            if not self._can_apply(atom):
                raise UnwritableError(f"nothing at hand gives the size {size}")
            step = self._apply(atom, plan)
        elif len(factors) > 1 or abs(integer) != 1 or len(size.terms) == 1:
            step = reduce(partial(_binary, "Mul"), map(plan, (*factors, *[integer] * (integer != 1))))
        else:
            terms = sorted(size.terms, key=lambda term: term[1] < 0)
            step = plan(product(map(of_atom, terms[0][0])) * terms[0][1])
            for monomial, factor in terms[1:]:
                step = _binary(
                    "Add" if factor > 0 else "Sub", step, plan(product(map(of_atom, monomial)) * abs(factor))
                )
        failed.discard(size)
        return step

    def _known_part(self, dim: Size) -> Size:
        """The part of a dim that the inputs give, and that it can be divided by."""
        integer, factors = factorize(dim)
        return integer * product(factor for factor in factors if self.derivable(factor) and not may_be_zero(factor))

    def _apply(self, atom: Atom, plan: partial[Term]) -> Term:
        if atom.kind == "floor":
            dividend, divisor = plan(atom.args[0]), plan(maximum(atom.args[1], 1))
            if lowest(atom.args[0]) < 0:  # Div rounds toward zero
                dividend = _binary("Sub", dividend, _binary("Mod", dividend, divisor))
            return _binary("Div", dividend, divisor)
        if atom.kind == "broadcast":
            return plan(reduce(maximum, atom.args) * reduce(minimum, (1, *atom.args)))
        args = tuple(map(plan, atom.args))
        if atom.kind == "trunc":
            return Term("Div", args)
        if self._opset >= 12:
            return Term(atom.kind.title(), args)

        def pick(a: Term, b: Term) -> Term:  # Min and Max took no integers yet
            gap = Term("Abs", (_binary("Sub", a, b),))
            return _binary(
                "Div", _binary("Add" if atom.kind == "max" else "Sub", _binary("Add", a, b), gap), constant(2)
            )

        return reduce(pick, args)


def _measure(place: Dim) -> Term:
    return Term("Measure", place[:1], place[1:])
