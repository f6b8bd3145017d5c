"""What a restructuring must show before it is taken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from onnx import TensorProto

from untranspose.ir import Model, Node, Value
from untranspose.passes.growth import listed_inputs, stored_bytes
from untranspose.rewrite import Builder, require
from untranspose.rewrite.work import built_for, require_less_work


class _File:
    def __init__(self, model: Model) -> None:
        self.bytes = 0  # counted when first needed


def require_free_order(node: Node, build: Builder) -> None:
    """Integers round at each step, and float16 overflows."""
    require(node.output.dtype == TensorProto.FLOAT, "only float32 arithmetic may be regrouped")


def has_room(build: Builder, growth: int) -> bool:
    file = build.once(_File)
    file.bytes = file.bytes or stored_bytes(build.model) - _stored(build.made)
    return growth <= 0 or build.size_limit is None or file.bytes + growth <= build.size_limit


def take(build: Builder, replaced: Collection[Node], *results: Value) -> Value:
    """Decline unless `results` are less work than the nodes that go, and the file has room. Returns the first."""
    require_less_work(build, replaced, *results)
    kept = {value for node in built_for(build, *results) for value in node.inputs if value}
    reads = Counter(value for node in set(replaced) for value in node.inputs if value)
    freed = {value for value, count in reads.items() if count == len(value.uses)} - kept - build.once(listed_inputs)
    growth = _stored(kept.intersection(build.made)) - _stored(freed)
    require(has_room(build, growth), "the file would grow too much")
    build.once(_File).bytes += growth
    return results[0]


def _stored(values: Collection[Value]) -> int:
    return sum(value.tensor.nbytes for value in values if value.tensor)
