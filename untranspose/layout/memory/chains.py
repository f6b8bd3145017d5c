"""The shortest chain of Reshapes and Transposes that makes a move."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, pairwise
from typing import NamedTuple

from untranspose.ir import Graph, Value
from untranspose.layout.memory import orders
from untranspose.layout.memory.codes import SizeCodes
from untranspose.layout.memory.orders import Dims, Order, Perm, memoized
from untranspose.rewrite.arguments import arguments
from untranspose.shapes import SizeWriter

COMPUTED_RESHAPE = 4  # what a Reshape counts as, in nodes, when its target takes arithmetic

_SEARCHED_RANK = 10  # above this, trying every swap costs too much


class Link(NamedTuple):
    """One node of a chain: a Transpose by `perm`, or without one a Reshape. `dims` is the shape of its output."""

    dims: Dims
    perm: Perm | None = None


def is_swap(move: Order) -> bool:
    """Whether a move only exchanges two neighbouring blocks of axes, which runtimes do far faster than any other."""
    return orders.as_transpose(move)[1] in ((1, 0), (0, 2, 1), (1, 0, 2), (0, 2, 1, 3))


def _swaps(move: Order) -> Iterator[Order]:
    """The swaps that could start `move`. Each makes two digits adjacent that are adjacent in the result."""
    dims, perm = orders.as_transpose(move)
    axes = tuple(range(len(dims)))
    cuts = list(combinations(range(len(dims) + 1), 3)) if len(dims) <= _SEARCHED_RANK else []
    for first, second in pairwise(perm):
        cuts.append((first + 1, second, len(dims)) if first < second else (0, second + 1, first + 1))
    neighbours = set(pairwise(perm))
    for start, middle, end in cuts:
        if neighbours & {(start - 1, middle), (end - 1, start), (middle - 1, end)}:
            yield orders.transposed(dims, axes[:start] + axes[middle:end] + axes[start:middle] + axes[end:])


@memoized
def route(move: Order, max_rank: int, swaps_only: bool = False) -> tuple[Order, ...] | None:
    """`move` as a few moves of at most `max_rank` each, or None if there are none. Greedy, so not always the fewest."""
    if len(move) <= max_rank and (is_swap(move) or not swaps_only):
        return (move,)
    options = [(swap, orders.between(swap, move)) for swap in _swaps(move) if len(swap) <= max_rank]
    closer = [(swap, rest) for swap, rest in options if rest is not None and len(rest) < len(move)]
    if not closer:
        return None
    swap, rest = min(closer, key=lambda option: (not is_swap(option[1]), len(option[1]), len(option[0])))
    after = route(rest, max_rank, swaps_only)
    return None if after is None else (swap, *after)


def _perm_on(dims: Dims, move: Order, wanted: Dims) -> Perm | None:
    """Like `orders.perm_on`, but keeps axes of size 1 beside their neighbours, so that runtimes still see a swap."""
    perm = orders.perm_on(dims, move, wanted)
    if perm is None or not is_swap(move) or is_swap(orders.transposed((2,) * len(dims), perm)):
        return perm
    real = [axis for axis in perm if dims[axis] != 1]
    leaders = [max((other for other in real if other <= axis), default=min(real)) for axis in range(len(dims))]
    return tuple(sorted(range(len(dims)), key=lambda axis: real.index(leaders[axis])))


@memoized
def chain(source: Dims, moves: tuple[Order, ...], result: Dims, max_rank: int) -> tuple[Link, ...]:
    """The fewest nodes that make `moves` between two shapes. A Transpose keeps one of those shapes where it can."""
    links: list[Link] = []
    dims = source
    for index, move in enumerate(moves):
        # Consecutive Transposes are separated by a Reshape, or a runtime would merge them again.
        perm = _perm_on(dims, move, result) if len(dims) <= max_rank and not index else None
        if perm is None:
            dims, perm = orders.as_transpose(move)
            is_alone = len(moves) == 1 and len(result) <= max_rank
            if is_alone and (back := _perm_on(result, orders.inverse(move), source)) is not None:
                dims, perm = tuple(result[axis] for axis in back), orders.invert_perm(back)
            links += [Link(dims)] * (dims != (links[-1].dims if links else source))
        dims = tuple(dims[axis] for axis in perm)
        links.append(Link(dims, perm))
    return (*links, Link(result)) if dims != result else tuple(links)


def _unit_axes(dims: Dims) -> list[int]:
    return [axis for axis, size in enumerate(dims) if size == 1]


@dataclass
class ChainWriter:
    """Turns links into nodes."""

    codes: SizeCodes
    sizes: SizeWriter

    def nodes(self, source: Dims, links: Sequence[Link]) -> int:
        """About how many nodes a chain takes, with its shape arithmetic."""
        total = 0
        for dims, link in zip((source, *(link.dims for link in links)), links, strict=False):
            if link.perm is not None or self._is_literal(dims, link.dims):
                total += 1
            elif _squeezed(dims) == _squeezed(link.dims):
                total += (1 in dims) + (1 in link.dims)
            else:
                total += COMPUTED_RESHAPE
        return total

    def write(self, graph: Graph, value: Value, source: Dims, links: Sequence[Link]) -> Value:
        """Add the nodes of a chain after `value`, and return its end."""
        stem, dims = value.name, source
        for link in links:
            if link.perm is not None:
                value = self._like(
                    value, graph.add("Transpose", value, name=f"{stem}_moved", perm=link.perm), link.dims
                )
            elif _squeezed(dims) == _squeezed(link.dims) and not self._is_literal(dims, link.dims):
                value = self._with_axes(graph, "Squeeze", value, _unit_axes(dims), _squeezed(dims))
                value = self._with_axes(graph, "Unsqueeze", value, _unit_axes(link.dims), link.dims)
            else:
                value = self.sizes.reshape(graph, value, self.codes.shape(link.dims), name=f"{stem}_reshaped")
            dims = link.dims
        return value

    def _is_literal(self, source: Dims, result: Dims) -> bool:
        return self.sizes.is_literal(self.codes.shape(source), self.codes.shape(result))

    def _with_axes(self, graph: Graph, op: str, value: Value, axes: list[int], dims: Dims) -> Value:
        if not axes:
            return value
        constant = partial(graph.constant, name="axes")
        inputs, attributes = arguments(op, graph.model.opset, [value], {"axes": axes}, value.dtype, constant)
        return self._like(value, graph.add(op, *inputs, name=f"{value.name}_{op.lower()}d", **attributes), dims)

    def _like(self, source: Value, result: Value, dims: Dims) -> Value:
        result.dtype, result.shape = source.dtype, self.codes.shape(dims)
        return result


def _squeezed(dims: Dims) -> Dims:
    return tuple(size for size in dims if size != 1)
