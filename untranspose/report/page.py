"""The page of `optimize` and `explain`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import TYPE_CHECKING, get_args

from untranspose import layout
from untranspose.ir import Node
from untranspose.report import drawing, orders, precision, wording
from untranspose.report.command import Command
from untranspose.report.history import FLAGS, Fate, History, Kind
from untranspose.report.records import Explanation, Remedy, Report
from untranspose.report.templating import fill
from untranspose.report.times import source, tables

if TYPE_CHECKING:
    from untranspose.layout.explain import KeptTranspose

MAX_DRAWN = 200  # cards of one kind
MAX_DIFF_LINES = 10_000  # of one step or rule
_LEAST_SHARE = 0.001


@dataclass(frozen=True)
class Card:
    """One Transpose."""

    name: str
    names: Sequence[str]  # of its node and its output, before and after
    size: str
    event: str  # what was done to it
    moves: Mapping[str, str]  # by caption
    drawings: Mapping[str, drawing.Drawing]  # by caption
    reason: str = ""  # why it is in the result
    region: str = ""
    remedies: Sequence[Remedy] = ()


@dataclass(frozen=True)
class Bar:
    """One step that changed the model."""

    name: str
    seconds: float | None
    transposes: int
    bytes_moved: int
    unsized_moves: int
    nodes: int
    diff: Sequence[str] = ()
    rules: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Cause:
    """The edits of one rule, or those of one pass that none of its rules made."""

    name: str
    summary: str
    count: int  # how often the rule fired
    saved: str  # a share of the original's estimated time
    tone: str
    diff: Sequence[str]


def render(explanation: Explanation, history: History, command: Command, sequel: Command) -> str:
    """The page of the run that `history` watched. `sequel` is `explain` after `optimize`, and the reverse."""
    report, cards = explanation.report, _Cards(history, explanation)
    bars = list(_bars(report, history))
    return fill(
        "page.html",
        title=PurePath(report.source or "model").name,
        origin=report.source,
        command=command,
        sequel=sequel,
        report=report,
        precision=precision,
        explanation=explanation,
        bars=bars,
        causes=list(_causes(report, history)),
        time_source=source(explanation),
        time_tables=tables(explanation),
        cards={kind: cards.of(kind) for kind in get_args(Kind)},
        max_drawn=MAX_DRAWN,
        max_diff_lines=MAX_DIFF_LINES,
    )


def _bars(report: Report, history: History) -> Iterator[Bar]:
    old = report.before
    yield Bar("input", None, old.transposes, old.bytes_moved, old.unsized_moves, old.nodes_without_constants)
    for step in report.steps:
        if diff := history.diffs.get(step.index, "").splitlines()[2:]:
            name, seconds = (step.name, step.seconds) if step.index else (FLAGS, None)
            figures = step.transposes, step.bytes_moved, step.unsized_moves, history.nodes[step.index]
            yield Bar(name, seconds, *figures, diff, step.rules)


def _causes(report: Report, history: History) -> Iterator[Cause]:
    """With those that saved the most time first."""
    fired = sum((Counter(step.rules) for step in report.steps), Counter[str]())
    for gain in report.gains:
        saved, tone = f"{gain.share:.1%}", "good" if gain.share > 0 else "warning"
        if abs(gain.share) < _LEAST_SHARE:
            saved, tone = "0%", "quiet"
        summary = history.summaries.get(gain.name, "")
        yield Cause(gain.name, summary, fired[gain.name], saved, tone, history.edits[gain.name])


class _Cards:
    def __init__(self, history: History, explanation: Explanation) -> None:
        self.explanation, self.sizes, self.fates = explanation, explanation.report.sizes, history.fates()
        self.orders = orders.image_orders(history.original) | orders.image_orders(history.result)
        self.old_labels = {node.label for node in history.original.graph.walk()}
        self.operators = {node.label: node for node in history.result.graph.walk() if node.op != "Transpose"}
        self.reasons = {(each.node, each.output): each for each in explanation.transposes}
        self.regions = wording.regions_by_index(explanation.regions)

    def of(self, kind: Kind) -> list[Card]:
        """Largest first."""
        fates = [fate for fate in self.fates if fate.kind == kind]
        fates.sort(key=lambda fate: -layout.move_bytes(fate.node, self.sizes))
        return [self._card(fate, is_drawn=rank < MAX_DRAWN) for rank, fate in enumerate(fates)]

    def _card(self, fate: Fate, is_drawn: bool) -> Card:
        node, both = fate.node, {"Before": fate.old, "After": fate.new}
        sides = {"": node} if fate.kind == "kept" else {caption: each for caption, each in both.items() if each}
        drawings = {caption: drawing.draw(each, self.orders) for caption, each in sides.items() if is_drawn}
        if is_drawn and fate.new is None:
            drawings |= self._what_is_left(node)
        author = fate.author if fate.author == FLAGS else f"`{fate.author}`"
        card = Card(
            name=node.label,
            names=list(dict.fromkeys(n for each in both.values() if each for n in (each.label, each.output.name))),
            size=wording.moved(layout.move_bytes(node, self.sizes), not layout.has_known_size(node.output, self.sizes)),
            event="" if fate.kind == "kept" else f"{fate.kind.capitalize()} by {author}. {fate.change}".rstrip(),
            moves={caption if len(sides) > 1 else "": _move(each) for caption, each in sides.items()},
            drawings=drawings,
        )
        kept = self.reasons.get((node.label, node.output.name)) if fate.new else None
        return self._explained(card, kept) if kept else card

    def _explained(self, card: Card, kept: KeptTranspose) -> Card:
        return replace(
            card,
            moves={**card.moves, [*card.moves][-1]: wording.move(kept)},
            reason=kept.reason,
            region=self.regions.get(kept.region, ""),
            remedies=self.explanation.remedies_for(kept)[:1],
        )

    def _what_is_left(self, removed: Node) -> dict[str, drawing.Drawing]:
        """A drawing of the result where the removed Transpose was: its neighbours that stay, and any new nodes."""
        near = [part.label for part in drawing.neighbourhood(removed) if isinstance(part, Node)]
        survivor = next(filter(None, map(self.operators.get, near)), None)
        if survivor is None:
            return {}
        return {
            "After": drawing.draw(survivor, self.orders, lambda n: n.label in near or n.label not in self.old_labels)
        }


def _move(node: Node) -> str:
    shape, perm = node.operand().shape, node.attributes.get("perm")
    how = f"by {wording.bracketed(perm)}" if perm else "reversed"
    return f"{'an unknown shape' if shape is None else wording.bracketed(shape)} {how}"
