"""Attention and RotaryEmbedding for their spelled-out forms. The layout solver then packs their heads."""

from __future__ import annotations

import math
from itertools import islice

import numpy as np
from onnx import TensorProto

from untranspose.ir import Node, Value
from untranspose.ir.sizes import Shape, may_be_zero
from untranspose.ir.walks import chain_before
from untranspose.ops.traits import ELEMENTWISE, RESHAPES, VIEWS
from untranspose.passes.canonicalize.algebra.parts import Part, joined_axis, part_of
from untranspose.passes.fuse.masks import attention_mask
from untranspose.passes.fuse.standard import require_operator
from untranspose.rewrite import (
    Builder,
    DeclinedError,
    Match,
    Pattern,
    Replacement,
    op,
    optional,
    parameter,
    require,
    rule,
)
from untranspose.rewrite.idioms.attention import ROTATION, SCALED_ATTENTION, before_swap, repeated_heads
from untranspose.rewrite.idioms.normalizations import padded_shape
from untranspose.rewrite.patterns import number_in

_INPUTS = "opset 23; float[2,4,3,6] q, float[2,4,7,6] k, float[2,4,7,5] v"
_PROJECTED = "weight[6,6] u, weight[6,6] w, weight[6,5] z: q = MatMul(x, u)  k = MatMul(x, w)  v = MatMul(x, z)"
_SCORES = "t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)"


@rule(
    SCALED_ATTENTION,
    f"{_INPUTS}: {_SCORES}  a = Div(s, 3.0)  p = Softmax(a)  y = MatMul(p, v)",
    f"""opset 23; float[2,4,7,6] x, bool[2,1,1,7] c, {_PROJECTED}  {_SCORES}  m = Where(c, 0.0, -1e9)  a = Add(s, m)
    p = Softmax(a)  n = IsNaN(p)  g = Where(n, 0.0, p)  y = MatMul(g, v)""",
    f"""opset 23; float[2,7,6] x, bool[2,7,7] m, {_PROJECTED}  t = Transpose<perm=[0,2,1]>(k)  h = Mul(q, 0.5)
    s = MatMul(h, t)  a = Where(m, -3.4028234663852886e38, s)  p = Softmax(a)  y = MatMul(p, v)""",
)
def fuse_attention(m: Match, build: Builder) -> Replacement:
    """softmax(scale * QKᵀ + mask) V is one operator from opset 23."""
    require_operator(m, build, "Attention")
    require(m.root.output.dtype == TensorProto.FLOAT, "in float16, a mask does not absorb the scores")
    query, key, value = (m.shape(name) for name in ("query", "key", "value"))
    require(len(query) == len(key) == len(value) in (3, 4), "its operands are not all of rank 3 or 4")
    require(query[0] == key[0] == value[0] and m.shape()[:-1] == query[:-1], "it broadcasts along the batch")
    require(key[:-2] == value[:-2] and key[-1] == value[-2], "its keys and values may differ in number")
    require(not any(map(may_be_zero, (*query, *value))), "it may be empty, which onnxruntime refuses")
    scale = math.prod(m.number(name) for name in ("scale", "query scale", "key scale"))
    require(1e-20 < scale < 1e20, "its scale is not positive")

    mask = attention_mask(m, build, query[-2], value[-2])
    inputs = [m["query"], _untransposed(build, m["key"]), m["value"], *filter(None, [mask])]
    heads = 1 if len(query) == 3 else None
    return build.Attention(*inputs, scale=scale, q_num_heads=heads, kv_num_heads=heads)


def _untransposed(build: Builder, key: Value) -> Value:
    """The keys with their last two axes swapped back. They must come from a Transpose, or this would add one."""
    rank = len(key.shape or ())
    swap = (*range(rank - 2), rank - 1, rank - 2)
    chain = (value.producer for value in islice(chain_before(key, VIEWS), 4))
    require(any(node and node.op == "Transpose" for node in chain), "its keys are not transposed")
    if (node := key.producer) and node.op == "Transpose" and (perm := node.attributes.get("perm")):
        combined = [perm[axis] for axis in swap]
        return node.operand() if combined == sorted(combined) else build.Transpose(node.operand(), perm=combined)
    return before_swap(key) or build.Transpose(key, perm=swap)


_GROUPED = "opset 23; float[2,6,3,4] q, float[2,2,5,4] k: u = Unsqueeze(k, [2])  e = Expand(u, [1, 1, 3, 1, 1])"


@rule(
    op.Attention("query", repeated_heads("key"), repeated_heads("value"), optional("mask")),
    f"{_GROUPED}  r = Reshape(e, [0, 6, 5, 4])  y = Attention(q, r, r)",
)
def share_key_heads(m: Match, build: Builder) -> Replacement:
    """Attention reads grouped key and value heads directly, so the nodes that repeat them are removed."""
    require(m.shape("key")[1] == m.shape("value")[1] and len(m.root.outputs) == 1, "keys and values differ in heads")
    inputs = (m["query"], m["key"], m["value"], *filter(None, [m.get("mask")]))
    return build.like(m.root, *inputs, kv_num_heads=None)


def _cached(name: str) -> Pattern:
    return op.Concat(f"past {name}", name).shared().named(f"present {name}")


@rule(
    op.Attention("query", _cached("key"), _cached("value"), optional("mask"), is_causal=0),
    """opset 23; float[2,4,3,6] q, float[2,2,3,6] k, float[2,2,3,6] v, float[2,2,P,6] a, float[2,2,P,6] b:
    c = Concat<axis=2>(a, k)  d = Concat<axis=-2>(b, v)  y = Attention(q, c, d)""",
)
def cache_into_attention(m: Match, build: Builder) -> Replacement:
    """The Concats that append to a key-value cache become Attention's past and present operands."""
    key, value, presents = m.shape("key"), m.shape("value"), [m["present key"], m["present value"]]
    require(len(key) == 4 and len(m.root.outputs) == 1, "its heads are packed, or it has further outputs")
    require(all(joined_axis(m.node(f"present {name}")) == 2 for name in ("key", "value")), "it is no cache")
    windows = (parameter(m.root, f"{side}_window_size", -1) for side in ("left", "right"))
    require(max(windows) < 0, "a cache would shift its window")
    require(key[2] == value[2] and not may_be_zero(key[2]), "the new keys may be none, or not as many as the values")
    readers = {reader for present in presents for reader in present.readers}
    require(readers <= {m.root, m.root.graph.sink} and presents[0] is not presents[1], "other nodes read the cache")
    require(m["query"] not in presents and m.get("mask") not in presents, "the cache is another operand too")
    inputs = [m["query"], m["key"], m["value"], m.get("mask"), m["past key"], m["past value"]]
    node = build.node("Attention", inputs, 3, **m.root.attributes)
    return dict(zip([m.root.output, *presents], node.outputs, strict=True))


_TABLES = "f = Concat<axis=-1>(angles, angles)  c = Cos(f)  s = Sin(f)"
_TURN = "n = Neg(u)  t = Concat<axis=3>(n, l)  a = Mul(x, c)  b = Mul(t, s)  y = Add(a, b)"


@rule(
    ROTATION,
    f"opset 23; float[2,2,3,6] x, float[3,3] angles: {_TABLES}  l = Slice(x, [0], [3], [3])  "
    f"u = Slice(x, [3], [99], [-1])  {_TURN}",
    f"opset 23; float[2,3,2,6] x, float[2,3,1,3] angles: {_TABLES}  l, u = Split<axis=3, num_outputs=2>(x)  {_TURN}",
)
def fuse_rotary_embedding(m: Match, build: Builder) -> Replacement:
    """Rotating the two halves of each head by the angles of its position is one operator from opset 23."""
    require_operator(m, build, "RotaryEmbedding")
    x, shape = m["x"], m.shape("x")
    if len(shape) != 4 or m.shape() != shape or not isinstance(depth := shape[3], int) or depth % 2 or not depth:
        raise DeclinedError("it is not of rank 4 with heads of an even size")
    require(parameter(m.node("turned"), "axis") in (3, -1), "its halves are joined along another axis")
    halves = [Part(x, 3, range(depth // 2)), Part(x, 3, range(depth // 2, depth))]
    require([part_of(m["lower"]), part_of(m["upper"])] == halves, "they are not the two halves of each head")
    tables = padded_shape(m["cos"], 4)
    if tables is None or tables != padded_shape(m["sin"], 4) or tables[3] != depth or 1 not in tables[1:3]:
        raise DeclinedError("its angles differ from head to head")
    require(_has_equal_halves(m["cos"]) and _has_equal_halves(m["sin"]), "the two halves may turn by different angles")

    positions = 2 if tables[1] == 1 else 1
    wanted: Shape = (shape[0], shape[positions], depth // 2)

    def cache(table: Value) -> Value:
        half = build.Slice(table, starts=[0], ends=[depth // 2], axes=[-1])
        half = build.reshape(half, (tables[0], tables[positions], depth // 2))
        return half if half.shape == wanted else build.Expand(half, build.vector(wanted, x))  # it does not broadcast

    if positions == 2:
        return build.RotaryEmbedding(x, cache(m["cos"]), cache(m["sin"]))
    require(isinstance(shape[2], int), "the number of its heads is not known")
    packed = build.reshape(x, (*shape[:2], shape[2] * depth))
    return build.reshape(build.RotaryEmbedding(packed, cache(m["cos"]), cache(m["sin"]), num_heads=shape[2]), shape)


def _has_equal_halves(table: Value) -> bool:
    """Whether the second half of the last axis repeats the first."""
    while table.tensor is None:
        node = table.producer
        if node is None or not node.inputs or not table.shape:
            return False
        if node.op == "Concat":
            is_last = parameter(node, "axis") in (-1, len(table.shape) - 1)
            return is_last and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        source = node.operand(node.op == "Mul" and number_in(node.input(0)) is not None)
        if not source.shape or source.shape[-1] != table.shape[-1] or not _keeps_rows(node, len(source.shape)):
            return False
        table = source
    lower, upper = np.split(table.tensor.numpy(), 2, axis=-1)
    return np.array_equal(lower, upper)


def _keeps_rows(node: Node, rank: int) -> bool:
    """Whether each row along the last axis comes whole from one row, with all its elements treated alike."""
    if node.op in ("Gather", "Slice"):
        axes = parameter(node, "axes", (-1,)) if node.op == "Slice" else (parameter(node, "axis"),)
        return all(axis % rank != rank - 1 for axis in axes)
    is_scaled = node.op == "Mul" and any(number_in(value) is not None for value in node.inputs)
    return is_scaled or node.op in RESHAPES or node.op == "Expand" or (node.op in ELEMENTWISE and len(node.inputs) == 1)
