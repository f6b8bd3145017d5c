"""Which rule or pass saved how much of the estimated time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from untranspose import ir
from untranspose.choose.cost import is_fixed, work
from untranspose.errors import BadInputError
from untranspose.ir.text import node_line
from untranspose.passes import Context, Step
from untranspose.passes.canonicalize.inline_functions import InlineFunctions
from untranspose.report.records import Gain


class _Entry(NamedTuple):
    shapes: list[object]  # of the node's results
    time: float
    line: str


class Ledger:
    """Observes the passes, and is told each edit of a rule through `enter`. A pass is credited with all other edits.

    Only nodes that come and go count. A size that becomes known changes the estimate, but saves nothing.
    """

    def __init__(self, context: Context, keeps_diffs: bool = False) -> None:
        self.diffs: dict[str, list[str]] = defaultdict(list)  # the nodes that each cause removed and added
        self._context, self._keeps_diffs = context, keeps_diffs
        self._entries: dict[ir.Node, _Entry] = {}
        self._saved: dict[str, float] = defaultdict(float)

    def __call__(self, step: Step, model: ir.Model) -> None:
        if not step.changed:
            return
        old, nodes = self._entries, dict.fromkeys(node for node in model.graph.walk() if node.op != "Constant")
        if step.index and step.name != InlineFunctions.name:  # a call has no estimate to compare its body with
            self.enter(step.name, [node for node in old if node not in nodes], [n for n in nodes if n not in old])
        self._entries = {node: old[node] if self._is_fresh(node) else self._entry(node) for node in nodes}

    def enter(self, cause: str, gone: Iterable[ir.Node], made: Iterable[ir.Node]) -> None:
        old = [self._entries.pop(node) for node in gone if node in self._entries]
        new = {node: self._entry(node) for node in made if node.op != "Constant" and node not in self._entries}
        self._entries |= new
        if old or new:
            self._saved[cause] += sum(each.time for each in old) - sum(each.time for each in new.values())
            if self._keeps_diffs:
                self.diffs[cause] += [*(f"-{e.line}" for e in old), *(f"+{e.line}" for e in new.values()), " "]

    def gains(self) -> tuple[Gain, ...]:
        """The largest first."""
        before = sum(each.time for each in self._entries.values()) + sum(self._saved.values())
        ranked = sorted(self._saved.items(), key=lambda item: -item[1])
        return tuple(Gain(name, saved / max(before, 1)) for name, saved in ranked)

    def _is_fresh(self, node: ir.Node) -> bool:
        entry = self._entries.get(node)
        return entry is not None and not self._keeps_diffs and entry.shapes == [each.shape for each in node.outputs]

    def _entry(self, node: ir.Node) -> _Entry:
        time = 0.0
        with suppress(BadInputError, LookupError):  # a node that lacks an operand, or has a type newer than onnx
            if not is_fixed(node.output):  # runtimes compute the others at load
                time = work(node, self._context.sizes, self._context.target).time
        return _Entry([each.shape for each in node.outputs], time, node_line(node) if self._keeps_diffs else "")
