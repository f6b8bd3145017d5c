"""The cost of a choice of layouts, as a sum of tables. The solver minimizes it, and judges each change by it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from untranspose.choose.elimination import Table
from untranspose.layout.forms.frames import Layout
from untranspose.layout.memory import orders
from untranspose.layout.solver.costs import FORBIDDEN, PER_CHANGE, PER_RESHAPE, Pricing, repeats
from untranspose.layout.solver.sites import Net, Site, Sites

_SHARED_TABLE = 1 << 11  # entries; a larger table is split, by an extra variable that says whether the move is made
_NO_CHOICE = -1  # in place of a variable

# The limit on the pairs of layouts that are priced: a fixed number, plus some for each net.
MAX_PAIRS, PAIRS_PER_NET = 50_000, 32
_FEWEST_CANDIDATES = 4


class _End(NamedTuple):
    """An endpoint without its identity, so that equal nets share their tables."""

    variable: int  # counted within the net
    layouts: tuple[Layout, ...]
    fusion_cost: float


class Objective:
    """One variable for each site that has a choice. Its value is the index of a candidate, so 0 is the present one."""

    def __init__(self, sites: Sites) -> None:
        self._pricing = sites.pricing
        self.variables = {site: index for index, site in enumerate(s for s in sites.all if len(s.candidates) > 1)}
        self.trimmed: set[Site] = set()  # sites that lost candidates to the limit on work
        nets = self._describe_within_limit(sites.nets.values())
        self.domains = [len(site.candidates) for site in self.variables]
        self.owners = list(self.variables)  # for each variable, a site of its region
        self._terms: dict[Site | Net, list[Table]] = {site: [self._site_table(site)] for site in self.variables}
        known: dict[_NetKey, _NetTables] = {}
        for net, (variables, key) in nets.items():
            if (tables := known.get(key)) is None:
                tables = known[key] = _NetTables(self._pricing, *key)
            for domain in tables.domains[len(variables) :]:
                variables.append(len(self.domains))
                self.domains.append(domain)
                self.owners.append(self.owners[variables[0]])
            self._terms[net] = [Table(tuple(variables[at] for at in scope), costs) for scope, costs in tables.tables]
        self.tables = [table for tables in self._terms.values() for table in tables]

    def cost(self, item: Site | Net, values: Sequence[int]) -> float:
        """The cost of a site or net when the variables have these values."""
        return sum(float(costs[tuple(values[at] for at in scope)]) for scope, costs in self._terms[item])

    def cost_as_written(self, item: Site | Net) -> float:
        """Its cost in the model as it is, where a net may have more Transposes than its layouts need."""
        if isinstance(item, Site):
            return float(self._terms[item][0].costs[0])
        group, price = item.group, self._pricing.as_written
        moves = sum(price(move, group.root.dtype).cost * repeats(node.graph) for node, move in group.moves.items())
        return moves + sum(end.fusion_cost for end in item.readers if end.member is not group.root)

    def _site_table(self, site: Site) -> Table:
        costs = np.array([candidate.time for candidate in site.candidates], float)
        if (move := site.own_move()) is not None and not orders.is_identity(move):
            pricing, dtype = self._pricing, site.node.output.dtype
            is_slow = "DepthToSpace" in pricing.target.slow_operators and site.node.op != "SpaceToDepth"
            costs[0] = pricing.as_written(move, dtype).cost if is_slow else pricing.as_swap(move, dtype)
        costs *= repeats(site.node.graph)
        costs[1:] += PER_CHANGE
        return Table((self.variables[site],), costs)

    def _describe_within_limit(self, nets: Collection[Net]) -> dict[Net, tuple[list[int], _NetKey]]:
        """Describe the nets. While their tables would take too much work, drop the candidates found last."""
        most = max((len(site.candidates) for site in self.variables), default=0)
        while True:
            described = {net: self._describe(net) for net in nets}
            distinct = (ends for ends, _, _ in {key for _, key in described.values()})
            pairs = sum(len(source.layouts) * len(end.layouts) for source, *readers in distinct for end in readers)
            if pairs <= MAX_PAIRS + PAIRS_PER_NET * len(nets) or most <= _FEWEST_CANDIDATES:
                return described
            most = max(most * 3 // 4, _FEWEST_CANDIDATES)
            for site in (site for site in self.variables if len(site.candidates) > most):
                del site.candidates[most:]
                self.trimmed.add(site)

    def _describe(self, net: Net) -> tuple[list[int], _NetKey]:
        """The variables at a net's endpoints, and all that its tables depend on."""
        ends = [net.source, *net.readers]
        variables = [self.variables.get(end.site, _NO_CHOICE) if end.site else _NO_CHOICE for end in ends]
        local = {variable: index for index, variable in enumerate(sorted(set(variables) - {_NO_CHOICE}))}
        choices = (_End(local.get(v, v), end.layouts, end.fusion_cost) for v, end in zip(variables, ends, strict=True))
        return list(local), (tuple(choices), net.group.root.dtype, repeats(net.group.root.graph))


_NetKey = tuple[tuple[_End, ...], int, int]  # the source and the readers, the type, and how often it runs


class _NetTables:
    """A net costs one move for each distinct order that its readers want and its source does not give."""

    def __init__(self, pricing: Pricing, ends: tuple[_End, ...], dtype: int, weight: int) -> None:
        self._pricing, self._dtype, self._weight = pricing, dtype, weight
        self._source, *readers = ends
        sizes = {end.variable: len(end.layouts) for end in ends if end.variable >= 0}
        self.domains = [sizes[variable] for variable in range(len(sizes))]
        wanting: dict[orders.Order, list[tuple[int, NDArray[np.bool_]]]] = {}
        tables = []
        for reader in dict.fromkeys(readers):
            tables.append(self._connection(reader))
            for order in dict.fromkeys(layout.order for layout in reader.layouts):
                wants = np.array([layout.order == order for layout in reader.layouts])
                wanting.setdefault(order, []).append((reader.variable, wants))
        for order, masks in wanting.items():
            tables += self._move(order, masks)
        summed: dict[tuple[int, ...], NDArray[np.float64]] = {}
        for scope, costs in tables:
            summed[scope] = summed.get(scope, 0) + costs
        self.tables = [Table(scope, np.asarray(costs)) for scope, costs in summed.items() if costs.any()]

    def _table(self, variables: list[int], costs: Callable[..., Any]) -> Table:
        """`costs` of the values of `variables`, which may repeat or be `_NO_CHOICE`."""
        scope = tuple(sorted(set(variables) - {_NO_CHOICE}))
        shape = [self.domains[variable] for variable in scope]
        grid = dict(zip(scope, np.indices(shape, sparse=True), strict=True))
        return Table(scope, np.zeros(shape) + costs(*(grid.get(variable, 0) for variable in variables)))

    def _connection(self, reader: _End) -> Table:
        """The Reshapes between the source and one reader, and the fusion that is lost if any node comes between."""

        def cost(source: Layout, wanted: Layout) -> float:
            links = self._pricing.links(source, wanted, self._dtype)
            if links is None:
                return FORBIDDEN
            return PER_RESHAPE * sum(link.perm is None for link in links) + reader.fusion_cost * bool(links)

        matrix = np.array([[cost(source, wanted) for wanted in reader.layouts] for source in self._source.layouts])
        return self._table([self._source.variable, reader.variable], lambda source, wanted: matrix[source, wanted])

    def _move(self, order: orders.Order, masks: list[tuple[int, NDArray[np.bool_]]]) -> Iterator[Table]:
        """The move to one order, paid once if any reader wants it."""
        moves = (orders.between(source.order, order) for source in self._source.layouts)
        prices = np.array([self._pricing.price(move, self._dtype).cost for move in moves]) * self._weight
        source, readers = self._source.variable, [variable for variable, _ in masks]
        if any(wants.all() for _, wants in masks):
            yield self._table([source], lambda made: prices[made])
        elif len(masks) == 1 or math.prod(len(wants) for _, wants in masks) * len(prices) <= _SHARED_TABLE:

            def cost(made: Any, *values: Any) -> Any:
                wanted = (wants[value] for (_, wants), value in zip(masks, values, strict=True))
                return prices[made] * reduce(np.logical_or, wanted)

            yield self._table([source, *readers], cost)
        else:
            flag = len(self.domains)
            self.domains.append(2)
            is_now = any(wants[0] for _, wants in masks)
            is_made = np.array([is_now, not is_now])
            yield self._table([source, flag], lambda made, value: prices[made] * is_made[value])
            for variable, wants in masks:
                unmet = FORBIDDEN * np.outer(wants, ~is_made)
                yield self._table([variable, flag], lambda wanted, value, unmet=unmet: unmet[wanted, value])
