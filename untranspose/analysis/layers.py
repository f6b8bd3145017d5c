"""What a later tool takes for a layer's weights, and whether it shows how far a NaN has spread."""

from __future__ import annotations

from untranspose.ir import Value
from untranspose.ops.traits import CASTS, DEQUANTIZERS, MEASURES, VIEWS, names

_KEEPING_CONSTANT = VIEWS | CASTS | DEQUANTIZERS | names("Expand Tile")
_SELECTING = names("Compress Gather GatherElements GatherND IsInf IsNaN Slice Where")
_AVERAGING = names("GlobalAveragePool ReduceMean")


def is_stored(value: Value) -> bool:
    """Whether it holds the numbers of a constant. As a product's second operand, quantizers take it for a weight."""
    while value.tensor is None and (node := value.producer) is not None and node.op in _KEEPING_CONSTANT:
        value = node.operand()
    return value.tensor is not None or value in value.graph.initializers


def is_pooled_whole(value: Value) -> bool:
    """Whether all that follows is averaged over its positions, with none left out. One NaN then spoils the result."""
    pending, seen = list(value.readers), set(value.readers)
    for node in pending:
        if node.op in _SELECTING or node.subgraphs or node is node.graph.sink:
            return False
        shape = node.output.shape if node.op in _AVERAGING else None
        if node.op not in MEASURES and (shape is None or sum(size != 1 for size in shape[1:]) > 1):
            readers = {reader for result in node.outputs for reader in result.readers} - seen
            seen |= readers
            pending += readers
    return True
