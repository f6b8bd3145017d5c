"""The plans that take the least time for their error.

It is the layout problem again: a choice at each site, and a conversion wherever neighbours differ. The budget joins it
as a price on the squared error, and each price gives one plan.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from untranspose.choose.cost import Cost, Sizes
from untranspose.choose.elimination import Table, minimize
from untranspose.ir import Value
from untranspose.precision.alternatives import Alternative, Alternatives, conversion
from untranspose.precision.forms import Form
from untranspose.precision.sites import Site
from untranspose.targets import Target

_BYTES_WEIGHT = 0.02  # the whole file counts as much as this share of the time, so bytes only settle close calls
_PRICES = 2.0 ** np.arange(-16, 10, 0.2)  # of a squared error as large as the budget's, in shares of the time
_MOST_READERS = 4  # in one table
_SLOW = 100
_FORBIDDEN = 1e9


class Point(NamedTuple):
    """A plan, and the estimate of the whole model with it."""

    plan: tuple[Alternative, ...]
    cost: Cost


def frontier(found: Alternatives, whole: Cost, budget: float, target: Target, sizes: Sizes) -> list[Point]:
    """From the exact model to the fastest, by rising error. `whole` is the cost of the exact one."""
    sites = [site for site, alternatives in found.items() if alternatives]
    options = [[None, *found[site]] for site in sites]
    edges = list(_conversions(sites, options, target, sizes))
    points: dict[tuple[Alternative, ...], Point] = {(): Point((), whole)}
    has_errors = any(each.cost.error for site in sites for each in found[site])  # without any, prices change nothing
    for price in (0, *_PRICES) if has_errors else (0,):

        def worth(each: Alternative | None, price: float = price) -> float:
            if each is None or not each.cost.error < math.inf:
                return 0 if each is None else _FORBIDDEN * whole.time
            shares = _BYTES_WEIGHT * each.cost.bytes / max(whole.bytes, 1) + price * (each.cost.error / budget) ** 2
            return each.cost.time + shares * whole.time

        own = [Table((at,), np.array([*map(worth, choices)])) for at, choices in enumerate(options)]
        chosen = minimize([*map(len, options)], [*own, *edges]).values
        plan = tuple(each for choices, at in zip(options, chosen, strict=True) if (each := choices[at]))
        converting = sum(float(table.costs[tuple(chosen[at] for at in table.scope)]) for table in edges)
        points[plan] = Point(plan, sum((each.cost for each in plan), whole + Cost(converting)))
    return sorted(points.values(), key=lambda point: (point.cost.error, len(point.plan)))


def _conversions(
    sites: Sequence[Site], options: Sequence[Sequence[Alternative | None]], target: Target, sizes: Sizes
) -> Iterator[Table]:
    """For each value: the time to give its readers the types that they want."""
    writers = {site.result: at for at, site in enumerate(sites)}
    readers = defaultdict[Value, list[int]](list)
    for at, site in enumerate(sites):
        for value in site.operands:
            readers[value].append(at)
    for value in dict.fromkeys([*writers, *readers]):
        others = len(value.uses) > len(readers[value])
        for start in range(0, max(len(readers[value]), 1), _MOST_READERS):
            reading, writer = readers[value][start : start + _MOST_READERS], writers.get(value)
            scope = tuple(sorted({*reading, *([] if writer is None else [writer])}))
            times = []
            for choice in product(*(options[at] for at in scope)):
                chosen = dict(zip(scope, choice, strict=True))
                held = made.form if writer is not None and (made := chosen[writer]) and made.narrows_result else None
                wanted = {each.form if (each := chosen[at]) and each.form.narrows_input else None for at in reading}
                needed = (wanted | {None} if others else wanted) - {held}
                steps = {*needed, held} - {None} if needed else set[Form | None]()
                is_image = any(each and each.has_int8_layout for each in choice)
                time = sum(conversion(value, form, target, sizes, is_image) for form in steps if form)
                is_slow = held is None and any((each := chosen[at]) and each.needs_narrow_input for at in reading)
                times.append(_SLOW * time if is_slow else time)
            yield Table(scope, np.reshape(np.array(times, float), [len(options[at]) for at in scope]))
