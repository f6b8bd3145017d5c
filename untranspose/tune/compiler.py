"""An accelerator's compiler as the judge of tuning."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from untranspose import ir
from untranspose.runtime import Feed, qnn
from untranspose.tune.judge import Meter

_STEEPNESS = 4  # the first node on the CPU counts as 16 times the cycles, since it also splits the graph
_UNCOSTED = 2  # a factor for an estimate that lacks some operators, since those are the slow ones


def estimate_of(model: ir.Model, limit: float | None) -> qnn.Estimate:
    """Raises RunError."""
    with tempfile.TemporaryDirectory(prefix="untranspose-") as folder:
        ir.save(model, path := Path(folder, "model.onnx"))
        return qnn.estimate(path, limit)


def cost_of(estimate: qnn.Estimate) -> float:
    factor = (1 + estimate.nodes_on_cpu) ** _STEEPNESS * (1 if estimate.has_all_costs else _UNCOSTED)
    return float(max(estimate.cycles, 1) * factor)


@dataclass(frozen=True)
class Compiler:
    """The cost is estimated cycles, and much more for nodes on the CPU. It is the same each time."""

    limit: float  # in seconds, for one model
    resolution: float = 1

    @contextmanager
    def load(self, model: ir.Model, feed: Feed, rival: float = math.inf) -> Iterator[Meter]:
        cost = cost_of(estimate_of(model, self.limit))
        yield lambda: cost
