"""Rules by which scales and shifts vanish into weights and biases."""

from __future__ import annotations

from onnx import TensorProto

from untranspose.passes.fuse.weights.absorbing import absorbed_above, absorbed_below
from untranspose.passes.fuse.weights.affine import STEP, as_batch_norm, step_of
from untranspose.passes.fuse.weights.kept import movable_step, require_editable
from untranspose.passes.fuse.weights.layers import followed_in_float16
from untranspose.rewrite import Builder, DeclinedError, Match, Replacement, const, op, require, rule

_NORM = "weight[6] g, weight[6] b, weight[6] m, positive[6] v"


@rule(
    STEP,
    f"float[N,4,H,W] x, weight[6,2,3,3] w, {_NORM}: c = Conv<group=2, pads=[1,1,1,1]>(x, w)"
    "  y = BatchNormalization(c, g, b, m, v)",
    "float[N,4,H] x, weight[4,3,2] w, weight[6] b, weight[6,1] s: c = ConvTranspose<group=2>(x, w, b)  y = Div(c, s)",
    "float[N,4] x, weight[6,4] w, weight[6] b: c = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)  y = Sub(3.0, c)",
    "float[N,T,4] x, weight[4,6] w, weight[6] b, positive[6,1] s: p = MatMul(x, w)  a = Add(b, p)  r = Relu(a)"
    "  t = Transpose<perm=[0,2,1]>(r)  y = Mul(s, t)",
    "float[N,3,H] x, weight[2,3,1] w: c = Conv(x, w)  h = HardSigmoid(c)  y = Add(h, 1.0)",
    f"float[N,6] x, {_NORM}: n = LayerNormalization(x, g)  y = BatchNormalization(n, g, b, m, v)",
)
def scale_into_layer_before(m: Match, build: Builder) -> Replacement:
    """A scale or a shift is folded into the layer or normalization that computes its input."""
    x, affine = movable_step(m.root, build)
    require(affine.scales or affine.shifts or m.root.op == "BatchNormalization", "it is neutral")
    return absorbed_above(x, affine, build)


@rule(
    STEP,
    "float16[N,2,H] x: w = Constant<value=float16[4,2,1]{13321,47485,10814,44487,13780,9801,15068,13424}>()"
    "  s = Constant<value=float16[4,1]{15092,15040,15611,14415}>()  c = Conv(x, w)  y = Mul(c, s)",
)
def half_scale_into_layer(m: Match, build: Builder) -> Replacement:
    """In float16 a scale goes only into the layer right before it, so that no value between can overflow."""
    require(m.root.output.dtype == TensorProto.FLOAT16, "it is no float16")
    x, affine = step_of(m.root, scales_halves=True)
    if (layer := x.producer) is None or layer.graph is not build.graph:
        raise DeclinedError("no layer comes right before it")
    require(affine.scales and x.only_reader, "it only shifts, or the layer's result is read elsewhere too")
    for node in (layer, m.root):
        require_editable(node, build)
    return followed_in_float16(layer, affine, build)


@rule(
    STEP,
    f"float[N,6,H,W] x, weight[4,3,2,2] w, {_NORM}: n = BatchNormalization(x, g, b, m, v)  y = Conv<group=2>(n, w)",
    "float[N,H,4] x, weight[4] s, weight[4,3,2] w: a = Mul(x, s)  t = Transpose<perm=[0,2,1]>(a)"
    "  y = ConvTranspose<group=2>(t, w)",
    "float[N,3,2] x, weight[3,1] s, weight[6,4] w: a = Add(x, s)  f = Flatten(a)  y = Gemm<alpha=0.5>(f, w)",
    "float[N,4] x, float[N,4] z, weight[4,3] w: a = Div(x, 6.0)  g = Mul(z, a)  y = MatMul(g, w)",
)
def scale_into_layers_after(m: Match, build: Builder) -> Replacement:
    """A scale or a shift is folded into the layers that read its result."""
    x, affine = movable_step(m.root, build)
    require(affine.scales or affine.shifts, "it is neutral")
    return absorbed_below(m.root.output, x, affine, build)


@rule(
    op.BatchNormalization(STEP.named("step"), ...),
    f"float[N,6,H] x, {_NORM}: a = Mul(x, 2.0)  y = BatchNormalization(a, g, b, m, v)",
)
def scale_into_batch_norm(m: Match, build: Builder) -> Replacement:
    """A scale or a shift is folded into the BatchNormalization that reads it."""
    (x, first), (_, second) = movable_step(m.node("step"), build), movable_step(m.root, build)
    return as_batch_norm(x, first.then(second), build)


@rule(
    op("Conv", "ConvTranspose", "Gemm")("x", "w", const("bias")),
    "float[N,3,H] x, weight[2,3,1] w: y = Conv(x, w, [0.0, 0.0])",
)
def drop_zero_bias(m: Match, build: Builder) -> Replacement:
    """A bias of zeros is removed."""
    require(m.root.op != "Gemm" or build.opset >= 11, "Gemm needs a bias before opset 11")
    require(not m.tensor("bias").numpy().any(), "the bias is not zero")
    return build.like(m.root, m["x"], m["w"])
