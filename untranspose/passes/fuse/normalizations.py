"""Standard operators for spelled-out normalizations."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from untranspose.analysis import is_raw
from untranspose.ir import Model, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.sizes import Shape, may_be_zero
from untranspose.ir.tensor import Array
from untranspose.ops.traits import RESHAPES
from untranspose.passes.fuse.standard import require_operator
from untranspose.rewrite import Builder, DeclinedError, Match, Replacement, const, op, require, rule
from untranspose.rewrite.idioms.normalizations import (
    RMS_NORMALIZED,
    STANDARDIZED,
    is_fusable,
    last_axes,
    padded_shape,
    reduced_axes,
)

_SMALLEST_EPSILON = 9e-7


class _Affine:
    """The scale and the bias of a normalization, which its operator wants as values of `shape` along `axes`."""

    def __init__(self, m: Match, build: Builder, axes: Sequence[int], has_bias: bool = True) -> None:
        sizes = m.shape()
        self.shape = tuple(size for axis in axes if isinstance(size := sizes[axis], int) and size)
        require(len(self.shape) == len(axes), "the size of its scale is not known")
        self._build, self._rank, self._dtype = build, len(sizes), numpy_dtype(m.root.output.dtype)
        self._full = tuple(size if axis in axes else 1 for axis, size in enumerate(sizes))
        self.result = m.root.output  # the value that the operator replaces
        scale, bias = m.get("scale"), m.get("bias")
        self._outside: list[tuple[str, Value]] = []
        if all(self._fits(value) for value in (scale, bias) if value):
            if bias and not has_bias:
                self._outside, bias = [("Add", bias)], None
            scale = scale if scale or m.get("bias") else self._take("Mul")
            bias = bias or (self._take("Add") if has_bias else None)
        else:
            self._outside = [(name, value) for name, value in (("Mul", scale), ("Add", bias)) if value]
            scale = bias = None
        self.scale = self._shaped(scale) if scale else self.filled(1)
        self.bias = self._shaped(bias) if bias else None

    def filled(self, number: float) -> Array:
        require(math.prod(self.shape) <= 1 << 14, "a scale of ones would be large")
        return np.full(self.shape, number, self._dtype)

    def around(self, normalized: Value) -> Replacement:
        """The replacement, with the arithmetic that the operator could not take in."""
        for name, value in self._outside:
            normalized = self._build.op(name, normalized, value)
        return {self.result: normalized}

    def _fits(self, value: Value) -> bool:
        return padded_shape(value, self._rank) == self._full and (value.tensor is not None or value.shape == self.shape)

    def _take(self, name: str) -> Value | None:
        """Absorb the result's only reader if it is this operator, and return its other operand."""
        reader = self.result.only_reader
        if reader is None or reader.op != name or reader.attributes:
            return None
        if not self._fits(operand := reader.operand(reader.operand() is self.result)):
            return None
        self.result = reader.output
        return operand

    def _shaped(self, value: Value) -> Value | Array:
        return value if value.tensor is None or value.shape == self.shape else value.tensor.numpy().reshape(self.shape)


def _epsilon(m: Match) -> float:
    require(0 <= m.number("epsilon") < math.inf, "its epsilon is negative")
    return m.number("epsilon")


_SPREAD = "v = ReduceMean(q, [-1])  e = Add(v, 0.1)  d = Sqrt(e)"
_CENTRED = "float[N,3,4] x, weight[4] w, weight[1,4] b: m = ReduceMean(x, [2])  c = Sub(x, m)"


@rule(
    STANDARDIZED,
    """float[N,3,5,4] x, weight[3,1,1] w: m = GlobalAveragePool(x)  c = Sub(x, m)  q = Mul(c, c)
    v = ReduceMean(q, [2, 3])  e = Add(v, 0.1)  d = Sqrt(e)  u = Div(c, d)  y = Mul(u, w)""",
    """float[N,6,5,4] i, weight[2,3] w: t = Transpose<perm=[0,2,3,1]>(i)  x = Reshape(t, [0, 0, 0, 2, 3])
    m = ReduceMean(x, [1, 2, 4])  c = Sub(x, m)  q = Mul(c, c)  v = ReduceMean(q, [1, 2, 4])  e = Add(v, 0.1)
    d = Sqrt(e)  r = Reciprocal(d)  g = Mul(r, w)  y = Mul(c, g)""",
)
def fuse_instance_norm(m: Match, build: Builder) -> Replacement:
    """Standardizing each channel, or group of channels, of each sample is an InstanceNormalization."""
    require_operator(m, build, "InstanceNormalization")
    axes, rank = reduced_axes(m), len(m.shape())
    kept = [axis for axis in range(rank) if axis not in axes]
    require(len(kept) == 2 and kept[0] == 0 and len(axes) > 1, "it is not over the positions of each channel")
    require(not any(may_be_zero(m.shape()[axis]) for axis in axes), "onnxruntime may crash on an empty image")
    # The kernel adds its bias to mean / deviation, which on a flat image is huge.
    may_be_flat = is_raw(m["x"])
    require(_epsilon(m) >= _SMALLEST_EPSILON or not may_be_flat, "its epsilon is too small for a flat image")
    affine, x, perm = _Affine(m, build, kept[1:], has_bias=not may_be_flat), m["x"], (*kept, *axes)
    if is_turned := kept[1] != 1:
        require(kept[1] >= rank - 2 and _was_channels_first(x), "it would take Transposes that do not cancel")
        perm = (0, *range(kept[1], rank), *range(1, kept[1]))
        x = build.Transpose(x, perm=perm)
    bias = affine.filled(0) if affine.bias is None else affine.bias
    result = build.InstanceNormalization(x, affine.scale, bias, epsilon=_epsilon(m))
    return affine.around(build.Transpose(result, perm=np.argsort(perm).tolist()) if is_turned else result)


def _was_channels_first(value: Value) -> bool:
    """Whether it comes from a Transpose to channels-last, directly or through a view that is its only reader."""
    if value.producer is not None and value.producer.op in RESHAPES and len(value.producer.operand().uses) == 1:
        value = value.producer.operand()
    perm = value.producer.attributes.get("perm", ()) if value.producer and value.producer.op == "Transpose" else ()
    return tuple(perm) == (0, *range(2, len(perm)), 1)


@rule(
    STANDARDIZED,
    f"{_CENTRED}  q = Pow(c, 2.0)  {_SPREAD}  u = Div(c, d)  s = Mul(u, w)  y = Add(s, b)",
    f"""{_CENTRED}  q = Mul(c, c)  {_SPREAD}  r = Reciprocal(d)  g = Mul(r, w)  s = Mul(x, g)  t = Mul(m, g)
    o = Sub(b, t)  y = Add(s, o)""",
    """float[N,4] x: s = ReduceSum<keepdims=0>(x, [1])  m = Mul(s, 0.25)  q = Mul(x, x)
    t = ReduceSum<keepdims=0>(q, [1])  p = Div(t, 4.0)  n = Mul(m, m)  v = Sub(p, n)  k = Max(0.0, v)
    l = Unsqueeze(k, [1])  e = Add(l, 0.1)  r = Pow(e, -0.5)  o = Reshape(m, [-1, 1])  c = Sub(x, o)  y = Mul(c, r)""",
)
def fuse_layer_norm(m: Match, build: Builder) -> Replacement:
    """Standardizing along the last axes is a LayerNormalization from opset 17."""
    may_turn = build.once(_has_convs) and not is_fusable(m)
    require(not may_turn, "it waits until layouts are chosen, as it may be faster channels-first")
    return as_layer_norm(m, build)


@rule(STANDARDIZED, f"{_CENTRED}  q = Mul(c, c)  {_SPREAD}  y = Div(c, d)", is_on=False)
def fuse_layer_norm_early(m: Match, build: Builder) -> Replacement:
    """A LayerNormalization is fused before layouts are chosen, even in a model with Convs."""
    return as_layer_norm(m, build)


def _has_convs(model: Model) -> bool:
    return any(node.op == "Conv" for node in model.graph.walk())


def _fusable_axes(m: Match, build: Builder) -> Sequence[int]:
    axes = last_axes(m)
    require(len(axes) == 1 or not build.target.normalizes_one_axis, "the target normalizes only one axis")
    return axes


def as_layer_norm(m: Match, build: Builder) -> Replacement:
    """The LayerNormalization for a match of `STANDARDIZED`."""
    require_operator(m, build, "LayerNormalization")
    affine = _Affine(m, build, axes := _fusable_axes(m, build))
    bias = [] if affine.bias is None else [affine.bias]
    return affine.around(build.LayerNormalization(m["x"], affine.scale, *bias, axis=-len(axes), epsilon=_epsilon(m)))


@rule(
    STANDARDIZED,
    """float[N,3,4] x: m = ReduceMean(x, [1])  c = Sub(x, m)  q = Mul(c, c)  s = ReduceMean(q, [1])
    r = ReduceMean(c, [1])  t = Mul(r, r)  v = Sub(s, t)  k = Max(v, 0.0)  e = Add(k, 0.1)  d = Sqrt(e)
    y = Div(c, d)""",
)
def drop_mean_of_centred(m: Match, build: Builder) -> Replacement:
    """A variance does not subtract the mean again from values that are already centred."""
    require(m.get("residue") and reduced_axes(m), "it takes the mean once")
    return {m["variance"]: m["second moment"]} if m.shape("variance") == m.shape("second moment") else None


@rule(
    STANDARDIZED,
    """float[N,3,H,4] x, weight[3,1,1] w: m = ReduceMean(x, [1])  c = Sub(x, m)  q = Mul(c, c)  v = ReduceMean(q, [1])
    e = Add(v, 0.1)  d = Sqrt(e)  u = Div(c, d)  y = Mul(u, w)""",
)
def fuse_channel_norm(m: Match, build: Builder) -> Replacement:
    """Standardizing the channels of each pixel is a LayerNormalization, for a channels-last target."""
    require(build.target.channels_last, "the target would run the Transposes around it")
    require_operator(m, build, "LayerNormalization")
    rank = len(m.shape())
    require(reduced_axes(m) == (1,) and rank > 2, "it is not along the channels of an image")
    affine, x = _Affine(m, build, [1]), build.Transpose(m["x"], perm=(0, *range(2, rank), 1))
    bias = [] if affine.bias is None else [affine.bias]
    result = build.LayerNormalization(x, affine.scale, *bias, axis=-1, epsilon=_epsilon(m))
    return affine.around(build.Transpose(result, perm=(0, rank - 1, *range(1, rank - 1))))


@rule(
    RMS_NORMALIZED,
    f"opset 23; float[N,4] x, weight[4] w: q = Pow(x, 2.0)  {_SPREAD}  r = Reciprocal(d)  u = Mul(x, r)  y = Mul(w, u)",
)
def fuse_rms_norm(m: Match, build: Builder) -> Replacement:
    """Dividing by the root mean square of the last axes is an RMSNormalization from opset 23."""
    require_operator(m, build, "RMSNormalization")
    affine = _Affine(m, build, axes := _fusable_axes(m, build), has_bias=False)
    return affine.around(build.RMSNormalization(m["x"], affine.scale, axis=-len(axes), epsilon=_epsilon(m)))


_GROUPS = op.InstanceNormalization(op.Reshape("x", ...).named("groups"), const("ones"), const("zeros")).named("unit")
_GROUPED = """opset 21; float[N,6,H,W] x, weight[6,1,1] w: a = Reshape(x, [0, 2, -1])  s = Shape(x)
    b = InstanceNormalization(a, [1.0, 1.0], [0.0, 0.0])  c = Reshape(b, s)  y = Mul(c, w)"""


def _group_count(m: Match) -> int:
    """The number of groups. Declines unless the first Reshape groups whole channels and the second undoes that."""
    shape, groups = m.shape("x"), m.shape("groups")
    require(m.shape() == shape and len(shape) > 2 and len(groups) > 2 and groups[0] == shape[0], "it mixes samples")
    if not isinstance(shape[1], int) or not isinstance(groups[1], int) or not groups[1] or shape[1] % groups[1]:
        raise DeclinedError("its groups are not of whole channels")
    return groups[1]


@rule(op.Reshape(_GROUPS, "sizes"), _GROUPED)
def group_without_measuring(m: Match, build: Builder) -> Replacement:
    """A spelled-out group normalization gets constant Reshape targets, and so needs no Shape node."""
    shape, groups = m.shape("x"), _group_count(m)
    require(m["sizes"].tensor is None and len(m.shape("groups")) < len(shape), "it measures nothing")
    grouped: Shape = (shape[0], groups, shape[1] // groups * shape[2], *shape[3:])  # type: ignore[operator]
    result = build.reshape(build.like(m.node("unit"), build.reshape(m["x"], grouped), m["ones"], m["zeros"]), shape)
    return result if result.producer and result.producer.operand(1).tensor else None
