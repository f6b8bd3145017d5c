"""What the terminal and the page say of `--precision`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from untranspose.report.wording import counted

if TYPE_CHECKING:
    from untranspose.precision.record import Narrowing, Stayed, Tradeoff

STAYED_SHOWN = 5
CAVEAT = "This measures agreement with the original, not accuracy on a task."

_WIDTH, _HEIGHT = 400, 200  # of the plot's area
_BUDGETS_SHOWN = 5
_LEAST_RESERVE, _MOST_RESERVE = 1.2, 2  # the budget that a plan needs, over its estimated error
_REASONS = {
    "error": "it does not fit the budget",
    "slower": "no allowed form of it would be faster",
    "range": "the type cannot hold its values",
    "never": "it decides a size, an index or a branch, or computes masks or positions",
    "quantized": "it is quantized already",
    "subgraph": "it is inside an If, a Loop or a Scan",
    "no-form": "the target has no narrow form for it",
    "stored": "the stored choices leave it",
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
    if layer.reason == "error" and layer.error is not None:
        return f"it would add an error of {layer.error:.2g}"
    return _REASONS[layer.reason]


def stayed(narrowing: Narrowing) -> Iterator[str]:
    for layer in narrowing.stayed[:STAYED_SHOWN]:
        yield f"{layer.name} ({layer.share:.1%} of the time): {why_it_stayed(layer)}"
    if (others := len(narrowing.stayed) - STAYED_SHOWN) > 0:
        yield f"and {counted(others, 'more layer')}, which --json and --html list"


def budgets(narrowing: Narrowing) -> dict[str, Tradeoff]:
    """Some of the plans, from the least error to the most, by about the `--max-error` that would choose each.

    The search keeps part of a budget in reserve. How much is guessed from the first plan that it refused.
    """
    budget, points, chosen = narrowing.agreement.budget, narrowing.tradeoffs, narrowing.chosen
    refused = points[chosen + 1].error if chosen + 1 < len(points) else math.inf
    reserve = min(max(_LEAST_RESERVE, 1.05 * budget / refused), _MOST_RESERVE) if refused else _LEAST_RESERVE
    spaced = {math.ceil((len(points) - 1) * (step + 1) / _BUDGETS_SHOWN) for step in range(_BUDGETS_SHOWN)}
    rows = {}
    for at in sorted({*spaced, chosen}):
        needed = reserve * points[at].error
        if at == chosen:
            rows[f"{budget:g} (this result)"] = points[at]
        elif needed and (at < chosen) == (needed < budget):
            rows[f"{needed:.2g}"] = points[at]
    return rows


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
