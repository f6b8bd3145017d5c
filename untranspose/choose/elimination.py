"""Minimizing a sum of tables over discrete variables, by variable elimination."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_TABLE = 1 << 18
# Once this many tables of the largest size are made, the limit shrinks by this factor. That bounds the total work.
_FULL_TABLES = 64


class Table(NamedTuple):
    """A cost for each combination of values of the variables in `scope`, which is sorted."""

    scope: tuple[int, ...]
    costs: NDArray[np.float64]


class Solution(NamedTuple):
    values: list[int]
    frozen: list[int]  # variables that were fixed at 0 to keep tables small; without any, the solution is exact


def minimize(domains: Sequence[int], tables: Iterable[Table], max_table: int = MAX_TABLE) -> Solution:
    """The cheapest values. Ties go to the lower value, and the result never costs more than all zeros."""
    graph = _Tables(domains, tables)
    queue = [(graph.width(variable), variable) for variable in range(len(domains))]
    heapq.heapify(queue)
    best: dict[int, tuple[tuple[int, ...], NDArray[Any]]] = {}
    frozen: dict[int, None] = {}
    small, credit = max_table // _FULL_TABLES, max_table * _FULL_TABLES
    while queue:
        width, variable = heapq.heappop(queue)
        if variable in best or variable in frozen or width != graph.width(variable):
            continue
        touched = [variable, *graph.neighbours[variable]]
        if width <= (max_table if credit > 0 else small) or len(touched) == 1:
            credit -= max(width - small, 0)
            best[variable] = graph.eliminate(variable)
        else:
            widest = max(sorted(touched), key=lambda other: len(graph.neighbours[other]))
            touched += graph.neighbours[widest]
            graph.freeze(widest)
            frozen[widest] = None
        for other in touched:
            if other not in best and other not in frozen:
                heapq.heappush(queue, (graph.width(other), other))
    values = [0] * len(domains)
    for variable, (scope, choices) in reversed(best.items()):
        values[variable] = int(choices[tuple(values[other] for other in scope)])
    return Solution(values, list(frozen))


class _Tables:
    """The tables that are left, and which variables share one."""

    _WIDEST = 64  # more neighbours than any table could hold; counting further would make a hub cost quadratic time

    def __init__(self, domains: Sequence[int], tables: Iterable[Table]) -> None:
        self.domains = domains
        self.neighbours: list[set[int]] = [set() for _ in domains]
        self._costs: dict[tuple[int, ...], NDArray[np.float64]] = {}
        self._scopes: list[dict[tuple[int, ...], None]] = [{} for _ in domains]
        for scope, costs in tables:
            self._add(scope, costs)

    def width(self, variable: int) -> int:
        """The size of the table that eliminating it would make."""
        if len(self.neighbours[variable]) > self._WIDEST:
            return 1 << 400
        return self.domains[variable] * math.prod([self.domains[other] for other in self.neighbours[variable]])

    def eliminate(self, variable: int) -> tuple[tuple[int, ...], NDArray[Any]]:
        """Replace its tables with their minimum over it; return its best value for each choice of its neighbours."""
        rest = tuple(sorted(self.neighbours[variable]))
        scope = sorted((*rest, variable))
        total = np.zeros([self.domains[other] for other in scope])
        for part, costs in self._take(variable):
            total += costs.reshape([self.domains[other] if other in part else 1 for other in scope])
        axis = scope.index(variable)
        if rest:
            least = total.min(axis)
            self._add(rest, least - least.min())  # costs stay small, so that tie-breakers survive rounding
        return rest, total.argmin(axis).astype(np.min_scalar_type(self.domains[variable]))

    def freeze(self, variable: int) -> None:
        for scope, costs in self._take(variable):
            self._add(
                tuple(other for other in scope if other != variable), np.asarray(costs.take(0, scope.index(variable)))
            )

    def _add(self, scope: tuple[int, ...], costs: NDArray[np.float64]) -> None:
        if scope in self._costs:
            self._costs[scope] = self._costs[scope] + costs
        elif scope:
            self._costs[scope] = costs
            for variable in scope:
                self._scopes[variable][scope] = None
                self.neighbours[variable].update(scope)
                self.neighbours[variable].remove(variable)

    def _take(self, variable: int) -> list[Table]:
        taken = [Table(scope, self._costs.pop(scope)) for scope in self._scopes[variable]]
        for scope, _ in taken:
            for other in scope:
                del self._scopes[other][scope]
                self.neighbours[other].discard(variable)
        return taken
