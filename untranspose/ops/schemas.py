"""What the standard says of an operator in one opset."""

from __future__ import annotations

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from typing import NamedTuple

from onnx import TensorProto, defs, helper

from untranspose.ir.graph import Attribute
from untranspose.ops.traits import names

TYPE_NAMES = {number: f"tensor({name.lower()})" for name, number in TensorProto.DataType.items()}  # as in schemas
# Added after onnx 1.17. A rule, a target or a manifest that names one must still load where onnx is older.
_RECENT = names(
    """Attention BitCast CausalConvWithState CumProd DequantizePacked Expm1 GeGLU GroupedMatMul LinearAttention Log1p
    LogCumSumExp Pack RMSNormalization RotaryEmbedding SwiGLU Swish TensorScatter Unpack"""
)
# These are in no opset, but onnxruntime takes them in the default domain.
_RUNTIME_EXTRAS = names(
    """Affine Crop DisentangledAttention_TRT DynamicSlice EfficientNMS_TRT GivenTensorFill GRUUnit ImageScaler
    MemcpyFromHost MemcpyToHost MultilevelCropAndResize_TRT ParametricSoftplus PyramidROIAlign_TRT Scale ScaledTanh
    SimplifiedLayerNormalization"""
)
# Those that onnxruntime's own tools write at any opset, even one that predates the operator.
AT_ANY_OPSET = names("LayerNormalization SimplifiedLayerNormalization")
# The standard defines these by a function body that is good enough to run in their place.
WELL_DEFINED = names("BlackmanWindow CenterCropPad HammingWindow HannWindow LogSoftmax Softmax SwiGLU")
# Such a body may use these even if a target lacks them, since they can be spelled out in their turn.
SIMPLE_STEPS = names("CastLike GreaterOrEqual LessOrEqual Neg Reciprocal Swish Trilu")


def standard_operators() -> list[str]:
    return sorted({*_RECENT, *(schema.name for schema in defs.get_all_schemas() if not schema.domain)})


def check_spelling(op: str) -> None:
    """Raise `ValueError` for a name without a domain that is no operator in any opset."""
    if "::" in op or op in _RECENT or op in _RUNTIME_EXTRAS or defs.has(op):
        return
    known = {name.lower(): name for name in (*standard_operators(), *_RUNTIME_EXTRAS)}
    close = get_close_matches(op.lower(), known, n=1)
    advice = f"did you mean {known[close[0]]}?" if close else "write one of another domain as domain::Name"
    raise ValueError(f"there is no operator named {op!r}; {advice}")


def first_version(op: str) -> int:
    """The version of its domain to import for `domain::Name`: 1, unless onnx knows that the operator came later."""
    domain, _, name = op.rpartition("::")
    latest = defs.get_schema(name, domain).since_version if defs.has(name, domain) else 1
    return next((version for version in range(1, latest) if defs.has(name, version, domain)), latest)


class Schema(NamedTuple):
    defaults: Mapping[str, Attribute]  # every attribute, with None where it has no default
    inputs: tuple[str, ...]
    types: tuple[frozenset[str], ...]  # that each input takes, written as `tensor(float)`
    like_first: tuple[bool, ...]  # whether each input must have the type of the first


@cache
def schema_of(op: str, opset: int) -> Schema | None:
    """None where the default domain has no such operator in this opset."""
    if (
        opset > defs.onnx_opset_version()
        or not defs.has(op, opset)
        or (schema := defs.get_schema(op, opset)).deprecated
    ):
        return None
    defaults = {
        name: _plain(helper.get_attribute_value(each.default_value)) if each.default_value.type else None
        for name, each in schema.attributes.items()
    }
    return Schema(
        defaults,
        tuple(each.name for each in schema.inputs),
        tuple(frozenset(each.types) for each in schema.inputs),
        tuple(each.type_str == schema.inputs[0].type_str for each in schema.inputs),
    )


def _plain(content: Attribute) -> Attribute:
    if isinstance(content, list):
        return tuple(map(_plain, content))
    return content.decode() if isinstance(content, bytes) else content
