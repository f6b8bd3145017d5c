"""Operators that can give the wanted shape by themselves, without a view, a second step or computed sizes."""

from __future__ import annotations

import numpy as np

from untranspose.ir import Node
from untranspose.ir.sizes import exact_div, lowest
from untranspose.ops.traits import REDUCTIONS, RESHAPES, SEARCHES
from untranspose.ops.values import KEEPING_LONE_ELEMENTS
from untranspose.passes.canonicalize.algebra.parts import FEW_READERS
from untranspose.rewrite import ANY, Builder, Match, Replacement, const, op, parameter, require, rule
from untranspose.shapes.narrow import takes_scales

_LARGEST_SCALE = 64


def reduced_axes(node: Node) -> set[int]:
    rank, axes = len(node.operand().shape or ()), parameter(node, "axis" if node.op in SEARCHES else "axes", ())
    require(rank and axes != (), "it names no axes")
    return {axis % rank for axis in np.ravel(axes).tolist()}


@rule(
    op(RESHAPES)(op(REDUCTIONS, "ArgMax", "ArgMin")("x", ...).named("reduced"), ...),
    "float[N,3,4] x: r = ReduceSum<keepdims=0>(x, [1])  y = Unsqueeze(r, [1])",
    "float[N,3,4] x: r = ReduceMax(x, [1, -1])  y = Reshape(r, [-1])",
    exact=True,
)
def view_into_reduction(m: Match, build: Builder) -> Replacement:
    """A Squeeze or Unsqueeze of the reduced axes merges into the reduction's `keepdims`."""
    node, shape = m.node("reduced"), m.shape("x")
    axes = reduced_axes(node)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    dropped = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    require(m.shape() in (kept, dropped), "the view does something else")
    return build.like(node, *node.inputs, keepdims=int(m.shape() == kept))


@rule(
    op(KEEPING_LONE_ELEMENTS)("x", ...),
    "float[N,1,4] x: r = ReduceSum<keepdims=0>(x, [1])  y = Neg(r)",
)
def drop_reduction_of_one(m: Match, build: Builder) -> Replacement:
    """The sum, mean, product or extreme of one element is that element."""
    axes = reduced_axes(m.root)
    require(all(m.shape("x")[axis] == 1 for axis in axes), "it reduces several elements")
    return m["x"] if m.shape() == m.shape("x") else build.Squeeze(m["x"], axes=sorted(axes))


@rule(
    op.Reshape(op(RESHAPES)("x", ...).shared().named("view"), const("sizes")),
    "float[N,6] x: a = Unsqueeze(x, [0])  y = Reshape(a, [-1, 2])",
    exact=True,
)
def merge_views(m: Match, build: Builder) -> Replacement:
    """A view before a Reshape is removed, if the Reshape's target copies no size from its input."""
    readers = m["view"].uses
    require(len(readers) <= FEW_READERS and all(node.op == "Reshape" for node, _ in readers), "it is needed anyway")
    return build.like(m.root, m["x"], m["sizes"]) if m.tensor("sizes").numpy().all() else None


@rule(
    op.Squeeze(op.Unsqueeze("x", ...).shared().named("view"), ...)
    | op.Unsqueeze(op.Squeeze("x", ...).shared().named("view"), ...),
    "float[] x: a = Unsqueeze(x, [0])  b = Squeeze(a, [0])  y = Neg(b)",
    exact=True,
)
def cancel_squeezes(m: Match, build: Builder) -> Replacement:
    """A Squeeze and an Unsqueeze of the same axes cancel at any rank."""
    axes = parameter(m.root, "axes")
    return m["x"] if axes and axes == parameter(m.node("view"), "axes") else None


@rule(
    op.Expand(op.Expand("x", ANY), "sizes"),
    "float[1,3] x: a = Expand(x, [2, 3])  y = Expand(a, [4, 1, 1])",
    "float[1,3] x, float[N,2,3] z: a = Expand(x, [2, 3])  s = Shape(z)  y = Expand(a, s)",
    exact=True,
)
def merge_expands(m: Match, build: Builder) -> Replacement:
    """Two Expands in a row are one."""
    is_fixed = all(isinstance(size, int) for size in m.shape())
    merged = build.Expand(m["x"], build.vector(m.shape()) if is_fixed else m["sizes"])
    return merged if merged.shape == m.shape() else None


@rule(
    op.Tile(op.Tile("x", ANY).named("inner"), ANY), "float[N,3] x: a = Tile(x, [2, 1])  y = Tile(a, [2, 3])", exact=True
)
def merge_tiles(m: Match, build: Builder) -> Replacement:
    """Two Tiles in a row are one."""
    repeats = zip(parameter(m.node("inner"), "repeats"), parameter(m.root, "repeats"), strict=False)
    return build.Tile(m["x"], [first * second for first, second in repeats])


@rule(
    op.Pad(op.Pad("x", ..., mode="constant").named("inner"), ..., mode="constant"),
    "float[N,3] x: a = Pad(x, [1, 0, 0, 2])  y = Pad(a, [0, 1, 1, 1], 0.0)",
    exact=True,
)
def merge_pads(m: Match, build: Builder) -> Replacement:
    """Two Pads with one constant are one, unless either crops."""
    both = m.node("inner"), m.root
    first, second = (parameter(node, "pads", ()) for node in both)
    require(first and min(*first, *second) >= 0 and not any(node.input(3) for node in both), "it crops, or has axes")
    a, b = (np.asarray(parameter(node, "constant_value", parameter(node, "value", 0))).item() for node in both)
    require(a == b and (a != 0 or np.signbit(a) == np.signbit(b)), "the constants differ")
    pads = [old + new for old, new in zip(first, second, strict=False)]
    if "pads" in m.root.attributes:
        return build.like(m.root, m["x"], pads=pads)
    return build.like(m.root, m["x"], pads, *m.root.inputs[2:])


@rule(
    op.Resize("x", ...),
    'float[N,2,3,4] x: n = Shape<end=1>(x)  s = Concat<axis=0>(n, [2, 6, 12])  y = Resize<mode="linear">(x, , , s)',
    exact=True,
)
def resize_by_scales(m: Match, build: Builder) -> Replacement:
    """Computed sizes that are whole multiples of the input's are constant scales."""
    sizes = m.root.input(3)
    require(sizes is not None and sizes.tensor is None, "it has no computed sizes")
    require(not parameter(m.root, "axes") and len(m.shape()) == len(m.shape("x")), "it lists its axes")
    require(parameter(m.root, "keep_aspect_ratio_policy", "stretch") == "stretch", "it may not take those sizes")
    require(parameter(m.root, "coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    pairs = list(zip(m.shape(), m.shape("x"), strict=True))
    scales = [1 if new == old else lowest(old) >= 1 and exact_div(new, old) for new, old in pairs]
    require(all(isinstance(scale, int) and 1 <= scale <= _LARGEST_SCALE for scale in scales), "no scale is whole")
    require(takes_scales(m.shape()), "an axis may be too long for float32")
    return build.like(m.root, m["x"], m.root.input(1), np.array(scales, np.float32))
