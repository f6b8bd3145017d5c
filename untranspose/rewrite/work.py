"""The estimate of work, for rules."""

from __future__ import annotations

from collections.abc import Iterable

from untranspose.choose.cost import Work, time_of, total_work, work, work_of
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


def require_less_work(build: Builder, replaced: Iterable[Node], *results: Value) -> None:
    """Decline unless what was built for `results` takes clearly less time than the nodes that then go."""
    old = sum((work(node, build.sizes, build.target) for node in set(replaced)), Work())
    new = work_of(built_for(build, *results), build.sizes, build.target)
    saved, overhead = old.time - new.time, time_of(build.target, nodes=old.nodes)
    require(saved > _LEAST_GAIN * (old.time - overhead), "the work would not fall by a tenth")
