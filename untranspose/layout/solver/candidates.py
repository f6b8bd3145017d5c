"""Which layouts each site gets to choose from: the few that reach it from somewhere they would save something."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from untranspose.ir import Model
from untranspose.layout.forms.frames import Layout
from untranspose.layout.memory import orders
from untranspose.layout.solver.sites import Candidate, Net, Site, Sites
from untranspose.layout.traffic import MOVERS

_MAX_CANDIDATES = 16
_MAX_SHAPES = 3  # candidates that differ in the shapes alone
_WIDE = 8  # ports

Proposal = tuple[Net, Layout]


def spread(model: Model, sites: Sites) -> None:
    """Offer each starting layout to the sites on its net, and on through whatever accepts it, nearest first."""
    queue = deque(_across_moves(model, sites))
    if for_speed := sites.pricing.target.searches_all_operators:
        queue += _for_speed(model, sites)
    proposed: set[Proposal] = set()
    while queue:
        if (proposal := queue.popleft()) in proposed:
            continue
        proposed.add(proposal)
        net, layout = proposal
        for end in (net.source, *net.readers):
            # Only a form that is faster, or that moves nothing, has anything new to make of the present layout.
            if end.site is None or (layout == end.present and not for_speed and end.site.node.op not in MOVERS):
                continue
            if _is_served(end.site, end.index, layout):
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
    """The layout on each side of a move, for the other side."""
    groups = list(sites.views.moving)
    for node in model.graph.walk():
        if node.op in MOVERS and not sites.views.is_view(node) and sites.site_at(node.output):
            groups += [sites.views.group(node.operand()), sites.views.group(node.output)]
    for group in groups:
        if group.root not in sites.free:
            yield from _present(sites.net(group))


def _for_speed(model: Model, sites: Sites) -> Iterator[Proposal]:
    """Faster forms in the present layout, fusions that a Reshape parts, and long inner loops for slow operators."""
    for node in model.graph.walk():
        found = None if sites.views.is_view(node) or not node.outputs else sites.site_at(node.output)
        if found is None:
            continue
        site = found[0]
        for index, net in sites.nets_of(site):
            present = site.candidates[0].layouts[index]
            if len(site.forms) > 1 or any(end.parting and end.member is not net.group.root for end in net.readers):
                yield from _present(net)
            turn = site.frame and sites.pricing.longer_loop(site.frame, index)
            if turn and (order := orders.compose(present.order, turn.order)) is not None:
                yield net, Layout(order, turn.dims)


def _is_served(site: Site, index: int, layout: Layout) -> bool:
    """Whether an offer can be spared. Each takes time for every port, and a wide Concat gets one from every port."""
    is_known = len(site.ports) > _WIDE and any(known.layouts[index] == layout for known in site.candidates)
    return is_known or len(site.candidates) >= _MAX_CANDIDATES


def _is_wanted(site: Site, candidate: Candidate) -> bool:
    """Whether a candidate is new or faster, and not one too many."""
    if len(site.candidates) >= _MAX_CANDIDATES:
        return False
    wanted = [layout.order for layout in candidate.layouts]
    alike = [known for known in site.candidates if [layout.order for layout in known.layouts] == wanted]
    if all(candidate.time < known.time - 1 for known in alike):
        return True
    if any(known.layouts == candidate.layouts for known in alike):
        return False
    # Another shape for the present order only saves Reshapes: worth it for the small tensors amid a turned region,
    # and not worth spreading through the layers of a whole model.
    if alike[0].form is None and candidate.form is not None and candidate.form.axes.zones:
        return False
    return len(alike) < _MAX_SHAPES
