"""A scale and a shift for each channel: which nodes compute one, and which operators it can cross."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from untranspose.ir import Node, Value
from untranspose.ir.sizes import may_be_zero
from untranspose.ir.tensor import Array
from untranspose.ops.traits import HOMOGENEOUS, MAXIMA, MULTIPLICATIVE, RECTIFIERS, SCALINGS
from untranspose.ops.types import FLOATS
from untranspose.passes.fuse.weights.arithmetic import Rounded, exact
from untranspose.passes.padding import averages_zeros, fill_of, is_padded
from untranspose.passes.propagation import Place, place_after, places_before
from untranspose.rewrite import ANY, CONSTANT, Builder, DeclinedError, op, parameter, require

_ARITHMETIC = op("Add", "Div", "Mul", "Sub")
STEP = _ARITHMETIC(ANY, CONSTANT) | op.Sub(CONSTANT, ANY) | op("BatchNormalization", "Neg")(...)

LARGEST = 2.0**20  # a larger constant is a mask or rounds on purpose, so it must stay where it is
LARGEST_OFFSET = 256.0  # a larger shift loses too many digits when later arithmetic cancels it
LONGEST_NEW_VECTOR = 4096  # elements by which one rewrite may make the file grow
_SMALLEST_SHARE = 2.0**-16  # a term that is smaller beside another one is an epsilon
_LARGEST_PLAIN_TERM = 16.0  # up to here, rounding a term changes a sum by less than 1e-6


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`. Each is a float64 number, or a vector along `axis`, which counts from the end."""

    scale: Array = field(default_factory=lambda: np.array(1.0))
    shift: Array = field(default_factory=lambda: np.array(0.0))
    axis: int | None = None

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    @property
    def length(self) -> int:
        return max(self.scale.size, self.shift.size)

    def without_shift(self) -> Affine:
        return Affine(self.scale, axis=self.axis if self.scale.ndim else None)

    def without_scale(self) -> Affine:
        return Affine(shift=self.shift, axis=self.axis if self.shift.ndim else None)

    def then(self, other: Affine) -> Affine:
        require(self.axis is None or other.axis in (None, self.axis), "the constants lie along different axes")
        return Affine(self.scale * other.scale, other.of_term(self.shift), self.axis or other.axis)

    def of_term(self, term: Array) -> Array:
        """Applied to a constant term of a sum. Declines a large one: if the sum cancels it, its error remains."""
        scaled = term * self.scale
        is_large = np.maximum(abs(term), abs(scaled)) > LARGEST_OFFSET
        require(not (is_large & (abs(self.scale) != 1)).any(), "scaling so large a term would cost digits")
        require_both_terms(scaled, self.shift)
        return np.asarray(scaled + self.shift)

    def along(self, axis: int, length: int) -> tuple[Array, Array]:
        """The scale and the shift as vectors for the channels of a layer."""
        require(self.axis is None or (self.axis, self.length) == (axis, length), "the constant lies along another axis")
        return np.broadcast_to(self.scale, length), np.broadcast_to(self.shift, length)

    def placed(self, numbers: Array) -> Array:
        """The scale or the shift, in the shape that broadcasts along its axis."""
        return numbers.reshape(-1, *[1] * (-self.axis - 1)) if self.axis and numbers.ndim else numbers

    def fits(self, value: Value) -> bool:
        """Whether it leaves the shape of `value` as it is."""
        shape = value.shape or ()
        return self.axis is None or (len(shape) >= -self.axis and shape[self.axis] == self.length)


def require_both_terms(first: Array, second: Array) -> None:
    """Decline to add two constants ahead of time if `x + first + second` would lose `second`, in any element.

    Where x cancels `first`, `second` is the whole result, as in `1 - p + 1e-8` and `x - 500000.3 + 0.01`. Where
    `second` cancels `first`, as in `x + 2**23 - 2**23`, the two are there to round x.
    """
    least_share = np.where(abs(first) > _LARGEST_PLAIN_TERM, 1 / LARGEST_OFFSET, _SMALLEST_SHARE)
    is_swallowed = np.minimum(abs(second), abs(first + second)) < least_share * abs(first)
    require(not (is_swallowed & (second != 0)).any(), "one term would swallow the other")


def step_of(node: Node, *, scales_halves: bool = False) -> tuple[Value, Affine]:
    """The input of a node that only scales and shifts it, and by how much. Any other node declines."""
    require(
        node.op in SCALINGS and node.output.dtype in FLOATS and node.graph.model.opset >= 7,
        "it is no float scale or shift",
    )
    with np.errstate(all="ignore"):
        x, affine = _batch_norm(node) if node.op == "BatchNormalization" else _arithmetic(node)
    is_moderate = 1 / LARGEST**2 < abs(affine.scale).max() < LARGEST and abs(affine.shift).max() < LARGEST
    require(is_moderate, "the constant is extreme")
    may_scale = scales_halves or x.dtype != TensorProto.FLOAT16
    require(may_scale or not affine.scales, "in float16 a moved scale may overflow or drift")
    require(affine.fits(x), "the constant broadcasts its operand")
    return x, affine


def _arithmetic(node: Node) -> tuple[Value, Affine]:
    if node.op == "Neg":
        return node.operand(), Affine(np.array(-1.0))
    is_reversed = node.operand().tensor is not None
    x, constant = node.operand(is_reversed), node.operand(not is_reversed)
    if x.tensor is not None or constant.tensor is None or (is_reversed and node.op == "Div"):
        raise DeclinedError("it has no constant factor or term")
    shape = constant.tensor.shape
    axes = [axis - len(shape) for axis, size in enumerate(shape) if size != 1]
    require(len(axes) <= 1 and constant.tensor.size, "the constant varies along several axes")
    require(len(shape) <= len(x.shape or ()), "the constant may raise the rank")
    numbers, axis = exact(constant).squeeze(), axes[0] if axes else None
    if node.op in MULTIPLICATIVE:
        return x, Affine(numbers if node.op == "Mul" else 1 / numbers, axis=axis)
    if node.op == "Sub" and is_reversed:
        return x, Affine(np.array(-1.0), numbers, axis)
    return x, Affine(shift=numbers if node.op == "Add" else -numbers, axis=axis)


def _batch_norm(node: Node) -> tuple[Value, Affine]:
    require(len(node.outputs) == 1 and not parameter(node, "training_mode", 0), "it is in training mode")
    x, (gain, bias, mean, variance) = node.operand(), map(exact, node.inputs[1:])
    rank = len(x.shape or ())
    require(rank >= 2 and parameter(node, "spatial", 1) and gain.size, "it has no statistics for each channel")
    scale = gain / np.sqrt(variance + parameter(node, "epsilon"))
    return x, Affine(scale, bias - mean * scale, 1 - rank)


def as_arithmetic(x: Value, affine: Affine, build: Builder) -> Value:
    """`affine` of `x` as a Mul and an Add, leaving out either if it would do nothing."""
    require(affine.length <= LONGEST_NEW_VECTOR, "the file would grow")
    if affine.scales:
        x = build.Mul(x, Rounded(affine.placed(affine.scale), x.dtype))
    return build.Add(x, Rounded(affine.placed(affine.shift), x.dtype)) if affine.shifts else x


def as_batch_norm(x: Value, affine: Affine, build: Builder) -> Value:
    """`affine` of `x` in one node."""
    require("BatchNormalization" not in build.target.slow_operators, "the target runs BatchNormalization slower")
    shape = x.shape or ()
    if len(shape) < 2 or not isinstance(channels := shape[1], int):
        raise DeclinedError("the number of channels is unknown")
    require(channels <= LONGEST_NEW_VECTOR, "the file would grow")
    # A variance and an epsilon whose sum is exactly 1. Some runtimes refuse an epsilon of 0.
    epsilon = 2.0**-10
    vectors = (*affine.along(1 - len(shape), channels), np.zeros(channels), np.full(channels, 1 - epsilon))
    return build.BatchNormalization(x, *(Rounded(each, x.dtype) for each in vectors), epsilon=epsilon)


def across(node: Node, affine: Affine, build: Builder, *, upwards: bool) -> Affine:
    """`affine` moved to the other side of a node: to its first input if `upwards`, or else to its result."""
    require(node.op in HOMOGENEOUS and len(node.outputs) == 1, f"no scale crosses {node.op} {node.label!r}")
    require(node.op not in RECTIFIERS | MAXIMA or (affine.scale > 0).all(), "the scale is not positive")
    require(not affine.shifts or _commutes_with_shifts(node), f"no shift crosses {node.op} {node.label!r}")
    require(not _fills_in(node), "what it fills in would not be scaled")
    if affine.axis is None or affine.length == 1:
        return Affine(affine.scale.squeeze(), affine.shift.squeeze())
    old, value = Place(affine.axis, affine.length), node.operand() if upwards else node.output
    new = places_before(node, old, build).get(0) if upwards else place_after(node, old, build)
    if not new or not isinstance(size := (value.shape or ())[new.axis], int) or not isinstance(new.inner, int):
        raise DeclinedError(f"{node.op} {node.label!r} mixes the channels, or spreads them over several axes")
    scale, shift = (np.resize(v.repeat(new.inner), size) if v.ndim else v for v in (affine.scale, affine.shift))
    return Affine(scale, shift, new.axis)


def _commutes_with_shifts(node: Node) -> bool:
    if node.op == "Pad":
        return bool(parameter(node, "mode") != "constant")
    if node.op == "AveragePool":
        return not averages_zeros(node)
    if node.op == "ReduceMean":  # the mean of nothing is not shifted
        return not any(map(may_be_zero, node.operand().shape or (0,)))
    return node.op not in RECTIFIERS


def _fills_in(node: Node) -> bool:
    """Whether some elements of its result may be a number other than 0 that does not come from its input."""
    if node.op == "Pad":
        return bool(parameter(node, "mode") == "constant" and fill_of(node) != 0)
    if node.op == "Resize":
        return bool(parameter(node, "coordinate_transformation_mode") == "tf_crop_and_resize")
    return node.op == "MaxPool" and is_padded(node) and max(parameter(node, "dilations", (1,))) > 1
