"""Sizes: integers, or polynomials over input symbols and over atoms for floor, min, max and data-dependent sizes.

Every function here returns a normal form, so that sizes reached in different ways mostly compare equal. Sizes that
compare equal are equal; those that do not may still be.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import TypeAlias

from untranspose.ir.polynomial import (
    Atom,
    Expr,
    Size,
    as_atom,
    at_least,
    atoms_of,
    canonical_text,
    content,
    exact_div,
    from_terms,
    highest,
    leaf,
    lowest,
    nested_atoms,
    of_atom,
    opaque,
    plain,
    prime_factors,
    product,
    terms_of,
)

__all__ = [
    "UNKNOWN_SIZE",
    "Expr",
    "Shape",
    "Size",
    "at_least",
    "bounded",
    "broadcast",
    "ceil_div",
    "evaluate",
    "exact_div",
    "factorize",
    "floor_div",
    "highest",
    "lowest",
    "maximum",
    "may_be_zero",
    "minimum",
    "nominal",
    "product",
    "symbol",
    "symbols",
    "trunc_div",
    "unknown",
]

Shape: TypeAlias = tuple[Size, ...]

UNKNOWN_SIZE = 128  # the nominal value of a size that depends on the data

# Past these a size becomes one opaque atom, so that a long chain of operators costs no more per node than a short one.
_MAX_WEIGHT = 64
_MAX_ATOM_WEIGHT = 24
_MAX_INTEGER = 2**63

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "floor": lambda dividend, divisor: dividend // (divisor or 1),
    "trunc": lambda dividend, divisor: abs(dividend) // divisor * (-1 if dividend < 0 else 1),
    "min": min,
    "max": max,
    "broadcast": max,
}


def symbol(name: str, least: int = 1, place: str = "", broadcasts_to: Size | None = None) -> Expr:
    """A dim of an input. Symbols of one `name` and another `place` may differ, but get the same nominal size.

    It is 1 or equal to `broadcasts_to`, if that is given.
    """
    size = leaf("symbol", f"{name}@{place}>={least}|{broadcasts_to and canonical_text(broadcasts_to)}", name, least)
    (atom,) = atoms_of(size)
    atom.place, atom.broadcasts_to = place, broadcasts_to
    return size


def unknown(key: str, label: str, *, signed: bool = False, most: float = math.inf) -> Expr:
    """A data-dependent integer. Those with the same `key` are the same."""
    return leaf("unknown", f"{key}{'±' * signed}{most}", f"?{label}", -math.inf if signed else 0, most)


def apply(kind: str, args: tuple[Size, ...], low: float = -math.inf, high: float = math.inf) -> Expr:
    """The atom for a function of `args`. Its bounds must follow from the plain arguments alone."""
    atom = Atom(f"{kind}({','.join(map(canonical_text, args))})")
    atom.kind, atom.args, atom.low, atom.high = kind, tuple(map(plain, args)), low, high
    atom.weight = 1 + sum(map(_weight, args))
    return of_atom(atom) if atom.weight <= _MAX_ATOM_WEIGHT else opaque(of_atom(atom))


def _weight(size: Size) -> int:
    return sum(
        sum(atom.weight for atom in monomial) + _MAX_WEIGHT * (abs(factor) > _MAX_INTEGER)
        for monomial, factor in terms_of(size)
    )


@lru_cache(maxsize=1 << 12)
def _is_light(size: Size) -> bool:
    return _weight(size) < _MAX_WEIGHT


def bounded(size: Size) -> Size:
    """`size`, or an opaque atom in its place if it is too large to compute with."""
    if _is_light(size):
        return size
    least = lowest(size)
    return at_least(opaque(size), min(least, 1)) if least >= 0 else opaque(size)


def may_be_zero(size: Size) -> bool:
    return lowest(size) <= 0 <= highest(size)


def floor_div(dividend: Size, divisor: Size) -> Size:
    """The quotient rounded down. The divisor is not zero."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if (quotient := exact_div(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, int):
        if divisor < 0:
            dividend, divisor = -dividend, -divisor
        quotient, least = _floor_by_integer(plain(dividend), divisor), lowest(dividend)
        return at_least(quotient, least // divisor) if least > -math.inf else quotient
    shared: Shape = (math.gcd(content(dividend), content(divisor)), *factorize(divisor)[1])
    for factor in shared:
        top, bottom = exact_div(dividend, factor), exact_div(divisor, factor)
        if factor != 1 and top is not None and bottom is not None:
            return floor_div(top, bottom)
    is_plainly_positive = min(lowest(plain(dividend)), lowest(plain(divisor))) >= 0
    quotient = apply("floor", (dividend, divisor), 0 if is_plainly_positive else -math.inf)
    return at_least(quotient, 0) if min(lowest(dividend), lowest(divisor)) >= 0 else quotient


def ceil_div(dividend: Size, divisor: Size) -> Size:
    """The quotient rounded up. The divisor is positive."""
    quotient = exact_div(dividend, divisor)
    return floor_div(dividend + divisor - 1, divisor) if quotient is None else quotient


def trunc_div(dividend: Size, divisor: int) -> Size:
    """The quotient rounded toward zero. The divisor is positive."""
    if lowest(dividend) >= 0 or exact_div(dividend, divisor) is not None:
        return floor_div(dividend, divisor)
    if highest(dividend) <= 0:
        return -floor_div(-dividend, divisor)
    low = lowest(plain(dividend))
    return apply("trunc", (dividend, divisor), -(-low // divisor) if low > -math.inf else low)


@lru_cache(maxsize=1 << 12)
def _floor_by_integer(dividend: Size, divisor: int) -> Size:
    if isinstance(dividend, int):
        return dividend // divisor
    if next((factor for monomial, factor in dividend.terms if monomial and factor % divisor), 0) < 0:
        return -_floor_by_integer(divisor - 1 - dividend, divisor)
    whole = from_terms((monomial, factor // divisor) for monomial, factor in dividend.terms)
    rest = plain(dividend - whole * divisor)
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(factor for monomial, factor in rest.terms if monomial))
    if common > 1:
        reduced = from_terms((monomial, factor // common) for monomial, factor in rest.terms)
        return whole + _floor_by_integer(reduced, divisor // common)
    offset = sum(factor for monomial, factor in rest.terms if not monomial)
    if (atom := as_atom(rest - offset)) is not None and atom.kind in ("min", "max"):
        quotients = (_floor_by_integer(plain(arg + offset), divisor) for arg in atom.args)
        return whole + reduce(minimum if atom.kind == "min" else maximum, quotients)
    for monomial, factor in rest.terms:
        if factor == len(monomial) == 1 and monomial[0].kind == "floor":
            inner, inner_divisor = monomial[0].args
            if isinstance(inner_divisor, int):  # (a//b + c)//d is (a + b*c)//(b*d)
                merged = inner + (rest - of_atom(monomial[0])) * inner_divisor
                return whole + _floor_by_integer(plain(merged), inner_divisor * divisor)
    low, high = (end if abs(end) == math.inf else end // divisor for end in (lowest(rest), highest(rest)))
    return whole + (int(low) if low == high else apply("floor", (rest, divisor), low, high))


def _flattened(kind: str, *sizes: Size) -> list[Size]:
    """The distinct arguments of nested calls of one function, in a fixed order."""
    args: list[Size] = []
    for size in sizes:
        atom = as_atom(size)
        args.extend(atom.args if atom is not None and atom.kind == kind else [size])
    return sorted(dict.fromkeys(args), key=canonical_text)


def _extreme(kind: str, a: Size, b: Size) -> Size:
    def wins(first: Size, second: Size) -> bool:
        small, large = (first, second) if kind == "min" else (second, first)
        return lowest(large - small) >= 0 or lowest(large) >= highest(small)

    if wins(a, b):
        return a
    if wins(b, a):
        return b
    args = _flattened(kind, a, b)
    for arg in list(args):
        if any(other != arg and wins(other, arg) for other in args):
            args.remove(arg)
    pick = min if kind == "min" else max
    bounds = pick(lowest(plain(arg)) for arg in args), pick(highest(plain(arg)) for arg in args)
    return at_least(apply(kind, tuple(args), *bounds) if len(args) > 1 else args[0], pick(lowest(a), lowest(b)))


def minimum(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _extreme("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _extreme("max", a, b)


def broadcast(a: Size, b: Size) -> Size:
    """The size of an axis along which two operands broadcast: they are equal, or one of them is 1."""
    if a == b or b == 1:
        return a
    if a == 1 or (isinstance(b, int) and not isinstance(a, int)):
        return b
    if isinstance(a, int):
        return a
    for first, second in ((a, b), (b, a)):
        if (atom := as_atom(second)) is not None and atom.broadcasts_to == first:
            return first
        if lowest(first) > 1 or (lowest(second) >= 1 and lowest(first - second) >= 0):
            return first
    args = _flattened("broadcast", a, b)
    low = max(min(lowest(plain(arg)) for arg in args), 0)
    return at_least(apply("broadcast", tuple(args), low), min(lowest(a), lowest(b)))


def evaluate(size: Size, bindings: Mapping[str, int], default: int) -> int:
    """The value of `size`. `default` stands in for symbols that are not bound and for sizes that depend on data."""
    if not isinstance(size, Expr):
        return size

    def value(atom: Atom) -> int:
        if atom.kind in _FUNCTIONS:
            args = [evaluate(arg, bindings, default) for arg in atom.args]
            return 0 if atom.kind == "broadcast" and 0 in args else _FUNCTIONS[atom.kind](*args)
        return bindings.get(atom.label, default)

    return sum(factor * math.prod(map(value, monomial)) for monomial, factor in size.terms)


def nominal(size: Size, sizes: Mapping[str, int]) -> int:
    """The value of `size` for costs: with the input symbols at `sizes`."""
    return size if isinstance(size, int) else max(evaluate(size, sizes, UNKNOWN_SIZE), 1)


def symbols(size: Size) -> tuple[str, ...]:
    """The names of the input symbols in `size`, sorted."""
    return tuple(sorted({atom.label for atom in nested_atoms(size) if atom.kind == "symbol"}))


def factorize(size: Size) -> tuple[int, tuple[Expr, ...]]:
    """An integer and symbolic factors, sorted and with repeats, whose product is `size`."""
    if not isinstance(size, Expr):
        return size, ()
    integer, factors = _factorize(Expr(size.terms))
    if lowest(size) >= 1 and integer > 0 and (len(factors) == 1 or all(lowest(factor) >= 0 for factor in factors)):
        factors = tuple(Expr(factor.terms, 1) for factor in factors)
    return integer, factors


@lru_cache(maxsize=1 << 12)
def _factorize(size: Expr) -> tuple[int, tuple[Expr, ...]]:
    factors = []
    for factor in prime_factors(size.terms):
        is_positive = (evaluate(factor, {}, 1_000_003) or factor.terms[0][1]) > 0
        factors.append(Expr(terms_of(factor if is_positive else -factor)))
    integer = size.terms[0][1] // math.prod(factor.terms[0][1] for factor in factors)
    return integer, tuple(sorted(factors, key=canonical_text))
