"""Compares a model's figures with its baseline, and with the limits that its manifest sets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PlainValidator

from untranspose.formats import Fields, Repeatable, known
from untranspose.ops.schemas import standard_operators
from untranspose.report.wording import counted, listed
from untranspose.zoo.baseline import Record
from untranspose.zoo.result import Row

DEFAULT_FIGURES = ("bytes_moved", "unsized_moves", "nodes", "work", "file_size", "error_ppm")
_LABELS = {
    "unsized_moves": "moves of unknown size",
    "transposes": "Transposes",
    "error_ppm": "error in parts per million",
}


class Tolerance(NamedTuple):
    """How far a figure may be from the baseline's and still count as equal."""

    units: int = 0
    share: Fraction = Fraction()

    @staticmethod
    def parse(given: object) -> Tolerance:
        text = str(given).replace(" ", "")
        if re.fullmatch("[0-9]+", text):
            return Tolerance(units=int(text))
        if re.fullmatch(r"[0-9]*\.?[0-9]+%", text):
            return Tolerance(share=Fraction(text[:-1]) / 100)
        raise ValueError('a tolerance is a percentage such as "1.5%", or a whole number in the figure\'s own unit')

    def admits(self, expected: int, found: int) -> bool:
        return abs(found - expected) <= self.units + self.share * expected


def _for_each_figure(given: Any) -> Any:
    if isinstance(given, dict):
        return given
    if Tolerance.parse(given).units:
        raise ValueError('one tolerance for all figures is a percentage, such as "2%"; a count needs a figure\'s name')
    return dict.fromkeys(Record.model_fields, given)


def _figure(typed: str) -> str:
    return known(typed, Record.model_fields, "figure")


def _operator(typed: str) -> str:
    """The operator's exact name. A misspelled standard operator is an error, since it would never match."""
    if "::" in typed:
        return typed
    return known(typed, standard_operators(), "standard operator", " (write any other as DOMAIN::NAME)")


Figure = Annotated[str, AfterValidator(_figure)]
Tolerances = dict[Figure, Annotated[Tolerance, PlainValidator(Tolerance.parse)]]


class Checks(Fields):
    figures: Repeatable[Figure] = Field(default=list(DEFAULT_FIGURES))
    tolerance: Annotated[Tolerances, BeforeValidator(_for_each_figure)] = Field(default={})
    forbid: Repeatable[Annotated[str, AfterValidator(_operator)]] = Field(default=[])
    max_rank: NonNegativeInt | None = None
    min_speedup: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None

    def over(self, common: Checks) -> Checks:
        """These checks, with `common` filling in those that are not given. Tolerances merge figure by figure."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return common.model_copy(update=given | {"tolerance": common.tolerance | self.tolerance})


class Move(NamedTuple):
    figure: str
    text: str
    is_worse: bool


def judge(row: Row, records: Mapping[str, Record] | None, checks: Checks) -> Row:
    """`row` with its status and message set by the baseline, if there is one, and by the limits."""
    if records is not None and row.name in records:
        row = _against_record(row, records[row.name], checks)
    elif records is not None and row.after:
        row = replace(row, status="new")
    if row.after is None:
        return row
    row = _with_rank_note(row, checks)
    if forbidden := _forbidden(row, checks):
        return replace(row, status="forbidden", message=_joined(*forbidden, row.message))
    return row if checks.min_speedup is None else _against_speed(row, checks.min_speedup)


def _against_speed(row: Row, least: float) -> Row:
    if row.inference is None:
        return replace(row, status="failed", message=_joined("its speed has a limit, but was not timed", row.message))
    if row.inference.speedup >= least:
        return row
    text = f"runs {row.inference.speedup:.3f}x as fast as its original, and the limit is {least:g}x"
    return replace(row, status="slower", message=_joined(text, row.message))


def _against_record(row: Row, expected: Record, checks: Checks) -> Row:
    row = replace(row, baseline_bytes_moved=expected.bytes_moved, baseline=expected.figures)
    if row.after is None:
        return row
    found, figures = Record.of(row), dict.fromkeys(checks.figures)
    moves = [move for figure in figures for move in _moves(figure, expected, found, checks)]
    moves.sort(key=lambda move: not move.is_worse)
    worse = tuple(dict.fromkeys(move.figure for move in moves if move.is_worse))
    return replace(
        row,
        status="worse" if worse else "improved" if moves else "ok",
        message=_joined(*(move.text for move in moves)),
        worse_figures=worse,
        unrecorded=tuple(figure for figure in figures if figure in found.figures.keys() - expected.figures.keys()),
    )


def _moves(figure: str, expected: Record, found: Record, checks: Checks) -> list[Move]:
    """How a figure differs beyond its tolerance. Each operator's count is a figure of its own."""
    old, new = getattr(expected, figure), getattr(found, figure)
    # The error depends on the processor's kernels, so it is never exactly the same.
    tolerance = checks.tolerance.get(figure, Tolerance(share=Fraction(1, 5) * (figure == "error_ppm")))
    if old is None or new is None:
        return []
    counts = _operator_counts(expected, found)
    if figure == "operators":
        pairs = {f"{op} nodes": pair for op, pair in counts.items()}
    else:
        pairs = {_LABELS.get(figure, figure.replace("_", " ")): (old, new)}
    changes = [f"{op} {b - a:+}" for op, (a, b) in counts.items()]
    detail = f" ({listed(changes)})" if changes and figure == "nodes" else ""
    return [
        Move(figure, f"{label} {'rose' if b > a else 'fell'} from {a:,} to {b:,}{detail}", b > a)
        for label, (a, b) in pairs.items()
        if not tolerance.admits(a, b)
    ]


def _operator_counts(expected: Record, found: Record) -> dict[str, tuple[int, int]]:
    """The old and new count of each operator whose count changed, the largest change first."""
    if expected.operators is None or found.operators is None:
        return {}
    old, new = expected.operators, found.operators
    changed = [op for op in sorted({*old, *new}) if old.get(op, 0) != new.get(op, 0)]
    changed.sort(key=lambda op: -abs(new.get(op, 0) - old.get(op, 0)))
    return {op: (old.get(op, 0), new.get(op, 0)) for op in changed}


def _forbidden(row: Row, checks: Checks) -> list[str]:
    if row.census is None:
        return []
    found = [
        f"has {counted(count, f'{op} node')}, which the manifest forbids"
        for op, count in row.census.operators.items()
        if op in checks.forbid
    ]
    if checks.max_rank is not None and row.census.rank > checks.max_rank:
        found.append(f"{row.census.rank_at!r} has rank {row.census.rank}, and the manifest allows {checks.max_rank}")
    return found


def _with_rank_note(row: Row, checks: Checks) -> Row:
    if checks.max_rank is None or row.census is None or not row.census.unknown_ranks:
        return row
    note = f"max_rank was not checked on {counted(row.census.unknown_ranks, 'value')} of unknown rank"
    return replace(row, notes=(*row.notes, note))


def _joined(*phrases: str) -> str:
    return "; ".join(filter(None, phrases))
