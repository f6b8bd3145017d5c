"""The cost that decides between alternatives, and its estimate for a target.

All estimated times have one unit: the time of one float32 multiply-add in a large MatMul.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from onnx import TensorProto

from untranspose.ir import Model, Node, Value
from untranspose.ir.elements import element_bits
from untranspose.ops.traits import RANDOM, RESIZES
from untranspose.ops.types import FLOATS
from untranspose.ops.work import READS_WHAT_IT_WRITES, TOUCHES_NO_DATA, multiply_adds, nominal_dims
from untranspose.targets import PORTABLE, Target

Sizes: TypeAlias = Mapping[str, int]  # the nominal size of each input symbol

_FIXED_DEPTH = 8
_TYPE_NAMES = {number: name.lower() for name, number in TensorProto.DataType.items()}


@dataclass(frozen=True, order=True)
class Cost:
    """Costs are ordered by time, then by bytes, then by error."""

    time: float = 0  # of one run, estimated or measured
    bytes: int = 0  # in the file
    error: float = 0  # the root mean square of the change in an output, over the deviation of that output

    def __add__(self, other: Cost) -> Cost:
        """The errors of separate sites are about independent, so their squares add."""
        return Cost(self.time + other.time, self.bytes + other.bytes, math.hypot(self.error, other.error))

    def beats(self, other: Cost, margin: float) -> bool:
        """Whether it saves more time than `margin`, which is the uncertainty of the estimate or the measurement."""
        return other.time - self.time > margin


@dataclass(frozen=True)
class Work:
    """What nodes do in one run, and the time that a target takes for it."""

    multiply_adds: int = 0
    bytes: int = 0  # read and written
    nodes: int = 0
    time: float = 0

    def __add__(self, other: Work) -> Work:
        counts = self.multiply_adds + other.multiply_adds, self.bytes + other.bytes, self.nodes + other.nodes
        return Work(*counts, self.time + other.time)


def time_of(target: Target, *, multiply_adds: int = 0, dtype: int = 0, bytes: float = 0, nodes: int = 0) -> float:
    """The time for multiply-adds in a type, for bytes that are read or written, and for starting nodes."""
    arithmetic = multiply_adds * target.multiply_add.get(_TYPE_NAMES[dtype], 1)
    return arithmetic + bytes * target.work["byte"] + nodes * target.work["node"]


def move_time(target: Target, elements: float, dtype: int = TensorProto.FLOAT) -> float:
    """The time to read and write so many elements once, as the fastest Transpose does."""
    return 2 * elements * element_bits(dtype) / 8 * target.work["byte"]


def tile_count(target: Target, sides: Iterable[int] = (), channels: int = 1) -> int:
    """How many of the target's tiles cover an image. It pays for each in full."""
    return math.prod(-(-side // target.tile_side) for side in sides) * -(-channels // target.tile_depth)


def work(node: Node, sizes: Sizes, target: Target = PORTABLE, dtype: int = 0) -> Work:
    """What one run of `node` takes, without its subgraphs. With `dtype`, as if its floats were of that type."""
    if node.op in TOUCHES_NO_DATA or node.subgraphs:
        return Work(nodes=(count := int(node.op != "Constant")), time=time_of(target, nodes=count))
    written = sum(bytes_of(value, sizes, dtype) for value in node.outputs if value.name)
    read = sum(bytes_of(value, sizes, dtype) for value in set(node.inputs) if value)
    touched = written + (min(read, written) if node.op in READS_WHAT_IT_WRITES else read)
    if products := multiply_adds(node, sizes):
        dtype = dtype or node.operand().dtype
    if node.op == "ConvTranspose":
        touched += int(target.work["scatter"] * (products // max(nominal_dims(node.operand(1), sizes)[0], 1)))
    time = time_of(target, multiply_adds=products, dtype=dtype, bytes=touched, nodes=1)
    if node.op in RESIZES and node.attributes.get("mode", "nearest") != "nearest":
        time += target.work["interpolate"] * math.prod(nominal_dims(node.output, sizes))
    return Work(products, touched, 1, time)


def work_of(nodes: Iterable[Node], sizes: Sizes, target: Target = PORTABLE) -> Work:
    """The sum over nodes in running order. Those that depend only on constants are free: runtimes fold them."""
    return sum((work(node, sizes, target) for node in running(nodes)), Work())


def total_work(model: Model, sizes: Sizes, target: Target = PORTABLE) -> Work:
    """The sum over all graphs, with each subgraph counted once."""
    return work_of(model.graph.walk(), sizes, target)


def bytes_of(value: Value, sizes: Sizes, dtype: int = 0) -> int:
    """With `dtype`, a value of floats is counted in that type."""
    bits = element_bits(dtype if dtype and value.dtype in FLOATS else value.dtype)
    return math.prod(nominal_dims(value, sizes)) * bits // 8


def running(nodes: Iterable[Node]) -> Iterator[Node]:
    """Those of `nodes` that run in each inference, as they depend on more than constants."""
    folded = set[Value]()
    for node in nodes:
        if _is_pure(node) and all(value.tensor is not None or value in folded for value in node.inputs if value):
            folded.update(node.outputs)
        else:
            yield node


def is_fixed(value: Value, depth: int = _FIXED_DEPTH) -> bool:
    """Whether `value` is a constant, or is computed from constants alone in at most `depth` steps."""
    if value.tensor is not None or (node := value.producer) is None:
        return value.tensor is not None
    return depth > 0 and _is_pure(node) and all(is_fixed(each, depth - 1) for each in node.inputs if each)


def _is_pure(node: Node) -> bool:
    return bool(node.inputs) and node.op not in RANDOM and not node.subgraphs
