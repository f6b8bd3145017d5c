"""The passes `merge-duplicates` and `merge-weights`."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx

from untranspose.ir import Graph, Model, Node, Tensor, Value, replace
from untranspose.ir.stored import StoredTensor
from untranspose.ir.tensor import Array
from untranspose.ops.traits import NEVER_MERGED
from untranspose.passes.base import Context, Pass
from untranspose.passes.canonicalize.constants import release

COMPARED_ELEMENTS = 1024  # larger constants wait for `merge-weights`
_HEAD_BYTES = 256


@dataclass
class MergeDuplicates(Pass):
    """Merge nodes that compute the same thing, and equal constants of up to 1,024 elements."""

    name = "merge-duplicates"
    phase = "canonicalize"
    sharpens_shapes = True

    def run(self, model: Model, context: Context) -> None:
        # Each graph by itself: a value that a subgraph captures is one that runtimes cannot fuse away.
        for graph in model.graphs():
            merge_constants(graph)
            _merge_nodes(graph)


@dataclass
class MergeWeights(Pass):
    """Merge equal large weights, across branches too. It runs last, since shared weights block other folds."""

    name = "merge-weights"
    phase = "lower"

    def run(self, model: Model, context: Context) -> None:
        constants = (value for graph in model.graphs() for value in _constants(graph))
        # The branches of an If often hold the same weights, and then the same rewrites have changed both.
        groups = [[value for value in constants if isinstance(value.tensor, StoredTensor) or value.graph.owner]]
        for key in (_type_and_shape, _head, _digest):  # cheap tests first, so that few weights are read
            groups = [alike for group in groups for alike in _alike(group, key)]
        for group in groups:
            equal = [value for value in group if value.uses and not value.is_output]
            if equal and equal[0].tensor and not all(equal[0].graph.encloses(value.graph) for value in equal):
                equal.insert(0, model.graph.constant(equal[0].tensor, equal[0].name))
            for value in equal[1:]:
                _drop_for(value, equal[0])


def merge_constants(graph: Graph) -> None:
    first: dict[Hashable, Value] = {}
    for value in _constants(graph):
        if value.tensor is None or not value.uses or value.is_output:
            continue
        if (kept := first.setdefault(_tensor_key(value.tensor), value)) is not value:
            _drop_for(value, kept)


def _constants(graph: Graph) -> list[Value]:
    return [*graph.initializers, *(node.output for node in graph if node.op == "Constant")]


def _alike(values: Iterable[Value], key: Callable[[Tensor], Hashable]) -> list[list[Value]]:
    """Groups of two or more large constants that agree in `key`."""
    groups = defaultdict(list)
    for value in values:
        if value.tensor and value.tensor.size > COMPARED_ELEMENTS and value.dtype != onnx.TensorProto.STRING:
            groups[key(value.tensor)].append(value)
    return [group for group in groups.values() if len(group) > 1]


def _type_and_shape(tensor: Tensor) -> Hashable:
    return tensor.dtype, tensor.shape


def _head(tensor: Tensor) -> Hashable:
    if isinstance(tensor, StoredTensor) and (region := tensor.region):
        return region.file.read(region.offset, min(region.length, _HEAD_BYTES))
    return _as_bytes(tensor)[:_HEAD_BYTES].tobytes()


def _digest(tensor: Tensor) -> Hashable:
    return _type_and_shape(tensor), hashlib.sha256(_as_bytes(tensor).data).digest()


def _as_bytes(tensor: Tensor) -> Array:
    return tensor.numpy().ravel().view(np.uint8)


def _drop_for(constant: Value, kept: Value) -> None:
    replace(constant, kept)
    release([constant])


def _merge_nodes(graph: Graph) -> None:
    first: dict[Hashable, Node] = {}
    for node in graph:
        if node.subgraphs or not _is_mergeable(node.op) or _ends_int8_unit(node):
            continue
        attributes = tuple((name, _attribute_key(node.attributes[name])) for name in sorted(node.attributes))
        kept = first.setdefault((node.op, node.inputs, attributes, *(bool(out.name) for out in node.outputs)), node)
        if kept is not node:
            for old, new in zip(node.outputs, kept.outputs, strict=True):
                replace(old, new)
            graph.remove(node)


def _ends_int8_unit(node: Node) -> bool:
    """onnxruntime runs an operator in int8 only if each QuantizeLinear beside it has a single reader."""
    return any(
        each.op == "QuantizeLinear" and each.output.dtype == onnx.TensorProto.INT8
        for each in (node, *(reader for value in node.outputs for reader, _ in value.uses))
    )


@cache
def _is_mergeable(op: str) -> bool:
    return op not in NEVER_MERGED and onnx.defs.has(op)


def _attribute_key(attribute: object) -> Hashable:
    # As text, 0.0 differs from -0.0 and NaN equals NaN.
    return _tensor_key(attribute) if isinstance(attribute, Tensor) else repr(attribute)


def _tensor_key(tensor: Tensor) -> Hashable:
    if tensor.size > COMPARED_ELEMENTS:
        return tensor
    array = tensor.numpy()
    return tensor.dtype, tensor.shape, tuple(array.flat) if array.dtype == object else array.tobytes()
