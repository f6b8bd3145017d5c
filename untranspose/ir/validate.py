"""Validates nodes and tensors on load, so that passes can rely on the ONNX spec."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from onnx import AttributeProto, FunctionProto, defs

from untranspose.errors import BadInputError
from untranspose.ir.graph import Attribute
from untranspose.ir.protos import FunctionKey, nested_nodes, op_name
from untranspose.ir.tensor import Tensor

AGAIN = "export the model again"


@lru_cache(maxsize=4096)
def signature_fault(op: str, opset: int, inputs: int, outputs: int, attributes: tuple[tuple[str, int], ...]) -> str:
    """Describe how a node with this arity and these (name, type) attributes violates its schema; "" if it is valid."""
    given = dict(attributes)
    for name, kind in attributes:
        if kind == AttributeProto.UNDEFINED:
            return f"gives its attribute {name!r} no type"
    if not outputs and "::" not in op:
        return "has no output"
    if opset > defs.onnx_opset_version() or not defs.has(op, opset, ""):
        return ""
    schema = defs.get_schema(op, opset, "")
    if inputs < schema.min_input or outputs < schema.min_output:
        return (
            f"has {inputs} inputs and {outputs} outputs, "
            f"but needs at least {schema.min_input} and {schema.min_output} at opset {opset}"
        )
    for name, declared in sorted(schema.attributes.items()):
        if declared.required and name not in given:
            return f"lacks its attribute {name!r}"
        kind = int(declared.type)  # type: ignore[call-overload]
        if given.get(name, kind) != kind:
            return f"needs its attribute {name!r} to be of type {AttributeProto.AttributeType.Name(kind)}"
    return ""


def require_permutation(perm: Attribute, where: str) -> None:
    if not isinstance(perm, tuple) or set(perm) != set(range(len(perm))):
        shown = list(perm) if isinstance(perm, tuple) else "that is no list"
        raise BadInputError(f"Transpose {where} has a bad perm {shown}; it must name each axis once, counting from 0")


def require_function_perms(functions: Mapping[FunctionKey, FunctionProto]) -> None:
    for function in functions.values():
        transposes = (node for node in nested_nodes(function.node) if op_name(node, functions) == "Transpose")
        for attribute in (attribute for node in transposes for attribute in node.attribute):
            if attribute.name == "perm":
                require_permutation(tuple(attribute.ints), f"in function {function.name!r}")


def lacks_data(what: str, tensor: Tensor) -> BadInputError:
    return BadInputError(f"the data of {what} does not fit its shape {list(tensor.shape)}; {AGAIN}")
