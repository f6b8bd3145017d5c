"""Symbolic sizes as plain integers.

Layout code only multiplies sizes, divides them and tests divisibility. So each irreducible symbolic factor is coded as
a prime of its own, larger than any real size: `N*H*16` is `p1 * p2 * 16`. Only `SizeCodes` knows these primes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import count

from untranspose.ir import Model, Value
from untranspose.ir.polynomial import atoms_of
from untranspose.ir.sizes import UNKNOWN_SIZE, Shape, Size, factorize, lowest, may_be_zero, nominal, product
from untranspose.layout.memory.orders import Code, Dims
from untranspose.shapes.divisions import Divisions

_LARGER = 16  # how far above its nominal size a symbol is tried
_LARGEST_NOMINAL = 2**36  # keeps a tensor with many unknown sizes far cheaper than a forbidden choice
_LARGEST_SIZE = 2**48
_BLOCK = 64
_WITNESSES = (2, 3, 5, 7, 11, 13, 17)  # enough for Miller-Rabin to be exact below 3.4e14


def _primes() -> Iterator[int]:
    for candidate in count(_LARGEST_SIZE + 3, 4):  # with n = 4k + 3 the test needs no squaring
        if all(pow(base, candidate // 2, candidate) in (1, candidate - 1) for base in _WITNESSES):
            yield candidate


class SizeCodes:
    """The codes of one model's sizes.

    A rewrite must be able to compute every size that it writes into a Reshape. A size with a part that is not
    `derivable` from the model's inputs can only be read from a tensor's shape. It gets a single, *sealed* prime.
    """

    def __init__(self, sizes: Mapping[str, int], derivable: Callable[[Size], bool], *, computes: bool = True) -> None:
        """Without `computes`, a Reshape's target must be a constant, so only one size can be symbolic: the -1."""
        self._computes = computes
        self.sizes = sizes
        self.divisions = Divisions()
        self._derivable = derivable
        self._fresh = _primes()
        self._prime_of: dict[Size, int] = {}
        self._factor_of: dict[int, Size] = {}
        self._primes: list[int] = []
        self._block_products: list[int] = []
        self._sealed: set[int] = set()
        self._dims: dict[Value, tuple[Shape, Dims | None]] = {}
        self._codes: dict[tuple[Size, float], int] = {}
        self._factored: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._nominal: dict[int, int] = {}

    def dims(self, value: Value | None) -> Dims | None:
        """The coded shape of a value; None for one without a layout to choose, such as an empty tensor."""
        if value is None or value.shape is None:
            return None
        shape, dims = self._dims.get(value, (None, None))
        if shape is not value.shape:
            self._dims[value] = value.shape, (dims := self._encode_all(value.shape))
        return dims

    def _encode_all(self, shape: Shape) -> Dims | None:
        dims = tuple(
            [(size <= _LARGEST_SIZE) * size if isinstance(size, int) else self._encode(size) for size in shape]
        )
        return dims if min(dims, default=1) > 0 else None

    def _encode(self, size: Size) -> Code:
        key = size, lowest(size)
        if key not in self._codes:
            is_sealed = not all(map(self._derivable, factorize(size)[1]))
            integer, factors = factorize(size) if is_sealed else self.divisions.split(size)
            primes = [self._prime(product(factors))] if is_sealed else [self._prime(factor) for factor in factors]
            if is_sealed:
                self._sealed.update(primes)
            self._codes[key] = integer * math.prod(primes) if integer <= _LARGEST_SIZE else 0
        return self._codes[key]

    def _prime(self, factor: Size) -> int:
        if (prime := self._prime_of.get(factor)) is None:
            prime = self._prime_of[factor] = next(self._fresh)
            self._primes.append(prime)
        # Equal sizes can come with different bounds, one of them learnt in a branch. Only the weakest always holds.
        self._factor_of[prime] = min(self._factor_of.get(prime, factor), factor, key=lowest)
        return prime

    def _factor(self, code: Code) -> tuple[int, tuple[int, ...]]:
        if code <= _LARGEST_SIZE:
            return code, ()
        if code not in self._factored:
            rest, primes = code, []
            for prime in [code] if code in self._factor_of else self._divisors(code):
                while rest % prime == 0:
                    rest //= prime
                    primes.append(prime)
            self._factored[code] = rest, tuple(primes)
        return self._factored[code]

    def _divisors(self, code: Code) -> list[int]:
        """The primes that may divide `code`, in order. A model can have thousands, so test them a block at a time."""
        primes, blocks = self._primes, self._block_products
        while (len(blocks) + 1) * _BLOCK <= len(primes):
            blocks.append(math.prod(primes[len(blocks) * _BLOCK :][:_BLOCK]))
        hits = [index for index, block in enumerate(blocks) if math.gcd(block, code) > 1]
        return [prime for index in [*hits, len(blocks)] for prime in primes[index * _BLOCK : (index + 1) * _BLOCK]]

    def size(self, code: Code) -> Size:
        integer, primes = self._factor(code)
        factors = [self._factor_of[prime] for prime in primes]
        return product(self.divisions.join(integer, factors)) if primes else integer

    def shape(self, dims: Dims) -> Shape:
        return tuple(map(self.size, dims))

    def is_static(self, code: Code) -> bool:
        return not self._factor(code)[1]

    def batches(self, code: Code) -> int:
        """How many of its symbolic factors have the nominal value 1, as a batch size does."""
        return sum(self.nominal(prime) == 1 for prime in self._factor(code)[1])

    def zeros(self, dims: Dims) -> Code:
        """The product of their symbolic factors that may be 0."""
        return math.prod(
            prime for code in dims for prime in self._factor(code)[1] if may_be_zero(self._factor_of[prime])
        )

    def is_writable(self, dims: Dims) -> bool:
        """Whether a Reshape to this shape can be written."""
        if not self._computes and sum(not self.is_static(code) for code in dims) > 1:
            return False
        factored = (self._factor(code)[1] for code in dims)
        return not self._sealed or all(len(primes) <= 1 or self._sealed.isdisjoint(primes) for primes in factored)

    def nominal(self, code: Code) -> int:
        if code not in self._nominal:
            self._nominal[code] = min(self._at(code, self.sizes), _LARGEST_NOMINAL)
        return self._nominal[code]

    def count(self, dims: Dims) -> int:
        """The nominal number of elements."""
        return self.nominal(math.prod(dims))

    def _at(self, code: Code, sizes: Mapping[str, int]) -> int:
        """The value of a code when the input symbols have these sizes."""
        integer, primes = self._factor(code)
        return integer * math.prod(nominal(self._factor_of[prime], sizes) for prime in primes)

    def trials(self, codes: Collection[Code]) -> Iterator[Mapping[Code, int]]:
        """The values of `codes` at nominal sizes, then with each symbol in turn small and large."""
        dependents: dict[str, list[int]] = {}
        for code in codes:
            for name in dict.fromkeys(_variables(self.size(code))):
                dependents.setdefault(name, []).append(code)
        sparse = {name: 1 for name in dependents if name not in self.sizes}  # data-dependent sizes, all small
        for base in [self.sizes] + [{**self.sizes, **sparse}] * bool(sparse):
            yield (usual := {code: self._at(code, base) for code in codes})
            for name, affected in dependents.items():
                for size in (1, _LARGER * self.sizes.get(name, UNKNOWN_SIZE)):
                    sizes = {**base, name: size}
                    yield usual | {code: self._at(code, sizes) for code in affected}


def _variables(size: Size) -> Iterator[str]:
    """The names of the input symbols in a size, and of its data-dependent parts."""
    for atom in atoms_of(size):
        yield from (name for arg in atom.args for name in _variables(arg)) if atom.args else [atom.label]


def codes_of_all_sizes(model: Model) -> SizeCodes:
    """Codes for a rule that only compares sizes, and never writes or prices one."""
    return SizeCodes({}, lambda size: True)
