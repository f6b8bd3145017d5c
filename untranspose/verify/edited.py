"""Runs the original in place of a model whose inputs were renamed, fixed or given another batch size."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from untranspose.interface.batch import Batch
from untranspose.runtime import Feed, RunError
from untranspose.verify.runner import Runner
from untranspose.verify.staging import Source, StagedModel


@dataclass(frozen=True)
class Unedited:
    """The model as it was, and how to call it. The keys are the names after the edit."""

    source: Source
    old_names: Mapping[str, str] = field(default_factory=dict)
    constants: Feed = field(default_factory=dict)
    batch: Batch = field(default_factory=Batch)


class UneditedRunner(Runner):
    """Takes the inputs of `edited` and gives its outputs, but computes them with the `runner` of the original."""

    def __init__(self, edited: StagedModel, runner: Runner, unedited: Unedited) -> None:
        self.model, self._unedited, self._runner = edited, unedited, runner
        self.settings, self._session = runner.settings, runner._session
        self.seconds, self.branches = 0.0, set()

    def run(self, feed: Feed, repeatable: bool = True, limit: float | None = None, filler: int = 0) -> list[Any]:
        unedited, batch, results = self._unedited, self._unedited.batch, []
        counts = {np.shape(feed[name])[axis] for name, axis in batch.inputs.items()} or {1}
        if len(counts) > 1 or 0 in counts:
            raise RunError("the inputs must have the same number of rows, and at least one")
        self.seconds, taken, count = 0.0, set(), counts.pop()
        for start in range(0, count, batch.rows):
            part = np.arange(start, start + batch.rows) % count  # the first rows fill up the last part
            rows = {name: np.take(feed[name], part, axis) for name, axis in batch.inputs.items()}
            given = {**feed, **rows, **unedited.constants}
            named = {unedited.old_names.get(name, name): data for name, data in given.items()}
            results.append(self._runner.run(named, repeatable, limit, filler))
            self.seconds += self._runner.seconds
            taken |= self._runner.branches
        # Branches are told apart by their text, as an edit may have folded some away.
        missed = {branch for number, branch in enumerate(self._runner.model.branches) if number not in taken}
        self.branches = {number for number, branch in enumerate(self.model.branches) if branch not in missed}
        axes = (batch.outputs.get(port.name) for port in self.model.interface.outputs)
        return [
            parts[0] if axis is None else _joined(parts, axis, count * parts[0].shape[axis] // batch.rows)
            for axis, *parts in zip(axes, *results, strict=True)
        ]


def _joined(parts: list[Any], axis: int, length: int) -> Any:
    return np.concatenate(parts, axis).take(np.arange(length), axis)
