"""Normalizations and reductions as plain means and sums. They use PyTorch's spelling, which runtimes fuse."""

from __future__ import annotations

from onnx import TensorProto

from untranspose.ir.sizes import product
from untranspose.ops.types import KERNEL_FLOATS
from untranspose.passes.lower.spell_out.shared import cast, magnitude, require_lacking, widened
from untranspose.rewrite import Builder, DeclinedError, Match, Replacement, op, optional, parameter, require, rule


@rule(
    op("LayerNormalization", "RMSNormalization")("x", "scale", optional("bias")),
    "float[N,3,4] x, weight[3,4] w, weight[3,4] b: y = LayerNormalization<axis=1, epsilon=0.1>(x, w, b)",
    "opset 23; float[N,3,4] x, weight[4] w: y = RMSNormalization(x, w)",
)
def spell_layer_norm(m: Match, build: Builder) -> Replacement:
    """A layer or RMS normalization becomes arithmetic, in float32 as the operator computes it."""
    axis = parameter(m.root, "axis", -1)
    if not build.target.normalizes_one_axis or axis in (-1, len(m.shape("x")) - 1):
        require_lacking(m, build)
    is_single = m["x"].dtype in KERNEL_FLOATS
    require(is_single and parameter(m.root, "stash_type", 1) == TensorProto.FLOAT, "it does not compute in float32")
    x = widened(m["x"], build)
    axes = range(axis if axis < 0 else axis - len(m.shape("x")), 0)
    if m.root.op == "LayerNormalization":
        x = build.Sub(x, build.ReduceMean(x, axes=axes))
    spread = build.Add(build.ReduceMean(build.Pow(x, 2.0), axes=axes), parameter(m.root, "epsilon", 1e-5))
    result = build.Mul(cast(build.Div(x, build.Sqrt(spread)), m["scale"].dtype, build), m["scale"])
    return result if m.get("bias") is None else build.Add(result, m["bias"])


@rule(op.MeanVarianceNormalization("x"), "float[N,3,4,5] x: y = MeanVarianceNormalization<axes=[0,2]>(x)")
def spell_standardization(m: Match, build: Builder) -> Replacement:
    """A MeanVarianceNormalization divides the centred values by their root mean square."""
    require_lacking(m, build)
    x, axes, rank = widened(m["x"], build), parameter(m.root, "axes"), len(m.shape("x"))
    require(axes and all(-rank <= axis < rank for axis in axes), "it names no axis, or one that its input lacks")
    axes = sorted({axis % rank for axis in axes})
    # The standard's E[x²] - E[x]² cancels on a nearly flat image, and may fall below 0. See quirk mvn-no-epsilon too.
    centred = build.Sub(x, build.ReduceMean(x, axes=axes))
    deviation = build.Sqrt(build.ReduceMean(build.Mul(centred, centred), axes=axes))
    return cast(build.Div(centred, deviation), m["x"].dtype, build)


@rule(
    op.GroupNormalization("x", "scale", "bias"),
    "opset 21; float[N,6,H,5] x, weight[6] w, weight[6] b: y = GroupNormalization<num_groups=2>(x, w, b)",
)
def spell_group_norm(m: Match, build: Builder) -> Replacement:
    """A group normalization is an InstanceNormalization of the groups."""
    require_lacking(m, build)
    shape, groups = m.shape("x"), parameter(m.root, "num_groups")
    x, scale, bias = (widened(m[name], build) for name in ("x", "scale", "bias"))
    if not isinstance(channels := shape[1], int):
        raise DeclinedError("the number of channels is unknown")
    grouped = build.reshape(x, (shape[0], groups, product([channels // groups, *shape[2:]])))
    epsilon = parameter(m.root, "epsilon", 1e-5)
    if build.opset < 21:  # it had one scale and one bias for each group
        result = build.InstanceNormalization(grouped, scale, bias, epsilon=epsilon)
        return cast(build.reshape(result, shape), m["x"].dtype, build)
    unit = build.reshape(build.InstanceNormalization(grouped, [1.0] * groups, [0.0] * groups, epsilon=epsilon), shape)
    scale, bias = (build.reshape(each, (channels, *[1] * len(shape[2:]))) for each in (scale, bias))
    return cast(build.Add(build.Mul(unit, scale), bias), m["x"].dtype, build)


@rule(
    op("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")("x", ...),
    "float[N,3,4] x: y = ReduceL1<keepdims=0>(x, [1])",
    "opset 12; float[N,3,4] x: y = ReduceL2(x)",
)
def spell_reduction(m: Match, build: Builder) -> Replacement:
    """A norm, a sum of squares or the logarithm of a sum is a ReduceSum between functions of each element."""
    require_lacking(m, build)
    x, name, axes = widened(m["x"], build), m.root.op, parameter(m.root, "axes")
    require(axes or not parameter(m.root, "noop_with_empty_axes"), "runtimes disagree on what it does with no axes")
    terms = x if name == "ReduceLogSum" else magnitude(x, build) if name == "ReduceL1" else build.Mul(x, x)
    total = build.ReduceSum(terms, axes=axes or None, keepdims=parameter(m.root, "keepdims"))
    result = build.Sqrt(total) if name == "ReduceL2" else build.Log(total) if name == "ReduceLogSum" else total
    return cast(result, m["x"].dtype, build)
