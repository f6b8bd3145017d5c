"""The graph as the solver sees it: *sites*, which choose a layout, and *nets*, which carry data between them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from untranspose.analysis import rounding_of
from untranspose.choose.growth import COPIES, allowance
from untranspose.choose.plan import Choice, Plan
from untranspose.ir import Model, Node, Value
from untranspose.layout.forms.form import Form, Op, PinnedError, Port, PortGroup, require, value_at
from untranspose.layout.forms.frames import Frame, Layout, fitter_for
from untranspose.layout.fusions import fused_patterns, is_bonded, is_signed_pair, path_from_conv
from untranspose.layout.memory import orders
from untranspose.layout.memory.orders import Order
from untranspose.layout.memory.views import ViewGroup, Views
from untranspose.layout.rules import port_groups
from untranspose.layout.rules.control_flow import same_order
from untranspose.layout.solver.costs import FORBIDDEN, Pricing
from untranspose.ops.traits import LAYERS, MEASURES, MOVERS
from untranspose.rewrite.idioms.kept import kept_blocks
from untranspose.shapes.disputes import after_disputes


class Candidate(NamedTuple):
    """One choice of layouts for a site. The first is the present one, which has no form and rewrites nothing."""

    layouts: tuple[Layout, ...]  # of each port, relative to the root of its group
    form: Form | None = None
    frame: Frame | None = None
    time: float = 0  # how much slower the operator gets; negative if faster


class Site:
    """Ports whose layouts are chosen together: usually all of one operator's."""

    def __init__(
        self, node: Node, group: PortGroup, present: tuple[Layout, ...], pricing: Pricing, choices: Mapping[str, Choice]
    ) -> None:
        self.node, self.ports = node, group.ports
        # Its forms that the plan turns on, by name.
        self.chosen = {form.name: choices[form.name] for form in group.forms if form.name in choices}
        self.forms = [(form, fitter_for(form.operands, form.axes)) for form in group.forms]
        self._pricing = pricing
        self.candidates = [Candidate(present)]

    def frames(self, index: int, layout: Layout) -> Iterator[tuple[Form, Frame]]:
        for form, fitter in self.forms:
            frame = None if fitter.is_broadcast[index] else fitter.fit(index, layout, self._pricing.max_rank)
            if frame and (not self._pricing.target.channels_last or self._only_permutes(frame)):
                yield form, frame

    def _only_permutes(self, frame: Frame) -> bool:
        """An accelerator's compiler undoes any permutation of axes, but pays for splitting or merging them."""
        pairs = zip(self.ports, self.candidates[0].layouts, frame.layouts, strict=True)
        return all(sorted(old.dims) == sorted(new.dims) for port, old, new in pairs if value_at(port).tensor is None)

    @cached_property
    def frame(self) -> Frame | None:
        """The present layout as a frame, to compare the time of others with."""
        fits = (
            frame
            for index, own in enumerate(self.candidates[0].layouts)
            for form, frame in self.frames(index, Layout(orders.contiguous(own.dims), own.dims))
            if form.axes.surcharge >= 0 and all(orders.is_identity(each.order) for each in frame.layouts)
        )
        return next(fits, None)

    @property
    def is_searched(self) -> bool:
        """Whether it is worth trying other layouts and forms here when no Transpose is near."""
        return self._pricing.target.searches_all_operators or bool(self.chosen)

    def time(self, form: Form, frame: Frame) -> float:
        """What a frame adds to the operator's present time."""
        pricing, op = self._pricing, self.node.op
        added = pricing.overhead(frame, op) - (0 if self.frame is None else pricing.overhead(self.frame, op))
        if added and (path := path_from_conv(self.node)) is not None:
            # Runtimes fuse it into the Conv in the Conv's layout, so no other layout can be faster than that one.
            added = min(added, 0) if any(node.op == "Transpose" for node in path) else max(added, 0)
        if form.name in self.chosen:
            return added - pricing.outweighing(frame)
        return added if pricing.target.counts_saved_time else max(added, 0)

    def own_move(self) -> Order | None:
        """The move that the operator makes, if it only moves data, as DepthToSpace does."""
        if self.node.op not in MOVERS:
            return None
        source, result = self.forms[0][0].operands
        return orders.transposed(source.sizes, tuple(map(source.labels.index, result.labels)))


@dataclass(eq=False)
class Endpoint:
    """A port on a net: where the data is written, or one place where it is read."""

    port: Port
    member: Value
    present: Layout
    site: Site | None = None
    index: int = 0
    fusion_cost: float = 0  # the time lost if a new node keeps runtimes from fusing this reader with the source

    @property
    def layouts(self) -> tuple[Layout, ...]:
        if self.site is None:
            return (self.present,)
        return tuple([candidate.layouts[self.index] for candidate in self.site.candidates])


@dataclass(eq=False)
class Net:
    """A value and its views, with the port that writes it and the ports that read it."""

    group: ViewGroup
    source: Endpoint
    readers: list[Endpoint]


def _free_constants(model: Model) -> set[Value]:
    """The constants that can be stored in any layout: those read once, and shared ones up to a budget."""
    read = (value for node in model.graph.walk() for value in node.inputs if value is not None)
    sizes = {value: value.tensor.nbytes for value in read if value.tensor is not None}
    shared = sorted((value for value in sizes if len(value.uses) > 1), key=sizes.__getitem__)
    budget = allowance(sum(sizes.values()), COPIES)
    totals = accumulate(sizes[value] for value in shared)
    return sizes.keys() - {value for value, total in zip(shared, totals, strict=True) if total > budget}


class Sites:
    """The sites and nets of a model, each made when it is first asked for.

    `free_edges` are ports at the model's inputs and outputs that may take any order of their axes.
    """

    def __init__(self, model: Model, pricing: Pricing, plan: Plan, free_edges: Collection[Port] = ()) -> None:
        self.pricing = pricing
        self._plan = plan
        self._planned_forms = pricing.target.forms.keys() & {each.name for each in plan.items}
        self.has_chosen_forms = any(each.is_on and each.name in self._planned_forms for each in plan.items)
        self._kept = kept_blocks(model, pricing.target)
        self.views = Views(model, pricing.codes, self._kept)
        self.nets: dict[ViewGroup, Net] = {}
        self.all: list[Site] = []
        self.pinned: dict[Node, str] = {}  # with the reason
        self._at: dict[Port, tuple[Site, int]] = {}
        self._visited: set[Node] = set()
        self.free = _free_constants(model)
        self._disputed = after_disputes(model)
        self._rounding = rounding_of(model)
        self._fused = fused_patterns(model, pricing.target)
        for port in free_edges:
            for group in same_order(pricing.codes, [port]):
                self._add(model.graph.sink, group, {})

    def net(self, group: ViewGroup) -> Net:
        if group not in self.nets:
            uses = [(member, node, position) for member, node, position in group.uses() if node.op not in MEASURES]
            readers = [self._end(group, member, (node, position)) for member, node, position in uses]
            self.nets[group] = Net(group, self._end(group, group.root, group.root), readers)
        return self.nets[group]

    def nets_of(self, site: Site) -> Iterator[tuple[int, Net]]:
        for index, port in enumerate(site.ports):
            if (value := value_at(port)) not in self.free:
                yield index, self.net(self.views.group(value))

    def site_at(self, port: Port) -> tuple[Site, int] | None:
        node = self.node_at(port)
        if node is not None and node not in self._visited:
            self._visited.add(node)
            try:
                self._add_sites(node)
            except PinnedError as reason:
                self.pinned[node] = str(reason)
        return self._at.get(port)

    @staticmethod
    def node_at(port: Port) -> Node | None:
        """The operator that a port belongs to; None at the model's own inputs and outputs."""
        if isinstance(port, Value):
            return port.producer or (port.graph.owner if port in port.graph.inputs else None)
        return port[0].graph.owner if port[0] is port[0].graph.sink else port[0]

    def offer(self, end: Endpoint, layout: Layout) -> Iterator[Candidate]:
        """The candidates in which the site at `end` has this layout there."""
        order = orders.between(end.present.order, layout.order)
        if end.site is None or order is None:
            return
        for form, frame in end.site.frames(end.index, Layout(order, layout.dims)):
            layouts = []
            for present, new in zip(end.site.candidates[0].layouts, frame.layouts, strict=True):
                rooted = orders.compose(present.order, new.order)
                if rooted is None or not self.pricing.codes.is_writable(new.dims):
                    break
                layouts.append(Layout(rooted, new.dims))
            else:
                if self._keeps_weights_stored(end.site, layouts):
                    yield Candidate(tuple(layouts), form, frame, end.site.time(form, frame))

    def _keeps_weights_stored(self, site: Site, layouts: Sequence[Layout]) -> bool:
        """Whether the weights stay constants. Quantizers do not find those that are rearranged at load."""
        changed = (
            port for port, old, new in zip(site.ports, site.candidates[0].layouts, layouts, strict=True) if old != new
        )
        return site.node.op not in LAYERS or all(v.tensor is None or v in self.free for v in map(value_at, changed))

    def _add_sites(self, node: Node) -> None:
        if pattern := self._fused.get(node):
            raise PinnedError(f"is part of {pattern}, which runtimes fuse in this layout")
        require(node not in self._kept, "is part of a block that the transformers optimizer fuses as it is spelled")
        require(node not in self._disputed, "depends on a size on which onnxruntime and onnx's inference disagree")
        target, codes = self.pricing.target, self.pricing.codes
        choices = {name: each for name in self._planned_forms if (each := self._plan.at(name, [node], codes.sizes))}
        if choices:
            target = replace(target, forms={**target.forms, **{name: each.is_on for name, each in choices.items()}})
        for group in port_groups(Op(node, codes, target, self._rounding.shows(node))):
            self._add(node, group, choices)

    def _add(self, node: Node, group: PortGroup, choices: Mapping[str, Choice]) -> None:
        values = [value_at(port) for port in group.ports]
        shapes = [self.pricing.codes.dims(value) or () for value in values]
        present = tuple(Layout(self.views.group(v).members[v], dims) for v, dims in zip(values, shapes, strict=True))
        self.all.append(site := Site(node, group, present, self.pricing, choices))
        for index, port in enumerate(group.ports):
            self._at[port] = site, index

    def _end(self, group: ViewGroup, member: Value, port: Port) -> Endpoint:
        present = Layout(group.members[member], self.pricing.codes.dims(member) or ())
        site, index = self.site_at(port) or (None, 0)
        return Endpoint(port, member, present, site, index, self._fusion_cost(group, member, port))

    def _fusion_cost(self, group: ViewGroup, member: Value, port: Port) -> float:
        if isinstance(port, Value):
            return 0
        target, reader = self.pricing.target, port[0]
        if member is group.root:
            is_pair = "int8-pairs" in target.keeps and is_signed_pair(member, reader)
            return FORBIDDEN * (is_pair or is_bonded(member, reader))
        return self.pricing.unfused(member) if target.costs.unfused and path_from_conv(reader) is not None else 0
