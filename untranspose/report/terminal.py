"""Reports for a terminal. Whatever comes from a model is printed as plain text, with control characters escaped."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import MISSING
from itertools import groupby
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from untranspose.ir.protos import printable
from untranspose.passes import Pass, RulePass, options_of, summary_of
from untranspose.report import precision, wording
from untranspose.report.records import Explanation, Report
from untranspose.report.times import source, tables

if TYPE_CHECKING:
    from untranspose.precision.record import Narrowing
    from untranspose.verify import Verification

_OUTPUTS_SHOWN = 6


class Terminal:
    def __init__(self) -> None:
        self.console = Console(markup=False, emoji=False, highlight=False)

    def line(self, *parts: str | tuple[str, str]) -> None:
        """One line of texts, or of (text, style) pairs. It is not wrapped, so that it can be copied and searched."""
        styled = ((part, "") if isinstance(part, str) else part for part in parts)
        self.console.print(Text.assemble(*((printable(text), style) for text, style in styled)), soft_wrap=True)

    def report(self, report: Report) -> None:
        self._figures(report)
        self.verification(report.verification, "Exact rewrites: " * bool(report.narrowing))
        if report.narrowing:
            self._precision(report.narrowing)
        if report.tuning:
            self.line(wording.tuned(report.tuning))
        for text in wording.compiled(report.compilation) if report.compilation else ():
            self.line(text)
        prompt = "A prompt" if report.one_token else "Inference"
        for subject, timing in ((prompt, report.inference), ("One token", report.one_token)):
            if timing:
                self.line((wording.inference(timing, subject), "yellow" if timing.verdict == "slower" else ""))
                self.line((wording.how_timed(timing), "dim"))
        self._remarks(report)

    def verification(self, verification: Verification | None, subject: str = "") -> None:
        self.line(subject, (wording.verdict(verification), "green" if verification else "yellow"))
        if verification is None:
            return
        if len(verification.outputs) > 1 and verification.max_error:
            outputs, hidden = list(verification.outputs), len(verification.outputs) - _OUTPUTS_SHOWN
            if hidden > 0:  # a decoder has two for each layer
                outputs = sorted(outputs, key=lambda output: -output.relative_error)[:_OUTPUTS_SHOWN]
            for output in outputs:
                self.line(f"  {output.name}: values {wording.error(output.relative_error)}")
            if hidden > 0:
                self.line(f"  and {wording.counted(hidden, 'more output')} with no larger error")
        for warning in verification.warnings:
            self.line(("Warning: ", "yellow"), warning)

    def comparison(self, verification: Verification) -> None:
        self.verification(verification)
        if verification.agreement:
            self.line((precision.CAVEAT, "dim"))
            return
        for number, shapes in enumerate(verification.input_shapes, 1):
            inputs = wording.listed([f"{name} {wording.bracketed(shape)}" for name, shape in shapes.items()])
            self.line((f"Run {number}: {inputs or 'no tensor inputs'}", "dim"))

    def explanation(self, explanation: Explanation) -> None:
        self._figures(explanation.report)
        self._remarks(explanation.report)
        if explanation.operators:
            self._times(explanation)
        self.line()
        self.line(("Transposes that stay, largest first" if explanation.transposes else "No Transpose stays.", "bold"))
        regions, indent = wording.regions_by_index(explanation.regions), " " * 10
        for kept in explanation.transposes:
            region = f"  ({regions[kept.region]})" if kept.region in regions else ""
            size = wording.moved(kept.bytes, not kept.size_known)
            self.line((f"{size:>8}  ", "bold"), (kept.node, "cyan"), (region, "dim"))
            self.line(indent, wording.move(kept))
            self.line(indent, kept.reason)
            for remedy in explanation.remedies_for(kept)[:1]:
                self.line(indent, (remedy.flags, "green"), f" {wording.effect(remedy)}. That {wording.saving(remedy)}.")
        if explanation.concats:
            self._heading("Concats whose inputs come in different orders")
        for concat in explanation.concats:
            self.line("  ", wording.mixed(concat))
        if explanation.remedies:
            self._heading("Flags that were tried and help")
        for remedy in explanation.remedies:
            self.line("  ", (remedy.flags, "green"), f" {wording.saving(remedy)}. {remedy.demand}")
        if explanation.regions:
            self.line()
            self.line(wording.solved(explanation.regions))

    def passes(self, kinds: Iterable[type[Pass]]) -> None:
        table = Table(box=None, pad_edge=False, show_header=False)
        table.add_column(no_wrap=True)
        table.add_column()
        for phase, members in groupby(kinds, lambda kind: kind.phase):
            table.add_row(Text(printable(phase), "bold underline"))
            for kind in members:
                own = ((name, given) for name, given in options_of(kind).items() if name not in options_of(RulePass))
                options = ", ".join(name if given is MISSING else f"{name}={given}".lower() for name, given in own)
                summary = summary_of(kind) + f" Options: {options}." * bool(options)
                table.add_row(Text(printable(f"  {kind.name}"), "bold"), printable(summary))
                for rule in (rule for rule in kind.rules if rule.name != kind.name):
                    table.add_row(printable(f"    {rule.name}"), printable(rule.summary), style="dim")
        self.console.print(table)

    def _precision(self, narrowing: Narrowing) -> None:
        self.line((precision.headline(narrowing), "yellow" if narrowing.is_exact else "green"))
        for text in precision.details(narrowing):
            self.line(text)
        if narrowing.stayed:
            self.line("Computed in float32:")
        for text in precision.stayed(narrowing):
            self.line("  ", text)
        if not narrowing.is_exact:
            self.line((precision.CAVEAT, "dim"))

    def _heading(self, text: str) -> None:
        self.line()
        self.line((text, "bold"))

    def _times(self, explanation: Explanation) -> None:
        self._heading("Where the time goes")
        self.line((source(explanation), "dim"))
        for headings, rows in tables(explanation):
            table = Table(box=None, pad_edge=False)
            table.add_column(headings[0], overflow="fold")
            for heading in headings[1:]:
                table.add_column(heading, justify="right", no_wrap=True)
            for name, *cells in rows:
                table.add_row(Text(printable(name)), *cells)
            self.line()
            self.console.print(table)

    def _figures(self, report: Report) -> None:
        table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 3))
        table.add_column(no_wrap=True)
        for title, style in (("before", ""), ("after", "bold"), ("", "dim")):
            table.add_column(title, justify="right", style=style, no_wrap=True)
        for row in wording.rows(report):
            table.add_row(*row)
        if operators := wording.operator_rows(report):
            table.add_row()
            for op, *counts in operators:
                table.add_row(Text(printable(op)), *counts)
        self.console.print(table)
        if footnote := wording.how_counted(report):
            self.line((footnote, "dim"))

    def _remarks(self, report: Report) -> None:
        for text in filter(None, (wording.gained(report), wording.growth(report))):
            self.line(text)
        for change in report.edges:
            self.line(wording.edge(change))
            self.line("  ", (change.numpy_line, "cyan"))
        if assumed := wording.assumed(report):
            self.line(assumed)
        for fault in report.left_out:
            self.line(("Left out: ", "red"), wording.left_out(fault))
        for note in report.notes:
            self.line(("Note: ", "yellow"), note)
