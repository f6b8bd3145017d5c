"""Runtimes vectorize along an image's width, so a signal should lie along it."""

from __future__ import annotations

from untranspose.ops.traits import RESHAPES, VIEWS
from untranspose.passes.growth import replaceable
from untranspose.rewrite import Builder, Match, Replacement, const, op, optional, require, rule


@rule(
    op(RESHAPES)(op.Conv(op(VIEWS)("source", ...).named("x"), const("w"), optional("b")).named("conv"), ...),
    """float[N,4,9] x, weight[6,4,3,1] w: u = Unsqueeze(x, [3])  c = Conv<pads=[1,0,2,0], strides=[2,1]>(u, w)
    y = Squeeze(c, [3])""",
)
def signal_along_width(m: Match, build: Builder) -> Replacement:
    """A Conv on an image one pixel wide runs on an image one pixel high, which runtimes vectorize."""
    conv, shape, weights = m.node("conv"), m.shape("x"), replaceable(m["w"], build)
    require(len(shape) == 4 and shape[3] == weights.shape[3] == m.shape("conv")[3] == 1 != shape[2], "it is 2-D")
    turned = {
        name: given[::-1] for name in ("kernel_shape", "strides", "dilations") if (given := conv.attributes.get(name))
    }
    if pads := conv.attributes.get("pads"):
        turned["pads"] = pads[1], pads[0], pads[3], pads[2]
    kernel = weights.derive((*weights.shape[:2], 1, weights.shape[2]), lambda array: array.swapaxes(2, 3))
    row = build.reshape(m["x"], (*shape[:2], 1, shape[2]))
    return build.reshape(build.like(conv, row, kernel, m.get("b"), **turned), m.shape())
