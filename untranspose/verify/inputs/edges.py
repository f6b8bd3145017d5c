"""Variants of shapes that a model accepts: a size at 0, at 1 or long, and different sizes for dims of one name."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from untranspose.verify.inputs.workload import Shapes
from untranspose.verify.interface import Port

_FEW = 4  # if more inputs are declared alike, as a decoder's caches are, only the first is varied alone
_MOST_VARIANTS = 8


class Dim(NamedTuple):
    input: str
    axis: int

    def __str__(self) -> str:
        return f"{self.input}[{self.axis}]"


class Edges:
    """The free dims of some shapes. A *group* shares a name, or is the same axis of many inputs declared alike."""

    def __init__(self, ports: Mapping[str, Port], shapes: Shapes) -> None:
        self.shapes = shapes
        self.names: dict[Dim, str] = {}
        self._places: dict[Dim, Hashable] = {}
        for name, shape in shapes.items():
            port = ports[name]
            declared = port.dims if port.dims is not None and len(port.dims) == len(shape) else ("",) * len(shape)
            pattern = tuple(size if isinstance(size, int) else None for size in declared)
            for axis, size in enumerate(declared):
                if isinstance(size, str):
                    dim = Dim(name, axis)
                    self.names[dim], self._places[dim] = size or str(dim), (port.dtype, pattern, axis)
        self.sizes = {dim: shapes[dim.input][dim.axis] for dim in self.names}
        self.groups: dict[str, list[Dim]] = {}
        for alike in self._by_place(list(self.names)):
            is_crowd = len({self.names[dim] for dim in alike}) > _FEW
            for dim in alike:
                self.groups.setdefault(self.names[alike[0] if is_crowd else dim], []).append(dim)
        self.group_of = {dim: name for name, dims in self.groups.items() for dim in dims}

    def parts(self, group: Sequence[Dim]) -> list[tuple[Dim, ...]]:
        """The dims of a group that may have a size of their own: those of alike inputs together, and single ones."""
        places = self._by_place(group)
        singles = ((dim,) for alike in places for dim in (alike[:1] if len(alike) > _FEW else alike))
        return [part for part in dict.fromkeys([*map(tuple, places), *singles]) if len(part) < len(group)]

    def resized(self, dims: Sequence[Dim], size: int, held: Collection[Dim] = ()) -> Iterator[Shapes]:
        """Shapes with `dims` at `size`, with and without the sizes that may depend on it, the likeliest first.

        Those are sums (a mask over past and new tokens), equal sizes and multiples. `held` dims do not follow.
        """
        old, change, held = self.sizes[dims[0]], dict.fromkeys(dims, size), set(held)
        others = {dim: was for dim, was in self.sizes.items() if dim not in change and dim not in held}
        # Sizes of 1 are mostly equal by chance, as the batch and the new tokens of a decoder's step are.
        equal = {dim: size for dim, was in others.items() if was == old and (old != 1 or dim.axis == dims[0].axis)}
        terms = set(self.sizes.values())
        larger = sorted({was for was in others.values() if was > old}, key=lambda was: was - old not in terms)
        sums = sum(was - old in terms for was in larger)
        shifted = [{dim: was - old + size for dim, was in others.items() if was == each} for each in larger[:_FEW]]
        multiples = {dim: was // old * size for dim, was in others.items() if old and was % old == 0}
        variants = [*(equal | shift for shift in shifted[:sums]), {}, equal]
        if not held:
            variants += [*(equal | shift for shift in shifted), multiples, *shifted]
        distinct = dict.fromkeys(tuple(variant.items()) for variant in variants)
        for variant in itertools.islice(distinct, _MOST_VARIANTS):
            yield self.changed(change | dict(variant))

    def changed(self, sizes: Mapping[Dim, int]) -> Shapes:
        return {
            name: tuple(sizes.get(Dim(name, axis), size) for axis, size in enumerate(shape))
            for name, shape in self.shapes.items()
        }

    def _by_place(self, dims: Sequence[Dim]) -> list[list[Dim]]:
        places: dict[Hashable, list[Dim]] = {}
        for dim in dims:
            places.setdefault(self._places[dim], []).append(dim)
        return list(places.values())
