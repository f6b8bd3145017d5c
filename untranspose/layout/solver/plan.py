"""Solving for layouts, and keeping only the parts of the solution that pay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from untranspose.ir import Graph, Model, Node
from untranspose.ir.tensor import element_bits
from untranspose.layout.forms.frames import Layout
from untranspose.layout.memory import orders
from untranspose.layout.memory.orders import Order
from untranspose.layout.solver.candidates import spread
from untranspose.layout.solver.costs import PER_TRANSPOSE, Pricing, repeats
from untranspose.layout.solver.elimination import minimize
from untranspose.layout.solver.problem import Problem
from untranspose.layout.solver.sites import Candidate, End, Net, Site, Sites
from untranspose.layout.ties import Port, value_at
from untranspose.targets import Target


class Moved(NamedTuple):
    """Bytes that an edit starts moving, or with a negative `bits` stops moving."""

    graph: Graph
    elements: int
    bits: int


@dataclass
class Edit:
    """Changed sites and the nets between them. Edits share nothing, so each can be taken or left by itself."""

    sites: list[Site] = field(default_factory=list)
    nets: list[Net] = field(default_factory=list)


class Plan:
    """The layouts to use. Nothing is edited until it is emitted."""

    def __init__(
        self, model: Model, target: Target, sizes: Mapping[str, int], free_edges: Collection[Port] = ()
    ) -> None:
        self.model = model
        self.pricing = Pricing(model, target, sizes)
        self.sites = Sites(model, self.pricing, free_edges)
        spread(model, self.sites)
        self.problem = Problem(self.sites)
        self.solution = minimize(self.problem.domains, self.problem.tables)
        values = self.solution.values
        self._chosen = {site: values[index] for site, index in self.problem.variables.items() if values[index]}
        self.edits = [edit for edit in self._edits() if self._pays(edit)]
        self._chosen = {site: self._chosen[site] for edit in self.edits for site in edit.sites}

    def candidate(self, site: Site) -> Candidate:
        return site.candidates[self._chosen.get(site, 0)]

    def layout(self, end: End) -> Layout:
        return end.present if end.site is None else self.candidate(end.site).layouts[end.index]

    def homes(self, net: Net) -> dict[Order, Graph]:
        """Each order that a net's readers want, with the graph to make it in: as deep as can be, but in no loop."""
        root, homes = net.group.root.graph, dict[Order, Graph]()
        for end in net.readers:
            assert isinstance(end.port, tuple)
            order, home = self.layout(end).order, end.port[0].graph
            while not home.encloses(homes.get(order, home)) or repeats(home) > repeats(root):
                home = home.parent or root
            homes[order] = home
        return homes

    def _edits(self) -> Iterator[Edit]:
        seen: set[Net | Site] = set()
        starts: Iterable[Net | Site] = (*self._chosen, *(net for net in self.sites.nets.values() if net.group.moves))
        for start in starts:
            edit, pending = Edit(), [start]
            while pending:
                if (item := pending.pop()) in seen:
                    continue
                seen.add(item)
                if isinstance(item, Site):
                    edit.sites.append(item)
                    old, new = item.candidates[0].layouts, self.candidate(item).layouts
                    pending += [net for index, net in self.sites.nets_of(item) if old[index] != new[index]]
                else:
                    edit.nets.append(item)
                    ends = (item.source, *item.readers)
                    pending += [end.site for end in ends if end.site and self.layout(end) != end.present]
            if edit.sites or edit.nets:
                yield edit

    def _pays(self, edit: Edit) -> bool:
        """Whether the cost falls, counting the Transposes that are really there."""
        pricing, change = self.pricing, 0.0
        moved: list[Moved] = []

        def count(graph: Graph, moves: Sequence[Order], dtype: int, sign: int) -> None:
            moved.extend(Moved(graph, orders.elements(move), sign * element_bits(dtype)) for move in moves)

        for site in edit.sites:
            costs = self.problem.site_costs[site]
            change += costs[self._chosen[site]] - costs[0]
            if (move := site.own_move()) is not None:
                count(site.node.graph, [move], site.node.output.dtype, -1)
        for net in edit.nets:
            dtype, source = net.group.root.dtype, self.layout(net.source)
            change -= PER_TRANSPOSE * net.group.idle * bool(edit.sites)  # by themselves they are remove-unit-dims' job
            for node, move in net.group.moves.items():
                price = pricing.as_written(move, dtype)
                change -= price.cost * repeats(node.graph)
                count(node.graph, price.moves, dtype, -1)
            for end in net.readers:
                if (links := pricing.links(source, self.layout(end), dtype)) is None:
                    return False
                change += end.parting * (bool(links) - (end.member is not net.group.root))
            for order, home in self.homes(net).items():
                price = pricing.price(orders.between(source.order, order), dtype)
                change += price.cost * repeats(home)
                count(home, price.moves, dtype, 1)
        return change < -PER_TRANSPOSE / 2 and (pricing.target.may_add_bytes or self._never_adds_bytes(moved))

    def _never_adds_bytes(self, moved: list[Moved]) -> bool:
        """Try it with each symbol small and large, and with the branches of Ifs taken and not taken."""
        codes, totals = self.pricing.codes, dict[tuple[Graph, int], int]()
        for graph, elements, bits in moved:
            totals[graph, elements] = totals.get((graph, elements), 0) + bits
        if max(totals.values(), default=0) <= 0:
            return True
        for counts in codes.trials(dict.fromkeys(elements for _, elements in totals)):
            added = Counter[Graph]()
            for (graph, elements), bits in totals.items():
                added[graph] += bits * counts[elements]
            if _at_worst(added) > 0:
                return False
        return True


def _at_worst(added: Counter[Graph]) -> int:
    """The sum over the graphs that run, if each If takes its worse branch and each loop makes one trip."""
    inner: dict[Graph | None, dict[Node, None]] = {}
    for graph in added:
        while graph.owner is not None:
            inner.setdefault(graph.parent, {})[graph.owner] = None
            graph = graph.owner.graph

    def total(graph: Graph) -> int:
        return added[graph] + sum(max(map(total, node.subgraphs)) for node in inner.get(graph, ()))

    return total(graph.model.graph)


def choose_edge_orders(
    model: Model, target: Target, sizes: Mapping[str, int], inputs: Sequence[str], outputs: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    """The best dim order for each of these inputs and outputs of the model. Nothing is edited."""
    graph = model.graph
    ports: list[Port] = [value for value in graph.inputs if value.name in inputs]
    ports += [(graph.sink, position) for position, value in enumerate(graph.outputs) if value.name in outputs]
    plan, chosen = Plan(model, target, sizes, ports), {}
    for port in ports:
        value, found = value_at(port), plan.sites.site_at(port)
        chosen[value.name] = tuple(range(len(value.shape or ())))
        if found is not None and (frame := plan.candidate(found[0]).frame) is not None:
            chosen[value.name] = tuple(frame.signature.operands[0].labels.index(s[0].label) for s in frame.slots_of(0))
    return chosen
