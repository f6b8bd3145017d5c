"""The pass `remove-no-ops`."""

from __future__ import annotations

import sys

import numpy as np
from onnx import TensorProto as Type

from untranspose.ir import Value
from untranspose.ops.traits import VARIADIC
from untranspose.passes.base import RulePass
from untranspose.rewrite import Builder, Match, Replacement, const, op, optional, parameter, require, rule, rules_in

# For each type, the types that hold every one of its values.
WIDER: dict[int, set[int]] = {Type.FLOAT: {Type.DOUBLE}}
WIDER[Type.FLOAT16] = WIDER[Type.BFLOAT16] = {Type.FLOAT, Type.DOUBLE}
WIDER[Type.INT32] = {Type.INT64, Type.DOUBLE}
WIDER[Type.UINT32] = {Type.UINT64, *WIDER[Type.INT32]}
WIDER[Type.INT16] = {Type.INT32, Type.FLOAT, *WIDER[Type.INT32]}
WIDER[Type.UINT16] = {Type.UINT32, Type.UINT64, *WIDER[Type.INT16]}
WIDER[Type.INT8] = {Type.INT16, Type.FLOAT16, *WIDER[Type.INT16]}
WIDER[Type.UINT8] = {Type.UINT16, *WIDER[Type.UINT16], *WIDER[Type.INT8]}
WIDER[Type.BOOL] = {Type.INT8, Type.UINT8, *WIDER[Type.UINT8]}


def holds_only(value: Value | None, number: float) -> bool:
    return value is not None and value.tensor is not None and bool((value.tensor.numpy() == number).all())


@rule(op.Identity("x"), "float[N] x: a = Relu(x)  y = Identity(a)", exact=True)
def drop_identity(m: Match, build: Builder) -> Replacement:
    """An Identity is removed, unless an output needs it for its name."""
    x, result = m["x"], m.root.output
    cannot_take_name = x.producer is None or x.graph is not result.graph or x.is_output
    is_only_output = all(reader is reader.graph.sink for reader in result.readers)
    return None if cannot_take_name and is_only_output else x


@rule(
    op("Reshape", "Flatten", "Squeeze", "Expand", "Tile", "Slice")("x", ...),
    "float[N,3] x: a = Reshape(x, [0, 3])  y = Neg(a)",
    "float[N,3] x: a = Slice(x, [0], [7], [1])  y = Neg(a)",
    exact=True,
)
def drop_same_shape(m: Match, build: Builder) -> Replacement:
    """A Reshape, Expand, Tile or forward Slice that keeps the shape changes nothing."""
    return m["x"] if m.shape() == m.shape("x") and set(parameter(m.root, "steps", ())) <= {1} else None


@rule(op(VARIADIC)("x") | op.Split("x", ...), "float[N] x: a = Max(x)  y = Neg(a)", exact=True)
def drop_single_operand(m: Match, build: Builder) -> Replacement:
    """A Sum, Mean, Min or Max of one input, and a Split into one part, give their input."""
    return m["x"] if len(m.root.outputs) == 1 else None


@rule(op.Transpose("x"), "float[N,3] x: a = Transpose<perm=[0,1]>(x)  y = Neg(a)", exact=True)
def drop_identity_perm(m: Match, build: Builder) -> Replacement:
    """A Transpose that leaves every axis in place is removed."""
    perm = m.root.attributes.get("perm") or range(len(m.shape("x")))[::-1]
    return m["x"] if list(perm) == sorted(perm) else None


@rule(op.Pad("x", ...), "float[N,3] x: a = Pad(x, [0, 0, 0, 0])  y = Neg(a)", exact=True)
def drop_zero_pad(m: Match, build: Builder) -> Replacement:
    """A Pad whose pads are all 0 is removed."""
    return None if any(parameter(m.root, "pads", [1])) else m["x"]


@rule(op.Resize("x", ...), "float[N,3] x: a = Resize(x, , [1.0, 1.0])  y = Neg(a)", exact=True)
def drop_unit_resize(m: Match, build: Builder) -> Replacement:
    """A Resize to the same sizes, or by scales of 1, is removed."""
    mode = m.root.attributes.get("coordinate_transformation_mode", "")
    require(m.shape() == m.shape("x") and not mode.startswith("tf_"), "it resizes or crops")
    if (sizes := m.root.input(3)) is not None and sizes.shape != (0,):
        return m["x"] if parameter(m.root, "keep_aspect_ratio_policy", "stretch") == "stretch" else None
    return m["x"] if set(parameter(m.root, "scales", ())) == {1} else None  # 1.1 can keep the size, yet resample


@rule(op.Dropout("x", ...), "float[N] x: a = Dropout(x, 0.5)  y = Neg(a)", exact=True)
def drop_dropout(m: Match, build: Builder) -> Replacement:
    """Outside training, a Dropout whose mask is not read gives its input."""
    is_training = not parameter(m.root, "is_test") if build.opset < 7 else np.any(parameter(m.root, "training_mode", 0))
    return None if is_training else m["x"]


@rule(op("Cast", "CastLike")("x", ...), "float[N] x: a = Cast<to=1>(x)  y = Neg(a)", exact=True, keeps_spelling=True)
def drop_same_type(m: Match, build: Builder) -> Replacement:
    """A Cast to the type that its input already has is removed."""
    return m["x"] if m["x"].dtype == m.root.output.dtype != Type.UNDEFINED else None


@rule(
    op("Cast", "CastLike")(op.Cast("x").shared().named("wide"), ...),
    "float[N] x: a = Cast<to=11>(x)  b = Cast<to=1>(a)  y = Neg(b)",
    exact=True,
)
def cancel_casts(m: Match, build: Builder) -> Replacement:
    """A lossless Cast and the Cast back cancel."""
    x = m["x"]
    return x if x.dtype == m.root.output.dtype and m["wide"].dtype in WIDER.get(x.dtype, ()) else None


@rule(
    op.QuantizeLinear(op.DequantizeLinear("q", const("scale"), optional("zero")).shared().named("real"), ...),
    "uint8[N] q: a = DequantizeLinear(q, 0.25)  b = QuantizeLinear(a, 0.25)  y = Cast<to=1>(b)",
    exact=True,
)
def cancel_requantization(m: Match, build: Builder) -> Replacement:
    """A DequantizeLinear and a QuantizeLinear with the same float32 scale and zero point cancel."""
    first, second, scale = m.node("real"), m.root, m.tensor("scale").numpy()
    require(m["q"].dtype == second.output.dtype in (Type.INT8, Type.UINT8, Type.INT16, Type.UINT16), "the types differ")
    types = {m["real"].dtype, m["scale"].dtype, parameter(second, "precision", 0) or Type.FLOAT}
    require(types == {Type.FLOAT} and ((scale > 1e-30) & (scale < 1e30)).all(), "the scale may round")
    same_axes = scale.size == 1 or all(
        parameter(first, key) == parameter(second, key) for key in ("axis", "block_size")
    )
    return m["q"] if same_axes and all(_are_equal(first.input(at), second.input(at)) for at in (1, 2)) else None


def _are_equal(a: Value | None, b: Value | None) -> bool:
    if a is None or b is None:
        return a is b or holds_only(a or b, 0)  # a zero point left out is 0
    return a.tensor is not None and b.tensor is not None and np.array_equal(a.tensor.numpy(), b.tensor.numpy())


class RemoveNoOps(RulePass):
    """Remove operators that return their input unchanged, and pairs of conversions that cancel exactly."""

    name = "remove-no-ops"
    phase = "canonicalize"
    sharpens_shapes = True
    rules = rules_in(sys.modules[__name__])
