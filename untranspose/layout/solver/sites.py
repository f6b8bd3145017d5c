"""Sites, the places where the solver has a choice, and the nets of tensors that join them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from untranspose.ir import Model, Node, Value
from untranspose.layout.faster_forms import faster_forms
from untranspose.layout.forms import Form, Op, PinnedError
from untranspose.layout.forms.frames import Frame, Layout, signature
from untranspose.layout.fusions import feeding_quantizers, fused_patterns, is_bonded, is_signed_pair, path_from_conv
from untranspose.layout.memory import orders
from untranspose.layout.memory.orders import Order
from untranspose.layout.memory.views import MEASURES, Group, Views
from untranspose.layout.rules import TIED, check_schema, rule_for
from untranspose.layout.solver.costs import FORBIDDEN, Pricing
from untranspose.layout.ties import Port, Tie, same_order, ties, value_at
from untranspose.layout.traffic import MOVERS
from untranspose.shapes.disputes import after_disputes

# A shared constant is copied for each layout that it is wanted in. The file may grow by this much for that.
_COPIED_BYTES, _COPIED_SHARE = 24 << 10, 0.03


class Candidate(NamedTuple):
    """A way to run a site. The present one has no form: nothing is rewritten."""

    layouts: tuple[Layout, ...]  # of each port, relative to the root of its group
    form: Form | None = None
    frame: Frame | None = None
    time: float = 0  # what it adds to the operator's own


class Site:
    """Ports whose layouts are chosen together: an operator, or one tie of one."""

    def __init__(self, node: Node, tie: Tie, present: tuple[Layout, ...], pricing: Pricing) -> None:
        self.node, self.ports = node, tie.ports
        self.forms = [(form, signature(form.operands, form.axes)) for form in tie.forms]
        self._pricing = pricing
        self.candidates = [Candidate(present)]

    def frames(self, index: int, layout: Layout) -> Iterator[tuple[Form, Frame]]:
        for form, fitter in self.forms:
            if (
                not fitter.is_broadcast[index]
                and (frame := fitter.fit(index, layout, self._pricing.max_rank)) is not None
            ):
                yield form, frame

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

    def time(self, frame: Frame) -> float:
        """What a frame adds to the operator's present time."""
        pricing = self._pricing
        added = pricing.work(frame) - (0 if self.frame is None else pricing.work(self.frame))
        if added and (path := path_from_conv(self.node)) is not None:
            # In the Conv's own layout it takes no time at all, so it gains by going there and never by leaving.
            added = min(added, 0) if any(node.op == "Transpose" for node in path) else max(added, 0)
        return added if pricing.target.counts_saved_time else max(added, 0)  # time saved must not pay for a move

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
    parting: float = 0  # the cost of any node between the source and this reader, which runtimes would fuse

    @property
    def layouts(self) -> tuple[Layout, ...]:
        if self.site is None:
            return (self.present,)
        return tuple([candidate.layouts[self.index] for candidate in self.site.candidates])


@dataclass(eq=False)
class Net:
    """A group with its writer and its readers."""

    group: Group
    source: End
    readers: list[End]


def _free_constants(model: Model) -> set[Value]:
    """The constants that can be stored in any layout: those read once, and as many shared ones as the file can bear."""
    read = (value for node in model.graph.walk() for value in node.inputs if value is not None)
    sizes = {value: value.tensor.nbytes for value in read if value.tensor is not None}
    shared = sorted((value for value in sizes if len(value.uses) > 1), key=sizes.__getitem__)
    budget = _COPIED_BYTES + _COPIED_SHARE * sum(sizes.values())
    totals = accumulate(sizes[value] for value in shared)
    return sizes.keys() - {value for value, total in zip(shared, totals, strict=True) if total > budget}


class Sites:
    """The sites and nets of a model, each made when it is first asked for.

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
        self.free = _free_constants(model)
        self._disputed = after_disputes(model)
        self._exact = feeding_quantizers(model)
        target = pricing.target
        self._fused = {
            node: pattern
            for node, pattern in fused_patterns(model).items()
            if (target.keeps_attention if pattern == "attention" else target.keeps_normalizations)
        }
        for port in free_edges:
            for tie in same_order(pricing.codes, [port]):
                self._add(model.graph.sink, tie)

    def net(self, group: Group) -> Net:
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
        for form, frame in end.site.frames(end.index, Layout(order, layout.dims)):
            layouts = []
            for present, new in zip(end.site.candidates[0].layouts, frame.layouts, strict=True):
                rooted = orders.compose(present.order, new.order)
                if rooted is None or not self.pricing.codes.is_writable(new.dims):
                    break
                layouts.append(Layout(rooted, new.dims))
            else:
                yield Candidate(tuple(layouts), form, frame, end.site.time(frame))

    def _ties(self, node: Node) -> list[Tie]:
        if node in self._fused:
            raise PinnedError(f"is part of {self._fused[node]}, which runtimes fuse in this layout")
        if node in self._disputed:
            raise PinnedError("depends on a size on which onnxruntime and onnx's inference disagree")
        op = Op(node, self.pricing.codes, self.pricing.target, node in self._exact)
        if node.op in TIED:
            check_schema(node)
        forms = [*(() if node.op in TIED else rule_for(node)(op)), *faster_forms(op)]
        if not forms:
            return ties(op)
        reads: list[Port] = [(node, position) for position, operand in enumerate(forms[0].inputs) if operand]
        writes = [value for value, operand in zip(node.outputs, forms[0].outputs, strict=False) if operand]
        return [Tie([*reads, *writes], forms)]

    def _add(self, node: Node, tie: Tie) -> None:
        values = [value_at(port) for port in tie.ports]
        shapes = [self.pricing.codes.dims(value) or () for value in values]
        present = tuple(Layout(self.views.group(v).members[v], dims) for v, dims in zip(values, shapes, strict=True))
        self.all.append(site := Site(node, tie, present, self.pricing))
        for index, port in enumerate(tie.ports):
            self._at[port] = site, index

    def _end(self, group: Group, member: Value, port: Port) -> End:
        present = Layout(group.members[member], self.pricing.codes.dims(member) or ())
        site, index = self.site_at(port) or (None, 0)
        return End(port, member, present, site, index, self._parting(group, member, port))

    def _parting(self, group: Group, member: Value, port: Port) -> float:
        if isinstance(port, Value):
            return 0
        target, reader = self.pricing.target, port[0]
        if member is group.root:
            return FORBIDDEN * (
                is_bonded(member, reader) or (target.keeps_int8_pairs and is_signed_pair(member, reader))
            )
        return self.pricing.unfused(member) if target.costs.unfused and path_from_conv(reader) is not None else 0
