"""What a graph does with an input, which tells what values the input should hold."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx import TensorProto

from untranspose.ir import Model, Node, Tensor, Value
from untranspose.ir.walks import origin
from untranspose.ops.operands import INDEX_OPERANDS, LENGTH_OPERANDS, SIZE_OPERANDS
from untranspose.ops.traits import CASTS, COMPARISONS, DEQUANTIZERS, SPREADING
from untranspose.ops.types import INDEX_TYPES
from untranspose.ops.values import KEEPING_VALUES

_MOST_WORDS = 64


@dataclass
class Uses:
    table_rows: int | None = None  # it indexes tables, the shortest of which has this many rows
    equals: list[float] = field(default_factory=list)  # constants that it is compared with
    thresholds: list[float] = field(default_factory=list)
    is_index: bool = False  # it counts from the end where it is negative
    is_length: bool = False  # it is compared with computed positions, or cuts sequences short
    is_mask: bool = False  # it becomes floats or booleans
    sets_sizes: bool = False  # its values are the sizes or scales of a result


def find_uses(source: Value) -> Uses:
    uses, pending, seen = Uses(), [source], {source}
    for value in pending:
        for node, position in value.uses:
            _note_use(uses, node, position)
            if node.op == "Concat" or (node.op in KEEPING_VALUES and position == 0):
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
    return uses


def _note_use(uses: Uses, node: Node, position: int) -> None:
    uses.is_index |= (node.op, position) in INDEX_OPERANDS
    if node.op in ("Gather", "GatherElements") and position == 1:
        table = origin(node.operand(0), CASTS | DEQUANTIZERS | {"Identity"})
        axis = node.attributes.get("axis", 0)
        if table.shape and -len(table.shape) <= axis < len(table.shape) and isinstance(rows := table.shape[axis], int):
            uses.table_rows = min(rows, uses.table_rows or rows)
    elif node.op in COMPARISONS and position < 2:
        other = constant_behind(node.operand(1 - position))
        if other is None:
            uses.is_length |= node.op != "Equal"
        elif other.size == 1 and other.dtype != TensorProto.STRING:
            (uses.equals if node.op == "Equal" else uses.thresholds).append(other.numpy().item())
    elif (node.op, position) in LENGTH_OPERANDS:
        uses.is_length = True
    elif (node.op, position) in SIZE_OPERANDS:
        uses.sets_sizes = True
    elif node.op == "Cast" and node.attributes.get("to") not in INDEX_TYPES:
        uses.is_mask = True


def constant_behind(value: Value) -> Tensor | None:
    return origin(value, CASTS | {"Identity"}).tensor


def find_stride(model: Model) -> int:
    """The largest product of strides along a path: by how much the smallest feature map is smaller than the input."""
    strides: dict[Value, int] = {}
    for node in model.graph.walk():
        own = node.attributes.get("strides", (node.attributes.get("blocksize", 1),))
        shrinks = isinstance(own, tuple) and node.op not in SPREADING
        before = max((strides.get(value, 1) for value in node.inputs if value is not None), default=1)
        strides |= dict.fromkeys(node.outputs, before * (max((1, *own)) if shrinks else 1))
    return max(strides.values(), default=1)


def find_vocabulary(model: Model) -> tuple[list[str], list[int]]:
    """The words and the integer keys that the model's encoders and vectorizers know."""
    words: list[str] = []
    keys: list[int] = []
    for node in model.graph.walk():
        for name, attribute in node.attributes.items():
            if name in ("keys_strings", "cats_strings", "string_vocabulary", "pool_strings"):
                words += attribute[:_MOST_WORDS]
            elif name == "int64_vocabulary":
                keys += attribute[:_MOST_WORDS]
    return words or ["7", "12", "305", "48", "96"], keys or [0, 1, 2]


def find_operand_sizes(model: Model) -> dict[str, list[int]]:
    """For each node, by its first output, the sizes of its constant operands: what its other operands must fit."""
    sizes = {}
    for node in model.graph.walk():
        tensors = [value.tensor for value in node.inputs if value is not None and value.tensor is not None]
        if tensors and node.outputs:
            sizes[node.output.name] = [size for tensor in tensors for size in tensor.shape]
    return sizes
