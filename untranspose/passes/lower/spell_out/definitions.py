"""Operators that the standard itself defines in terms of others, for those that no other rule spells."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import FunctionProto, TypeProto, defs, helper

from untranspose.ir import Node, Value
from untranspose.ir.read import Reader
from untranspose.ir.stored import TensorReader
from untranspose.ir.write import lone_node
from untranspose.ops.schemas import SIMPLE_STEPS, WELL_DEFINED, schema_of
from untranspose.ops.values import SOFTMAX_FORMULAS
from untranspose.passes.canonicalize.inline_functions import bind
from untranspose.passes.lower.spell_out.shared import cast, require_lacking, widened
from untranspose.rewrite import Builder, DeclinedError, Match, Replacement, op, require, rule
from untranspose.shapes import infer_node


@rule(op(WELL_DEFINED)(...), "float[N,3,4] x: y = LogSoftmax<axis=1>(x)")
def spell_by_definition(m: Match, build: Builder) -> Replacement:
    """Softmax, the window functions and the like become the function by which the standard defines them."""
    require_lacking(m, build)
    node = m.root
    inputs = [value and widened(value, build) if node.op in SOFTMAX_FORMULAS else value for value in node.inputs]
    function, version = _definition(node, inputs, build.opset)
    scope = bind(function, node, inputs)
    for step in function.node:
        old, new = schema_of(step.op_type, version), schema_of(step.op_type, build.opset)
        require(old and new and old.inputs == new.inputs, f"its definition needs the {step.op_type} of opset {version}")
        is_lacking = step.op_type in build.target.lacks - SIMPLE_STEPS
        require(not is_lacking, f"its definition needs {step.op_type}")
        require(not any(each.HasField("g") for each in step.attribute), "its definition branches")

    reader = Reader(build.model, TensorReader(None))
    reader.prefix = f"{node.output.name}_"
    for added in reader.read_nodes(node.graph, function.node, scope, {}, 0):
        added.touch()
        build.made += added.outputs
        infer_node(added)
    result = scope[function.output[0]]
    return cast(result, node.operand().dtype, build) if node.op in SOFTMAX_FORMULAS else result


def _definition(node: Node, operands: Sequence[Value | None], opset: int) -> tuple[FunctionProto, int]:
    """The function for this node's attributes and types, and the opset that it is written in."""
    require(schema_of(node.op, opset) and all(value.dtype for value in node.inputs if value), "its types are unknown")
    schema = defs.get_schema(node.op, opset)
    fitted = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    versions = [each for each in (*fitted, *schema.function_opset_versions) if each <= opset]  # type: ignore[attr-defined]
    if not versions:
        raise DeclinedError(f"opset {opset} does not define it by other operators")
    version = max(versions)
    if version in fitted:
        inputs, outputs = ([value.name if value else "" for value in ends] for ends in (node.inputs, node.outputs))
        call = lone_node(node, inputs, outputs).SerializeToString()
        types = [_type_of(value).SerializeToString() for value in operands]
        text = schema.get_context_dependent_function_with_opset_version(version, call, types)  # type: ignore[attr-defined]
    else:
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    function = FunctionProto.FromString(text)
    require(function.node, "the standard has no definition for these attributes")
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.type
    )
    return function, version


def _type_of(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    return helper.make_tensor_type_proto(value.dtype, None if value.shape is None else [None] * len(value.shape))
