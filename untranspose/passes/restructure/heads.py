"""Other ways to run attention, which pass over its scores less often or within the cache."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto

from untranspose.ir import Value
from untranspose.ir.sizes import may_be_zero
from untranspose.rewrite import Builder, Match, Replacement, op, parameter, require, rule, shape_of
from untranspose.rewrite.idioms.attention import SCALED_ATTENTION

_HEADS = -3  # the axis
_MOST_HEADS = 32


@rule(
    SCALED_ATTENTION,
    "float[N,3,S,4] q, float[N,3,4,T] k, float[N,3,T,5] v, float[N,1,1,T] mask: "
    "s = MatMul(q, k)  t = Mul(s, 0.5)  u = Add(t, mask)  p = Softmax(u)  y = MatMul(p, v)",
    keeps_spelling=True,
    is_on=False,
)
def head_by_head(m: Match, build: Builder) -> Replacement:
    """Attention runs on one head at a time, so that the scores stay in the cache."""
    heads = m.shape()[_HEADS] if len(m.shape()) >= 4 else None
    if not isinstance(heads, int) or not 1 < heads <= _MOST_HEADS:
        return None
    require(m.root.output.dtype == TensorProto.FLOAT and build.opset >= 13, "it needs float32 and opset 13")
    operands = [value for node in m.nodes if node.op == "MatMul" for value in node.inputs if value]
    require(all(len(value.shape or ()) >= 2 for value in operands), "a product with a vector shifts the axes")
    inner = {node.output: node for node in m.nodes}
    parts: dict[Value, Sequence[Value]] = {}

    def by_head(value: Value) -> Sequence[Value]:
        if value not in parts:
            if node := inner.get(value):
                operands = zip(*map(by_head, filter(None, node.inputs)), strict=True)
                parts[value] = [build.op(node.op, *each, **node.attributes) for each in operands]
            else:
                parts[value] = _split(build, value, heads)
        return parts[value]

    return build.Concat(*by_head(m.root.output), axis=_HEADS)


def _split(build: Builder, value: Value, heads: int) -> Sequence[Value]:
    """An operand's share for each head, which is all of it if it is broadcast."""
    size = (1, 1, 1, *shape_of(value))[_HEADS]
    require(size in (1, heads), "an operand may or may not be broadcast over the heads")
    return [value] * heads if size == 1 else build.node("Split", [value], heads, axis=_HEADS, split=[1] * heads).outputs


_SHARES = op.Softmax("scores").shared().named("shares")


@rule(
    op.MatMul(op.Where(op.IsNaN(_SHARES), 0.0, "shares"), "value"),
    "float[N,3,S,4] s, float[N,3,4,5] v: p = Softmax(s)  n = IsNaN(p)  g = Where(n, 0.0, p)  y = MatMul(g, v)",
    keeps_spelling=True,
    is_on=False,
)
def guard_after_product(m: Match, build: Builder) -> Replacement:
    """Attention's IsNaN guard moves from the scores to the result, which may be smaller."""
    shares = m.shape("shares")
    require(m.root.output.dtype == TensorProto.FLOAT and build.opset >= 13, "it needs float32 and opset 13")
    require(min(len(shares), len(m.shape("value"))) >= 2, "a product with a vector shifts the axes")
    require(parameter(m.node("shares"), "axis") in (-1, len(shares) - 1), "it is normalized along another axis")
    require(not may_be_zero(shares[-1]), "there may be no keys")
    is_void = build.IsNaN(build.Slice(m["shares"], [0], [1], [-1]))  # a row shares its sum, so it is NaN as a whole
    zeros = build.ReduceSum(build.Mul(m["value"], 0.0), axes=[-2])  # NaN for a value that is not finite, as before
    return build.Where(is_void, zeros, build.MatMul(m["shares"], m["value"]))
