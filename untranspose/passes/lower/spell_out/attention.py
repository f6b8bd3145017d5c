"""Attention and RotaryEmbedding. Where onnxruntime's kernel departs from the standard, this follows the kernel."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np
from onnx import TensorProto

from untranspose.ir import Node, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.sizes import Size, exact_div, floor_div
from untranspose.ir.tensor import Array
from untranspose.ops.runtimes import LAST_ATTENTION_KERNEL
from untranspose.ops.types import KERNEL_FLOATS
from untranspose.passes.lower.spell_out.shared import cast, measured, positions, require_lacking, widened
from untranspose.rewrite import (
    Builder,
    DeclinedError,
    Match,
    Replacement,
    op,
    optional,
    parameter,
    require,
    rule,
    shape_of,
)

_MASK, _PAST_KEYS, _PAST_VALUES, _KEY_COUNTS = 3, 4, 5, 6  # among the inputs
_SWAP_HEADS = (0, 2, 1, 3)


@rule(
    op.Attention("queries", "keys", "values", ...),
    "opset 23; float[N,4,5,8] q, float[N,2,7,8] k, float[N,2,7,6] v: y = Attention<is_causal=1>(q, k, v)",
    """opset 23; float[N,5,8] q, float[N,7,8] k, float[N,7,6] v, bool[5,7] m:
    y = Attention<q_num_heads=2, kv_num_heads=2, scale=0.3, softcap=2.0>(q, k, v, m)""",
)
def spell_attention(m: Match, build: Builder) -> Replacement:
    """Attention becomes two MatMuls around a Softmax. A query whose keys are all masked gives zeros."""
    require_lacking(m, build)
    node = m.root
    require(not any(value.uses for value in node.outputs[3:]), "runtimes mask the scores that it returns differently")
    require(m["queries"].dtype == m["values"].dtype, "its queries and values differ in type")
    require(m["queries"].dtype in KERNEL_FLOATS, "it is neither float32 nor float16")
    queries = _by_heads(m["queries"], parameter(node, "q_num_heads"), build)
    new_keys, new_values = (_by_heads(m[name], parameter(node, "kv_num_heads"), build) for name in ("keys", "values"))
    keys, values = (
        build.Concat(past, new, axis=2) if (past := node.input(at)) else new
        for at, new in ((_PAST_KEYS, new_keys), (_PAST_VALUES, new_values))
    )

    turned = build.Transpose(_for_each_head(keys, queries, build), perm=(0, 1, 3, 2))
    scores = build.MatMul(_scaled(node, queries, build), turned)
    if (cap := parameter(node, "softcap", 0)) > 0:
        scores = build.Mul(build.Tanh(build.Div(scores, cap)), cap)
    result = build.MatMul(_shares(node, scores, build), _for_each_head(values, queries, build))
    if len(m.shape("queries")) == 3:
        batch, heads, length, depth = shape_of(result)
        result = build.reshape(build.Transpose(result, perm=_SWAP_HEADS), (batch, length, heads * depth))
    return [result, keys, values]


@rule(
    op.RotaryEmbedding("x", "cosines", "sines", optional("positions")),
    "opset 23; float[N,2,S,8] x, float[N,S,4] c, float[N,S,4] s: y = RotaryEmbedding(x, c, s)",
    """opset 23; float[N,3,12] x, weight[3,2] c, weight[3,2] s, int64[N,3] i: p = Mod(i, 3)
    y = RotaryEmbedding<num_heads=2, interleaved=1, rotary_embedding_dim=4>(x, c, s, p)""",
)
def spell_rotation(m: Match, build: Builder) -> Replacement:
    """A RotaryEmbedding becomes products and sums of the pairs in each head."""
    require_lacking(m, build)
    is_packed = len(m.shape("x")) == 3
    x = _unpacked(m["x"], parameter(m.root, "num_heads"), build) if is_packed else m["x"]
    *outer, depth = shape_of(x)
    turned = parameter(m.root, "rotary_embedding_dim") or depth
    tables = (build.Gather(m[name], m["positions"]) if m.get("positions") else m[name] for name in ("cosines", "sines"))
    cosines, sines = (build.Unsqueeze(table, axes=[2 if is_packed else 1]) for table in tables)

    def part(start: Size, end: Size, step: int = 1) -> Value:
        return build.Slice(x, build.vector([start], x), build.vector([end], x), [3], [step])

    is_interleaved, half = parameter(m.root, "interleaved"), floor_div(turned, 2)
    a, b = (part(0, turned, 2), part(1, turned, 2)) if is_interleaved else (part(0, half), part(half, turned))
    parts = [
        build.Sub(build.Mul(a, cosines), build.Mul(b, sines)),
        build.Add(build.Mul(a, sines), build.Mul(b, cosines)),
    ]
    if is_interleaved:
        parts = [
            build.reshape(build.Concat(*(build.Unsqueeze(each, axes=[4]) for each in parts), axis=4), (*outer, turned))
        ]
    if turned != depth:
        parts.append(part(turned, depth))
    return build.reshape(build.Concat(*parts, axis=3) if parts[1:] else parts[0], m.shape("x"))


def _by_heads(x: Value, heads: int | None, build: Builder) -> Value:
    """As [batch, heads, tokens, depth]."""
    return x if len(shape_of(x)) == 4 else build.Transpose(_unpacked(x, heads, build), perm=_SWAP_HEADS)


def _unpacked(x: Value, heads: int | None, build: Builder) -> Value:
    if not heads:
        raise DeclinedError("it does not say how many heads it has")
    batch, length, width = shape_of(x)
    return build.reshape(x, (batch, length, heads, floor_div(width, heads)))


def _for_each_head(x: Value, queries: Value, build: Builder) -> Value:
    """Keys or values with a copy of each head for every query head that shares it."""
    (batch, heads, *rest), wanted = shape_of(x), shape_of(queries)[1]
    if heads in (1, wanted):
        return x
    if isinstance(copies := exact_div(wanted, heads), int):
        return build.reshape(build.Expand(build.Unsqueeze(x, axes=[2]), [1, 1, copies, 1, 1]), (batch, wanted, *rest))
    group = build.Div(measured(wanted, queries, build), measured(heads, x, build))
    return build.Gather(x, build.Div(positions(wanted, queries, build), group), axis=1)


def _scaled(node: Node, queries: Value, build: Builder) -> Value:
    """The scale goes ahead of the product, which might overflow without it."""
    if (scale := parameter(node, "scale")) is not None:
        return build.Mul(queries, scale)
    if isinstance(depth := shape_of(queries)[3], int):
        return build.Div(queries, math.sqrt(depth))
    return build.Div(queries, build.Sqrt(build.Cast(measured(depth, queries, build), to=queries.dtype)))


def _shares(node: Node, scores: Value, build: Builder) -> Value:
    """The Softmax of the masked scores."""
    bias, limits = _mask_as_bias(node, scores, build), _out_of_reach(node, scores, build)
    if limits:
        zero = build.constant(np.zeros((), numpy_dtype(scores.dtype)))
        bias = build.Where(reduce(build.Or, limits), _filler(scores, build), bias or zero)
    masked = build.Add(scores, bias) if bias else scores
    if node.input(_KEY_COUNTS):  # the unused end of a cache may hold anything
        masked = build.Where(limits[0], -math.inf, masked)
    wide = widened(masked, build) if parameter(node, "softmax_precision") else masked
    shares = cast(build.Softmax(wide, axis=3), scores.dtype, build)
    if bias is None or not (node.input(_MASK) or node.input(_KEY_COUNTS) or _window(node, "left") is not None):
        return shares
    filler = _filler(scores, build)
    is_void = build.Less(
        build.ReduceMax(bias, axes=[len(shape_of(bias)) - 1]), np.nextafter(filler, np.zeros_like(filler))
    )
    return build.Where(is_void, 0, shares)


def _filler(scores: Value, build: Builder) -> Array:
    """What is added to the score of a masked key. By quirk attention-lowest-mask, it is finite in the kernel."""
    dtype = numpy_dtype(scores.dtype)
    return np.array(np.finfo(dtype).min if build.opset <= LAST_ATTENTION_KERNEL else -math.inf, dtype)


def _mask_as_bias(node: Node, scores: Value, build: Builder) -> Value | None:
    if (mask := node.input(_MASK)) is None:
        return None
    shape, total = shape_of(mask), shape_of(scores)[3]
    if mask.dtype == TensorProto.BOOL:
        bias = build.Where(mask, build.constant(np.zeros((), numpy_dtype(scores.dtype))), _filler(scores, build))
    else:
        bias = cast(mask, scores.dtype, build)
    if shape[-1] == total:
        return bias
    missing = build.Sub(build.vector([total], scores), build.vector([shape[-1]], mask))  # those keys are masked
    return build.Pad(bias, build.Concat([0] * (2 * len(shape) - 1), missing, axis=0), -math.inf)


def _window(node: Node, side: str) -> int | None:
    size = parameter(node, f"{side}_window_size", -1)
    return size if size >= 0 else None


def _out_of_reach(node: Node, scores: Value, build: Builder) -> list[Value]:
    """Which keys each query may not see, for each limit on their positions. The limit of a cache's length is first."""
    _, _, length, total = shape_of(scores)
    left, right, is_causal = _window(node, "left"), _window(node, "right"), parameter(node, "is_causal")
    past, counts = node.input(_PAST_KEYS), node.input(_KEY_COUNTS)
    if not (counts or is_causal) and left is None and right is None:
        return []
    keys, limits = positions(total, scores, build), list[Value]()
    own = build.Unsqueeze(positions(length, scores, build), axes=[1])  # each query's place among the keys
    if past:
        own = build.Add(own, measured(shape_of(past)[2], past, build))
    elif counts:
        counts = build.Unsqueeze(counts, axes=[1, 2, 3])
        limits.append(build.Not(build.Less(keys, counts)))
        own = build.Add(own, build.Sub(counts, measured(length, scores, build)))
    ahead = build.Sub(keys, own)
    if left is not None:
        limits.append(build.Less(ahead, -left))
    if right is not None:
        limits.append(build.Greater(ahead, right))
    if is_causal:
        limits.append(is_later := build.Greater(ahead, 0))
        if past and shape_of(node.operand(1))[-2] not in (1, length) and build.opset <= LAST_ATTENTION_KERNEL:
            # Quirk attention-one-query: behind a cache that is not empty, a lone query sees all the new keys.
            is_first = build.Equal(measured(shape_of(past)[2], past, build), 0)
            limits[-1] = build.And(is_later, build.Or(is_first, build.Greater(measured(length, scores, build), 1)))
    return limits
