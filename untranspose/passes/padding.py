"""How a Pad, a Conv or a pool pads, whatever the opset."""

from __future__ import annotations

from typing import Any

import numpy as np

from untranspose import quirks
from untranspose.ir import Node
from untranspose.ir.sizes import lowest
from untranspose.rewrite import parameter, require


def pads_of(pad: Node, rank: int) -> list[tuple[int, int]]:
    """What a Pad adds before and after each axis."""
    pads, axes = parameter(pad, "pads", ()), parameter(pad, "axes") or range(rank)
    require(len(pads) == 2 * len(axes), "the pads do not fit the rank")
    given = {axis % rank: (pads[place], pads[place + len(axes)]) for place, axis in enumerate(axes)}
    return [given.get(axis, (0, 0)) for axis in range(rank)]


def fill_of(pad: Node) -> float:
    """The number that a Pad in constant mode fills in."""
    return float(np.sum(parameter(pad, "value") or parameter(pad, "constant_value", 0.0)))


def kernel_of(window: Node) -> tuple[int, ...]:
    kernel: Any = parameter(window, "kernel_shape") or (window.operand(1).shape or ())[2:]
    require(kernel and all(isinstance(size, int) for size in kernel), "the size of the kernel is unknown")
    return tuple(kernel)


def is_padded(window: Node) -> bool:
    """Whether a Conv or a pool may read outside its input."""
    return max(kernel_of(window)) > 1 if quirks.pads_itself(window) else any(parameter(window, "pads", ()))


def averages_zeros(pool: Node) -> bool:
    """Whether an AveragePool may count places outside its input, which a shift of that input does not reach."""
    if not parameter(pool, "count_include_pad", 0):
        return max(parameter(pool, "dilations", (1,))) > 1 and is_padded(pool)  # a window may meet padding alone
    kernel, shape = kernel_of(pool), pool.operand().shape
    sides = zip((shape or ())[2:], kernel, parameter(pool, "dilations", [1] * len(kernel)), strict=False)
    fits = shape and all(lowest(side) > (taps - 1) * step for side, taps, step in sides)  # quirk pool-large-kernel
    return is_padded(pool) or bool(parameter(pool, "ceil_mode", 0)) or not fits
