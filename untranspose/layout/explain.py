"""Why each Transpose stays, from the solver's own constraints."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from untranspose.ir import Model, Node, Value
from untranspose.ir.sizes import Size
from untranspose.ir.walks import chain_before, reachable
from untranspose.layout.forms.frames import Layout
from untranspose.layout.memory import orders
from untranspose.layout.memory.orders import MoveKind
from untranspose.layout.memory.views import move_of, perm_of
from untranspose.layout.rules import needs_of
from untranspose.layout.solver.assignment import Assignment
from untranspose.layout.solver.sites import Candidate, Endpoint, Net, Site
from untranspose.layout.traffic import has_known_size, move_bytes
from untranspose.ops.traits import ELEMENTWISE, VIEWS
from untranspose.targets import Target

_SEARCHED_NETS = 500


@dataclass(frozen=True)
class KeptTranspose:
    node: str
    output: str
    shape: tuple[int | str, ...]  # of its input
    perm: tuple[int, ...]
    form: MoveKind
    normal_shape: tuple[int | str, ...]
    normal_perm: tuple[int, ...]
    bytes: int
    reason: str
    anchors: tuple[str, ...]  # the values whose producers force it, or that are the model's inputs or outputs
    region: int
    size_known: bool = True  # if not, `bytes` is 0


@dataclass(frozen=True)
class MixedConcat:
    node: str
    inputs: tuple[tuple[str, int], ...]  # those that are moved to the order of the output, with their bytes


@dataclass(frozen=True)
class RegionSummary:
    index: int
    operators: int  # that had more than one layout to choose from
    exact: bool


@dataclass(frozen=True)
class LayoutExplanation:
    transposes: list[KeptTranspose]
    concats: list[MixedConcat]
    regions: list[RegionSummary]


class _Obstacle(NamedTuple):
    text: str
    anchor: str


class _Reached(NamedTuple):
    end: Endpoint
    wanted: Layout
    candidate: Candidate | None  # how its site meets that, if it can


def explain_layouts(model: Model, target: Target, sizes: Mapping[str, int]) -> LayoutExplanation:
    """Explain the Transposes of an inferred model, largest first. Nothing is edited."""
    explainer = _Explainer(Assignment(model, target, sizes))
    nodes = list(model.graph.walk())
    kept = [explainer.transpose(node) for node in nodes if node.op == "Transpose"]
    concats = [MixedConcat(node.label, tuple(_moved_inputs(node, sizes))) for node in nodes if node.op == "Concat"]
    return LayoutExplanation(
        sorted(kept, key=lambda each: -each.bytes), [each for each in concats if each.inputs], explainer.regions
    )


def _moved_inputs(concat: Node, sizes: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    for value in filter(None, concat.inputs):
        nodes = filter(None, (each.producer for each in chain_before(value, VIEWS)))
        if moves := [node for node in nodes if node.op == "Transpose"]:
            yield moves[-1].operand().name, sum(move_bytes(move, sizes) for move in moves)


def _shown(shape: Sequence[Size] | None) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in shape or ())


def _named(node: Node) -> str:
    return f"{node.op} `{node.label}`"


class _Explainer:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._sites, self._codes = assignment, assignment.sites, assignment.pricing.codes
        self._improvable = {net.group for change in assignment.changes for net in change.nets}
        self._region_of: dict[Site | Net, int] = {}
        self.regions: list[RegionSummary] = []

    def transpose(self, node: Node) -> KeptTranspose:
        source, move = node.operand(), move_of(node, self._codes)
        perm = perm_of(node, len(source.shape or ()))
        dims, normal_perm = orders.as_transpose(move) if move is not None else ((), perm)
        obstacles = list(dict.fromkeys(self._obstacles(node, move)))
        return KeptTranspose(
            node=node.label,
            output=node.output.name,
            shape=_shown(source.shape),
            perm=perm,
            form="general" if move is None else orders.kind(move),
            normal_shape=_shown(source.shape if move is None else self._codes.shape(dims)),
            normal_perm=normal_perm,
            bytes=move_bytes(node, self._codes.sizes),
            size_known=has_known_size(node.output, self._codes.sizes),
            reason="; ".join(obstacle.text for obstacle in obstacles),
            anchors=tuple(dict.fromkeys(obstacle.anchor for obstacle in obstacles)),
            region=self._region(self._sites.net(self._sites.views.group(source))),
        )

    def _obstacles(self, node: Node, move: orders.Order | None) -> Iterator[_Obstacle]:
        source, group = node.operand(), self._sites.views.group(node.output)
        if move is None:
            yield _Obstacle(f"the shape of `{source.name}` is not known before run time", source.name)
        elif source.tensor is not None:
            yield _Obstacle(
                f"the weights `{source.name}` are read in two orders; a copy would grow the file", source.name
            )
        elif orders.is_identity(move) or group in self._improvable:
            yield _Obstacle(
                "nothing holds it: the passes that would remove it did not run, or a choice needs it", source.name
            )
        elif group.root is node.output:
            text = f"the Reshape to `{source.name}` cuts across the axes that an earlier Transpose moved"
            yield _Obstacle(text, source.name)
        else:
            yield from self._both_sides(node, self._sites.net(group))

    def _both_sides(self, node: Node, net: Net) -> Iterator[_Obstacle]:
        readers = [end for end in net.readers if _comes_after(end.member, node)]
        if not readers:
            yield _Obstacle(f"`{node.output.name}` is only measured", node.output.name)
            return
        ahead = [self._blocker(net, end, net.source.present) for end in readers]
        reader, obstacle = next(((e, o) for e, o in zip(readers, ahead, strict=True) if o), (readers[0], None))
        behind = self._blocker(net, net.source, reader.present)
        yield from filter(None, (obstacle, behind))
        move = orders.between(net.source.present.order, reader.present.order)
        if move is not None and len(move) > (limit := self._assignment.pricing.transpose_rank):
            text = f"as one Transpose the move would have rank {len(move)}, above {limit}"
            yield _Obstacle(text, net.group.root.name)
        elif move is not None and sum(_comes_after(reader.member, each) for each in net.group.moves) > 1:
            yield _Obstacle("as one Transpose the move would be slower than in these steps", net.group.root.name)
        elif obstacle is None:
            yield self._too_costly(net, reader, net.source.present)
        elif behind is None:
            yield self._too_costly(net, net.source, reader.present)

    def _reach(self, net: Net, start: Endpoint, layout: Layout) -> Iterator[_Reached]:
        """Propagate a layout away from `net` through the sites that accept it, breadth first."""
        queue, seen = deque([(start, layout)]), {net}
        while queue and len(seen) < _SEARCHED_NETS:
            end, wanted = queue.popleft()
            if end.site is not None and all(fitter.is_broadcast[end.index] for _, fitter in end.site.forms):
                continue  # it follows the operator's other operands
            offer = min(self._sites.offer(end, wanted), key=lambda candidate: candidate.time, default=None)
            yield _Reached(end, wanted, offer)
            if end.site is None or offer is None:
                continue
            for index, other in self._sites.nets_of(end.site):
                new = offer.layouts[index]
                if other not in seen and new.order != end.site.candidates[0].layouts[index].order:
                    seen.add(other)
                    ends = (each for each in (other.source, *other.readers) if each.site is not end.site)
                    queue += [(each, new) for each in ends if each.present.order != new.order]

    def _blocker(self, net: Net, start: Endpoint, layout: Layout) -> _Obstacle | None:
        """The nearest operator, input or output that cannot have this layout."""
        refusals = (step for step in self._reach(net, start, layout) if step.candidate is None)
        if (refusal := next(refusals, None)) is None:
            return None
        end, wanted, _ = refusal
        node, name = self._sites.node_at(end.port), end.member.name
        if node is not None:
            return _Obstacle(f"{_named(node)} {self._why_not(node, end, wanted)}", node.output.name)
        if isinstance(end.port, Value) and end.member in end.member.graph.initializers:
            why = "may be overridden by the caller" if end.member.tensor is None else "are shared"
            return _Obstacle(f"the weights `{name}` {why}", name)
        order = orders.between(end.present.order, wanted.order)
        side = "input" if isinstance(end.port, Value) else "output"
        return _Obstacle(f"{side} `{name}` {self._edge_order(end, order, wanted)}", name)

    def _why_not(self, node: Node, end: Endpoint, wanted: Layout) -> str:
        order = orders.between(end.present.order, wanted.order)
        if node in self._sites.pinned or end.site is None:
            return self._sites.pinned.get(node) or needs_of(node)
        if order is None:
            return "reads a Reshape that cuts across the axes to be moved"
        rank = self._assignment.pricing.max_rank
        frames = (fitter.fit(end.index, Layout(order, wanted.dims), 2 * rank) for _, fitter in end.site.forms)
        if any(frame and max(len(layout.dims) for layout in frame.layouts) > rank for frame in frames):
            return f"would need a tensor of a rank above {rank}"
        return "has axes that the other order would cut across" if node.op in ELEMENTWISE else needs_of(node)

    def _edge_order(self, end: Endpoint, order: orders.Order | None, wanted: Layout) -> str:
        rank = len(end.present.dims)
        perm = None if order is None else orders.perm_on(end.present.dims, order, wanted.dims)
        if rank > 3 and perm == (0, rank - 1, *range(1, rank - 1)):
            return "is channels last"
        if rank > 3 and perm == (0, *range(2, rank), 1):
            return "is channels first"
        return f"is declared as [{', '.join(map(str, _shown(end.member.shape)))}]"

    def _too_costly(self, net: Net, start: Endpoint, layout: Layout) -> _Obstacle:
        """Nothing forbids the other order on this side, so name what it would cost."""
        steps = [(offer.time, end.site.node) for end, _, offer in self._reach(net, start, layout) if offer and end.site]
        assert start.site is not None, "an end without a site refuses every layout"
        time, node = max(steps, key=lambda step: step[0], default=(0, start.site.node))
        slower, no_fewer = "{} would run slower in the other order", "carrying it past {} would move no fewer bytes"
        return _Obstacle((slower if time > 0 else no_fewer).format(_named(node)), node.output.name)

    def _neighbours(self, item: Site | Net) -> list[Site | Net | None]:
        if isinstance(item, Site):
            return [net for _, net in self._sites.nets_of(item)]
        return [end.site for end in (item.source, *item.readers) if end.site in self._assignment.objective.variables]

    def _region(self, net: Site | Net) -> int:
        """A region is a connected set of nets and of sites that have a choice. Regions are solved independently."""
        if net not in self._region_of:
            items = set(reachable([net], self._neighbours))
            self._region_of |= dict.fromkeys(items, index := len(self.regions))
            operators = sum(isinstance(item, Site) for item in items)
            self.regions.append(RegionSummary(index, operators, items.isdisjoint(self._assignment.limited)))
        return self._region_of[net]


def _comes_after(member: Value, transpose: Node) -> bool:
    return transpose.output in chain_before(member, VIEWS)
