"""Bounds that a quantizer makes needless, and Transposes that fold into a quantized weight."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto as Type

from untranspose.ir import Value
from untranspose.ir.elements import numpy_dtype
from untranspose.passes.canonicalize.algebra.bounds import bounded, bounds_of
from untranspose.passes.growth import replaceable
from untranspose.rewrite import Builder, Match, Replacement, const, op, optional, parameter, require, rule, var

_SAFE_STEP = 0.49  # a bound this near to the last step rounds to it, however the division is done


@rule(
    op.QuantizeLinear(bounded(var("x"), "bound").named("bounded"), const("scale"), optional(const("zero"))),
    "float[N,3] x: a = Relu(x)  y = QuantizeLinear(a, 0.25)",
    "float[N,3] x: a = Clip(x, 0.0, 1.0)  y = QuantizeLinear(a, 0.00392156862)",
    exact=True,
)
def drop_bound_of_quantizer(m: Match, build: Builder) -> Replacement:
    """A Relu or a Clip goes if the quantizer behind it saturates at the same values, or sooner."""
    dtype, scale = m.root.output.dtype, m.tensor("scale").numpy()
    require(dtype in (Type.INT8, Type.UINT8, Type.INT16, Type.UINT16), "it gives no integers of 8 or 16 bits")
    types = {m["x"].dtype, m["scale"].dtype, parameter(m.root, "precision", 0) or Type.FLOAT}
    require(types == {Type.FLOAT} and (scale > 0).all(), "its scale is no positive float32")
    zero = m.tensor("zero").numpy().ravel() if m.get("zero") else 0
    low, high = (bound / scale.astype(np.float64).ravel() + zero for bound in bounds_of(m.node("bounded"), m, "bound"))
    steps = np.iinfo(numpy_dtype(dtype))
    require((low <= steps.min + _SAFE_STEP).all() and (high >= steps.max - _SAFE_STEP).all(), "the bound is tighter")
    return build.like(m.root, m["x"], *m.root.inputs[1:])


@rule(
    op.Transpose(op.DequantizeLinear(const("weight"), const("scale"), optional(const("zero"))).named("real")),
    "opset 21; float[N,4] x, positive[3,2] s: q = Constant<value=int8[3,4]{1,2,3,4,5,6,7,-8,0,1,-2,3}>()"
    "  w = DequantizeLinear<axis=1, block_size=2>(q, s)  t = Transpose(w)  y = MatMul(x, t)",
    exact=True,
    caveat="lets onnxruntime use MatMulNBits, which is much faster but rounds its input to int8 unless the session "
    "option session.qdq_matmulnbits_accuracy_level is 1, as it is in verification",
)
def transpose_into_blocks(m: Match, build: Builder) -> Replacement:
    """A weight that is quantized in blocks is stored transposed, so that runtimes find it right at its MatMul."""
    node, rank = m.node("real"), len(m.shape("weight"))
    require(parameter(node, "block_size", 0) and len(m.shape("scale")) == rank, "it is not quantized in blocks")
    perm = list(m.root.attributes.get("perm") or range(rank)[::-1])

    def turned(value: Value) -> Value:
        old = replaceable(value, build)
        require(len(old.shape) == rank, "its zero point has another rank")
        return build.constant(old.derive(tuple(old.shape[at] for at in perm), lambda a: a.transpose(perm)), value.name)

    return build.like(node, *map(turned, filter(None, node.inputs)), axis=perm.index(parameter(node, "axis") % rank))
