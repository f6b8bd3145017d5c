"""The operators just before a node. These alone rule out most patterns, and the answer is cached."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from untranspose.ir import Node

STORED, INPUT = "<constant>", "<input>"
_WIDEST = 4  # inputs


class Outline(NamedTuple):
    op: str  # or STORED or INPUT
    inputs: tuple[Outline | None, ...] | None = None  # None if not looked at; an entry of None is a left-out input


_STORED, _INPUT = Outline(STORED), Outline(INPUT)
_outline = lru_cache(maxsize=1 << 14)(Outline)  # few are distinct, and looking one up is quicker than making it


def outline_of(node: Node, depth: int = 2) -> Outline:
    if not depth or len(node.inputs) > _WIDEST:
        return _outline(node.op)
    inputs: list[Outline | None] = []
    for value in node.inputs:
        if value is None:
            inputs.append(None)
        elif value.tensor is not None:
            inputs.append(_STORED)
        else:
            inputs.append(_INPUT if value.producer is None else outline_of(value.producer, depth - 1))
    return _outline(node.op, tuple(inputs))
