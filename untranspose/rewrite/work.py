"""Lets the estimated cost decide whether a rule's replacement is taken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from untranspose.choose.cost import Cost, Work, time_of, total_work, work, work_of
from untranspose.choose.growth import constant_bytes
from untranspose.ir import Node, Value
from untranspose.rewrite.builder import Builder
from untranspose.rewrite.match import require

__all__ = ["built_for", "require_less_work", "total_work", "work"]

_LEAST_GAIN = 0.1  # as a share of what is replaced; the estimate is no finer than this


def built_for(build: Builder, *results: Value) -> list[Node]:
    """The nodes of the present attempt that `results` need, in running order."""
    needed, nodes = set(results), dict[Node, None]()
    for value in reversed(build.made):
        if value in needed and value.producer is not None:
            nodes[value.producer] = None
            needed.update(filter(None, value.producer.inputs))
    return list(reversed(nodes))


def require_less_work(build: Builder, replaced: Iterable[Node], *results: Value) -> Value:
    """Return the first of `results`, or decline unless they are clearly faster than `replaced` and fit the file."""
    gone, built = set(replaced), built_for(build, *results)
    kept = {value for node in built for value in node.inputs if value}
    reads = Counter(value for node in gone for value in node.inputs if value)
    freed = {value for value, count in reads.items() if count == len(value.uses)} - kept
    before = sum((work(node, build.sizes, build.target) for node in gone), Work())
    old = Cost(before.time, constant_bytes(freed))
    new = Cost(work_of(built, build.sizes, build.target).time, constant_bytes(kept.intersection(build.made)))
    margin = _LEAST_GAIN * (old.time - time_of(build.target, nodes=before.nodes))
    is_chosen = build.choice and build.choice.site  # a choice for one site overrules the estimate
    require(is_chosen or new.beats(old, margin), "the work would not fall by a tenth")
    require(build.room.take(new.bytes - old.bytes, build.made), "the file would grow too much")
    return results[0]
