"""A strided ConvTranspose as a Conv, where that is faster without a measurement."""

from __future__ import annotations

import math

from untranspose.ops.work import nominal_dims
from untranspose.passes.restructure.winograd import conv_by_phases
from untranspose.rewrite import Builder, Match, Replacement, parameter, require, rule

# Beyond these limits, onnxruntime's ConvTranspose is as fast or faster.
_FEWEST_CHANNELS, _FEWEST_FILTERS = 32, 64  # of the Conv, which has the filters of all phases
_MOST_WASTE = 1.15  # the Conv also computes a border, which is then cut off


@rule(
    conv_by_phases.pattern,
    "float[N,32,14,15] x, weight[32,11,4,6] w, weight[11] b: y = ConvTranspose<strides=[2,3], pads=[1,0,1,2]>(x, w, b)",
    is_on=False,
)
def conv_transpose_as_conv(m: Match, build: Builder) -> Replacement:
    """A large ConvTranspose whose windows overlap is a Conv for each phase of the stride, which scatters nothing."""
    channels, filters, *kernel = nominal_dims(m["w"], build.sizes)
    strides, sides = parameter(m.root, "strides", ()), nominal_dims(m["x"], build.sizes)[2:]
    require(len(strides) == len(kernel) == len(sides), "it has no strides")
    taps, spare = zip(*map(divmod, kernel, strides), strict=True)
    require(not any(spare), "its kernel would be filled with zeros, which turn an infinity into NaN")
    require(min(taps) > 1, "its windows do not overlap")
    require(channels >= _FEWEST_CHANNELS and filters * math.prod(strides) >= _FEWEST_FILTERS, "it has few channels")
    computed = math.prod(side + count - 1 for side, count in zip(sides, taps, strict=True))
    require(computed <= _MOST_WASTE * math.prod(sides), "its image is small")
    return conv_by_phases.function(m, build)
