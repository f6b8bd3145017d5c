"""Solving for layouts, and keeping the parts of the solution that improve on the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from untranspose.choose.elimination import minimize
from untranspose.choose.plan import Plan
from untranspose.ir import Graph, Model, Node
from untranspose.ir.elements import element_bits
from untranspose.ir.walks import reachable
from untranspose.layout.forms.form import Port, value_at
from untranspose.layout.forms.frames import Layout
from untranspose.layout.memory import orders
from untranspose.layout.memory.orders import Code, Order
from untranspose.layout.solver.candidates import collect_candidates
from untranspose.layout.solver.costs import PER_TRANSPOSE, Pricing, repeats
from untranspose.layout.solver.objective import Objective
from untranspose.layout.solver.sites import Candidate, Endpoint, Net, Site, Sites
from untranspose.targets import Target

_NO_PLAN = Plan()


class Change(NamedTuple):
    """Changed sites and the nets around them. Changes are disjoint, so each is accepted or rejected by itself."""

    sites: list[Site]
    nets: list[Net]


class Assignment:
    """The layouts to use. Nothing is edited until it is emitted.

    It uses no form where `plan` turns that off. If `plan` turns forms on, it makes just the changes that write those.
    """

    def __init__(
        self,
        model: Model,
        target: Target,
        sizes: Mapping[str, int],
        plan: Plan = _NO_PLAN,
        free_edges: Collection[Port] = (),
    ) -> None:
        self.model = model
        self.pricing = Pricing(model, target, sizes)
        self.sites = Sites(model, self.pricing, plan, free_edges)
        collect_candidates(model, self.sites)
        self.objective = objective = Objective(self.sites)
        self._values, frozen = minimize(objective.domains, objective.tables)
        # The sites at which a limit on work applied. Their regions are improved, but maybe not optimal.
        self.limited = objective.trimmed | {objective.owners[variable] for variable in frozen}
        self._changed = {site: self._values[at] for site, at in objective.variables.items() if self._values[at]}
        self.changes = [change for change in self._changes() if self._improves(change)]
        self._changed = {site: self._changed[site] for change in self.changes for site in change.sites}

    @property
    def forms(self) -> list[str]:
        """The name of the form of each operator that is written another way."""
        return list(filter(None, map(self._form_at, self._changed)))

    def _form_at(self, site: Site) -> str:
        return form.name if (form := self.candidate(site).form) else ""

    def candidate(self, site: Site) -> Candidate:
        return site.candidates[self._changed.get(site, 0)]

    def layout(self, end: Endpoint) -> Layout:
        return end.present if end.site is None else self.candidate(end.site).layouts[end.index]

    def placements(self, net: Net) -> dict[Order, Graph]:
        """Each order that a net's readers want, with the graph to make it in: the innermost that is in no loop."""
        root, placements = net.group.root.graph, dict[Order, Graph]()
        for end in net.readers:
            assert isinstance(end.port, tuple)
            order, graph = self.layout(end).order, end.port[0].graph
            while not graph.encloses(placements.get(order, graph)) or repeats(graph) > repeats(root):
                graph = graph.parent or root
            placements[order] = graph
        return placements

    def _changes(self) -> Iterator[Change]:
        seen: set[Site | Net] = set()
        starts: list[Site | Net] = [*self._changed, *(net for net in self.sites.nets.values() if net.group.moves)]
        for start in starts:
            if start not in seen:
                seen.update(items := list(reachable([start], self._changed_with)))
                yield Change([at for at in items if isinstance(at, Site)], [at for at in items if isinstance(at, Net)])

    def _changed_with(self, item: Site | Net) -> list[Site | Net | None]:
        """The nets of a site, or the sites of a net, where the two meet in a new layout."""
        if isinstance(item, Net):
            return [end.site for end in (item.source, *item.readers) if self.layout(end) != end.present]
        old, new = item.candidates[0].layouts, self.candidate(item).layouts
        return [net for index, net in self.sites.nets_of(item) if old[index] != new[index]]

    def _improves(self, change: Change) -> bool:
        objective, items = self.objective, list[Site | Net]([*change.sites, *change.nets])
        gain = sum(objective.cost_as_written(item) - objective.cost(item, self._values) for item in items)
        if change.sites:  # otherwise remove-unit-dims removes the Transposes that move nothing
            gain += PER_TRANSPOSE * sum(net.group.no_ops for net in change.nets)
        if gain <= PER_TRANSPOSE / 2:
            return False
        if self.sites.has_chosen_forms:
            return any(self._form_at(site) in site.chosen for site in change.sites)
        return self.pricing.target.may_add_bytes or self._never_adds_bytes(change)

    def _added_bits(self, change: Change) -> Counter[tuple[Graph, Code]]:
        """For each graph and number of elements: how many more bits of each element are moved after a change."""
        pricing, totals = self.pricing, Counter[tuple[Graph, Code]]()

        def count(graph: Graph, moves: Sequence[Order], dtype: int, sign: int) -> None:
            for move in moves:
                totals[graph, orders.elements(move)] += sign * element_bits(dtype)

        for site in change.sites:
            if (move := site.own_move()) is not None:
                count(site.node.graph, [move], site.node.output.dtype, -1)
        for net in change.nets:
            dtype, source = net.group.root.dtype, self.layout(net.source).order
            for node, move in net.group.moves.items():
                count(node.graph, pricing.as_written(move, dtype).moves, dtype, -1)
            for order, graph in self.placements(net).items():
                count(graph, pricing.price(orders.between(source, order), dtype).moves, dtype, 1)
        return totals

    def _never_adds_bytes(self, change: Change) -> bool:
        """Whether no more bytes move than before, even if one symbol is small or large, in either branch of an If."""
        codes, totals = self.pricing.codes, self._added_bits(change)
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
    assignment, chosen = Assignment(model, target, sizes, free_edges=ports), {}
    for port in ports:
        value, found = value_at(port), assignment.sites.site_at(port)
        chosen[value.name] = tuple(range(len(value.shape or ())))
        if found is not None and (frame := assignment.candidate(found[0]).frame) is not None:
            chosen[value.name] = tuple(frame.fitter.operands[0].labels.index(s[0].label) for s in frame.slots_of(0))
    return chosen
