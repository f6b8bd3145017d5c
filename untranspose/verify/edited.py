"""The original of a model whose interface was edited, run so that it takes and gives what the edited one does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from untranspose.runtime import Feed, RunError
from untranspose.verify.runner import Runner
from untranspose.verify.staging import Source, StagedModel


@dataclass(frozen=True)
class Unedited:
    """The model as it was, and how to call it. The keys are the names after the edit."""

    source: Source
    old_names: Mapping[str, str] = field(default_factory=dict)
    constants: Feed = field(default_factory=dict)
    input_rows: Mapping[str, int] = field(default_factory=dict)  # the axes along which it takes one row at a time
    output_rows: Mapping[str, int] = field(default_factory=dict)


class UneditedRunner(Runner):
    """Passes for a runner of `edited`, but calls `runner`, which has `unedited`."""

    def __init__(self, edited: StagedModel, runner: Runner, unedited: Unedited) -> None:
        self.model, self._unedited, self._runner = edited, unedited, runner
        self.settings, self._session = runner.settings, runner._session
        self.seconds, self.branches = 0.0, set()

    def run(self, feed: Feed, repeatable: bool = True, limit: float | None = None, filler: int = 0) -> list[Any]:
        unedited, results = self._unedited, []
        counts = {np.shape(feed[name])[axis] for name, axis in unedited.input_rows.items()} or {1}
        if len(counts) > 1 or 0 in counts:
            raise RunError("the inputs must have the same number of rows, and at least one")
        self.seconds, taken = 0.0, set()
        for row in range(counts.pop()):
            rows = {name: np.take(feed[name], [row], axis) for name, axis in unedited.input_rows.items()}
            given = {**feed, **rows, **unedited.constants}
            named = {unedited.old_names.get(name, name): data for name, data in given.items()}
            results.append(self._runner.run(named, repeatable, limit, filler))
            self.seconds += self._runner.seconds
            taken |= self._runner.branches
        # Branches are told apart by their text, as an edit may have folded some away.
        missed = {branch for number, branch in enumerate(self._runner.model.branches) if number not in taken}
        self.branches = {number for number, branch in enumerate(self.model.branches) if branch not in missed}
        axes = (unedited.output_rows.get(port.name) for port in self.model.interface.outputs)
        return [
            parts[0] if axis is None else np.concatenate(parts, axis)
            for axis, *parts in zip(axes, *results, strict=True)
        ]
