"""Searches through a graph. They are lazy, so `itertools.islice` bounds their work."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import TypeVar

from untranspose.ir.graph import Value

Item = TypeVar("Item", bound=Hashable)


def reachable(starts: Iterable[Item], step: Callable[[Item], Iterable[Item | None]]) -> Iterator[Item]:
    """`starts`, and all that repeated steps lead to: each once, the nearest first. A None leads nowhere."""
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for item in queue:
        yield item
        for found in step(item):
            if found is not None and found not in seen:
                seen.add(found)
                queue.append(found)


def sources(value: Value, stop: Container[str] = ()) -> list[Value]:
    """The values that `value` is directly computed from, or none if its operator is in `stop`.

    The results and the body's inputs of an If or a Loop all come from that node's inputs and its subgraphs' outputs.
    """
    owner = value.graph.owner
    node = value.producer or (owner if owner and value in value.graph.inputs else None)
    if node is None or node.op in stop:
        return []
    return [*filter(None, node.inputs), *(result for graph in node.subgraphs for result in graph.outputs)]


def upstream(values: Iterable[Value], stop: Container[str] = ()) -> Iterator[Value]:
    """`values` and all that they are computed from, in subgraphs too. It does not look past an operator in `stop`."""
    return reachable(values, lambda value: sources(value, stop))


def chain_before(value: Value, ops: Container[str]) -> Iterator[Value]:
    """`value`, then the first input of its producer, and so on for as long as the producer is one of `ops`."""
    yield value
    while value.producer is not None and value.producer.op in ops:
        yield (value := value.producer.operand())


def origin(value: Value, ops: Container[str]) -> Value:
    """The value that goes into the chain of `ops` which ends in `value`."""
    *_, first = chain_before(value, ops)
    return first
