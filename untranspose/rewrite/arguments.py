"""The inputs and attributes of a new node, as its opset wants them. All code that writes nodes uses this."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, defs

from untranspose.ir import Tensor, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.graph import Attribute
from untranspose.ir.tensor import Array
from untranspose.ops.schemas import TYPE_NAMES, Schema, schema_of
from untranspose.rewrite.match import require

# A number becomes a constant of the type that the operator wants there, and so does a list of numbers.
Input: TypeAlias = Value | Tensor | Array | float | Sequence[float] | None
Arguments: TypeAlias = tuple[list[Value | None], dict[str, Attribute]]


def arguments(
    op: str,
    opset: int,
    inputs: Sequence[Input],
    parameters: Mapping[str, Any],
    like: int,
    constant: Callable[[Tensor | Array], Value],
) -> Arguments:
    """A parameter is an attribute, or the input of that name in opsets that have one. `like` is the data's type."""
    schema, operands = schema_of(op, min(opset, defs.onnx_opset_version())), list(inputs)
    attributes = {name: _as_attribute(given) for name, given in parameters.items() if given is not None}
    if schema is not None:
        for name in [name for name in attributes if name not in schema.defaults]:
            require(name in schema.inputs, f"{op} has no {name} in opset {opset}")
            position = schema.inputs.index(name)
            operands += [None] * (position + 1 - len(operands))
            operands[position] = attributes.pop(name)

    def value(position: int, given: Input) -> Value | None:
        if given is None or isinstance(given, Value):
            return given
        if not isinstance(given, Tensor | np.ndarray | np.generic):
            given = np.array(given, numpy_dtype(_wanted_type(schema, position, like)))
        return constant(given)

    return [value(position, given) for position, given in enumerate(operands)], attributes


def _as_attribute(given: Any) -> Any:
    return tuple(given) if isinstance(given, list | range) else given


def _wanted_type(schema: Schema | None, position: int, like: int) -> int:
    """The type of a literal at this input: the data's if the schema ties it to that, or else one that it allows."""
    if schema is None or not schema.inputs or schema.like_first[position := min(position, len(schema.inputs) - 1)]:
        return like
    allowed = schema.types[position]
    choices = (
        (like, TensorProto.INT64, TensorProto.FLOAT) if len(allowed) > 2 else (TensorProto.INT64, TensorProto.FLOAT)
    )
    return next((dtype for dtype in choices if TYPE_NAMES[dtype] in allowed), like)
