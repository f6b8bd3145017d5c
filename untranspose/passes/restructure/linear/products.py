"""Sums and products, regrouped so that they take less work."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from untranspose.analysis import is_stored
from untranspose.analysis.layers import Layer, plain_layer, private_producer
from untranspose.analysis.weights import added, computed
from untranspose.choose.cost import bytes_of
from untranspose.ops.traits import LAYERS
from untranspose.passes.restructure.linear.maps import applied, as_conv, ungrouped
from untranspose.rewrite import Builder, Match, Replacement, op, require, rule, var
from untranspose.rewrite.guards import require_free_order
from untranspose.rewrite.work import require_less_work


@rule(
    op.Add(op(LAYERS, "Add")(...).named("a"), "b"),
    "float[N,4,6,7] x, weight[5,4,3,3] u, weight[5,4,1,1] w, weight[5] b: p = Conv<pads=[1,1,1,1]>(x, u)"
    "  q = Conv(x, w, b)  y = Add(p, q)",
    "float[N,4,6,7] x, weight[4,1,3,3] w: c = Conv<pads=[1,1,1,1], group=4>(x, w)  y = Add(x, c)",
    "float[N,3,4] x, weight[4,5] u, weight[4,5] w: p = MatMul(x, u)  q = MatMul(x, w)  y = Add(p, q)",
)
def merge_parallel_maps(m: Match, build: Builder) -> Replacement:
    """The sum of two linear layers on one input, or of a layer and its input, is one layer."""
    f, other = plain_layer(m["a"]), m["b"]
    if f is None or m["a"] is other:
        return None
    g = _identity(f) if other is f.source else plain_layer(other) if private_producer(other, m.root) else None
    if g is None or (g.nodes and g.source is not f.source):
        return None
    require_free_order(m.root)
    require(f.axis == g.axis and m.shape("a") == m.shape("b"), "they map other axes, or are broadcast")
    return require_less_work(build, (m.root, *f.nodes, *g.nodes), applied(_overlaid(f, g), f.source, build))


def _identity(like: Layer) -> Layer:
    """With the groups of `like`."""
    require(like.inputs == like.outputs, "the input is broadcast")
    width = like.weights.shape[1]
    weights = computed((like.outputs, width), lambda: np.tile(np.eye(width), (like.group, 1)))
    return Layer(weights, None, like.axis, group=like.group)


def _overlaid(f: Layer, g: Layer) -> Layer:
    """The sum of two layers, if the taps of `g` are among those of `f`."""
    if not f.window and not g.window:
        return replace(f, weights=computed(f.weights.shape, np.add, f.weights, g.weights), bias=added(f.bias, g.bias))
    (f, wide), (g, narrow) = as_conv(f), as_conv(g)
    if f.group != g.group:
        dense = f if f.group == 1 else g
        require(dense.group == 1 and dense.kernel == f.kernel, "zeros between the groups would spread a NaN")
        f, g = ungrouped(f), ungrouped(g)
    require(wide.strides == narrow.strides, "their strides differ")
    places = []
    for at, (outer, inner) in enumerate(zip(f.kernel, g.kernel, strict=True)):
        spacing = wide.dilations[at]
        start, misfit = divmod(wide.pads[at] - narrow.pads[at], spacing)
        is_spaced_alike = inner == 1 or narrow.dilations[at] == spacing
        require(is_spaced_alike and not misfit and 0 <= start <= outer - inner, "their taps do not coincide")
        places.append((start, outer - inner - start))
    weights = computed(f.weights.shape, lambda a, b: a + np.pad(b, [(0, 0), (0, 0), *places]), f.weights, g.weights)
    return replace(f, weights=weights, bias=added(f.bias, g.bias))


@rule(
    op.MatMul(op.MatMul("a", "b").named("left"), "c") | op.MatMul("a", op.MatMul("b", "c")),
    "float[N,40,3] a, float[N,3,50] b, float[50,2] c: p = MatMul(a, b)  y = MatMul(p, c)",
    "float[N,2,40] a, float[N,40,3] b, float[3,50] c: p = MatMul(b, c)  y = MatMul(a, p)",
)
def reorder_products(m: Match, build: Builder) -> Replacement:
    """A product of three matrices is taken in the cheaper order."""
    require_free_order(m.root)
    require(all(len(m.shape(name)) >= 2 for name in "abc"), "a factor is a vector")
    a, b, c = m["a"], m["b"], m["c"]
    require(not is_stored(b), "a table would look like a weight, or a weight no longer")
    result = build.MatMul(a, build.MatMul(b, c)) if m.get("left") else build.MatMul(build.MatMul(a, b), c)
    return require_less_work(build, m.nodes, result)


@rule(
    op("Add", "Sub")(var("x") * "a", var("x") * "b") | op("Add", "Sub")("x", var("x") * "b"),
    "float[N,8,40,50] x, float[N,8,1,1] s: p = Mul(x, s)  y = Add(x, p)",
    "float[N,8,40,50] x, float[8,1,1] a, float[N,8,1,1] b: p = Mul(x, a)  q = Mul(b, x)  y = Sub(p, q)",
)
def factor_out(m: Match, build: Builder) -> Replacement:
    """`x * a + x * b` is `x * (a + b)`, and `x + x * b` is `x * (1 + b)`, where that sum is the smaller tensor."""
    require_free_order(m.root)
    factor = build.like(m.root, m.get("a") or np.ones((), np.float32), m["b"])
    require(2 * bytes_of(factor, build.sizes) <= bytes_of(m["x"], build.sizes), "the factors are as large")
    return require_less_work(build, m.nodes, build.Mul(m["x"], factor))
