"""Where the last digit of a float decides much more than the last digit of a result."""

from __future__ import annotations

from onnx import TensorProto as Type

from untranspose import quirks
from untranspose.ir import Node, Value
from untranspose.ops.traits import names

CASTS = ("Cast", "CastLike")
FLOATS = (Type.FLOAT16, Type.FLOAT, Type.DOUBLE)

_WHOLE_STEPS = names("Ceil Floor Mod")
_JUMPS = _WHOLE_STEPS | names(
    "ArgMax ArgMin Equal Greater GreaterOrEqual Less LessOrEqual QuantizeLinear Range Round Sign"
)
_STEEP = names("Cos Exp Sin Tan")  # a small relative error in a large input changes much


def jumps(node: Node) -> bool:
    """Whether its result changes in steps as its input changes."""
    return node.op in _JUMPS or (node.op in CASTS and node.output.dtype not in FLOATS)


def truncates(node: Node) -> bool:
    """Whether it jumps at each whole number, where exact arithmetic such as 82 / 41 often lands."""
    is_cast = node.op in CASTS and node.output.dtype not in (*FLOATS, Type.BFLOAT16, Type.BOOL)
    return (is_cast or node.op in _WHOLE_STEPS) and node.operand().dtype in FLOATS


def is_magnified(value: Value) -> bool:
    """Whether an operator soon after `value` would make much of its last digit, as Cos does of a large angle."""
    readers = quirks.reached(value, lambda node: node.output.dtype in FLOATS and node.op not in ("Conv", "Gemm"))
    return any(node.op in _STEEP or jumps(node) for _, node in readers)
