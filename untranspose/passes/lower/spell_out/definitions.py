"""Operators that the standard itself defines in terms of others, for those that no other rule spells."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import FunctionProto, NodeProto, TypeProto, defs, helper

from untranspose.ir import Node, Value
from untranspose.ir.read import Reader
from untranspose.ir.stored import TensorReader
from untranspose.ops.schemas import SIMPLE_STEPS, WELL_DEFINED, schema_of
from untranspose.passes.lower.spell_out.shared import cast, require_lacking, widened
from untranspose.rewrite import Builder, DeclinedError, Match, Replacement, op, require, rule
from untranspose.shapes import infer_node

_SUMMING = ("LogSoftmax", "Softmax")


@rule(op(WELL_DEFINED)(...), "float[N,3,4] x: y = LogSoftmax<axis=1>(x)")
def spell_by_definition(m: Match, build: Builder) -> Replacement:
    """Softmax, the window functions and the like become the function by which the standard defines them."""
    require_lacking(m, build)
    node = m.root
    inputs = [value and widened(value, build) if node.op in _SUMMING else value for value in node.inputs]
    function, version = _definition(node, inputs, build.opset)
    body = list(_with_attributes(function, node))
    for step in body:
        old, new = schema_of(step.op_type, version), schema_of(step.op_type, build.opset)
        require(old and new and old.inputs == new.inputs, f"its definition needs the {step.op_type} of opset {version}")
        is_lacking = step.op_type in build.target.lacks - SIMPLE_STEPS
        require(not is_lacking, f"its definition needs {step.op_type}")
        require(not any(each.HasField("g") for each in step.attribute), "its definition branches")

    scope = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
    for step in body:  # optional inputs that are left out
        step.input[:] = [name if name in scope or name not in function.input else "" for name in step.input]
    reader = Reader(build.model, TensorReader(None))
    reader.prefix = f"{node.output.name}_"
    for added in reader.read_nodes(node.graph, body, scope, {}, 0):
        added.touch()
        build.made += added.outputs
        infer_node(added)
    result = scope[function.output[0]]
    return cast(result, node.operand().dtype, build) if node.op in _SUMMING else result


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
        call = helper.make_node(node.op, inputs, outputs, **node.attributes).SerializeToString()
        types = [_type_of(value).SerializeToString() for value in operands]
        text = schema.get_context_dependent_function_with_opset_version(version, call, types)  # type: ignore[attr-defined]
    else:
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    function = FunctionProto.FromString(text)
    require(function.node, "the standard has no definition for these attributes")
    return function, version


def _type_of(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    return helper.make_tensor_type_proto(value.dtype, None if value.shape is None else [None] * len(value.shape))


def _with_attributes(function: FunctionProto, call: Node) -> Iterator[NodeProto]:
    schema = schema_of(call.op, call.graph.model.opset)
    given = {**(schema.defaults if schema else {}), **call.attributes}
    for step in function.node:
        for attribute in [each for each in step.attribute if each.ref_attr_name]:
            name, content = attribute.name, given.get(attribute.ref_attr_name)
            step.attribute.remove(attribute)
            if content is not None:
                step.attribute.append(helper.make_attribute(name, content))
        yield step
