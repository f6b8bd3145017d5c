"""What the terminal and the page say of `--precision`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from untranspose.report.wording import counted

if TYPE_CHECKING:
    from untranspose.precision.record import Narrowing, Stayed

STAYED_SHOWN = 5
CAVEAT = "This measures agreement with the original, not accuracy on a task."

_WIDTH, _HEIGHT = 560, 200  # of the plot's area
_REASONS = {
    "slower": "it would be no faster",
    "range": "the type cannot hold its values",
    "never": "it decides a size, an index or a branch, is quantized already, or has no narrow form",
}


def headline(narrowing: Narrowing) -> str:
    if narrowing.is_exact:
        budget = narrowing.agreement.budget
        return f"No layer gains by {narrowing.precision} within an error of {budget:g}, so the result is exact."
    return str(narrowing.agreement)


def details(narrowing: Narrowing) -> Iterator[str]:
    """Whose samples those were, and what became of the layers."""
    if narrowing.is_exact:
        return
    if narrowing.agreement.is_made_up:
        yield "Real inputs may have a larger error than made-up ones, or overflow; give some with --test-data."
    elif narrowing.is_held_back:
        yield f"Those samples took no part in choosing, which used {narrowing.choosing} others."
    else:
        yield "There were too few samples to hold any back, so other inputs may have a larger error; give four or more."
    yield f"Layers: {', '.join(f'{count:,} {form}' for form, count in narrowing.layers.items())}."
    if narrowing.opset:
        yield f"The opset rose to {narrowing.opset}, which these forms need."
    if "float16" in narrowing.layers:
        yield "float16 arithmetic pays on a GPU or an NPU. For a CPU, --target ort-cpu narrows only the stored weights."


def why_it_stayed(layer: Stayed) -> str:
    if layer.reason != "error":
        return _REASONS[layer.reason]
    return "it does not fit the budget" if layer.error is None else f"it would add an error of {layer.error:.2g}"


def stayed(narrowing: Narrowing) -> Iterator[str]:
    for layer in narrowing.stayed[:STAYED_SHOWN]:
        yield f"{layer.name} ({layer.share:.1%} of the time): {why_it_stayed(layer)}"
    if (others := len(narrowing.stayed) - STAYED_SHOWN) > 0:
        yield f"and {counted(others, 'more layer')}, which --json and --html list"


class Plot(NamedTuple):
    """Speed against error, in pixels from the top left of its area."""

    width: int
    height: int
    dots: list[tuple[float, float, str]]  # each with its caption
    budget: float
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def plot(narrowing: Narrowing) -> Plot:
    budget, points = narrowing.agreement.budget, narrowing.tradeoffs
    right = max(1.25 * budget, min(max(point.error for point in points), 4 * budget), points[narrowing.chosen].error)
    low, high = min(point.speedup for point in points), max(1.1, *(point.speedup for point in points))

    def x(error: float) -> float:
        return round(_WIDTH * error / right, 1)

    def y(speedup: float) -> float:
        return round(_HEIGHT * (high - speedup) / (high - low), 1)

    dots = [
        (x(error), y(speedup), f"error {error:.2g}, {speedup:.2f}x as fast, {size:.0%} of the size")
        for speedup, error, size in points
        if error <= right
    ]
    x_ticks, y_ticks = (
        [(x(at), f"{at:g}") for at in _ticks(0, right)],
        [(y(at), f"{at:g}x") for at in _ticks(low, high)],
    )
    return Plot(_WIDTH, _HEIGHT, dots, x(budget), x_ticks, y_ticks)


def _ticks(low: float, high: float) -> list[float]:
    """Up to six round numbers."""
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= high - low)
    return [step * count for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
