"""How a Pad, a Conv or a pool pads, whatever the opset."""

from __future__ import annotations

from typing import Any

import numpy as np

from untranspose import quirks
from untranspose.ir import Node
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
