"""Rules by which scales and shifts vanish into weights and biases."""

from __future__ import annotations

from contextlib import suppress

from untranspose.passes.fuse.weights.absorbing import absorbed_above, absorbed_below
from untranspose.passes.fuse.weights.affine import STEPS, as_arithmetic, as_batch_norm
from untranspose.passes.fuse.weights.kept import movable_step
from untranspose.rewrite import ANY, Builder, DeclinedError, Match, Replacement, const, op, require, rule

STEP = op(STEPS)(ANY, ...)
_NORM = "weight[6] g, weight[6] b, weight[6] m, positive[6] v"


@rule(
    STEP,
    f"float[N,4,H,W] x, weight[6,2,3,3] w, {_NORM}: c = Conv<group=2, pads=[1,1,1,1]>(x, w)"
    "  y = BatchNormalization(c, g, b, m, v)",
    "float[N,4,H] x, weight[4,3,2] w, weight[6] b, weight[6,1] s: c = ConvTranspose<group=2>(x, w, b)  y = Div(c, s)",
    "float[N,4] x, weight[6,4] w, weight[6] b: c = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)  y = Sub(3.0, c)",
    "float[N,T,4] x, weight[4,6] w, weight[6] b, positive[6,1] s: p = MatMul(x, w)  a = Add(b, p)  r = Relu(a)"
    "  t = Transpose<perm=[0,2,1]>(r)  y = Mul(s, t)",
    f"float[N,6] x, {_NORM}: n = LayerNormalization(x, g)  y = BatchNormalization(n, g, b, m, v)",
)
def scale_into_layer_before(m: Match, build: Builder) -> Replacement:
    """A scale or a shift goes into the weights and the bias of the layer or normalization that computes its input."""
    x, affine = movable_step(m.root, build)
    require(affine.scales or affine.shifts or m.root.op == "BatchNormalization", "it is neutral")
    return absorbed_above(x, affine, build)


@rule(
    STEP,
    f"float[N,6,H,W] x, weight[4,3,2,2] w, {_NORM}: n = BatchNormalization(x, g, b, m, v)  y = Conv<group=2>(n, w)",
    "float[N,H,4] x, weight[4] s, weight[4,3,2] w: a = Mul(x, s)  t = Transpose<perm=[0,2,1]>(a)"
    "  y = ConvTranspose<group=2>(t, w)",
    "float[N,3,2] x, weight[3,1] s, weight[6,4] w: a = Add(x, s)  f = Flatten(a)  y = Gemm<alpha=0.5>(f, w)",
    "float[N,4] x, float[N,4] z, weight[4,3] w: a = Div(x, 6.0)  g = Mul(z, a)  y = MatMul(g, w)",
)
def scale_into_layers_after(m: Match, build: Builder) -> Replacement:
    """A scale or a shift goes into the weights and the biases of the layers that read its result."""
    x, affine = movable_step(m.root, build)
    require(affine.scales or affine.shifts, "it is neutral")
    return absorbed_below(m.root.output, x, affine, build)


@rule(
    STEP,
    "float[N,3] x, weight[3] s: a = Sub(x, s)  b = Div(a, 2.0)  y = Add(b, 1.0)",
    f"float[N,6,H] x, {_NORM}: a = Mul(x, 2.0)  y = BatchNormalization(a, g, b, m, v)",
)
def shorten_scales(m: Match, build: Builder) -> Replacement:
    """A chain of scales and shifts is one Mul and one Add, or one BatchNormalization if it holds one."""
    (x, affine), ops = movable_step(m.root, build), [m.root.op]
    with suppress(DeclinedError):
        while len(ops) < 3 and x.producer is not None and x.graph is build.graph and len(x.uses) == 1:
            source, earlier = movable_step(x.producer, build)
            affine, ops, x = earlier.then(affine), [*ops, x.producer.op], source
    if len(ops) > 1 and "BatchNormalization" in ops:
        return as_batch_norm(x, affine, build)
    require(len(ops) > max(1, affine.scales + affine.shifts), "it is as short as it can be")
    return as_arithmetic(x, affine, build)


@rule(
    op("Conv", "ConvTranspose", "Gemm")("x", "w", const("bias")),
    "float[N,3,H] x, weight[2,3,1] w: y = Conv(x, w, [0.0, 0.0])",
)
def drop_zero_bias(m: Match, build: Builder) -> Replacement:
    """A bias of zeros goes."""
    require(m.root.op != "Gemm" or build.opset >= 11, "Gemm needs a bias before opset 11")
    require(not m.tensor("bias").numpy().any(), "the bias is not zero")
    return build.like(m.root, m["x"], m["w"])
