"""Finding the chains of Reshapes and Transposes in a model, and replacing one with a better one."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from untranspose import quirks
from untranspose.ir import Model, Node, substitute
from untranspose.layout.memory import orders
from untranspose.layout.memory.chains import COMPUTED_RESHAPE, Link, chain, route
from untranspose.layout.memory.orders import Dims, Order, Perm
from untranspose.layout.memory.views import move_of, perm_of
from untranspose.layout.solver.costs import PER_RESHAPE, SAFE_RANK, Pricing

_LONGEST = 64  # a longer run is shortened piece by piece, which keeps the work linear

Options = Sequence[Sequence[Link]]  # chains that could each take the place of a run


class Run(NamedTuple):
    """Consecutive Reshapes and Transposes that make a single move. Each is the only reader of the one before."""

    nodes: tuple[Node, ...]
    move: Order
    source: Dims
    result: Dims

    @property
    def transposes(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "Transpose"]


def runs(
    model: Model, pricing: Pricing, *, merging: bool, at_any_price: bool = False, kept: Collection[Node] = ()
) -> Iterator[Run]:
    """The longest runs, in the order of computation. Without `merging`, each holds one Transpose at most.

    Two Transposes are merged only if one is no slower, unless `at_any_price` is set.
    """
    taken: set[Node] = set()
    for node in model.graph.walk():
        if node not in taken and node not in kept and (move := move_of(node, pricing.codes)) is not None:
            run = Run((node,), move, pricing.codes.dims(node.operand()) or (), pricing.codes.dims(node.output) or ())
            while (longer := _extended(run, pricing, merging, at_any_price)) and longer.nodes[-1] not in kept:
                run = longer
            taken.update(run.nodes)
            yield run
        elif node not in taken:
            for value in node.outputs:
                pricing.writer.offer(value)


def _extended(run: Run, pricing: Pricing, merging: bool, at_any_price: bool) -> Run | None:
    end = run.nodes[-1].output
    reader = end.only_reader
    if reader is None or reader.input(0) is not end or len(run.nodes) >= _LONGEST:
        return None
    step = move_of(reader, pricing.codes)
    if step is None or (move := orders.compose(run.move, step)) is None:
        return None
    if reader.op == "Transpose" and run.transposes and not at_any_price:
        apart = sum(pricing.price(each, end.dtype).cost for each in (run.move, step))
        together = pricing.price(move, end.dtype)
        if not merging or len(together.moves) > 1 or together.cost > apart:
            return None
    return Run((*run.nodes, reader), move, run.source, pricing.codes.dims(reader.output) or ())


def through(run: Run, dims: Dims, perm: Perm) -> tuple[Link, ...]:
    """The chain that makes the move of `run` with this Transpose."""
    moved = tuple(dims[axis] for axis in perm)
    return (*[Link(dims)] * (dims != run.source), Link(moved, perm), *[Link(run.result)] * (moved != run.result))


def without_units(run: Run, pricing: Pricing) -> Options:
    """The run's only Transpose without its axes of size 1."""
    if orders.is_identity(run.move):
        return shortest(run, pricing)
    (transpose,) = run.transposes
    dims = pricing.codes.dims(transpose.operand()) or ()
    kept = [axis for axis, size in enumerate(dims) if size != 1]
    perm = tuple(kept.index(axis) for axis in perm_of(transpose, len(dims)) if axis in kept)
    return [through(run, tuple(dims[axis] for axis in kept), perm)]


def shortest(run: Run, pricing: Pricing) -> Options:
    """The chains with the fewest nodes and the lowest rank, and one that splits a Transpose above the rank limit."""
    if orders.is_identity(run.move):
        return [chain(run.source, (), run.result, 0)]
    dims, perm = orders.as_transpose(run.move)
    moves = route(run.move, pricing.target.rank_of("Transpose") or len(dims)) or (run.move,)
    units = max(_harmless_rank(run, pricing) - len(dims), 0)
    return [
        chain(run.source, moves, run.result, pricing.transpose_rank),
        chain(run.source, (run.move,), run.result, pricing.max_rank),
        through(run, dims, perm),
        through(run, (1,) * units + dims, (*range(units), *(units + axis for axis in perm))),  # see `_trips_runtime`
    ]


def improve(run: Run, options: Options, pricing: Pricing, *, rank_first: bool = False) -> None:
    """Replace `run` with the best of `options` if that is better.

    The criteria, in order: safe in onnxruntime, within the target's rank, least time, lowest rank.
    With `rank_first`, a lower rank is worth more Reshapes.
    """
    move_time = pricing.as_swap(run.move, run.nodes[0].output.dtype)

    def score(perms: Sequence[Perm | None], nodes: int) -> tuple[float, ...]:
        ranks = [len(perm) for perm in perms if perm is not None]
        rank, is_fatal = max(ranks, default=0), _trips_runtime(run, perms, pricing)
        is_too_high = rank > (pricing.target.rank_of("Transpose") or SAFE_RANK)
        return is_fatal, is_too_high, len(ranks) * move_time + (not rank_first) * nodes * PER_RESHAPE, rank, nodes

    def score_of(links: Sequence[Link]) -> tuple[float, ...]:
        return score([link.perm for link in links], pricing.chains.nodes(run.source, links))

    nodes = sum(COMPUTED_RESHAPE if _has_computed_target(node) else node.op != "Identity" for node in run.nodes)
    best = min((links for links in options if _can_write(run, links, pricing)), key=score_of, default=None)
    if best is not None and score_of(best) < score(_perms(run), nodes):
        first = run.nodes[0]
        result = pricing.chains.write(first.graph, first.operand(), run.source, best)
        substitute(run.nodes[-1].output, result, is_new=bool(best))


def avoid_quirks(model: Model, pricing: Pricing) -> None:
    """Put a Reshape behind each Transpose that onnxruntime's optimizer would crash on or move wrongly."""
    for run in runs(model, pricing, merging=False):
        if run.transposes and _trips_runtime(run, _perms(run), pricing):
            improve(run, shortest(run, pricing), pricing)


def _trips_runtime(run: Run, perms: Sequence[Perm | None], pricing: Pricing) -> bool:
    """Whether `perms` in place of `run` meet the quirk matmul-cast-transpose or resize-axes-overlooked.

    A Reshape after the Transpose avoids them, unless it raises the rank: onnxruntime merges that into the Transpose.
    """
    if not any(perms):
        return False
    end, last = run.nodes[-1].output, perms[-1]
    if last is not None:
        return quirks.crashes_matmul(end, last) or quirks.misleads_resize(end, last)
    if any(len(perm) >= _harmless_rank(run, pricing) for perm in filter(None, perms)):
        return False
    move = orders.as_transpose(run.move)[1]
    if move in ((1, 0), (1, 0, 2)) and quirks.crashes_matmul(end):
        return True
    return move in ((1, 0), (0, 2, 1)) and quirks.misleads_resize(end)


def _harmless_rank(run: Run, pricing: Pricing) -> int:
    """The rank from which a Transpose avoids those quirks.

    It may be 4 even if the target's limit is 3: no lower rank avoids them, and the model must run.
    """
    return min(len(run.result) + 1, SAFE_RANK, max(pricing.transpose_rank, 4))


def _perms(run: Run) -> list[Perm | None]:
    nodes = [node for node in run.nodes if node.op != "Identity"]
    return [perm_of(node, len(node.output.shape or ())) if node.op == "Transpose" else None for node in nodes]


def _has_computed_target(node: Node) -> bool:
    return node.op == "Reshape" and node.operand(1).tensor is None


def _can_write(run: Run, links: Sequence[Link], pricing: Pricing) -> bool:
    def is_writable(old: Dims, new: Dims) -> bool:
        needs_no_sizes = [size for size in old if size != 1] == [size for size in new if size != 1]  # as for Squeeze
        return len(new) <= pricing.max_rank and (needs_no_sizes or pricing.codes.is_writable(new))

    sources = (run.source, *(link.dims for link in links))
    reshapes = [(old, link.dims) for old, link in zip(sources, links, strict=False) if link.perm is None]
    has_kernels = not reshapes or pricing.has_kernels(run.nodes[0].output.dtype)
    return has_kernels and all(is_writable(*each) for each in reshapes)
