"""The choice of layouts as a sum of cost tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from untranspose.layout.forms.frames import Layout
from untranspose.layout.memory import orders
from untranspose.layout.solver.costs import FORBIDDEN, PER_CHANGE, PER_RESHAPE, Pricing, repeats
from untranspose.layout.solver.elimination import Table
from untranspose.layout.solver.sites import End, Net, Site, Sites

_SHARED_TABLE = 1 << 11  # beyond this, whether an order is made at all becomes a variable of its own


class _Choice(NamedTuple):
    """An end of a net, apart from the model: nets that are alike have the same tables."""

    variable: int  # counted within the net
    layouts: tuple[Layout, ...]
    parting: float


class Problem:
    """One variable for each site that has a choice. Value 0 is always the present layout."""

    def __init__(self, sites: Sites) -> None:
        self._pricing = sites.pricing
        self.variables = {site: index for index, site in enumerate(s for s in sites.all if len(s.candidates) > 1)}
        self.domains = [len(site.candidates) for site in self.variables]
        self.owners = list(self.variables)  # for each variable, a site of its region
        self.site_costs = {site: self._site_costs(site) for site in self.variables}
        self.tables = [
            Table((self.variables[site],), np.array(costs) + PER_CHANGE * (np.arange(len(costs)) > 0))
            for site, costs in self.site_costs.items()
        ]
        self._known: dict[object, _NetTables] = {}
        for net in sites.nets.values():
            self._add_net(net)

    def _site_costs(self, site: Site) -> list[float]:
        """What each candidate adds to the operator's own time."""
        costs = [candidate.time for candidate in site.candidates]
        if (move := site.own_move()) is not None and not orders.is_identity(move):
            is_slow = (
                self._pricing.target.slow_depth_to_space and site.node.op != "SpaceToDepth"
            )  # which has a fast kernel
            dtype = site.node.output.dtype
            costs[0] = self._pricing.as_written(move, dtype).cost if is_slow else self._pricing.plain(move, dtype)
        return [cost * repeats(site.node.graph) for cost in costs]

    def _add_net(self, net: Net) -> None:
        ends = [net.source, *net.readers]
        variables = sorted({self.variables[end.site] for end in ends if end.site in self.variables})
        if not variables:
            return
        local = {variable: index for index, variable in enumerate(variables)}

        def choice(end: End) -> _Choice:
            variable = local[self.variables[end.site]] if end.site in self.variables else -1
            return _Choice(variable, end.layouts, end.parting)

        key = tuple(map(choice, ends)), net.group.root.dtype, repeats(net.group.root.graph)
        if (known := self._known.get(key)) is None:
            known = self._known[key] = _NetTables(self._pricing, *key)
        for domain in known.domains[len(variables) :]:
            variables.append(len(self.domains))
            self.domains.append(domain)
            self.owners.append(self.owners[variables[0]])
        self.tables += [Table(tuple(variables[index] for index in scope), costs) for scope, costs in known.tables]


class _NetTables:
    """A net costs one move for each distinct order that its readers want and its source does not give."""

    def __init__(self, pricing: Pricing, ends: tuple[_Choice, ...], dtype: int, weight: int) -> None:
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
        self.tables = [Table(scope, costs) for scope, costs in summed.items() if scope and costs.any()]

    def _table(self, variables: list[int], costs: Callable[..., Any]) -> Table:
        """`costs` of the values of `variables`, where -1 has no choice and a variable may come twice."""
        scope = tuple(sorted(set(variables) - {-1}))
        shape = [self.domains[variable] for variable in scope]
        grid = dict(zip(scope, np.indices(shape, sparse=True), strict=True))
        return Table(scope, np.zeros(shape) + costs(*(grid.get(variable, 0) for variable in variables)))

    def _connection(self, reader: _Choice) -> Table:
        """The Reshapes between the source and one reader, and the fusion that any node there would cost."""

        def cost(source: Layout, wanted: Layout) -> float:
            links = self._pricing.links(source, wanted, self._dtype)
            if links is None:
                return FORBIDDEN
            return PER_RESHAPE * sum(link.perm is None for link in links) + reader.parting * bool(links)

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
