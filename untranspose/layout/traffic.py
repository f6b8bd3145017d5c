"""How many bytes a model only rearranges."""

from __future__ import annotations

from collections.abc import Mapping

from untranspose.choose.cost import bytes_of
from untranspose.ir import Model, Node, Value
from untranspose.ir.polynomial import atoms_of
from untranspose.ir.sizes import Size
from untranspose.ops.traits import MOVERS


def move_bytes(node: Node, sizes: Mapping[str, int]) -> int:
    """What a Transpose, DepthToSpace or SpaceToDepth writes in one run; 0 for other nodes and if that is unknown."""
    return bytes_of(node.output, sizes) if node.op in MOVERS and has_known_size(node.output, sizes) else 0


def bytes_moved(model: Model, sizes: Mapping[str, int]) -> int:
    """The sum over all graphs, with each subgraph counted once. It is a lower bound if there are `unsized_moves`."""
    return sum(move_bytes(node, sizes) for node in model.graph.walk() if node.op in MOVERS)


def unsized_moves(model: Model, sizes: Mapping[str, int]) -> int:
    """How many moves `bytes_moved` leaves out because their size is not known before run time."""
    return sum(not has_known_size(node.output, sizes) for node in model.graph.walk() if node.op in MOVERS)


def has_known_size(value: Value, sizes: Mapping[str, int]) -> bool:
    """Whether the size of `value` in bytes follows from `sizes`, the sizes of the model's inputs."""
    return bool(value.dtype) and value.shape is not None and all(_follows_from(size, sizes) for size in value.shape)


def _follows_from(size: Size, sizes: Mapping[str, int]) -> bool:
    return isinstance(size, int) or all(
        all(_follows_from(arg, sizes) for arg in atom.args) if atom.args else atom.label in sizes
        for atom in atoms_of(size)
    )
