"""What the page needs to remember of a run: an observer of the passes."""

from __future__ import annotations

from untranspose import ir
from untranspose.passes import Step
from untranspose.passes.canonicalize.inline_functions import InlineFunctions
from untranspose.passes.diff import unified_diff

LAYOUT_FLAGS = "the layout flags"  # what changes a model before step 0


class History:
    """A Transpose is known by the name of its output, which stays for as long as it holds the same data."""

    def __init__(self, model: ir.Model) -> None:
        self.original = ir.clone(model)
        self.diffs: dict[int, str] = {}  # by step
        self.removed_by: dict[str, str] = {}
        self.placed_by: dict[str, str] = {}
        self._text = ir.to_text(model)
        self._transposes = _transposes(model)

    def __call__(self, step: Step, model: ir.Model) -> None:
        if not step.changed:
            return
        text, transposes = ir.to_text(model), _transposes(model)
        author = step.name if step.index else LAYOUT_FLAGS
        self.diffs[step.index] = unified_diff(self._text, text)
        self.removed_by |= dict.fromkeys(self._transposes - transposes, author)
        self.placed_by |= dict.fromkeys(transposes - self._transposes, author)
        self._text, self._transposes = text, transposes
        if step.name == InlineFunctions.name and len(self.diffs) == 2:  # the bodies of functions can be drawn only now
            self.original = ir.clone(model)


def _transposes(model: ir.Model) -> set[str]:
    return {node.output.name for node in model.graph.walk() if node.op == "Transpose"}
