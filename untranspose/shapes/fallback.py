"""onnx's own inference, one node at a time, for operators that have no rule here."""

from __future__ import annotations

import onnx
from onnx import AttributeProto, helper, numpy_helper

from untranspose.ir.graph import Node
from untranspose.ir.sizes import Expr
from untranspose.ir.tensor import Tensor
from untranspose.shapes.contents import small_shape
from untranspose.shapes.rules import Inferred

_REFUSALS = (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError)


def infer_with_onnx(node: Node) -> list[Inferred]:
    domain, _, op = node.op.rpartition("::")
    model = node.graph.model
    version = model.opsets.get(domain, 0)
    values = {f"in{position}": value for position, value in enumerate(node.inputs) if value is not None}
    if not onnx.defs.has(op, version, domain) or any(
        not value.dtype or value.shape is None for value in values.values()
    ):
        return []
    inputs = [f"in{position}" if value else "" for position, value in enumerate(node.inputs)]
    outputs = [value.name and f"out{position}" for position, value in enumerate(node.outputs)]
    proto = helper.make_node(op, inputs, outputs, domain=domain)
    names: dict[Expr, str] = {}
    types, data = {}, {}
    for name, value in values.items():
        dims = [dim if isinstance(dim, int) else names.setdefault(dim, f"d{len(names)}") for dim in value.shape or ()]
        types[name] = helper.make_tensor_type_proto(value.dtype, dims)
        if value.tensor is not None and small_shape(value.shape) is not None:
            data[name] = numpy_helper.from_array(value.tensor.numpy(), name)
    try:
        schema = onnx.defs.get_schema(op, version, domain)
        for name, setting in node.attributes.items():
            if isinstance(setting, Tensor):
                setting = numpy_helper.from_array(setting.numpy())
            if not isinstance(setting, AttributeProto):
                kind = AttributeProto.AttributeType.Value(schema.attributes[name].type.name)
                setting = helper.make_attribute(name, setting, attr_type=kind)
            proto.attribute.append(setting)
        opsets = [helper.make_opsetid(*entry) for entry in model.opsets.items()]
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
    except (*_REFUSALS, TypeError):
        return []
    sizes = {name: size for size, name in names.items()}
    results = []
    for name in outputs:
        tensor = found.get(name, onnx.TypeProto()).tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param) for dim in tensor.shape.dim]
        results.append(Inferred(tensor.elem_type, shape if tensor.HasField("shape") else None))
    return results
