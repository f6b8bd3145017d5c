"""Polynomials with integer coefficients over atoms: arithmetic, bounds, exact division and factoring."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TypeAlias

_MAX_PRODUCT_TERMS = 4096
_MAX_TRIAL_FACTORS = 2000
_EFFORT = 3  # how many nested atoms the search for a bound opens


class Atom(str):
    """A variable of a polynomial: a symbol, or a function such as floor. As a str, it hashes and sorts by its text."""

    kind: str  # "symbol", "unknown", or the function that it applies to `args`
    label: str = ""
    place: str = ""  # the input and axis, if an earlier dim has the same name
    broadcasts_to: Size | None = None  # a size that this input dim equals unless it is 1
    args: tuple[Size, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    weight: int = 1  # atoms in it, counted at every depth

    def show(self) -> str:
        if self.kind == "floor":
            top, bottom = (arg if str(arg).isidentifier() or isinstance(arg, int) else f"({arg})" for arg in self.args)
            return f"({top}//{bottom})"
        if self.args:
            return f"{self.kind}({', '.join(map(str, self.args))})"
        return f"{self.label}@{self.place}" if self.place else self.label


Monomial: TypeAlias = tuple[Atom, ...]  # sorted, with repeats
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]  # highest monomial first


class Expr:
    """A size that is not constant. Equal polynomials are equal objects.

    `least` is a bound known from where the size came from, such as 1 for the side of a Conv's output. It holds wherever
    this object is passed on, and plays no part in equality.
    """

    __slots__ = ("_hash", "least", "terms")

    def __init__(self, terms: Terms, least: float = -math.inf) -> None:
        self.terms = terms
        self.least = least
        self._hash = hash(terms)

    def __reduce__(self) -> tuple[type[Expr], tuple[Terms, float]]:
        return Expr, (self.terms, self.least)  # the hash of text differs between processes

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        least = self.least + (other.least if isinstance(other, Expr) else other)
        return from_terms((*self.terms, *terms_of(other)), least)

    __radd__ = __add__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Expr):
            if other in (0, 1):
                return self if other else 0
            scaled = tuple((monomial, factor * int(other)) for monomial, factor in self.terms)
            return Expr(scaled, self.least * other if other > 0 else -math.inf)
        if len(self.terms) * len(other.terms) > _MAX_PRODUCT_TERMS:
            return opaque(self) * opaque(other)
        left, right = lowest(self), lowest(other)
        pairs = ((tuple(sorted(a + b)), x * y) for a, x in self.terms for b, y in other.terms)
        return from_terms(pairs, left * right if min(left, right) >= 0 else -math.inf)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        parts = (
            ("-" if factor < 0 else "+")
            + "*".join([str(abs(factor))] * (abs(factor) != 1 or not monomial) + [atom.show() for atom in monomial])
            for monomial, factor in sorted(self.terms, key=lambda term: term[1] < 0)
        )
        text = "".join(parts).removeprefix("+")
        atom = as_atom(self)
        return text[1:-1] if atom is not None and atom.kind == "floor" else text


Size: TypeAlias = int | Expr


def terms_of(size: Size) -> Terms:
    if isinstance(size, Expr):
        return size.terms
    return (((), int(size)),) if size else ()


def from_terms(pairs: Iterable[tuple[Monomial, int]], least: float = -math.inf) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, factor in pairs:
        sums[monomial] = sums.get(monomial, 0) + factor
    terms = sorted((term for term in sums.items() if term[1]), key=lambda term: (len(term[0]), term[0]), reverse=True)
    if not terms:
        return 0
    return Expr(tuple(terms), least) if terms[0][0] else terms[0][1]


def product(sizes: Iterable[Size]) -> Size:
    integer = 1
    symbolic: Size = 1
    for size in sizes:
        if isinstance(size, Expr):
            symbolic = symbolic * size
        else:
            integer *= size
    return symbolic * integer


def of_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),), atom.low)


def as_atom(size: Size) -> Atom | None:
    match terms_of(size):
        case (((atom,), 1),):
            return atom
    return None


def atoms_of(size: Size) -> list[Atom]:
    """The atoms of the polynomial itself, not those inside them."""
    return sorted({atom for monomial, _ in terms_of(size) for atom in monomial})


def nested_atoms(size: Size) -> set[Atom]:
    """Its atoms, and those in their arguments at any depth."""
    return {each for atom in atoms_of(size) for each in {atom}.union(*map(nested_atoms, atom.args))}


def canonical_text(size: Size) -> str:
    return "+".join(f"{factor}*{'*'.join(monomial)}" for monomial, factor in terms_of(size))


def leaf(kind: str, key: str, label: str, low: float, high: float = math.inf) -> Expr:
    atom = Atom(f"{kind}{key!r}")
    atom.kind, atom.label, atom.low, atom.high = kind, label, low, high
    return of_atom(atom)


def opaque(size: Size) -> Expr:
    """One small atom that stands for `size`, which has grown too large to be of use."""
    digest = hashlib.blake2b(canonical_text(size).encode(errors="surrogatepass"), digest_size=16).hexdigest()
    low = lowest(plain(size))
    return leaf("unknown", digest, f"?{digest[:6]}", min(low, 1) if low >= 0 else -math.inf)


def plain(size: Size) -> Size:
    """The polynomial alone, without its known lower bound."""
    return Expr(size.terms) if isinstance(size, Expr) else size


def at_least(size: Size, least: float) -> Size:
    """The same size, which the caller knows to be `least` or more."""
    return Expr(size.terms, least) if isinstance(size, Expr) and size.least < least else size


def lowest(size: Size) -> float:
    """A lower bound, perhaps minus infinity."""
    return max(size.least, _lowest(size.terms, _EFFORT)) if isinstance(size, Expr) else size


def highest(size: Size) -> float:
    """An upper bound, perhaps infinity."""
    return -lowest(-size)


@lru_cache(maxsize=1 << 14)
def _lowest(terms: Terms, effort: int) -> float:
    bound = sum(_lowest_term(monomial, factor) for monomial, factor in terms)
    if not effort or len({factor > 0 for monomial, factor in terms if monomial}) < 2:
        return bound
    # Terms of both signs may cancel, as in n - n//2: put what bounds an atom in its place.
    for monomial, factor in terms:
        if len(monomial) != 1 or not (atom := monomial[0]).args:
            continue
        rest = from_terms(term for term in terms if term[0] != monomial)
        if atom.kind == "floor" and isinstance(divisor := atom.args[1], int):
            scaled = _lowest(terms_of(rest * divisor + factor * atom.args[0]), effort - 1)
            if scaled > -math.inf:
                bound = max(bound, -((max(factor, 0) * (divisor - 1) - scaled) // divisor))
        elif atom.kind in ("min", "max", "broadcast"):  # each is one of its arguments
            cases = [_lowest(terms_of(rest + factor * arg), effort - 1) for arg in atom.args]
            any_will_do = atom.kind == ("max" if factor > 0 else "min")
            bound = max(bound, max(cases) if any_will_do else min(cases))
    return bound


def _lowest_term(monomial: Monomial, factor: int) -> float:
    if len(monomial) > 1 and any(atom.low < 0 for atom in monomial):
        return -math.inf
    ends = [atom.low if factor > 0 else atom.high for atom in monomial]
    return -math.inf if math.inf in map(abs, ends) else factor * math.prod(ends)


def exact_div(dividend: Size, divisor: Size) -> Size | None:
    """The polynomial that gives `dividend` when multiplied by `divisor`, if there is one."""
    if divisor == 0:
        return None
    if divisor == 1:
        return dividend
    if isinstance(divisor, int) and isinstance(dividend, int):
        return None if dividend % divisor else dividend // divisor
    lead, lead_factor = terms_of(divisor)[0]
    quotient: list[tuple[Monomial, int]] = []
    rest = dividend
    while rest != 0:
        monomial, factor = terms_of(rest)[0]
        left = Counter(monomial)
        left.subtract(lead)
        if factor % lead_factor or min(left.values(), default=0) < 0 or len(quotient) > _MAX_PRODUCT_TERMS:
            return None
        quotient.append((tuple(left.elements()), factor // lead_factor))
        rest -= from_terms(quotient[-1:]) * divisor
    least = lowest(dividend)
    if least >= 1 and lowest(divisor) >= 0:
        return from_terms(quotient, -(-least // divisor) if isinstance(divisor, int) else 1)
    return from_terms(quotient, 0 if least >= 0 and lowest(divisor) >= 1 else -math.inf)


def content(size: Size) -> int:
    """The greatest integer that divides every coefficient."""
    return math.gcd(*(factor for _, factor in terms_of(size)))


@lru_cache(maxsize=1 << 12)
def prime_factors(terms: Terms) -> tuple[Expr, ...]:
    """The factors that are not constant, with repeats and up to sign. It finds all that are linear in some atom."""
    whole = from_terms(terms)
    rest = exact_div(whole, content(whole))
    if not isinstance(rest, Expr):
        return ()
    for candidate in itertools.islice(_trial_factors(rest), _MAX_TRIAL_FACTORS):
        if isinstance(candidate, Expr) and isinstance(quotient := exact_div(rest, candidate), Expr):
            return (*prime_factors(candidate.terms), *prime_factors(quotient.terms))
    return (Expr(rest.terms),)


def _trial_factors(whole: Expr) -> Iterator[Size]:
    """Seen as a polynomial in one atom x, a factor a*x + b has a dividing the first coefficient and b the last."""
    atoms = atoms_of(whole)
    yield from (of_atom(atom) for atom in atoms if all(atom in monomial for monomial, _ in whole.terms))
    degree, atom = min((max(monomial.count(atom) for monomial, _ in whole.terms), atom) for atom in atoms)
    first, last = (
        from_terms(
            (tuple(other for other in monomial if other != atom), factor)
            for monomial, factor in whole.terms
            if monomial.count(atom) == power
        )
        for power in (degree, 0)
    )
    yield from prime_factors(terms_of(first))
    if degree > 1:
        for a, b in ((a, b) for a in _divisors(first) for b in _divisors(last)):
            yield from (a * of_atom(atom) + b, a * of_atom(atom) - b)


def _divisors(size: Size) -> Iterator[Size]:
    whole, factors = content(size), prime_factors(terms_of(size))
    for integer in range(1, min(whole, _MAX_TRIAL_FACTORS) + 1):
        if whole % integer == 0:
            for count in range(len(factors) + 1):
                yield from (integer * product(chosen) for chosen in itertools.combinations(factors, count))
