"""Sites, the places where the solver has a choice, and the candidates that reach them."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from untranspose.ir import Model, Node, Value
from untranspose.layout import orders
from untranspose.layout.costs import Pricing
from untranspose.layout.forms import Form, Op, PinnedError
from untranspose.layout.frames import Frame, Layout, signature
from untranspose.layout.fusions import feeding_quantizers, fused_patterns, is_bonded
from untranspose.layout.orders import Order
from untranspose.layout.rules import TIED, check_schema, rule_for
from untranspose.layout.ties import Port, Tie, same_order, ties, value_at
from untranspose.layout.traffic import MOVERS
from untranspose.layout.views import MEASURES, Group, Views

_MAX_CANDIDATES = 16
_MAX_SHAPES = 3  # candidates that differ in the shapes alone
# A shared constant is copied for each layout that it is wanted in. The file may grow by this much for that.
_COPIED_BYTES, _COPIED_SHARE = 24 << 10, 0.03


class Candidate(NamedTuple):
    """A way to run a site. The present one has no form: nothing is rewritten."""

    layouts: tuple[Layout, ...]  # of each port, relative to the root of its group
    form: Form | None = None
    frame: Frame | None = None


class Site:
    """Ports whose layouts are chosen together: an operator, or one tie of one."""

    def __init__(self, node: Node, tie: Tie, present: tuple[Layout, ...], own: tuple[Layout, ...]) -> None:
        self.node, self.ports = node, tie.ports
        self.forms = [(form, signature(form.operands, form.axes)) for form in tie.forms]
        self.own = own  # the present layouts, each relative to the value itself
        self.candidates = [Candidate(present)]

    def frames(self, index: int, layout: Layout, max_rank: int) -> Iterator[tuple[Form, Frame]]:
        for form, fitter in self.forms:
            if not fitter.is_broadcast(index) and (frame := fitter.fit(index, layout, max_rank)) is not None:
                yield form, frame

    def present_frame(self, max_rank: int) -> Frame | None:
        """The present layout as a frame, to compare the time of others with."""
        fits = (frame for index, own in enumerate(self.own) for _, frame in self.frames(index, own, max_rank))
        return next((frame for frame in fits if all(orders.is_identity(each.order) for each in frame.layouts)), None)

    def own_move(self) -> Order | None:
        """What the operator itself moves, if that is all it does."""
        if self.node.op not in MOVERS:
            return None
        source, result = self.forms[0][0].operands
        return orders.transposed(source.sizes, tuple(map(source.labels.index, result.labels)))


@dataclass(eq=False)
class End:
    """Where a group is written or read."""

    port: Port
    member: Value
    present: Layout
    site: Site | None = None
    index: int = 0
    is_bonded: bool = False

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return (self.present,) if self.site is None else tuple(c.layouts[self.index] for c in self.site.candidates)


@dataclass(eq=False)
class Net:
    """A group with its writer and its readers."""

    group: Group
    source: End
    readers: list[End]
    proposed: set[Layout] = field(default_factory=set)


def _free_constants(model: Model) -> set[Value]:
    """The constants that can be stored in any layout: those read once, and as many shared ones as the file can bear."""
    read = (value for node in model.graph.walk() for value in node.inputs if value is not None)
    sizes = {value: value.tensor.nbytes for value in read if value.tensor is not None}
    shared = sorted((value for value in sizes if len(value.uses) > 1), key=sizes.__getitem__)
    budget = _COPIED_BYTES + _COPIED_SHARE * sum(sizes.values())
    totals = accumulate(sizes[value] for value in shared)
    return sizes.keys() - {value for value, total in zip(shared, totals, strict=True) if total > budget}


class Sites:
    """The sites of a model that some Transpose could pass, each with the layouts that reach it.

    `free_edges` are ports at the model's inputs and outputs that may take any order of their axes.
    """

    def __init__(self, model: Model, pricing: Pricing, free_edges: Collection[Port] = ()) -> None:
        self.pricing = pricing
        self.views = Views(model, pricing.codes)
        self.nets: dict[Group, Net] = {}
        self.all: list[Site] = []
        self.pinned: dict[Node, str] = {}  # with the reason
        self._at: dict[Port, tuple[Site, int]] = {}
        self._visited: set[Node] = set()
        self._free = _free_constants(model)
        self._exact = feeding_quantizers(model)
        self._fused = fused_patterns(model) if pricing.target.keeps_fusions else {}
        for port in free_edges:
            for tie in same_order(pricing.codes, [port]):
                self._add(model.graph.sink, tie)
        seeds = list(self.views.moving)
        for node in model.graph.walk():
            if node.op in MOVERS and not self.views.is_view(node) and self.site_at(node.output):
                seeds += [self.views.group(node.operand()), self.views.group(node.output)]
        self._spread(seeds)

    def net(self, group: Group) -> Net:
        if group not in self.nets:
            uses = [(member, node, position) for member, node, position in group.uses() if node.op not in MEASURES]
            readers = [self._end(group, member, (node, position)) for member, node, position in uses]
            self.nets[group] = Net(group, self._end(group, group.root, group.root), readers)
        return self.nets[group]

    def nets_of(self, site: Site) -> Iterator[tuple[int, Net]]:
        for index, port in enumerate(site.ports):
            if (value := value_at(port)) not in self._free:
                yield index, self.net(self.views.group(value))

    def site_at(self, port: Port) -> tuple[Site, int] | None:
        node = self.node_at(port)
        if node is not None and node not in self._visited:
            self._visited.add(node)
            try:
                for tie in self._ties(node):
                    self._add(node, tie)
            except PinnedError as reason:
                self.pinned[node] = str(reason)
        return self._at.get(port)

    @staticmethod
    def node_at(port: Port) -> Node | None:
        """The operator that a port belongs to; None at the model's own inputs and outputs."""
        if isinstance(port, Value):
            return port.producer or (port.graph.owner if port in port.graph.inputs else None)
        return port[0].graph.owner if port[0] is port[0].graph.sink else port[0]

    def offer(self, end: End, layout: Layout) -> Iterator[Candidate]:
        """The ways in which the site at `end` can meet a layout of its group."""
        order = orders.between(end.present.order, layout.order)
        if end.site is None or order is None:
            return
        for form, frame in end.site.frames(end.index, Layout(order, layout.dims), self.pricing.max_rank):
            layouts = []
            for present, new in zip(end.site.candidates[0].layouts, frame.layouts, strict=True):
                rooted = orders.compose(present.order, new.order)
                if rooted is None or not self.pricing.codes.is_writable(new.dims):
                    break
                layouts.append(Layout(rooted, new.dims))
            else:
                yield Candidate(tuple(layouts), form, frame)

    def _ties(self, node: Node) -> list[Tie]:
        if node in self._fused:
            raise PinnedError(f"is part of {self._fused[node]}, which runtimes fuse in this layout")
        op = Op(node, self.pricing.codes, self.pricing.target, node in self._exact)
        if node.op in TIED:
            check_schema(node)
            return ties(op)
        forms = rule_for(node)(op)
        reads: list[Port] = [(node, position) for position, operand in enumerate(forms[0].inputs) if operand]
        writes = [value for value, operand in zip(node.outputs, forms[0].outputs, strict=False) if operand]
        return [Tie([*reads, *writes], forms)]

    def _add(self, node: Node, tie: Tie) -> None:
        values = [value_at(port) for port in tie.ports]
        shapes = [self.pricing.codes.dims(value) or () for value in values]
        own = tuple(Layout(orders.contiguous(dims), dims) for dims in shapes)
        present = tuple(Layout(self.views.group(v).members[v], dims) for v, dims in zip(values, shapes, strict=True))
        self.all.append(site := Site(node, tie, present, own))
        for index, port in enumerate(tie.ports):
            self._at[port] = site, index

    def _end(self, group: Group, member: Value, port: Port) -> End:
        present = Layout(group.members[member], self.pricing.codes.dims(member) or ())
        bonded = not isinstance(port, Value) and member is group.root and is_bonded(member, port[0])
        site, index = self.site_at(port) or (None, 0)
        return End(port, member, present, site, index, bonded)

    def _spread(self, seeds: list[Group]) -> None:
        """Offer the layouts on each side of every move to the other side, and on through whatever accepts them."""
        nets = [self.net(group) for group in seeds if group.root not in self._free]
        queue = deque((net, end.present) for net in nets for end in (net.source, *net.readers))
        while queue:
            net, layout = queue.popleft()
            if layout in net.proposed:
                continue
            net.proposed.add(layout)
            for end in (net.source, *net.readers):
                for candidate in self.offer(end, layout):
                    if end.site is not None and _is_wanted(end.site, candidate):
                        end.site.candidates.append(candidate)
                        present = end.site.candidates[0].layouts
                        for index, other in self.nets_of(end.site):
                            if candidate.layouts[index] != present[index]:
                                queue.append((other, candidate.layouts[index]))


def _is_wanted(site: Site, candidate: Candidate) -> bool:
    """Whether a candidate is new, and not one too many."""
    if len(site.candidates) >= _MAX_CANDIDATES or any(known.layouts == candidate.layouts for known in site.candidates):
        return False
    wanted = [layout.order for layout in candidate.layouts]
    alike = [known for known in site.candidates if [layout.order for layout in known.layouts] == wanted]
    # Another shape for the present order only saves Reshapes: worth it for the small tensors amid a turned region,
    # and not worth spreading through the layers of a whole model.
    if alike and alike[0].form is None and candidate.form is not None and candidate.form.axes.zones:
        return False
    return len(alike) < _MAX_SHAPES
