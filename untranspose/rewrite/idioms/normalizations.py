"""Computations that divide a value `x` by a statistic of its own: normalizations and the softmax.

The patterns give the arithmetic. `reduced_axes` then checks that all statistics are taken, and put back, alike.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

from untranspose.ir import Model, Node, Value, analysis
from untranspose.ir.sizes import Shape, Size
from untranspose.ops.traits import MULTIPLICATIVE, REDUCTIONS, RESHAPES
from untranspose.rewrite.idioms.activations import positive_part
from untranspose.rewrite.match import DeclinedError, Match, parameter, require
from untranspose.rewrite.patterns import (
    Operand,
    Pattern,
    const,
    either,
    find,
    is_close,
    likely_roots,
    number_in,
    op,
    scalar,
    var,
)

_X = var("x")


def _restored(statistic: Pattern) -> Pattern:
    """A statistic, which may get back the axes that its reduction dropped."""
    return statistic | op(RESHAPES)(statistic, ...)


def _square(value: Pattern) -> Pattern:
    return op.Pow(value, 2.0) | value * value


def _mean(value: Pattern, name: str) -> Pattern:
    total = _restored(op.ReduceSum(value, ...).named(f"sum for {name}"))
    return either(op.ReduceMean(value, ...), op.GlobalAveragePool(value), op("Mul", "Div")(total, scalar(f"n {name}")))


def _moments(value: Pattern, mean: Pattern) -> Pattern:
    """The variance as E[v²] - E[v]², which Keras and Flax keep from falling below 0."""
    difference = _mean(_square(value), "squares").named("second moment") - _square(mean)
    return positive_part(difference) | difference


def _deviation(variance: Pattern) -> tuple[Pattern, Pattern]:
    """The standard deviation, and its reciprocal."""
    padded = _restored(_restored(variance) + scalar("epsilon"))
    deviation = _restored(op.Sqrt(padded) | op.Pow(padded, 0.5))
    return deviation, _restored(either(op.Reciprocal(deviation), 1.0 / deviation, op.Pow(padded, -0.5)))


def _divided(value: Operand, deviation: Pattern, reciprocal: Pattern) -> Pattern:
    return either(op.Div(value, deviation), reciprocal * value, (reciprocal * "scale" | "scale" / deviation) * value)


_MEAN = _mean(_X, "mean").named("mean")
_CENTRED = (_X - _restored(_MEAN)).named("centred")
_VARIANCE = either(
    _mean(_square(_CENTRED), "squares"),
    _moments(_X, _restored(_MEAN)),
    _moments(_CENTRED, _mean(_CENTRED, "residue").named("residue")),
).named("variance")
_DEVIATION, _RECIPROCAL = _deviation(_VARIANCE)
_GAIN = either(_RECIPROCAL * "scale", _RECIPROCAL).named("gain")
# TensorFlow's batch_normalization: x * gain + (bias - mean * gain)
_OFFSET = either("bias" - _GAIN * _restored(_MEAN), _GAIN * -_restored(_MEAN) + "bias", _GAIN * -_restored(_MEAN))
# (x - mean) / sqrt(variance + epsilon), with a `scale` and a `bias` where those are spelled inside it.
STANDARDIZED = _divided(_CENTRED, _DEVIATION, _RECIPROCAL) | _GAIN * _X + _OFFSET
RMS_NORMALIZED = _divided(_X, *_deviation(_mean(_square(_X), "squares")))
_UNIT = (STANDARDIZED | RMS_NORMALIZED).named("unit")
_NORMALIZATION = either(_UNIT * "weight" + const("shift"), _UNIT * "weight", _UNIT)

# The maximum must be subtracted. Without that the arithmetic overflows where Softmax does not.
_PEAK = op.ReduceMax(_X, ...)
_SHIFTED = (_X - _restored(_PEAK | op.Max(_restored(_PEAK), -math.inf))).named("shifted")
_POWERS = op.Exp(_SHIFTED).named("powers")
_TOTAL = _restored(op.ReduceSum(_POWERS, ...))
SOFTMAX = _POWERS / _TOTAL | _POWERS * op.Reciprocal(_TOTAL)
LOG_SOFTMAX = _SHIFTED - _restored(op.Log(_TOTAL))


@analysis
def fusable_normalizations(model: Model) -> list[Match]:
    """The layer and RMS normalizations that onnxruntime fuses as it loads a model, with their scales and biases."""
    found: list[Match] = []
    covered: set[Node] = set()
    for node in reversed(list(likely_roots(model, _NORMALIZATION, after=["Sqrt"]))):  # the longest match comes first
        with suppress(DeclinedError):
            if node not in covered and (match := next(find(_NORMALIZATION, node), None)) and is_fusable(match):
                found.append(match)
                covered.update(match.nodes)
    return found[::-1]


def is_fusable(m: Match) -> bool:
    """Whether onnxruntime knows this spelling of a normalization. Declines if it is not along the last axes."""
    return any(node.op == "Pow" for node in m.nodes) and bool(last_axes(m))


def reduced_axes(m: Match) -> tuple[int, ...]:
    """The axes of `x` along which a match of these patterns normalizes. It declines if the statistics disagree."""
    shape = m.shape("x")
    reductions = [node for node in m.nodes if node.op in REDUCTIONS or node.op == "GlobalAveragePool"]
    require(m.shape() == shape and all(node.operand().shape == shape for node in reductions), "it broadcasts x")
    axes, *others = {_axes_of(node, len(shape)) for node in reductions}
    require(axes and not others, "its statistics are taken along different axes")
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))

    statistics = {node.output for node in reductions}
    operands = {m.get("scale"), m.get("bias"), m.get("weight")} - {None}
    known = 0
    while known < len(statistics):  # the nodes are unsorted, so repeat until nothing is added
        known = len(statistics)
        for node in m.nodes:
            computed = [value for value in node.inputs[: 1 if node.op in RESHAPES else None] if value]
            if all(value in statistics or (value not in operands and value.tensor) for value in computed):
                statistics.add(node.output)
    for node in m.nodes:
        if node.output in statistics:
            require(_without_units(node.output.shape) == _without_units(kept), "its statistics broadcast together")
        else:
            read = statistics.intersection(node.inputs)
            require(all(padded_shape(value, len(shape)) == kept for value in read), "a statistic lies along other axes")
    for name in ("mean", "squares", "residue"):
        if m.get(f"sum for {name}") is not None:
            _require_mean(m, m[f"n {name}"], [shape[axis] for axis in axes])
    return axes


def last_axes(m: Match) -> tuple[int, ...]:
    """`reduced_axes`, which must be the last ones."""
    axes, rank = reduced_axes(m), len(m.shape())
    require(axes == tuple(range(rank - len(axes), rank)), "it is not along the last axes")
    return axes


def padded_shape(value: Value, rank: int) -> Shape | None:
    """Its shape as broadcasting against a value of this rank sees it."""
    return None if value.shape is None else (1,) * (rank - len(value.shape)) + tuple(value.shape)


def _without_units(shape: Shape | None) -> Shape | None:
    return None if shape is None else tuple(size for size in shape if size != 1)


def _axes_of(node: Node, rank: int) -> tuple[int, ...]:
    if node.op == "GlobalAveragePool":
        return tuple(range(2, rank))
    axes = parameter(node, "axes", ())
    if not isinstance(axes, tuple):
        raise DeclinedError("its axes are no vector")
    return tuple(
        sorted({axis % rank for axis in axes or range(0 if parameter(node, "noop_with_empty_axes") else rank)})
    )


def _require_mean(m: Match, constant: Value, sizes: Sequence[Size]) -> None:
    count = math.prod(size if isinstance(size, int) else math.nan for size in sizes)
    number = number_in(constant) or math.nan
    for node in m.nodes:
        if constant in node.inputs and node.op in MULTIPLICATIVE:
            divisor = number if node.op == "Div" else 1 / number
            require(is_close(divisor, count, constant.dtype), "a sum is not made a mean")
