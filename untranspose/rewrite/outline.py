"""The operators just ahead of a node. Most patterns can be ruled out from these alone, once for all nodes alike."""

from __future__ import annotations

from typing import NamedTuple

from untranspose.ir import Node, Value

STORED, INPUT = "<constant>", "<input>"
_WIDEST = 4  # inputs


class Outline(NamedTuple):
    op: str  # or STORED or INPUT
    inputs: tuple[Outline | None, ...] | None = None  # None where they were not looked at; None within for one left out


_STORED, _INPUT = Outline(STORED), Outline(INPUT)


def outline_of(node: Node, depth: int = 2) -> Outline:
    if not depth or len(node.inputs) > _WIDEST:
        return Outline(node.op)
    return Outline(node.op, tuple([_outline(value, depth - 1) if value else None for value in node.inputs]))


def _outline(value: Value, depth: int) -> Outline:
    if value.tensor is not None:
        return _STORED
    return _INPUT if value.producer is None else outline_of(value.producer, depth)
