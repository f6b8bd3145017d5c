"""Normalizations and reductions as plain means and sums. They are spelled as PyTorch exports them, which is fused."""

from __future__ import annotations

from onnx import TensorProto

from untranspose.ir import Value
from untranspose.ir.sizes import product
from untranspose.passes.lower.spell_out.lacking import magnitude, require_lacking
from untranspose.rewrite import Builder, DeclinedError, Match, Replacement, op, optional, parameter, require, rule


def _cast(x: Value, dtype: int, build: Builder) -> Value:
    return x if x.dtype == dtype else build.Cast(x, to=dtype)


@rule(
    op("LayerNormalization", "RMSNormalization")("x", "scale", optional("bias")),
    "float[N,3,4] x, weight[3,4] w, weight[3,4] b: y = LayerNormalization<axis=1, epsilon=0.1>(x, w, b)",
    "opset 23; float[N,3,4] x, weight[4] w: y = RMSNormalization(x, w)",
)
def spell_layer_norm(m: Match, build: Builder) -> Replacement:
    """A layer or RMS normalization becomes arithmetic, in float32 as the operator computes it."""
    require_lacking(m, build)
    is_single = m["x"].dtype in (TensorProto.FLOAT, TensorProto.FLOAT16)
    require(is_single and parameter(m.root, "stash_type", 1) == TensorProto.FLOAT, "it does not compute in float32")
    axis, x = parameter(m.root, "axis", -1), _cast(m["x"], TensorProto.FLOAT, build)
    axes = range(axis if axis < 0 else axis - len(m.shape("x")), 0)
    if m.root.op == "LayerNormalization":
        x = build.Sub(x, build.ReduceMean(x, axes=axes))
    spread = build.Add(build.ReduceMean(build.Pow(x, 2.0), axes=axes), parameter(m.root, "epsilon", 1e-5))
    result = build.Mul(_cast(build.Div(x, build.Sqrt(spread)), m["scale"].dtype, build), m["scale"])
    return result if m.get("bias") is None else build.Add(result, m["bias"])


@rule(
    op.GroupNormalization("x", "scale", "bias"),
    "opset 21; float[N,6,H,5] x, weight[6] w, weight[6] b: y = GroupNormalization<num_groups=2>(x, w, b)",
)
def spell_group_norm(m: Match, build: Builder) -> Replacement:
    """A group normalization is an InstanceNormalization of the groups."""
    require_lacking(m, build)
    shape, groups = m.shape("x"), parameter(m.root, "num_groups")
    require(m["x"].dtype == TensorProto.FLOAT, "it is not float32")
    if not isinstance(channels := shape[1], int):
        raise DeclinedError("the number of channels is unknown")
    grouped = build.reshape(m["x"], (shape[0], groups, product([channels // groups, *shape[2:]])))
    epsilon = parameter(m.root, "epsilon", 1e-5)
    if build.opset < 21:  # it had one scale and one bias for each group
        return build.reshape(build.InstanceNormalization(grouped, m["scale"], m["bias"], epsilon=epsilon), shape)
    unit = build.reshape(build.InstanceNormalization(grouped, [1.0] * groups, [0.0] * groups, epsilon=epsilon), shape)
    scale, bias = (build.reshape(m[name], (channels, *[1] * len(shape[2:]))) for name in ("scale", "bias"))
    return build.Add(build.Mul(unit, scale), bias)


@rule(
    op("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")("x", ...),
    "float[N,3,4] x: y = ReduceL1<keepdims=0>(x, [1])",
    "opset 12; float[N,3,4] x: y = ReduceL2(x)",
)
def spell_reduction(m: Match, build: Builder) -> Replacement:
    """A norm, a sum of squares or the logarithm of a sum is a ReduceSum between functions of each element."""
    require_lacking(m, build)
    x, name, axes = m["x"], m.root.op, parameter(m.root, "axes")
    require(axes or not parameter(m.root, "noop_with_empty_axes"), "runtimes disagree on what it does with no axes")
    require(x.dtype != TensorProto.FLOAT16, "its sum could overflow float16")
    terms = x if name == "ReduceLogSum" else magnitude(x, build) if name == "ReduceL1" else build.Mul(x, x)
    total = build.ReduceSum(terms, axes=axes or None, keepdims=parameter(m.root, "keepdims"))
    return build.Sqrt(total) if name == "ReduceL2" else build.Log(total) if name == "ReduceLogSum" else total
