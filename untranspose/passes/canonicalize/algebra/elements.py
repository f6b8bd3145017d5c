"""Laws of elementwise operators: neutral elements, repeats that change nothing, and signs."""

from __future__ import annotations

from itertools import islice

import numpy as np
from onnx import TensorProto as Type

from untranspose.ir import Tensor, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.walks import chain_before
from untranspose.ops.traits import COPIES, RECURRENT, REPEATS, SUMS, VIEWS
from untranspose.ops.types import WIDE_FLOATS, may_round
from untranspose.ops.values import NEUTRAL, WHOLE_RESULTS
from untranspose.passes.canonicalize.remove_no_ops import WIDER, holds_only
from untranspose.rewrite import ANY, Builder, DeclinedError, Match, Replacement, op, require, rule, var

_KEEPING_UNIFORM = VIEWS | REPEATS
_MOST_ELEMENTS = 1 << 20  # a larger constant is not read
_MOST_STEPS = 8
_ZERO = Tensor.of(np.zeros(1, np.float32))


def uniform(value: Value) -> float | None:
    """The number that all elements of `value` are, if that is known."""
    *_, value = islice(chain_before(value, _KEEPING_UNIFORM), _MOST_STEPS)
    node, tensor = value.producer, value.tensor
    if node is not None and node.op == "Mul" and not may_round(value.dtype):  # a float may be infinite or NaN
        return 0 if any(holds_only(factor, 0) for factor in node.inputs) else None
    if node is not None and node.op == "ConstantOfShape":
        tensor = node.attributes.get("value", _ZERO)
    if tensor is None or not 0 < tensor.size <= _MOST_ELEMENTS or (array := tensor.numpy()).dtype.kind not in "biuf":
        return None
    first: float = array.flat[0].item()
    return first if (array == first).all() else None


def in_place_of_root(m: Match, value: Value) -> Value:
    """`value`, unless the root broadcasts it to another shape."""
    others = (other for other in m.root.inputs if other is not None and other is not value)
    is_kept = all(other.shape == () for other in others) or m.shape() == value.shape
    require(is_kept, "another operand may enlarge the result")
    return value


@rule(
    op(NEUTRAL)("x", "neutral"),
    "float[N,3] x: a = Mul([1.0, 1.0, 1.0], x)  y = Neg(a)",
    "int64[N,3] x: a = Add(x, 0)  y = Neg(a)",
    "int64[2,3] x, int64[2,3] z: k = Mul(z, 0)  a = Add(k, x)  y = Neg(a)",
    exact=True,
)
def drop_neutral(m: Match, build: Builder) -> Replacement:
    """Multiplying by 1, adding 0 to integers and the like change nothing."""
    require(uniform(m["neutral"]) == NEUTRAL[m.root.op], "no operand is neutral")
    require(m.root.op not in SUMS or not may_round(m["neutral"].dtype), "adding 0 to a float clears the sign of -0")
    return in_place_of_root(m, m["x"])


@rule(op(SUMS)("x", "zero"), "float[N,3] x: s = Shape(x)  z = ConstantOfShape(s)  a = Add(x, z)  y = Neg(a)")
def drop_added_zero(m: Match, build: Builder) -> Replacement:
    """Adding 0 to a float changes nothing but the sign of a zero."""
    require(uniform(m["zero"]) == 0, "no operand is 0")
    return in_place_of_root(m, m["x"])


@rule(
    op(RECURRENT)(...),
    "float[4,2,3] x, weight[1,6,3] w, weight[1,6,2] r: h = ConstantOfShape([1, 2, 2])"
    "  y = GRU<hidden_size=2>(x, w, r, , , h)",
)
def drop_zero_state(m: Match, build: Builder) -> Replacement:
    """An LSTM, GRU or RNN starts from zeros by itself."""
    inputs = [None if at in (5, 6) and each and uniform(each) == 0 else each for at, each in enumerate(m.root.inputs)]
    require(tuple(inputs) != m.root.inputs, "no initial state is all zeros")
    while inputs[-1] is None:
        inputs.pop()
    node = build.like(m.root, *inputs).producer
    assert node is not None
    for old, new in zip(m.root.outputs, node.outputs, strict=True):
        new.name = old.name and new.name  # what was left out is still not computed
    return node.outputs


@rule(op("And", "Or", "Max", "Min")("x", "x"), "float[N] x: a = Max(x, x)  y = Neg(a)", exact=True)
def drop_same_operands(m: Match, build: Builder) -> Replacement:
    """An And, Or, Max or Min of a value with itself is that value."""
    return m["x"]


@rule(
    op(WHOLE_RESULTS)(op(WHOLE_RESULTS)(ANY).shared().named("x")) | op.Abs(op.Abs(ANY).shared().named("x")),
    "float[N] x: a = Floor(x)  b = Round(a)  y = Neg(b)",
    exact=True,
)
def drop_repeated(m: Match, build: Builder) -> Replacement:
    """A rounding of a value that is already rounded is removed, and so is a second Abs or Sign."""
    return m["x"] if m.root.op != "Sign" or m.node("x").op == "Sign" else None


@rule(op.Abs(op.Relu(ANY).shared().named("x")), "float[N] x: a = Relu(x)  b = Abs(a)  y = Neg(b)")
def drop_abs_of_relu(m: Match, build: Builder) -> Replacement:
    """Behind a Relu, an Abs changes nothing but the sign of a zero."""
    return m["x"]


@rule(
    op.Neg(op.Neg("x").shared()) | op.Not(op.Not("x").shared()),
    "float[N] x: a = Neg(x)  b = Neg(a)  y = Exp(b)",
    exact=True,
)
def cancel_negations(m: Match, build: Builder) -> Replacement:
    """Two Negs, or two Nots, cancel."""
    return m["x"]


@rule(op("Add", "Sub")("a", -var("b")), "float[N] a, float[2,N] b: n = Neg(b)  y = Add(n, a)", exact=True)
def negation_into_sum(m: Match, build: Builder) -> Replacement:
    """Adding a negated value is subtracting it, and the reverse."""
    return build.op("Sub" if m.root.op == "Add" else "Add", m["a"], m["b"])


@rule(op.Cast(op.Cast("x").named("wide")), "uint8[N] x: a = Cast<to=6>(x)  y = Cast<to=1>(a)", exact=True)
def merge_casts(m: Match, build: Builder) -> Replacement:
    """A lossless Cast before another Cast is removed."""
    first, wide, last = m["x"].dtype, m["wide"].dtype, m.root.output.dtype
    require(wide in WIDER.get(first, ()), "the first Cast may lose something")
    require(Type.FLOAT16 not in (first, wide), "onnxruntime would round elsewhere")  # quirk float16-chain
    require(last in (*WIDER, Type.DOUBLE, Type.INT64), "the last type has rules of its own")
    may_overflow = (
        wide in WIDE_FLOATS and first not in WIDE_FLOATS and last not in (*WIDE_FLOATS, Type.BOOL, *WIDER[first])
    )
    require(not may_overflow, "an integer wraps around where a float does not")
    return build.like(m.root, m["x"])


@rule(
    op.Cast(op(COPIES - {"Split"})(...).named("copied")),
    "float16[N,2] x, float16[N,3] z: a = Cast<to=1>(x)  b = Cast<to=1>(z)  c = Concat<axis=1>(a, b)  t = Transpose(c)"
    "  y = Cast<to=10>(t)",
)
def cancel_casts_around_copies(m: Match, build: Builder) -> Replacement:
    """A lossless Cast and the Cast back cancel, even with operators between them that only move elements."""
    dtype = m.root.output.dtype
    require(m["copied"].dtype in WIDER.get(dtype, ()), "it casts to no narrower type")

    def narrow(value: Value, steps: int) -> Value:
        node = value.producer
        if node is not None and node.op == "Cast" and node.operand().dtype == dtype:
            return node.operand()
        if node is None or node.op not in COPIES - {"Split"} or not steps:
            raise DeclinedError(f"{value.name!r} is not cast from that type")
        require(value.only_reader, f"{value.name!r} is read elsewhere too")
        count = len(node.inputs) if node.op == "Concat" else 1
        return build.like(node, *(narrow(node.operand(at), steps - 1) for at in range(count)), *node.inputs[count:])

    return narrow(m["copied"], _MOST_STEPS)


@rule(
    op.Cast(op.ConstantOfShape("sizes").named("filled")),
    "float[N] x: s = Shape(x)  c = ConstantOfShape<value=int32[1]{7}>(s)  y = Cast<to=1>(c)",
    exact=True,
)
def cast_into_fill(m: Match, build: Builder) -> Replacement:
    """A Cast of a ConstantOfShape is a ConstantOfShape of the new type."""
    number, dtype = uniform(m["filled"]), m.root.output.dtype
    require(number is not None and abs(number) < 2**24, "its number is large")
    require(dtype in (Type.FLOAT, Type.DOUBLE, Type.INT32, Type.INT64, Type.BOOL), "the type has rules of its own")
    return build.like(m.node("filled"), m["sizes"], value=Tensor.of(np.array([number]).astype(numpy_dtype(dtype))))


@rule(op.CastLike("x", "like"), "int32[N] x, float[N] z: a = Neg(z)  y = CastLike(x, a)", exact=True)
def cast_to_known_type(m: Match, build: Builder) -> Replacement:
    """A CastLike to a known type is a Cast, which needs no second input."""
    return build.Cast(m["x"], to=m["like"].dtype, **m.root.attributes) if m["like"].dtype else None
