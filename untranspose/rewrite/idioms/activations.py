"""Activation functions, as exporters spell them. In each pattern `x` is the argument.

Those that end in a product take any coefficient, named `gain`, since a scale that follows may have been merged into it.
"""

from __future__ import annotations

import math

from untranspose.rewrite.patterns import Operand, Pattern, const, either, op, product, scalar, var

_X = var("x")


def positive_part(value: Operand) -> Pattern:
    return either(op.Relu(value), op.Max(value, 0.0), op.Clip(value, 0.0))


# min(max(slope * x + shift, 0), top). Clip has its bounds as attributes before opset 11, so the rule reads those.
_LINE = product(_X, coefficient="slope")
_LINE = (_LINE + scalar("shift")) | _LINE
_RAMP = either(
    op.Clip(_LINE, ...).named("clip"),
    op.Min(positive_part(_LINE), scalar("top")),
    positive_part(op.Min(_LINE, scalar("top"))),
)
HARD_SIGMOID = product(_RAMP, coefficient="gain") | _RAMP
GATED_BY_RAMP = product(_X, _RAMP, coefficient="gain")
# The one spelling of a hard-swish that Qualcomm's compiler fuses, if x is the first factor and the Clip is from 0 to 6.
SIXTH_OF_CLIP = _X * (op.Clip(_X + 3.0, ...) * (1 / 6))
HARD_SWISH = product(_X, op.HardSigmoid(_X).named("gate"))

# max(x, 0) + slope * min(x, 0). Where the match has `negated`, the slope is that of -x.
_SLOPE, _NEGATED = const("slope"), positive_part(-_X).named("negated")
RECTIFIER = either(
    op.Where(op("Greater", "GreaterOrEqual")(_X, 0.0), _X, _X * _SLOPE),
    op.Where(op("Less", "LessOrEqual")(_X, 0.0), _X * _SLOPE, _X),
    op.Max(_X, _X * _SLOPE).named("larger"),
    positive_part(_X) + op.Min(_X, 0.0) * _SLOPE,
    positive_part(_X) + (_X - op.Abs(_X)) * _SLOPE * 0.5,
    op("Add", "Sub")(positive_part(_X), _NEGATED * _SLOPE),
)

_ROOT_HALF, _TANH_SCALE, _CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715
_SQUARE = op.Pow(_X, 2.0)


def _cube(coefficient: float) -> Pattern:
    factorings = ([op.Pow(_X, 3.0)], [_X, _X, _X], [_X, _SQUARE])
    return either(*(product(*factors, coefficient=coefficient) for factors in factorings))


_ERF = op.Erf(product(_X, coefficient=_ROOT_HALF))
_MIRRORED_ERF = op.Erf(product(_X, coefficient=-_ROOT_HALF) | product(-_X, coefficient=_ROOT_HALF))
_QUADRATIC = product(_X, _X, coefficient=_CUBIC) | product(_SQUARE, coefficient=_CUBIC)
_TANH = op.Tanh(
    either(
        product(_X + _cube(_CUBIC), coefficient=_TANH_SCALE),
        product(_X, _QUADRATIC + 1.0, coefficient=_TANH_SCALE),
        product(_X, coefficient=_TANH_SCALE) + _cube(_CUBIC * _TANH_SCALE),
    )
).named("tanh")
_CURVE = _ERF | _TANH
# This equals `gain` * Gelu(x) if the match has `halved`, and else 2 * `gain` * Gelu(x).
GELU = product(_X, either(_CURVE + 1.0, 1.0 - _MIRRORED_ERF, (_CURVE * 0.5 + 0.5).named("halved")), coefficient="gain")

_SOFTPLUS = op.Softplus(_X) | op.Log(op.Exp(_X) + 1.0)
# PyTorch takes x for the softplus above 20, where the tanh of both is 1.
MISH = product(_X, op.Tanh(_SOFTPLUS | op.Where(op.Greater(_X, 20.0), _X, _SOFTPLUS)))
SWISH = product(_X, op.Sigmoid(product(_X, coefficient="slope")))
