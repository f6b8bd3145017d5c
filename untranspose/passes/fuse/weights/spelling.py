"""Rules that give what is left of scales and biases its shortest and fastest spelling."""

from __future__ import annotations

from onnx import TensorProto

from untranspose.ir import Value
from untranspose.ops.traits import DEQUANTIZERS, SCALINGS
from untranspose.passes.fuse.weights.affine import STEP, as_batch_norm
from untranspose.passes.fuse.weights.kept import movable_step, require_editable
from untranspose.rewrite import ANY, Builder, Match, Replacement, op, require, rule

_STEP = STEP.named("first")


@rule(
    op(SCALINGS)(_STEP, ...) | op.Sub(ANY, _STEP),
    "float[N,3,H,W] x, weight[3,1,1] s, weight[1,3,1,1] t: a = Mul(x, s)  y = Add(a, t)",
)
def scale_and_shift_as_batch_norm(m: Match, build: Builder) -> Replacement:
    """A scale and a shift along the channels are one BatchNormalization, which reads its input once."""
    (x, first), (_, second) = movable_step(m.node("first"), build), movable_step(m.root, build)
    affine = first.then(second)
    require(x.dtype == TensorProto.FLOAT and not _is_dequantized(x), "it is no plain float32")
    require(affine.axis is not None or _is_beside_conv(m.root.output), "two scalars are smaller, and no slower")
    return as_batch_norm(x, affine, build)


@rule(op.MatMul("a", "b") + "c", "float[N,4] x, weight[4,3] w, weight[3] b: p = MatMul(x, w)  y = Add(b, p)")
def matmul_and_add_as_gemm(m: Match, build: Builder) -> Replacement:
    """A product of two matrices and a bias are one Gemm."""
    a, b, c = m["a"], m["b"], m["c"]
    require(len(m.shape("a")) == len(m.shape("b")) == 2 and build.opset >= 7, "it multiplies no two matrices")
    require(m.shape() == (m.shape("a")[0], m.shape("b")[1]), "the bias may broadcast the product")
    require(a.dtype == TensorProto.FLOAT and not any(map(_is_dequantized, (a, b))), "it is no plain float32")
    require_editable(m.root, build)
    return build.Gemm(a, b, c)


def _is_dequantized(value: Value) -> bool:
    """Runtimes fuse the arithmetic that follows with the integer operator before."""
    node = value.producer
    return node is not None and (
        node.op in DEQUANTIZERS or (node.op == "Cast" and node.operand().dtype == TensorProto.INT32)
    )


def _is_beside_conv(value: Value) -> bool:
    return len(value.shape or ()) == 4 and any(reader.op == "Conv" for reader in value.readers)
