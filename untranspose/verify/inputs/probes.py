"""The edge cases that are tried next to inputs that a model accepts."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from untranspose.verify.inputs.edges import Dim
from untranspose.verify.inputs.landmarks import Bound, Landmark, Level
from untranspose.verify.inputs.search import Found
from untranspose.verify.inputs.values import Values, own_constants, usual_values, zeros
from untranspose.verify.inputs.workload import Shapes

_LONG = {"batch": (9, 5, 3), "samples": (180_001, 48_001, 16_001), "side": (544, 288, 160, 96, 48, 24)}
_LONG_OTHER = (1031, 509, 131, 67, 37)
_MOST_LONG, _MOST_FOR_BRANCHES = 3, 48
_LARGEST_BATCH = 16  # a larger constant is taken to bound another size, unless inference tells
_SLOW = 0.1  # seconds; a slower run gets a batch of 1, unless it tests the batch size


class Probe(NamedTuple):
    """One edge to try. It is run at the first of `shapes` that the original accepts."""

    purpose: str
    base: Found
    shapes: Iterable[Shapes]
    values: Values = Values()
    is_large: bool = False  # only such a run can be left out for the budget
    is_generous: bool = False  # `shapes` get smaller, so one that is too slow can be skipped


def small_probes(base: Found) -> Iterator[Probe]:
    """Sizes of 0 and 1, dims of one name apart, and other values."""
    edges = base.edges
    if len(edges.groups) > 1:
        yield Probe("all sizes at 1", base, [edges.changed(dict.fromkeys(edges.sizes, 1))])
    for name, dims in edges.groups.items():
        yield Probe(f"{name}=1", base, edges.resized(dims, 1))
        yield from _emptied(base, name)
        for part in edges.parts(dims):
            for size in (1, edges.sizes[part[0]] + 3):
                yield Probe(f"{part[0]} apart from {name}", base, edges.resized(part, size, held=dims))
    yield from _with_values(base, usual_values(base.space, base.feed))


def _emptied(base: Found, name: str) -> Iterator[Probe]:
    """Probes with all dims of a group at 0, and then with each part of it."""
    edges = base.edges
    group = edges.groups[name]
    for dims in (group, *edges.parts(group)):
        purpose, held = (f"{name}=0", []) if dims is group else (f"{dims[0]}=0", group)
        yield Probe(purpose, base, edges.resized(dims, 0, held))
    if base.space.counters:  # lengths and positions must be 0 too for an empty input
        yield Probe(f"{name}=0", base, edges.resized(group, 0), zeros(base.space.counters))


def long_probes(base: Found) -> Iterator[Probe]:
    edges, role = base.edges, base.space.role
    for name, dims in sorted(edges.groups.items(), key=lambda group: role(*group[1][0]) == "batch")[:_MOST_LONG]:
        sizes = [size for size in _LONG.get(role(*dims[0]), _LONG_OTHER) if size > edges.sizes[dims[0]]]
        shapes = itertools.chain(*(_resized(base, dims, size) for size in sizes))
        yield Probe(f"a long {name}", base, shapes, is_large=True, is_generous=True)


def landmark_probes(base: Found, landmarks: Sequence[Landmark]) -> Iterator[Probe]:
    """Values that meet the models' constants, and sizes at and past those that bound one, the smallest first."""
    levels = [landmark for landmark in landmarks if isinstance(landmark, Level)]
    yield from _with_values(base, own_constants(base.space, base.feed, levels))
    edges, wanted = base.edges, set[tuple[int, str]]()
    sizes = {name: edges.sizes[dim] for dim, name in edges.names.items()}
    groups = {name: edges.group_of[dim] for dim, name in edges.names.items()}
    inner = [name for dim, name in edges.names.items() if base.space.role(*dim) != "batch"]
    for bound in (landmark for landmark in landmarks if isinstance(landmark, Bound)):
        suspects = inner if inner and bound.number > _LARGEST_BATCH else sizes
        reached, passed = (bound._replace(number=bound.number + step).crossings(sizes, suspects) for step in (0, 1))
        wanted |= {(size, groups[name]) for name, size in passed.items() if size > sizes[name] or not bound.is_limit}
        if not bound.is_limit:
            wanted |= {(size - step, groups[name]) for name, size in reached.items() for step in (0, 1)}
    for size, name in sorted(wanted):
        dims = edges.groups[name]
        yield Probe(f"{name}={size}", base, _resized(base, dims, size), is_large=size > edges.sizes[dims[0]])


def branch_probes(base: Found, landmarks: Sequence[Landmark]) -> Iterator[Probe]:
    """Sizes that are equal, in the other order, or compared after a stride that inference cannot see."""
    edges, groups = base.edges, base.edges.groups.values()
    numbers = [one.number + step for one in landmarks if isinstance(one, Bound) for step in (0, 1, -1)]
    changes = itertools.chain(
        ((dims, edges.sizes[other[0]] + step) for dims, other in itertools.permutations(groups, 2) for step in (0, 1)),
        ((dims, number * stride) for stride in (2, 4, 8, 16) for number in numbers for dims in groups),
    )
    for dims, size in itertools.islice(changes, _MOST_FOR_BRANCHES):
        yield Probe("sizes for a branch of an If", base, edges.resized(dims, size), is_large=True)


def _with_values(base: Found, runs: Iterable[tuple[str, Values]]) -> Iterator[Probe]:
    shapes = list(_lean(base, base.shapes))
    return (Probe(purpose, base, shapes, values) for purpose, values in runs if values.edits)


def _resized(base: Found, dims: Sequence[Dim], size: int) -> Iterator[Shapes]:
    return (lean for shapes in base.edges.resized(dims, size) for lean in _lean(base, shapes, dims))


def _lean(base: Found, shapes: Shapes, held: Sequence[Dim] = ()) -> Iterator[Shapes]:
    """`shapes`, preceded by the same with a batch of 1 if they are slow."""
    batches = {dim for dim in base.edges.sizes if base.space.role(*dim) == "batch"}
    if batches.isdisjoint(held) and base.space.workload.seconds(shapes) > _SLOW:
        yield {name: (1, *shape[1:]) if Dim(name, 0) in batches else shape for name, shape in shapes.items()}
    yield shapes
