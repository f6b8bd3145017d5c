"""Kinds of element types."""

from __future__ import annotations

from onnx import TensorProto as Type

FLOATS = frozenset({Type.FLOAT16, Type.FLOAT, Type.DOUBLE})  # those that numpy and every runtime compute in
KERNEL_FLOATS = frozenset({Type.FLOAT16, Type.FLOAT})  # those for which runtimes have every operator, Conv and Gemm too
WIDE_FLOATS = frozenset({Type.FLOAT, Type.DOUBLE})
INDEX_TYPES = frozenset({Type.INT32, Type.INT64})  # those of sizes and indices
FLOAT8S = range(Type.FLOAT8E4M3FN, Type.FLOAT8E5M2FNUZ + 1)  # the four that came with opset 19
# Floats of eight bits or fewer. A Cast to one of them is a quantizer.
TINY_FLOATS = frozenset(
    number for name, number in Type.DataType.items() if name.startswith(("FLOAT4", "FLOAT6", "FLOAT8"))
)


def may_round(dtype: int) -> bool:
    """Whether arithmetic in this type may round, as it may in a type that is unknown."""
    return dtype in FLOATS or dtype in (Type.UNDEFINED, Type.BFLOAT16, Type.COMPLEX64, Type.COMPLEX128)
