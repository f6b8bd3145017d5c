"""Pointwise work moves ahead of an operator that repeats elements, and a one-hot product becomes a Gather."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from untranspose.choose.cost import bytes_of
from untranspose.ir import Node, Tensor, Value
from untranspose.ops.traits import POINTWISE, RESIZES
from untranspose.ops.types import INDEX_TYPES
from untranspose.passes import resizes
from untranspose.passes.propagation import Place, places_before
from untranspose.rewrite import Builder, Match, Replacement, const, op, parameter, require, rule
from untranspose.rewrite.guards import require_free_order
from untranspose.rewrite.work import require_less_work

_LARGEST_REGION = 24  # nodes


@rule(
    op.MatMul(op.Cast(op.Equal("index", const("classes"))), const("w")),
    "int64[N,900,1] i, weight[4,70] w: s = Sub(i, 3)  e = Equal(s, [0, 1, 2, 3])  h = Cast<to=1>(e)  y = MatMul(h, w)",
    exact=True,
)
def comparison_as_gather(m: Match, build: Builder) -> Replacement:
    """A matrix times one-hot rows made by comparing with 0, 1, 2... is a Gather of its rows."""
    classes, shape = m.tensor("classes"), m.shape("index")
    count = m.tensor("w").shape[0]
    require(
        classes.shape[-1:] == (count,) and np.array_equal(classes.numpy().ravel(), range(count)),
        "the classes are not 0, 1, 2...",
    )
    require(shape[-1:] == (1,) and len(classes.shape) <= len(shape), "the indices are no column")
    table = _with_zero_row(m, build)
    rows = build.Min(build.Max(build.Squeeze(m["index"], axes=[len(shape) - 1]), -1), count)  # -1 is the last row too
    return require_less_work(build, m.nodes, build.Gather(table, rows))


@rule(
    op.MatMul(op.OneHot("index", const("depth"), const("values")).named("hot"), const("w")),
    "int64[N,900] i, weight[20,70] w: s = Sub(i, 25)  h = OneHot(s, 20, [0.0, 1.0])  y = MatMul(h, w)",
    exact=True,
)
def one_hot_as_gather(m: Match, build: Builder) -> Replacement:
    """A matrix times a OneHot is a Gather of its rows."""
    require(parameter(m.node("hot"), "axis") in (-1, len(m.shape("index"))), "the classes are not the last axis")
    require(m.tensor("values").numpy().tolist() == [0, 1], "it is not made of 0 and 1")
    table, count = _with_zero_row(m, build), m.tensor("w").shape[0]
    # Negative indices count back from the last of the weights, and one that goes too far comes round to the zeros.
    clipped = build.Min(build.Max(m["index"], -count - 1), count)
    rows = build.Where(build.Less(clipped, 0), build.Add(clipped, count), clipped)
    return require_less_work(build, m.nodes, build.Gather(table, rows))


def _with_zero_row(m: Match, build: Builder) -> Tensor:
    """The weights, and after them what an index out of range gives."""
    weights = m.tensor("w")
    require(len(weights.shape) == 2 and weights.dtype == TensorProto.FLOAT, "the weights are no float32 matrix")
    require(m["index"].dtype in INDEX_TYPES, "the indices are no integers")
    require(np.isfinite(weights.numpy()).all(), "a weight that is not finite spoils the other rows")
    shape = weights.shape[0] + 1, weights.shape[1]
    return weights.derive(shape, lambda w: np.pad(w, [(0, 1), (0, 0)]) + 0)  # as in the product's sums, -0 becomes 0


@rule(
    op(RESIZES, "Tile")("x", ...) | op.Gather(const("x"), "rows", axis=0),
    "float[N,3,40,50] x, weight[3,1,1] b: r = Resize(x, , [1.0, 1.0, 2.0, 3.0])  a = Add(r, b)"
    "  s = Sigmoid(a)  y = Mul(a, s)",
    "float[N,3,400] x: t = Tile(x, [1, 4, 1])  y = Exp(t)",
    "int64[N,900] i, weight[50,8] t, weight[1,1,8] b: g = Gather(t, i)  a = Add(g, b)  s = Tanh(a)  y = Mul(a, s)",
    keeps_spelling=True,
)
def pointwise_before_repeat(m: Match, build: Builder) -> Replacement:
    """An elementwise function moves ahead of a nearest Resize or a Tile, or into the table of a Gather."""
    x, repeater = m["x"], m.root
    require(repeater.op not in RESIZES or resizes.is_nearest(repeater), "it interpolates or crops")
    require(x.tensor is None or len(x.uses) == 1, "the table would be stored twice")
    require(bytes_of(x, build.sizes) < bytes_of(repeater.output, build.sizes), "the result is no larger")
    places = (Place(axis, size) for axis, size in enumerate(m.shape(), -len(m.shape())))
    region = _region(repeater, {place.axis for place in places if 0 in places_before(repeater, place, build)})
    if not region:
        return None
    require_free_order(region[-1])
    small = {repeater.output: x}
    for node in region:
        operands = (
            small.get(value) or _within_rank(value, len(m.shape("x")), build) if value else None
            for value in node.inputs
        )
        small[node.output] = build.like(node, *operands)
    result = build.like(repeater, small[region[-1].output], *repeater.inputs[1:])
    return {region[-1].output: require_less_work(build, (repeater, *region), result)}


def _region(start: Node, free_axes: set[int]) -> list[Node]:
    """The longest run of pointwise nodes that is a function of `start` alone, and has one result that others read."""
    inside, nodes, length = [start.output], list[Node](), 0

    def is_ready(node: Node) -> bool:
        if node.op not in POINTWISE or node in nodes or node.graph is not start.graph or "broadcast" in node.attributes:
            return False
        is_alike = node.output.dtype == start.output.dtype and node.output.shape == start.output.shape
        return is_alike and all(
            value is None or value in inside or _varies_along(value, free_axes) for value in node.inputs
        )

    while len(nodes) < _LARGEST_REGION:
        node = next((reader for value in inside for reader in value.readers if is_ready(reader)), None)
        if node is None:
            break
        nodes.append(node)
        if all(reader in nodes for value in inside for reader in value.readers):
            length = len(nodes)
        inside.append(node.output)
    return nodes[:length]


def _varies_along(value: Value, axes: set[int]) -> bool:
    """Whether it is a constant that varies along no other axes than these."""
    shape = value.shape or ()
    return value.tensor is not None and all(shape[axis] == 1 or axis in axes for axis in range(-len(shape), 0))


def _within_rank(constant: Value, rank: int, build: Builder) -> Value:
    """The constant without its leading axes of size 1, if those would raise the rank of a table."""
    tensor = constant.tensor
    if tensor is None or len(tensor.shape) <= rank:
        return constant
    shape = tensor.shape[-rank:]
    return build.constant(tensor.derive(shape, lambda data: data.reshape(shape)))
