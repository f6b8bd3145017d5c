"""The first value that differs between a model before a pass and after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from untranspose.verify.cases import Case, key_of, values_by_name
from untranspose.verify.comparison.judge import MismatchError
from untranspose.verify.comparison.stepwise import redefined
from untranspose.verify.reference import Reference

_AT_ONCE = 128  # values, all of which are held in memory


class Difference(NamedTuple):
    value: str
    problem: str
    outer_value: str  # of the main graph: `value` itself, or the result of the subgraph that it is in


def first_difference(before: Case, after: Case) -> Difference | None:
    """A name stands for the same data before and after a pass, so values are compared by name, in running order."""
    old, new = values_by_name(before.model.graph), values_by_name(after.model.graph)
    found = _first_of(redefined(old, new), before, after)
    if found is None:
        return None
    holder, twin = old[found.value].producer, new[found.value].producer
    if holder and twin and holder.op == twin.op and (branch := before.branch_of(holder)):
        inner = first_difference(before.opened(key_of(holder), branch), after.opened(key_of(twin), branch))
        return inner._replace(outer_value=found.value) if inner else found
    return found


def _first_of(names: Sequence[str], before: Case, after: Case) -> Difference | None:
    """Compare in batches. A batch that does not run says nothing of which value is to blame, and is halved."""
    pending = [names[start : start + _AT_ONCE] for start in range(0, len(names), _AT_ONCE)][::-1]
    while pending:
        batch = pending.pop()
        try:
            reference = Reference(before.showing(batch).model, before.fitted_options())
            reference.check(after.showing(batch).model, optimized_too=False)
        except MismatchError as error:
            if error.output or len(batch) == 1:
                return Difference(error.output or batch[0], error.problem, error.output or batch[0])
            pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
    return None
