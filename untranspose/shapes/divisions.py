"""Sizes that a Reshape proves to divide evenly, as `[H, W]` to `[H//7, 7, W//7, 7]` does in every run that succeeds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

from untranspose.ir import Graph
from untranspose.ir.sizes import Shape, Size, factorize, floor_div, lowest

_LARGEST_DIVISOR = 1024

Factors = tuple[int, Counter[Size]]


class Divisions:
    """Lets `H` be written as `7 * (H//7)`, so that such a Reshape is a view like any other."""

    def __init__(self) -> None:
        self._quotient: dict[Size, tuple[int, Size]] = {}
        self._dividend: dict[Size, tuple[int, Size]] = {}

    def learn(self, graph: Graph, derivable: Callable[[Size], bool]) -> None:
        """Look at the Reshapes of a graph that always runs."""
        for node in graph:
            source, result = (node.operand().shape, node.output.shape) if node.op == "Reshape" else (None, None)
            if source is None or result is None or all(isinstance(size, int) for size in source):
                continue
            before, after = self.factors(source), self.factors(result)
            if before == after or not all(map(derivable, before[1] + after[1])):
                continue
            found = _match(before, after) or _match(after, before)
            # Between empty tensors any Reshape succeeds. But if just one size may be 0, that one divides too.
            if all(lowest(size) >= 1 or [size] == [each for each, *_ in found] for size in source):
                for size, divisor, quotient in found:
                    self._quotient[size], self._dividend[quotient] = (divisor, quotient), (divisor, size)

    def split(self, size: Size) -> tuple[int, list[Size]]:
        """Like `factorize`, with each factor that divides replaced by its divisor and its quotient."""
        integer, factors = factorize(size)
        quotients: list[Size] = []
        for factor in factors:
            quotient: Size = factor
            while quotient in self._quotient:
                divisor, quotient = self._quotient[quotient]
                integer *= divisor
            quotients.append(quotient)
        return integer, quotients

    def join(self, integer: int, factors: list[Size]) -> list[Size]:
        """Undo `split` wherever `integer` holds the divisor, since the model's own sizes are the cheapest to write."""
        joined = []
        for factor in factors:
            while factor in self._dividend and integer % self._dividend[factor][0] == 0:
                divisor, factor = self._dividend[factor]
                integer //= divisor
            joined.append(factor)
        return [integer, *joined]

    def factors(self, shape: Sequence[Size]) -> Factors:
        parts = [self.split(size) for size in shape]
        return math.prod(integer for integer, _ in parts), Counter(factor for _, each in parts for factor in each)


def _match(whole: Factors, divided: Factors) -> list[tuple[Size, int, Size]]:
    """Each (x, k, x//k) such that `divided` is `whole` with x replaced by k * (x//k). Empty if more differs.

    No `k * (x//k)` exceeds its `x`, so if the products are equal and not zero, every k divides its x.
    """
    quotients, found = divided[1] - whole[1], []
    divisors = [divisor for divisor in range(2, _LARGEST_DIVISOR + 1) if divided[0] % divisor == 0]
    for size in (whole[1] - divided[1]).elements():
        pairs = ((divisor, quotient) for quotient in +quotients for divisor in divisors)
        match = next((pair for pair in pairs if floor_div(size, pair[0]) == pair[1]), None)
        if match is None or lowest(size) < 0:
            return []
        quotients[match[1]] -= 1
        found.append((size, *match))
    return [] if +quotients or whole[0] * math.prod(divisor for _, divisor, _ in found) != divided[0] else found


def never_copies(source: Shape, target: Sequence[Size]) -> bool:
    """Whether a Reshape of a tensor that is not empty must fail if a quotient in its target is 0, which means "copy".

    A quotient that is not 0 keeps over half of its dividend. So with n of them, the number of elements is too large if
    copying a dim in the place of one multiplies it by 2^(n-1) or more.
    """
    if min(map(lowest, target), default=0) < 0:
        return False
    found = _match(Divisions().factors(source), Divisions().factors(target))
    division_of = {quotient: (size, divisor) for size, divisor, quotient in found}
    for axis, entry in enumerate(target):
        if lowest(entry) == 0:
            if entry not in division_of or target.count(entry) != [quotient for *_, quotient in found].count(entry):
                return False
            size, divisor = division_of[entry]
            growth = math.inf if axis >= len(source) else divisor if source[axis] == size else lowest(source[axis])
            if growth < 2 ** (len(found) - 1):
                return False
    return bool(found)
