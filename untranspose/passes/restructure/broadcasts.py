"""Removes explicit broadcasts that their readers do not need."""

from __future__ import annotations

from onnx import TensorProto

from untranspose.analysis import is_stored
from untranspose.ir import Value
from untranspose.ir.sizes import Shape, exact_div
from untranspose.ir.sizes import product as size_of
from untranspose.ops.traits import ELEMENTWISE, ONE_WAY_BROADCASTING, REPEATS, RESHAPES
from untranspose.rewrite import ANY, Builder, Match, Replacement, either, op, product, require, rule
from untranspose.rewrite.idioms.attention import swapped
from untranspose.shapes.rules import broadcast_shapes

_REPEAT = op(REPEATS)("x", ANY)
_READER, _EXPANDED = op(ELEMENTWISE - ONE_WAY_BROADCASTING), _REPEAT.shared().named("expanded")


@rule(
    either(*(_READER(*[ANY] * position, _EXPANDED, ...) for position in range(3))),
    "float[N,3] a, float[1,3] b: s = Shape(a)  e = Expand(b, s)  y = Div(a, e)",
    exact=True,
)
def broadcast_in_place(m: Match, build: Builder) -> Replacement:
    """An Expand or Tile is removed where its reader broadcasts anyway, as in `x / norm.expand_as(x)`."""
    return _without_repeat(m, build)


@rule(
    op.MatMul(_EXPANDED, ANY) | op.MatMul(ANY, _EXPANDED),
    "float[4,2,3] a, float[1,3,5] b: e = Tile(b, [4, 1, 1])  y = MatMul(a, e)",
)
def broadcast_in_matmul(m: Match, build: Builder) -> Replacement:
    """An Expand or Tile over the batch of a MatMul is removed. Its kernel may then sum in another order."""
    return _without_repeat(m, build)


def _without_repeat(m: Match, build: Builder) -> Value:
    expanded, matrix = m["expanded"], 2 * (m.root.op == "MatMul")
    require(build.opset >= 8, "not every operator broadcasts before opset 8")
    require(m.root.op != "Pow" or m.root.inputs[1] is not expanded, "a scalar exponent has a kernel of its own")
    require(m.node("expanded").op == "Expand" or _only_repeats_units(m.shape("x"), m.shape("expanded")), "it tiles")
    inputs = [m["x"] if value is expanded else value for value in m.root.inputs]
    shapes = [value.shape for value in inputs if value]
    if matrix:
        is_batch = all(len(shape or ()) >= 2 for shape in shapes) and m.shape("x")[-2:] == m.shape("expanded")[-2:]
        require(is_batch, "it repeats a matrix axis")
        require(m.root.operand(1) is not expanded or not is_stored(expanded), "a table would look like a weight")
        shapes = [shape and shape[:-2] for shape in shapes]
    wanted = m.shape()[: len(m.shape()) - matrix]
    require(wanted in shapes or broadcast_shapes(shapes) == wanted, "the other operands are smaller")
    return build.like(m.root, *inputs)


def _only_repeats_units(before: Shape, after: Shape) -> bool:
    return all(old in (1, new) for old, new in zip(reversed(before), reversed(after), strict=False))


_SHARED = op(RESHAPES)(_REPEAT.named("expanded"), ...).named("heads")
_TURNED = swapped(product(_SHARED, coefficient="early")).named("turned")


@rule(
    op.MatMul("a", product(_TURNED | _SHARED, coefficient="late")),
    """float[2,6,S,4] q, float[2,2,4,T] k: u = Unsqueeze(k, [2])  e = Expand(u, [2, 2, 3, 4, 1])
    r = Reshape(e, [2, 6, 4, -1])  s = Mul(r, 0.5)  y = MatMul(q, s)""",
    """float[2,6,S,4] q, float[2,2,5,4] k: u = Unsqueeze(k, [2])  e = Expand(u, [2, 2, 3, 5, 4])
    r = Reshape(e, [2, 6, 5, 4])  t = Transpose<perm=[0,1,3,2]>(r)  y = MatMul(q, t)""",
    """float[2,6,S,4] q, float[2,2,5,4] k: u = Unsqueeze(k, [2])  e = Expand(u, [2, 2, 3, 5, 4])
    r = Reshape(e, [2, 6, 5, 4])  f = Reshape(r, [12, 5, 4])  t = Transpose<perm=[0,2,1]>(f)
    b = Reshape(t, [2, 6, 4, 5])  y = MatMul(q, b)""",
)
def group_query_heads(m: Match, build: Builder) -> Replacement:
    """Query heads that share a key or value head become more rows of one product, so that head is not copied."""
    queries, heads, single, repeated = m.shape("a"), m.shape("heads"), m.shape("x"), m.shape("expanded")
    rank = len(heads)
    require(not is_stored(m["x"]), "a table would look like a weight")
    require(len(queries) == rank >= 3 and queries[:-2] == heads[:-2], "its operands differ in their heads")
    require(len(single) == rank + 1 and single == (*repeated[:-3], 1, *repeated[-2:]), "it repeats more than heads")
    require(heads == (*repeated[:-4], size_of(repeated[-4:-2]), *repeated[-2:]), "the copies do not become heads")
    require(isinstance(repeated[-3], int) and exact_div(heads[-3], repeated[-3]), "the groups have no fixed size")
    shared = build.reshape(_unviewed(m["x"]), (*single[:-3], *single[-2:]))
    if m.get("turned") is not None:
        shared = build.Transpose(shared, perm=(*range(rank - 2), rank - 1, rank - 2))
    scale = m.number("late") * m.bound.get("early", 1.0)
    require(scale == 1 or m["a"].dtype == TensorProto.FLOAT, "only in float32 may the scale move to the queries")
    rows = m["a"] if scale == 1 else build.Mul(m["a"], scale)
    grouped = build.reshape(rows, (*single[:-3], repeated[-3] * queries[-2], queries[-1]))
    return build.reshape(build.MatMul(grouped, shared), m.shape())


def _unviewed(value: Value) -> Value:
    """The value before the Reshape that only made room for the repeats."""
    source = value.producer.operand() if value.producer and value.producer.op in RESHAPES else value
    return source if size_of(source.shape or ()) == size_of(value.shape or ()) else value
