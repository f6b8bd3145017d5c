"""One HTML page that works offline. Jinja escapes every name, and the page's script is given none."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import PurePath

import jinja2

from untranspose import layout
from untranspose.ir import Model, Node
from untranspose.ir.protos import printable
from untranspose.report import drawing, orders, wording
from untranspose.report.history import LAYOUT_FLAGS, History
from untranspose.report.records import Explanation, Remedy, Report

MAX_DRAWINGS = 400  # of the Transposes kept, and again of those removed
MAX_DIFF_LINES = 10_000  # of one step


@dataclass(frozen=True)
class Card:
    """One Transpose, kept or removed."""

    name: str
    size: str
    move: str
    reason: str
    drawings: Mapping[str, drawing.Drawing]  # by caption
    remarks: Sequence[str] = ()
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
    diff: Sequence[str]


def render(explanation: Explanation, history: History, model: Model) -> str:
    """The page for `model`, which is what the run that `history` watched left."""
    report, cards = explanation.report, _Cards(history, model)
    script = files(__package__).joinpath("templates/page.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda shown: printable(shown) if type(shown) is str else shown,
    )
    removed = cards.removed_nodes(report.sizes)
    return environment.get_template("page.html").render(
        title=PurePath(report.source or "model").name,
        report=report,
        explanation=explanation,
        bars=list(_bars(report, history)),
        kept=list(cards.kept(explanation)),
        removed=[cards.removed(node, report.sizes) for node in removed[:MAX_DRAWINGS]],
        removed_count=len(removed),
        max_diff_lines=MAX_DIFF_LINES,
        wording=wording,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _bars(report: Report, history: History) -> Iterator[Bar]:
    before = report.before
    yield Bar("input", None, before.transposes, before.bytes_moved, before.unsized_moves, before.nodes, ())
    for step in report.steps:
        diff = history.diffs.get(step.index, "").splitlines()[2:]
        if diff:
            name, seconds = (step.name, step.seconds) if step.index else (LAYOUT_FLAGS, None)
            yield Bar(name, seconds, step.transposes, step.bytes_moved, step.unsized_moves, step.nodes, diff)


class _Cards:
    def __init__(self, history: History, model: Model) -> None:
        self.history = history
        self.old_orders, self.new_orders = orders.image_orders(history.original), orders.image_orders(model)
        self.old_labels = {node.label for node in history.original.graph.walk()}
        nodes = list(model.graph.walk())
        self.transposes = {(node.label, node.output.name): node for node in nodes if node.op == "Transpose"}
        self.operators = {node.label: node for node in nodes if node.op != "Transpose"}

    def kept(self, explanation: Explanation) -> Iterator[Card]:
        regions = wording.regions_by_index(explanation.regions)
        for kept in explanation.transposes[:MAX_DRAWINGS]:
            author = self.history.placed_by.get(kept.output)
            remarks = [f"placed here by {author}" if author else "in the input too", regions.get(kept.region, "")]
            yield Card(
                name=kept.node,
                size=wording.moved(kept.bytes, not kept.size_known),
                move=wording.move(kept),
                reason=kept.reason,
                drawings={"": drawing.draw(self.transposes[kept.node, kept.output], self.new_orders)},
                remarks=list(filter(None, remarks)),
                remedies=explanation.remedies_for(kept)[:1],
            )

    def removed_nodes(self, sizes: Mapping[str, int]) -> list[Node]:
        """The input's Transposes that are gone, largest first."""
        left = {output for _, output in self.transposes}
        transposes = (node for node in self.history.original.graph.walk() if node.op == "Transpose")
        gone = (node for node in transposes if node.output.name not in left)
        return sorted(gone, key=lambda node: -layout.move_bytes(node, sizes))

    def removed(self, node: Node, sizes: Mapping[str, int]) -> Card:
        drawings = {"Before": drawing.draw(node, self.old_orders)}
        near = [part.label for part in drawing.neighbourhood(node) if isinstance(part, Node)]
        if survivor := next(filter(None, map(self.operators.get, near)), None):
            # The same stretch of the graph: what is left of it, and what is new there.
            drawings["After"] = drawing.draw(
                survivor, self.new_orders, lambda other: other.label in near or other.label not in self.old_labels
            )
        shape, perm = node.operand().shape, node.attributes.get("perm")
        return Card(
            name=node.label,
            size=wording.moved(layout.move_bytes(node, sizes), not layout.has_known_size(node.output, sizes)),
            move=f"{'an unknown shape' if shape is None else wording.bracketed(shape)} "
            + (f"by {wording.bracketed(perm)}" if perm else "reversed"),
            reason=f"Removed by `{self.history.removed_by[node.output.name]}`.",
            drawings=drawings,
        )
