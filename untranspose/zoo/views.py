"""A zoo's report in the terminal, and as JUnit XML, Markdown and a page. Names and messages stay text in each."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import NamedTuple
from xml.etree import ElementTree

from untranspose.ir.protos import printable
from untranspose.report import Figures, wording
from untranspose.report.command import Command
from untranspose.zoo import page_table
from untranspose.zoo.job import Source
from untranspose.zoo.result import Row, ZooReport

_COLOURS = {"improved": "green", "new": "cyan", "ok": ""}
# GitHub refuses a comment of over 65,536 characters.
_MARKDOWN_SECTION = 30_000
_MARKDOWN_MESSAGE = 1_000


class Column(NamedTuple):
    title: str
    write: Callable[[Row], str]


def escaped(text: str) -> str:
    """Lines without the control characters that a terminal would obey and XML forbids."""
    return "\n".join(map(printable, text.replace("\r\n", "\n").split("\n")))


def print_table(report: ZooReport) -> None:
    from rich.table import Table
    from rich.text import Text

    from untranspose.report.terminal import Terminal

    terminal, columns = Terminal(), _columns(report)
    if not terminal.console.is_terminal:
        terminal.console.width = 10_000  # a log keeps each row on one line
    table = Table(box=None, pad_edge=False)
    table.add_column("Model", overflow="fold")
    table.add_column("Result", no_wrap=True)
    for column in columns:
        table.add_column(column.title, justify="right", overflow="fold")
    for row in report.rows:
        status = Text(row.status, _COLOURS.get(row.status, "red"))
        table.add_row(Text(printable(row.name)), status, *(column.write(row) for column in columns))
    terminal.console.print(table)
    terminal.line()
    for row in report.rows:
        for remark in _remarks(row):
            first, *rest = remark.splitlines()
            terminal.line((f"{row.name}: ", _COLOURS.get(row.status, "red")), first)
            for line in rest:
                terminal.line("  ", line)
    for line in _totals(report):
        terminal.line(line)
    terminal.line((report.summary, "green" if report.passed else "red"))


def junit(report: ZooReport) -> str:
    regressions = {row.name for row in report.regressions}
    errors = sum(row.status == "failed" for row in report.rows)
    totals = {"tests": len(report.rows), "errors": errors, "failures": len(regressions) - errors}
    attributes = {name: str(count) for name, count in totals.items()}
    attributes |= {"name": "untranspose zoo", "time": f"{sum(row.seconds for row in report.rows):.3f}"}
    root = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(root, "testsuite", attributes, skipped="0")  # the schema allows it only here
    columns = _columns(report)
    for row in report.rows:
        case = ElementTree.SubElement(
            suite, "testcase", classname="zoo", name=printable(row.name), time=f"{row.seconds}"
        )
        if row.name in regressions:
            tag, message = "error" if row.status == "failed" else "failure", escaped(row.message)
            ElementTree.SubElement(case, tag, type=row.status, message=message.partition("\n")[0]).text = message
        figures = [f"{column.title}: {cell}" for column in columns if (cell := column.write(row))]
        ElementTree.SubElement(case, "system-out").text = escaped("\n".join([*figures, *_remarks(row), row.output]))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def markdown(report: ZooReport) -> str:
    """For a pull request: the verdict, what moved and why, and the table folded away."""
    columns, rows = _columns(report), sorted(report.rows, key=lambda row: not row.is_regression)
    changes = [
        f"- **{row.status}** {_code(row.name)}: {_code(row.message[:_MARKDOWN_MESSAGE])}" for row in rows if row.message
    ]
    table = [["Model", "Result", *(column.title for column in columns)], ["---", "---", *["--:"] * len(columns)]]
    table += [[_code(row.name).replace("|", r"\|"), row.status, *(each.write(row) for each in columns)] for row in rows]
    blocks = [
        f"### untranspose zoo\n\n**{report.summary}**",
        _as_many_as_fit(changes),
        *_totals(report),
        f"<details><summary>{wording.counted(len(rows), 'model')}</summary>",
        _as_many_as_fit([f"| {' | '.join(cells)} |" for cells in table]),
        "</details>",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _code(text: str) -> str:
    """One line as inline code, where a name cannot turn into markup, a link or an @mention."""
    line = printable(" ".join(text.splitlines()))
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line or not line else f"`{line}`"


def _as_many_as_fit(lines: list[str]) -> str:
    count = sum(length <= _MARKDOWN_SECTION for length in accumulate(len(line) + 1 for line in lines))
    return "\n".join(lines[:count]) + (f"\n\nAnd {len(lines) - count:,} more." if count < len(lines) else "")


def page(report: ZooReport, command: Command | None = None, sources: Mapping[str, Source] | None = None) -> str:
    from untranspose.report.templating import checksum, fill

    checksums = {name: checksum(each.path) if each.is_local else each.sha256 for name, each in (sources or {}).items()}
    return fill(
        "zoo.html",
        command.arguments[0] if command else None,
        command=command,
        report=report,
        rows=page_table.ordered(report),
        columns=page_table.columns(report),
        checksums=checksums,
        totals=_totals(report),
    )


def _columns(report: ZooReport) -> list[Column]:
    columns = [
        Column("Transposes", lambda row: _change(row, lambda side: f"{side.transposes:,}")),
        Column("Bytes moved", lambda row: _change(row, _moved)),
        Column("Nodes", lambda row: _change(row, lambda side: f"{side.nodes_without_constants:,}")),
        Column("Difference", lambda row: page_table.difference(row).text),
    ]
    if any(row.inference for row in report.rows):
        columns += [Column("Inference, ms", _inference), Column("Speed", _speed)]
    return columns


def _change(row: Row, write: Callable[[Figures], str]) -> str:
    return " -> ".join(write(side) for side in (row.before, row.after) if side)


def _moved(*models: Figures) -> str:
    return wording.moved(sum(each.bytes_moved for each in models), any(each.unsized_moves for each in models))


def _inference(row: Row) -> str:
    return f"{row.inference.before * 1e3:,.2f} -> {row.inference.after * 1e3:,.2f}" if row.inference else ""


def _speed(row: Row) -> str:
    return wording.speed(row.inference) if row.inference else ""


def _remarks(row: Row) -> list[str]:
    return [row.message] * bool(row.message) + [f"note: {note}" for note in row.notes]


def _totals(report: ZooReport) -> list[str]:
    lines = []
    if sides := [(row.before, row.after) for row in report.rows if row.before and row.after]:
        before, after = (_moved(*side) for side in zip(*sides, strict=True))
        lines.append(f"Bytes moved by {wording.counted(len(sides), 'model')}: {before} -> {after}.")
    if timings := [row.inference for row in report.rows if row.inference]:
        mean, places = statistics.geometric_mean(each.speedup for each in timings), map(wording.timed_on, timings)
        lines.append(f"Speed on {' or '.join(dict.fromkeys(places))}: {mean:.2f}x (geometric mean).")
    if partial := [row.unrecorded for row in report.rows if row.unrecorded and not report.updated]:
        lacking = ", ".join(dict.fromkeys(figure for figures in partial for figure in figures))
        lines.append(f"Not compared for {wording.counted(len(partial), 'model')}: {lacking}. --update records them.")
    return lines
