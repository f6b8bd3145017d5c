"""The pass `suit-cpu-kernels`."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from onnx import TensorProto

from untranspose.analysis.layers import plain_layer
from untranspose.ir import Value
from untranspose.ir.sizes import lowest
from untranspose.ir.walks import chain_before, reachable
from untranspose.ops.traits import VIEWS
from untranspose.passes import resizes
from untranspose.passes.base import RulePass
from untranspose.passes.canonicalize.algebra.elements import uniform
from untranspose.passes.propagation import Place, places_before
from untranspose.quirks import keeps_dims
from untranspose.rewrite import ANY, Builder, Match, Replacement, op, parameter, product, require, rule

_BLOCK = 16  # onnxruntime stores the result of a Conv in blocks of this many channels, or of half as many
_HIGHEST_POOL_RANK = 5  # onnxruntime pools over at most three axes


@rule(
    op.Resize(op(VIEWS)(...).shared().named("x"), ..., mode="linear"),
    """float[N,3,4,16] x, weight[16,16] w: p = MatMul(x, w)  t = Transpose<perm=[0,3,1,2]>(p)
    y = Resize<mode="linear">(t, , [1.0, 1.0, 2.0, 4.0])""",
    finite="x",  # the kernel for blocks makes NaN of other infinities
    is_on=False,
)
def resize_in_blocks(m: Match, build: Builder) -> Replacement:
    """A bilinear Resize by whole factors reads a Conv that multiplies by 1, and so runs on blocked channels."""
    shape, scales = m.shape("x"), resizes.scales_of(m.root)
    if len(shape) != 4 or m["x"].dtype != TensorProto.FLOAT or not isinstance(channels := shape[1], int):
        return None
    require(min(map(lowest, shape[1:])) >= 1, "a Conv refuses an empty image")
    require(not m.root.attributes.get("antialias"), "the kernel for blocks ignores `antialias`")
    require(channels % _BLOCK == 0, "its channels fill no whole blocks")
    require(m.root.input(3) is None and scales[:2] == (1, 1), "it is given by sizes, or resizes the channels")
    require(all(scale and scale % 1 == 0 for scale in scales), "its factors are not whole")
    blocked = build.Conv(m["x"], np.ones((channels, 1, 1, 1), np.float32), group=channels)
    return build.like(m.root, blocked, *m.root.inputs[1:])


@rule(
    op.ReduceMean("x", ...),
    "float[N,3,4,5] x: y = ReduceMean(x, [2, 3])",
    "float[N,3,4,5] x: y = ReduceMean<keepdims=0>(x, [2, 3])",
    is_on=False,
)
def mean_as_global_pool(m: Match, build: Builder) -> Replacement:
    """A mean over each channel of an image is a GlobalAveragePool, which is vectorized in any layout."""
    shape, axes = m.shape("x"), np.ravel(parameter(m.root, "axes", ()))
    require(len(shape) <= _HIGHEST_POOL_RANK, "onnxruntime has no pool of this rank")
    positions = list(range(2, len(shape)))
    require(positions and sorted(axis % len(shape) for axis in axes) == positions, "it reduces other axes")
    require(m["x"].dtype == TensorProto.FLOAT and min(map(lowest, shape[1:])) >= 1, "it may be empty, or is no float32")
    require(len(positions) > 1, "a mean over the last axis may belong to a normalization that onnxruntime fuses")
    require(not _is_moment(m.root.output), "a variance is the difference of two such means, which magnifies rounding")
    pooled = build.GlobalAveragePool(m["x"])
    return pooled if keeps_dims(m.root) else build.Squeeze(pooled, axes=positions)


def _is_moment(mean: Value) -> bool:
    """Whether it is a term of mean(x * x) - mean(x) ** 2."""

    def views_and_squares(value: Value) -> list[Value]:
        return [
            node.output
            for node in value.readers
            if node.op in VIEWS or (node.op in ("Mul", "Pow") and node.output.shape == value.shape)
        ]

    terms = reachable([mean], views_and_squares)
    return any(node.op == "Sub" and node.output.shape == term.shape for term in terms for node in term.readers)


@rule(
    op.LayerNormalization(op.Add("a", "b").named("sum"), ...),
    "float[N,3,4] a, weight[4] s: b = Abs(a)  c = Add(a, b)  y = LayerNormalization(c, s)",
    exact=True,
    is_on=False,
)
def sum_before_layer_norm(m: Match, build: Builder) -> Replacement:
    """An Add before a LayerNormalization becomes a Sum, as onnxruntime fuses the Add into a slower kernel."""
    require(m.shape("a") == m.shape("b") and len(m.shape()) == 3, "onnxruntime does not fuse these shapes")
    require(m["sum"].dtype == TensorProto.FLOAT, "it is no float32")
    return {m["sum"]: build.Sum(m["a"], m["b"])}


@rule(
    op.Add("x", op.Where("allowed", 0.0, ANY).shared()),
    """float[N,3] x: s = Shape(x)  c = ConstantOfShape<value=bool[1]{1}>(s)  w = Where(c, 0.0, -1e9)  a = Add(x, w)
    y = Softmax(a)""",
    is_on=False,
)
def drop_open_mask(m: Match, build: Builder) -> Replacement:
    """A mask that allows every position is not added."""
    require(uniform(m["allowed"]), "it may bar a position")
    require(m.shape() == m.shape("x"), "it may enlarge the result")
    return m["x"]


_SHARES = op.Softmax(product(op.MatMul("query", "key"), coefficient="scale")).shared().named("shares")


@rule(
    op.MatMul(op.Where(op.IsNaN(_SHARES), 0.0, "shares"), "value"),
    """float[N,3,8] x, weight[8,8] u, weight[8,8] w: q = MatMul(x, u)  v = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(v)
    s = MatMul(q, k)  p = Softmax(s)  n = IsNaN(p)  g = Where(n, 0.0, p)  y = MatMul(g, v)""",
    finite="shares",
    is_on=False,
)
def drop_idle_guard(m: Match, build: Builder) -> Replacement:
    """Self-attention without a mask needs no IsNaN guard: a NaN among its tokens passes through the values anyway."""
    require(parameter(m.node("shares"), "axis") in (-1, len(m.shape("shares")) - 1), "it normalizes another axis")
    sources = {_tokens_behind(m[name], build, is_turned=name == "key") for name in ("query", "key", "value")}
    require(len(sources) == 1 and None not in sources, "its operands are no projections of the same tokens")
    return build.MatMul(m["shares"], m["value"])


def _tokens_behind(value: Value, build: Builder, *, is_turned: bool) -> Hashable:
    """The input of the dense layer of which `value` is a view, and where each axis of `value` lies in its result.

    None unless the last axis holds the layer's channels, or with `is_turned` the last but one.
    """
    *views, result = chain_before(value, VIEWS)
    layer, shape = plain_layer(result), value.shape or ()
    if layer is None or layer.window or len(shape) < 2:
        return None
    axes = [*range(-len(shape), -2), *((-1, -2) if is_turned else (-2, -1))]
    places: list[Place | None] = [Place(axis, shape[axis]) for axis in axes if shape[axis] != 1]
    for node in filter(None, (view.producer for view in views)):
        places = [place and places_before(node, place, build).get(0) for place in places]
    is_traced = shape[axes[-1]] != 1 and all(places) and places[-1] and places[-1].axis == layer.axis
    return (layer.source, tuple(shape[axis] for axis in axes), *places) if is_traced else None


class SuitCpuKernels(RulePass):
    """Spell operators so that onnxruntime's fastest CPU kernels run them, and drop idle masks and guards."""

    name = "suit-cpu-kernels"
    phase = "lower"  # the loop would undo these spellings
    rules = (resize_in_blocks, mean_as_global_pool, sum_before_layer_norm, drop_open_mask, drop_idle_guard)
