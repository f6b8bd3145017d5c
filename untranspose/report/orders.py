"""Names for the dim orders of values, such as NHWC, to colour a drawing with. No rewrite depends on them."""

from __future__ import annotations

import string
from collections import deque
from collections.abc import Container, Iterator

from untranspose.ir import Model, Node, Value
from untranspose.ops.axes import REGROUPING, SPATIAL
from untranspose.ops.traits import FOREIGN_MATMULS, MATMULS

CHANNELS_FIRST = {3: "NCL", 4: "NCHW", 5: "NCDHW"}
CHANNELS_LAST = {3: "NLC", 4: "NHWC", 5: "NDHWC"}


def image_orders(model: Model) -> dict[Value, str]:
    """The order of every value that can be traced to a Conv or the like, whose data is channels first."""
    orders: dict[Value, str] = {}
    for node in model.graph.walk():
        if node.op in SPATIAL:
            for value in (node.input(0), node.output):
                if value is not None and _rank(value) in CHANNELS_FIRST:
                    orders[value] = CHANNELS_FIRST[_rank(value)]
    return _spread(orders, None)


def relative_orders(transpose: Node, nodes: Container[object]) -> dict[Value, str]:
    """Orders among `nodes` when the axes that `transpose` reads are called a, b, c and so on."""
    rank = _rank(transpose.operand())
    if not 0 < rank <= len(string.ascii_lowercase):
        return {}
    return _spread({transpose.operand(): string.ascii_lowercase[:rank]}, nodes)


def _spread(orders: dict[Value, str], nodes: Container[object] | None) -> dict[Value, str]:
    pending, crossed = deque(orders), set()
    while pending:
        value = pending.popleft()
        for node in (value.producer, *value.readers):
            if node is None or node in crossed or (nodes is not None and node not in nodes):
                continue
            for other, order in _across(node, value, orders[value]):
                crossed.add(node)
                if other not in orders:
                    orders[other] = order
                    pending.append(other)
    return orders


def _across(node: Node, value: Value, order: str) -> Iterator[tuple[Value, str]]:
    """The values of `node` whose order follows from that of `value`."""
    if node.op == "Transpose":
        perm = node.attributes.get("perm", range(len(order) - 1, -1, -1))
        if len(perm) == len(order) and value is node.output:
            yield node.operand(), "".join(order[perm.index(axis)] for axis in range(len(order)))
        elif len(perm) == len(order):
            yield node.output, "".join(order[axis] for axis in perm)
    elif node.outputs and not node.subgraphs and node.op not in REGROUPING:
        data = node.inputs[:1] if node.op in SPATIAL | MATMULS | FOREIGN_MATMULS else node.inputs
        if (value in data or value in node.outputs) and _rank(node.output) == len(order):
            others = filter(None, (*data, *node.outputs))
            yield from ((other, order) for other in others if other.tensor is None and _rank(other) == len(order))


def _rank(value: Value) -> int:
    return len(value.shape or ())
