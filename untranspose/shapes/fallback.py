"""onnx's own inference, one node at a time, for operators that have no rule here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from untranspose.ir.elements import numpy_dtype
from untranspose.ir.graph import Node, Value
from untranspose.ir.sizes import Expr, Size
from untranspose.ir.stored import as_proto
from untranspose.ir.tensor import Array, Tensor
from untranspose.ir.write import lone_node
from untranspose.shapes.contents import integers_of, small_shape
from untranspose.shapes.rules import Inferred

_PROBE = 720720  # a size that every small integer divides
_REFUSALS = (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError)


def infer_with_onnx(node: Node) -> list[Inferred]:
    """Some of onnx's rules read a symbolic size as 0, so a dim counts only if a run with numbers confirms it."""
    domain, _, op = node.op.rpartition("::")
    values = list(filter(None, node.inputs))
    is_known = onnx.defs.has(op, node.graph.model.opsets.get(domain, 0), domain)
    if not is_known or any(not value.dtype or value.shape is None for value in values):
        return []
    symbolic = dict.fromkeys(dim for value in values for dim in value.shape or () if isinstance(dim, Expr))
    names: dict[Size, str] = {size: f"d{index}" for index, size in enumerate(symbolic)}
    sizes = {name: size for size, name in names.items()}
    named = _ask(node, names)
    probed = (_ask(node, dict.fromkeys(names, _PROBE)) or [(0, None)] * len(named)) if names else named
    results = []
    for (dtype, dims), (_, numbers) in zip(named, probed, strict=False):
        shape = dims and [
            None if dim is None or number != (_PROBE if dim in sizes else dim) else sizes.get(str(dim), number)
            for dim, number in zip(dims, numbers or [None] * len(dims), strict=True)
        ]
        results.append(Inferred(dtype, shape))
    return results


def _ask(node: Node, stand_ins: Mapping[Size, int | str]) -> list[tuple[int, list[Any] | None]]:
    """The type and dims that onnx gives each output. A dim is a number, the name of a stand-in, or None."""
    domain, _, op = node.op.rpartition("::")
    opsets = node.graph.model.opsets
    inputs = [f"in{position}" if value else "" for position, value in enumerate(node.inputs)]
    outputs = [value.name and f"out{position}" for position, value in enumerate(node.outputs)]
    proto = lone_node(node, inputs, outputs)
    types, data = {}, {}
    for name, value in zip(inputs, node.inputs, strict=True):
        if value is not None:
            dims = [dim if isinstance(dim, int) else stand_ins[dim] for dim in value.shape or ()]
            types[name] = helper.make_tensor_type_proto(value.dtype, dims)
            if (known := _small_data(value)) is not None:
                data[name] = as_proto(Tensor.of(known))
    try:
        schema = onnx.defs.get_schema(op, opsets[domain], domain)
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
    except _REFUSALS:
        return []
    tensors = [found.get(name, onnx.TypeProto()).tensor_type for name in outputs]
    return [
        (tensor.elem_type, list(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None)
        for tensor in tensors
    ]


def _dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None


def _small_data(value: Value) -> Array | None:
    if (shape := small_shape(value.shape)) is None:
        return None
    if value.tensor is not None:
        return value.tensor.numpy()
    numbers = integers_of(value)
    return None if numbers is None else np.array(numbers, numpy_dtype(value.dtype)).reshape(shape)
