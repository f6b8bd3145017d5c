"""Sizes that a Reshape proves to divide evenly, as `[H, W]` to `[H//7, 7, W//7, 7]` does in every run that succeeds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

from untranspose.ir import Graph
from untranspose.ir.sizes import Shape, Size, factorize, floor_div, lowest

_LARGEST_DIVISOR = 1024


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
            before, after = self._factors(source), self._factors(result)
            if before == after or not all(lowest(size) >= 1 for size in source):
                continue
            if all(map(derivable, before[1] + after[1])) and not self._match(before, after):
                self._match(after, before)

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
        """The reverse of `split`, as far as the integer allows: the model's own sizes are the cheapest to write."""
        joined = []
        for factor in factors:
            while factor in self._dividend and integer % self._dividend[factor][0] == 0:
                divisor, factor = self._dividend[factor]
                integer //= divisor
            joined.append(factor)
        return [integer, *joined]

    def _factors(self, shape: Shape) -> tuple[int, Counter[Size]]:
        parts = [self.split(size) for size in shape]
        return math.prod(integer for integer, _ in parts), Counter(factor for _, each in parts for factor in each)

    def _match(self, whole: tuple[int, Counter[Size]], divided: tuple[int, Counter[Size]]) -> bool:
        """No `k * (x//k)` exceeds its `x`, so if their products are equal and not zero, each one is."""
        quotients, found = divided[1] - whole[1], []
        divisors = [divisor for divisor in range(2, _LARGEST_DIVISOR + 1) if divided[0] % divisor == 0]
        for size in (whole[1] - divided[1]).elements():
            pairs = ((divisor, quotient) for quotient in +quotients for divisor in divisors)
            match = next((pair for pair in pairs if floor_div(size, pair[0]) == pair[1]), None)
            if match is None or lowest(size) < 0:
                return False
            quotients[match[1]] -= 1
            found.append((size, *match))
        if +quotients or whole[0] * math.prod(divisor for _, divisor, _ in found) != divided[0]:
            return False
        for size, divisor, quotient in found:
            self._quotient[size], self._dividend[quotient] = (divisor, quotient), (divisor, size)
        return True
