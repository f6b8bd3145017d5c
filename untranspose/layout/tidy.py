"""Finding the chains of Reshapes and Transposes in a model, and replacing one with a better one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from untranspose.ir import Model, Node, Value, remove_unused, replace
from untranspose.layout import orders
from untranspose.layout.chains import COMPUTED_RESHAPE, Link, chain
from untranspose.layout.costs import Pricing
from untranspose.layout.orders import Dims, Order
from untranspose.layout.views import move_of

_LONGEST = 64  # a longer run is shortened piece by piece, which keeps the work linear


class Run(NamedTuple):
    """Views in a row, each the only reader of the one before, that together make a single move."""

    nodes: tuple[Node, ...]
    move: Order
    source: Dims
    result: Dims

    @property
    def transposes(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "Transpose"]


def runs(model: Model, pricing: Pricing, *, merging: bool) -> Iterator[Run]:
    """The longest runs, in the order of computation. Without `merging`, each holds one Transpose at most."""
    taken: set[Node] = set()
    for node in model.graph.walk():
        if node not in taken and (move := move_of(node, pricing.codes)) is not None:
            run = Run((node,), move, pricing.codes.dims(node.operand()) or (), pricing.codes.dims(node.output) or ())
            while (longer := _extended(run, pricing, merging)) is not None:
                run = longer
            taken.update(run.nodes)
            yield run
        elif node not in taken:
            for value in node.outputs:
                pricing.writer.offer(value)


def _extended(run: Run, pricing: Pricing, merging: bool) -> Run | None:
    end = run.nodes[-1].output
    (reader, position), *others = end.uses or [(None, 0)]
    if reader is None or position or others or reader.graph is not end.graph or len(run.nodes) >= _LONGEST:
        return None
    step = move_of(reader, pricing.codes)
    if step is None or (move := orders.compose(run.move, step)) is None:
        return None
    if reader.op == "Transpose" and run.transposes:
        apart = sum(pricing.price(each, end.dtype).cost for each in (run.move, step))
        together = pricing.price(move, end.dtype)
        if not merging or len(together.moves) > 1 or together.cost > apart:
            return None
    return Run((*run.nodes, reader), move, run.source, pricing.codes.dims(reader.output) or ())


def through(run: Run, dims: Dims, perm: Dims) -> tuple[Link, ...]:
    """The chain that makes the move of `run` with this Transpose."""
    moved = tuple(dims[axis] for axis in perm)
    return (*[Link(dims)] * (dims != run.source), Link(moved, perm), *[Link(run.result)] * (moved != run.result))


def shortest(run: Run, pricing: Pricing) -> tuple[Link, ...]:
    return chain(run.source, () if orders.is_identity(run.move) else (run.move,), run.result, pricing.transpose_rank)


def improve(run: Run, options: Sequence[Sequence[Link]], pricing: Pricing, *, rank_first: bool) -> None:
    """Replace `run` with the best of `options` if that is better: fewest Transposes, then nodes, then lowest rank."""

    def score(count: int, nodes: int, rank: int) -> tuple[int, ...]:
        return (count, rank, nodes) if rank_first else (count, nodes, rank)

    def score_of(links: Sequence[Link]) -> tuple[int, ...]:
        ranks = [len(link.dims) for link in links if link.perm is not None]
        return score(len(ranks), pricing.chains.nodes(run.source, links), max(ranks, default=0))

    ranks = [len(node.output.shape or ()) for node in run.transposes]
    nodes = sum(COMPUTED_RESHAPE if _has_computed_target(node) else node.op != "Identity" for node in run.nodes)
    best = min((links for links in options if can_write(run, links, pricing)), key=score_of, default=None)
    if best is not None and score_of(best) < score(len(ranks), nodes, max(ranks, default=0)):
        substitute(run, best, pricing)


def _has_computed_target(node: Node) -> bool:
    return node.op == "Reshape" and node.operand(1).tensor is None


def can_write(run: Run, links: Sequence[Link], pricing: Pricing) -> bool:
    reshapes = [link.dims for link in links if link.perm is None]
    has_kernels = not reshapes or pricing.has_kernels(run.nodes[0].output.dtype)
    return has_kernels and all(pricing.codes.is_writable(dims) and len(dims) <= pricing.max_rank for dims in reshapes)


def substitute(run: Run, links: Sequence[Link], pricing: Pricing) -> None:
    first, last = run.nodes[0], run.nodes[-1]
    result = pricing.chains.write(first.graph, first.operand(), run.source, links)
    take_over(last.output, result, is_new=bool(links))


def take_over(old: Value, new: Value, *, is_new: bool) -> None:
    """Replace a value, and pass its name on to a new one, so that dumps show only what changed."""
    name, producer = old.name, old.producer
    replace(old, new)
    remove_unused(producer)
    if is_new and producer is not None and new.producer is not None:
        new.name = name
        new.producer.name = producer.name
