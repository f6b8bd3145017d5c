"""How much arithmetic an operator does, and how much memory it touches."""

from __future__ import annotations

import math
from collections.abc import Mapping

from untranspose.ir import Node, Value
from untranspose.ir.sizes import nominal
from untranspose.ops.operands import weights_position
from untranspose.ops.traits import CONVS, GATHERS, MATMULS, MEASURES, RESHAPES

READS_WHAT_IT_WRITES = GATHERS | {"Slice"}
TOUCHES_NO_DATA = RESHAPES | MEASURES | {"Constant"}


def nominal_dims(value: Value, sizes: Mapping[str, int]) -> list[int]:
    """A value of unknown rank counts as one element."""
    return [nominal(size, sizes) for size in value.shape or ()] or [1]


def multiply_adds(node: Node, sizes: Mapping[str, int]) -> int:
    """Those of a product or a convolution. Other operators have none, as memory limits their speed."""

    def dims(position: int) -> list[int]:
        return nominal_dims(node.operand(position), sizes)

    results = math.prod(nominal_dims(node.output, sizes)) if node.outputs else 0
    if node.op in CONVS and node.op != "ConvTranspose":
        return results * math.prod(dims(weights_position(node.op))[1:])
    if node.op in MATMULS:
        return results * dims(0)[-1]
    match node.op:
        case "ConvTranspose":
            return math.prod(dims(0)) * math.prod(dims(1)[1:])
        case "Gemm":
            return results * dims(0)[0 if node.attributes.get("transA") else -1]
        case "RNN" | "GRU" | "LSTM":
            return math.prod(dims(0)[:2]) * (math.prod(dims(1)) + math.prod(dims(2)))
        case "Attention":
            past = nominal_dims(keys, sizes)[-2:][0] if (keys := node.input(4)) else 0
            return (math.prod(dims(0)) + results) * (dims(1)[-2:][0] + past)
        case "Einsum" if len(node.inputs) > 1:
            return _einsum_terms(node, sizes)
    return 0


def _einsum_terms(node: Node, sizes: Mapping[str, int]) -> int:
    """The product of the sizes of all labels."""
    extents: dict[str | int, int] = {}
    terms = node.attributes.get("equation", "").replace(" ", "").partition("->")[0].split(",")
    for term, value in zip(terms, filter(None, node.inputs), strict=False):
        dims, (head, _, tail) = nominal_dims(value, sizes), term.partition("...")
        labels: list[str | int] = [*head, *reversed(range(len(dims) - len(head) - len(tail))), *tail]
        for label, size in zip(labels, dims, strict=False):
            extents[label] = max(size, extents.get(label, 1))
    return math.prod(extents.values())
