"""Collecting each site's candidates, by propagating layouts outward from the Transposes that they could remove."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from untranspose.ir import Model
from untranspose.layout.forms.frames import Layout
from untranspose.layout.memory import orders
from untranspose.layout.solver.sites import Candidate, Net, Site, Sites
from untranspose.ops.traits import ELEMENTWISE, MOVERS

_MAX_CANDIDATES = 16
_MAX_SHAPES = 3  # candidates that differ in the shapes alone
_SAME_TIME = 4  # times that are closer than this count as equal
_WIDE = 8  # ports

Proposal = tuple[Net, Layout]


def collect_candidates(model: Model, sites: Sites) -> None:
    """Offer each starting layout to the sites on its net, then to their neighbours, breadth first."""
    queue = deque(_for_chosen_forms(model, sites) if sites.has_chosen_forms else ())
    queue += _across_moves(model, sites)
    if sites.pricing.target.searches_all_operators:
        queue += _for_speed(model, sites)
    proposed: set[Proposal] = set()
    while queue:
        if (proposal := queue.popleft()) in proposed:
            continue
        proposed.add(proposal)
        net, layout = proposal
        for end in (net.source, *net.readers):
            # The present layout can only give a new candidate through a faster form, or one that drops a move.
            if end.site is None or (
                layout == end.present and not end.site.is_searched and end.site.node.op not in MOVERS
            ):
                continue
            if _can_skip(end.site, end.index, layout):
                continue
            for candidate in sites.offer(end, layout):
                if _is_wanted(end.site, candidate):
                    end.site.candidates.append(candidate)
                    old, new = end.site.candidates[0].layouts, candidate.layouts
                    queue += [
                        (other, new[index]) for index, other in sites.nets_of(end.site) if new[index] != old[index]
                    ]


def _present(net: Net) -> Iterator[Proposal]:
    return ((net, end.present) for end in (net.source, *net.readers))


def _across_moves(model: Model, sites: Sites) -> Iterator[Proposal]:
    """The layouts on both sides of each move."""
    groups = list(sites.views.moving)
    for node in model.graph.walk():
        if node.op in MOVERS and not sites.views.is_view(node) and sites.site_at(node.output):
            groups += [sites.views.group(node.operand()), sites.views.group(node.output)]
    for group in groups:
        if group.root not in sites.free:
            yield from _present(sites.net(group))


def _operators(model: Model, sites: Sites) -> Iterator[Site]:
    nodes = (node for node in model.graph.walk() if node.outputs and not sites.views.is_view(node))
    return (found[0] for node in nodes if (found := sites.site_at(node.output)))


def _for_chosen_forms(model: Model, sites: Sites) -> Iterator[Proposal]:
    """A form that is on everywhere starts from the layouts around it. One for a region or a site may need a new one."""
    for site in (site for site in _operators(model, sites) if site.chosen):
        for index, net in sites.nets_of(site):
            yield from _present(net)
            present = site.candidates[0].layouts[index]
            if any(choice.is_local for choice in site.chosen.values()):
                yield from ((net, turned) for turned in _usual_turns(present))


def _usual_turns(layout: Layout) -> Iterator[Layout]:
    """`layout` with its channels last, with its channels first, and with its matrices transposed."""
    if len(layout.dims) < 2:
        return
    first, *rest = range(len(layout.dims))
    *outer, rows, columns = first, *rest
    for perm in ((first, *rest[1:], rest[0]), (first, columns, *rest[:-1]), (*outer, columns, rows)):
        if (order := orders.compose(layout.order, orders.transposed(layout.dims, perm))) is not None:
            yield Layout(order, tuple(layout.dims[axis] for axis in perm))


def _for_speed(model: Model, sites: Sites) -> Iterator[Proposal]:
    """Starting layouts for faster forms, for fusions that a Reshape blocks, and for slow inner loops."""
    moving = set(sites.views.moving)
    for site in _operators(model, sites):
        node = site.node
        has_alternative = len(site.forms) > 1 or site.forms[0][0].name
        # onnxruntime cancels the Transposes around an elementwise operator, so new ones would gain nothing.
        may_turn = node.op not in ELEMENTWISE or any(net.group in moving for _, net in sites.nets_of(site))
        for index, net in sites.nets_of(site):
            present = site.candidates[0].layouts[index]
            if has_alternative or any(end.fusion_cost and end.member is not net.group.root for end in net.readers):
                yield from _present(net)
            turn = sites.pricing.longer_loop(site.frame, node.op, index) if may_turn and site.frame else None
            if turn and (order := orders.compose(present.order, turn.order)) is not None:
                yield net, Layout(order, turn.dims)


def _can_skip(site: Site, index: int, layout: Layout) -> bool:
    """Whether an offer can add nothing. Without this check, a Concat of n inputs would take n² steps."""
    is_known = len(site.ports) > _WIDE and any(known.layouts[index] == layout for known in site.candidates)
    return is_known or len(site.candidates) >= _MAX_CANDIDATES


def _is_wanted(site: Site, candidate: Candidate) -> bool:
    """Whether a candidate is new or faster, and within the limit on their number."""
    if len(site.candidates) >= _MAX_CANDIDATES:
        return False
    wanted = [layout.order for layout in candidate.layouts]
    alike = [known for known in site.candidates if [layout.order for layout in known.layouts] == wanted]
    if all(candidate.time < known.time - _SAME_TIME for known in alike):
        return True
    if any(known.layouts == candidate.layouts for known in alike):
        return False
    # Another shape in the present order only saves Reshapes. Allow it for operators without zones, such as
    # elementwise ones, but do not let it pass through Convs and MatMuls into the whole model.
    if alike[0].form is None and candidate.form is not None and candidate.form.axes.zones:
        return False
    return len(alike) < _MAX_SHAPES
