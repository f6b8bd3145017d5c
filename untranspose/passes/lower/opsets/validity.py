"""Checks that what was converted is valid in its new opset. It catches what no step handles, such as a newer type."""

from __future__ import annotations

import onnx
from onnx import TensorProto, defs

from untranspose.ir import Model, Node
from untranspose.ir.protos import nested_nodes
from untranspose.ir.write import skeleton
from untranspose.ops.runtimes import FIRST_OPSET
from untranspose.ops.schemas import schema_of
from untranspose.rewrite import DeclinedError, require


def require_fit(node: Node, old: int) -> None:
    """Decline unless the node fits its operator's signature, and runs in onnxruntime if it did in the `old` opset."""
    opset = node.graph.model.opset
    require(schema_of(node.op, opset), f"opset {opset} does not have it")
    schema = defs.get_schema(node.op, opset)
    for name in node.attributes:
        require(name in schema.attributes or name[:2] == "__", f"opset {opset} does not have its attribute {name!r}")
    for name, attribute in schema.attributes.items():
        require(name in node.attributes or not attribute.required, f"opset {opset} needs its attribute {name!r}")
    for position, formal in enumerate(schema.inputs):
        is_optional = formal.option == defs.OpSchema.FormalParameterOption.Optional
        is_missing = position < schema.min_input and node.input(position) is None
        require(is_optional or not is_missing, f"opset {opset} needs its input {formal.name!r}")
    require(len(node.inputs) <= schema.max_input, f"opset {opset} gives it only {schema.max_input} inputs")
    require(len(node.outputs) <= schema.max_output, f"opset {opset} gives it only {schema.max_output} outputs")

    bound: dict[str, str] = {}  # the type that each variable of the signature stands for
    for verb, values, formals in ("takes", node.inputs, schema.inputs), ("gives", node.outputs, schema.outputs):
        for position, value in enumerate(values):
            if value is not None and value.dtype:
                formal, kind = formals[min(position, len(formals) - 1)], TensorProto.DataType.Name(value.dtype).lower()
                is_allowed = any(f"tensor({kind})" in each for each in formal.types)
                require(is_allowed, f"it {verb} no {kind} in opset {opset}")
                other = bound.setdefault(formal.type_str, kind) if formal.is_homogeneous else kind
                require(other == kind, f"it does not mix {other} and {kind} in opset {opset}")
                first = FIRST_OPSET.get((node.op, value.dtype), 0)
                require(not opset < first <= old, f"onnxruntime has no {node.op} for {kind} before opset {first}")


def require_as_valid(model: Model, original: onnx.ModelProto) -> None:
    """Decline if onnx's inference refuses the result but not the original. It also checks sequences and functions."""
    if (fault := _first_fault(skeleton(model)[0])) and not _first_fault(original):
        raise DeclinedError(f"onnx's checker would refuse the result: {fault}")


def _first_fault(proto: onnx.ModelProto) -> str:
    for nodes in (proto.graph.node, *(function.node for function in proto.functions)):
        for node in nested_nodes(nodes):  # so that the message names it
            node.name = node.name or next(filter(None, node.output), "")
    try:
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        return str(error).strip().partition("\n")[0]
    return ""
