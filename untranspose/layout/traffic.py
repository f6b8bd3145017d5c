"""How many bytes a model only rearranges."""

from __future__ import annotations

import math
from collections.abc import Mapping

from untranspose.ir import Model, Node
from untranspose.ir.tensor import element_bits
from untranspose.layout.codes import nominal

MOVERS = frozenset({"Transpose", "DepthToSpace", "SpaceToDepth"})


def move_bytes(node: Node, sizes: Mapping[str, int]) -> int:
    """What a Transpose, DepthToSpace or SpaceToDepth writes in one run; 0 for other nodes and unknown ranks."""
    if node.op not in MOVERS or node.output.shape is None:
        return 0
    return math.prod(nominal(size, sizes) for size in node.output.shape) * element_bits(node.output.dtype) // 8


def bytes_moved(model: Model, sizes: Mapping[str, int]) -> int:
    """The sum over all graphs, with each subgraph counted once."""
    return sum(move_bytes(node, sizes) for node in model.graph.walk() if node.op in MOVERS)
