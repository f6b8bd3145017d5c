"""The table of axis rules. Adding an operator is one entry here."""

from __future__ import annotations

from functools import cache

import onnx

from untranspose.ir import Node
from untranspose.layout.forms.form import AxisRule, Op, PinnedError, PortGroup, require
from untranspose.layout.rules import copies, einsum, indexing, normalizations, products, reductions, spatial
from untranspose.layout.rules.control_flow import control_flow
from untranspose.layout.rules.pointwise import cast_like, dropout, elementwise, last_axis_bias, on_inputs, quantize
from untranspose.layout.rules.reductions import along
from untranspose.ops import traits
from untranspose.ops.axes import NEEDS, PINNED
from untranspose.ops.traits import MEASURES, VIEWS, names
from untranspose.shapes import Inferred, broadcast_rule, register_shape_rule

OLDEST_OPSET = 7  # before it, broadcasting went by attributes
NEWEST_OPSET = 28  # the rules were checked against the schemas up to here; a later schema pins its operator


_MICROSOFT = "com.microsoft::"

RULES: dict[str, AxisRule] = {
    **dict.fromkeys(traits.ELEMENTWISE, elementwise),
    **dict.fromkeys(traits.REDUCTIONS, reductions.reduce),
    **dict.fromkeys(traits.SEARCHES, along(default=0)),
    **dict.fromkeys(traits.POOLS, spatial.pool),
    **dict.fromkeys(traits.CONVS, spatial.conv),
    **dict.fromkeys(["CumProd", "CumSum"], reductions.cumulative),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], spatial.depth_and_space),
    **dict.fromkeys(traits.LINEAR_QUANTIZATION, quantize),
    **dict.fromkeys(["GatherElements", "Scatter", "ScatterElements"], indexing.by_element),
    **dict.fromkeys(["GatherND", "ScatterND"], indexing.by_tuple),
    **dict.fromkeys(traits.GLOBAL_POOLS, reductions.global_pool),
    **dict.fromkeys(["GroupNormalization", "LRN"], normalizations.across_channels),
    **dict.fromkeys(traits.SOFTMAXES, reductions.softmax),
    **dict.fromkeys(traits.LAST_AXES_NORMALIZATIONS, normalizations.layer_norm),
    **dict.fromkeys(["MatMulInteger", "QLinearMatMul"], products.integer_matmul),
    **dict.fromkeys(traits.RESIZES, spatial.resize),
    **dict.fromkeys(names("BiasGelu FastGelu", _MICROSOFT), last_axis_bias),
    **dict.fromkeys(names("DequantizeLinear QuantizeLinear", _MICROSOFT), quantize),
    **dict.fromkeys(names("QLinearAdd QLinearMul", _MICROSOFT), on_inputs(0, 3)),
    **dict.fromkeys(names("QLinearLeakyRelu QLinearSigmoid", _MICROSOFT), on_inputs(0)),
    _MICROSOFT + "QLinearConcat": copies.concat,
    _MICROSOFT + "QLinearGlobalAveragePool": reductions.quantized_global_pool,
    "Attention": products.attention,
    "BatchNormalization": normalizations.batch_norm,
    "CenterCropPad": copies.center_crop_pad,
    "Clip": on_inputs(0),
    "Compress": indexing.compress,
    "Concat": copies.concat,
    "ConstantOfShape": copies.constant_of_shape,
    "DFT": reductions.fourier,
    "Det": reductions.determinant,
    "Dropout": dropout,
    "DynamicQuantizeLinear": on_inputs(0, outputs=1),
    "Expand": copies.expand,
    "Gather": indexing.gather,
    "Gemm": products.gemm,
    "InstanceNormalization": normalizations.instance_norm,
    "LpNormalization": reductions.lp_normalization,
    "MatMul": products.matmul,
    "MeanVarianceNormalization": reductions.mean_variance,
    "OneHot": indexing.one_hot,
    "Pad": copies.pad,
    "ReverseSequence": copies.reverse_sequence,
    "RotaryEmbedding": products.rotary_embedding,
    "Slice": copies.slice_,
    "Split": copies.split,
    "Tile": copies.tile,
    "TopK": along(),
    "Transpose": spatial.transpose,
    "Trilu": copies.trilu,
}

# Rules for operators whose operands have independent layouts, and which therefore are several sites.
GROUP_RULES = {"CastLike": cast_like, "Einsum": einsum.einsum, **dict.fromkeys(["If", "Loop", "Scan"], control_flow)}


def needs_of(node: Node) -> str:
    return NEEDS.get(node.op, "needs the axes that it works along kept whole")


FROM_PLUGINS: set[str] = set()  # the operators that `register_rule` was given


def register_rule(op: str, rule: AxisRule) -> None:
    """Give the operator `domain::Name` an axis rule.

    Its outputs are taken to have the type and shape of its first input, or under `elementwise` the broadcast shape of
    all inputs. Where that is not so, call `register_shape_rule` afterwards.
    """
    RULES[op] = rule
    FROM_PLUGINS.add(op)
    if "::" in op:
        register_shape_rule(op, broadcast_rule if rule is elementwise else _like_first_input)


def _like_first_input(node: Node) -> list[Inferred]:
    return [Inferred(node.operand().dtype, node.operand().shape)] * len(node.outputs)


@cache
def _is_known(op: str, opset: int) -> bool:
    if "::" in op:
        return True
    is_released = OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op, opset)
    return is_released and onnx.defs.get_schema(op, opset).since_version <= NEWEST_OPSET


def port_groups(op: Op) -> list[PortGroup]:
    """Apply the operator's rule. Raises `PinnedError` if the node must keep its layout."""
    name = op.node.op
    if name not in RULES and name not in GROUP_RULES:
        require(name not in VIEWS, "has a shape that cannot be related to its input's before run time")
        raise PinnedError(PINNED.get(name, "has no axis rule"))
    require(_is_known(name, op.opset), f"has no axis rule for its definition in opset {op.opset}")
    if name in GROUP_RULES:
        return list(GROUP_RULES[name](op))
    forms = RULES[name](op)
    return [PortGroup.of(op.node, forms)] if forms else []


def is_pinned(node: Node) -> bool:
    """Whether no layout can pass through this kind of operator."""
    return not any(node.op in known for known in (RULES, GROUP_RULES, VIEWS, MEASURES))
