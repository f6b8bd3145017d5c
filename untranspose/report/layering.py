"""Places a small acyclic graph in layers, from the top down."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_SWEEPS = 3


class Bend(NamedTuple):
    """Where a link passes through a layer. It takes room there, so that no link runs behind a box."""

    link: int
    layer: int


class Place(NamedTuple):
    x: float  # of the centre; the drawing's left edge is at 0
    layer: int


def lay_out(
    boxes: Sequence[Hashable], links: Sequence[tuple[Hashable, Hashable]], width: int, gap: int
) -> tuple[list[Place], list[list[Place]]]:
    """The place of each box, and the route of each link from its first box to its last."""
    import networkx as nx

    graph: nx.DiGraph[Hashable] = nx.DiGraph()
    graph.add_nodes_from(boxes)
    graph.add_edges_from(links)
    layer = {box: depth for depth, row in enumerate(nx.topological_generations(graph)) for box in row}
    for box in boxes:
        if not graph.pred[box]:  # a source stands right above its first reader
            layer[box] = min((layer[reader] - 1 for reader in graph.succ[box]), default=0)

    routes = []
    graph.clear_edges()
    for number, (above, below) in enumerate(links):
        bends = [Bend(number, depth) for depth in range(layer[above] + 1, layer[below])]
        layer |= {bend: bend.layer for bend in bends}
        routes.append([above, *bends, below])
        nx.add_path(graph, routes[-1])

    rows = [[part for part in graph if layer[part] == depth] for depth in sorted(set(layer.values()))]
    half = {part: 0 if isinstance(part, Bend) else width / 2 for part in graph}
    x = dict.fromkeys(graph, 0.0)
    for neighbours, sweep in [(graph.pred, rows), (graph.succ, rows[::-1])] * _SWEEPS + [(graph.pred, rows)]:
        for row in sweep:
            wanted = {part: statistics.fmean(x[other] for other in neighbours[part] or [part]) for part in row}
            row.sort(key=wanted.__getitem__)
            steps = (half[a] + gap + half[b] for a, b in itertools.pairwise(row))
            packed = dict(zip(row, itertools.accumulate(steps, initial=0.0), strict=True))
            anchors = [part for part in row if half[part]] or row
            shift = statistics.fmean(wanted[part] - packed[part] for part in anchors)
            x |= {part: packed[part] + shift for part in row}

    left = min(x[part] - half[part] for part in graph)
    places = {part: Place(x[part] - left, layer[part]) for part in graph}
    return [places[box] for box in boxes], [[places[part] for part in route] for route in routes]
