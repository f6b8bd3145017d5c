"""Where the time goes, as tables of text that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from untranspose.report import wording
from untranspose.report.records import Explanation, OperatorTime

if TYPE_CHECKING:
    from untranspose.runtime.profile import Profile, Profiles

_OPERATORS_SHOWN = 7  # of each model
_NODES_SHOWN = 5


class TimeTable(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def source(explanation: Explanation) -> str:
    """Where the figures come from."""
    if (profiles := explanation.report.profile) is None:
        return f"Estimated from arithmetic and bytes, as {explanation.why_estimated}."
    where = f"on {wording.timed_on(profiles)}{wording.at_shapes(profiles.input_shapes)}"
    return f"Wall-clock time in onnxruntime's profiler {where}. Nodes are as it runs them, after its own fusions."


def tables(explanation: Explanation) -> list[TimeTable]:
    """The time by operator, and then the slowest nodes of each model that was profiled."""
    if (profiles := explanation.report.profile) is None:
        return [_estimated(explanation.operators)]
    return [_by_operator(profiles), *(_slowest(each, name) for name, each in _sides(profiles).items())]


def _sides(profiles: Profiles) -> dict[str, Profile]:
    return {name: each for name, each in (("before", profiles.before), ("after", profiles.after)) if each}


def _by_operator(profiles: Profiles) -> TimeTable:
    sides = _sides(profiles)
    times = [{each.op: each.seconds for each in side.operators} for side in sides.values()]
    shown = {op for each in times for op in list(each)[:_OPERATORS_SHOWN]}
    rows = {op: [each.get(op) for each in times] for op in sorted(shown, key=lambda op: (-times[-1].get(op, 0), op))}
    if any(each.keys() - shown for each in times):
        rows["other"] = [sum(seconds for op, seconds in each.items() if op not in shown) for each in times]
    rows["all"] = [side.seconds for side in sides.values()]

    def cells(row: Sequence[float | None]) -> list[str]:
        return [cell for seconds, side in zip(row, sides.values(), strict=True) for cell in _cells(seconds, side)]

    headings = [heading for name in sides for heading in (name.capitalize(), "")]
    return TimeTable(["Operator", *headings], [[op, *cells(row)] for op, row in rows.items()])


def _slowest(profile: Profile, side: str) -> TimeTable:
    rows = [[f"{node.op} {node.name}", *_cells(node.seconds, profile)] for node in profile.nodes[:_NODES_SHOWN]]
    return TimeTable([f"Slowest nodes {side}", "", ""], rows)


def _cells(seconds: float | None, profile: Profile) -> tuple[str, str]:
    return ("", "") if seconds is None else (wording.duration(seconds), f"{seconds / (profile.seconds or 1):.0%}")


def _estimated(operators: Sequence[OperatorTime]) -> TimeTable:
    rows = [(each.op, each.nodes, each.share) for each in operators[:_OPERATORS_SHOWN]]
    if rest := operators[_OPERATORS_SHOWN:]:
        rows.append(("other", sum(each.nodes for each in rest), sum(each.share for each in rest)))
    return TimeTable(["Operator", "Nodes", "After"], [[op, f"{nodes:,}", f"{share:.0%}"] for op, nodes, share in rows])
