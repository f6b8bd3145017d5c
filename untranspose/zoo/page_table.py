"""The table of a zoo's page: its cells, each with the number that it sorts by, and the order of its rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from untranspose.report import Figures, wording
from untranspose.zoo.result import Row, ZooReport


class Cell(NamedTuple):
    text: str = ""
    detail: str = ""
    key: float | None = None  # the best is the lowest, and cells without one come last
    tone: str = ""  # a class of the style sheet


Column = Callable[[Row], Cell]


def columns(report: ZooReport) -> dict[str, Column]:
    """By heading. The first is the gain."""
    timed: dict[str, Column] = {"Gain in speed": _speed, "Bytes moved": _moved}
    return (timed if any(row.inference for row in report.rows) else {"Gain in bytes moved": _moved}) | {
        "Transposes": lambda row: _change(row, lambda side: side.transposes, "{:,}".format),
        "Nodes": _nodes,
        "File size": lambda row: _change(row, lambda side: side.file_size, wording.size),
        "Estimated work": _work,
        "Largest output difference": difference,
    }


def ordered(report: ZooReport) -> list[Row]:
    """Failures first, and then by gain."""
    gain, failed = next(iter(columns(report).values())), {row.name for row in report.regressions}
    return sorted(report.rows, key=lambda row: (row.name not in failed, gain(row).key or 0, _nodes(row).key or 0))


def _change(row: Row, figure: Callable[[Figures], int], write: Callable[[int], str]) -> Cell:
    if not (row.before and row.after):
        return Cell()
    old, new = figure(row.before), figure(row.after)
    detail, key = f"{write(old)} → {write(new)}", (new - old) / max(old, 1)
    if percent := wording.change(old, new)[1:]:
        text, tone = (f"{percent} less", "good") if new < old else (f"{percent} more", "warning")
        return Cell(text, detail, key, tone)
    return Cell("same" if old or not new else "more", detail, key, "quiet")


def _nodes(row: Row) -> Cell:
    return _change(row, lambda side: side.nodes_without_constants, "{:,}".format)


def _moved(row: Row) -> Cell:
    if row.before and row.after and (row.before.unsized_moves or row.after.unsized_moves):
        sides = (wording.moved(side.bytes_moved, side.unsized_moves) for side in (row.before, row.after))
        return Cell("unknown", " → ".join(sides))
    return _change(row, lambda side: side.bytes_moved, wording.size)


def _speed(row: Row) -> Cell:
    if (timing := row.inference) is None:
        return Cell()
    text = ("unclear" if timing.is_open else "none") if timing.verdict == "same" else f"{timing.speedup:.2f}x"
    tone = {"faster": "good", "slower": "warning", "same": "quiet"}[timing.verdict]
    detail = f"{wording.duration(timing.before)} → {wording.duration(timing.after)}"
    return Cell(text, detail, 1 / timing.speedup - 1, tone)


def _work(row: Row) -> Cell:
    if row.census is None:
        return Cell()
    work, recorded = row.census.work, (row.baseline or {}).get("work")
    detail = f"baseline {_amount(recorded)}" if recorded not in (None, work) else ""
    return Cell(_amount(work), detail, work)


def _amount(count: int) -> str:
    return wording.size(count).removesuffix("B").strip()


def difference(row: Row) -> Cell:
    if row.relative_error is None:
        return Cell("not verified" if row.after else "")
    return Cell(f"{row.relative_error:.0e}" if row.relative_error else "identical", key=row.relative_error)
