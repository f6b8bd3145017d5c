"""Measures the rounding noise in the original's results, by perturbing its inputs and weights by one step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from onnx import TensorProto

from untranspose import ir
from untranspose.ir.elements import numpy_dtype
from untranspose.ops.traits import LAYERS, REDUCTIONS, TRANSCENDENTAL
from untranspose.ops.types import FLOATS
from untranspose.ops.values import SUMMING
from untranspose.runtime import RunError
from untranspose.verify.bench import Bench, inferred
from untranspose.verify.inputs.recipes import nudge
from untranspose.verify.plan import Trial
from untranspose.verify.runner import Runner
from untranspose.verify.staging import StagedModel

_INEXACT = LAYERS | TRANSCENDENTAL
_SUMS = SUMMING & REDUCTIONS
_NUDGES, _SHAKES = 3, 4
_RANGE_OPSET = 11
_SUM_ERROR = 1e-5  # of a layer's sum in float32


class Noise:
    """A draw is one perturbed run of the original. Draws are cached, since several models may be checked."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._draws: defaultdict[Trial, dict[object, list[Any] | None]] = defaultdict(dict)

    def of(self, trial: Trial, position: int) -> list[Any]:
        """One output of the original in each draw so far."""
        return [outputs[position] for outputs in self._draws[trial].values() if outputs is not None]

    def measure(self, in_doubt: Callable[[], Sequence[Trial]]) -> None:
        """Perturb and rerun the original while some runs are `in_doubt`. One draw may miss where rounding is amplified.

        Ordinary runs get nudged inputs, then nudged weights. Special values must stay exactly on their edges, so for
        those we perturb only results whose last digits depend on the kernel: of layers, and of functions like Log.
        """

        def waiting(draw: object, is_special: bool) -> list[Trial]:
            takes_all = is_special and self._bench.quantizes_other_sums
            trials = (trial for trial in in_doubt() if takes_all or trial.values.is_special == is_special)
            return [trial for trial in trials if draw not in self._draws[trial]]

        if waiting(_NUDGES - 1, False):
            with self._bench.load_original() as runner:
                for seed in range(_NUDGES):
                    for trial in waiting(seed, False):
                        self._draw(runner, trial, seed, np.random.default_rng(seed))
        graph = cache(partial(inferred, self._bench.unedited_source))
        changes = ((_nudge_weights, _NUDGES, False), (_shake_results, _SHAKES, True), (_widen_sums, 1, True))
        for change, count, is_special in changes:
            for seed in range(count):
                if not (trials := waiting((change, seed), is_special)):
                    continue
                if not change(model := ir.clone(graph()), seed):
                    break
                model.has_external_data = True  # so that staging never holds all weights in memory
                staged = StagedModel(model, like=self._bench.original)
                staged.is_random = self._bench.original.is_random  # our random operators need no reload for each run
                with suppress(RunError), self._bench.load_like_original(staged) as runner:
                    for trial in trials:
                        self._draw(runner, trial, (change, seed))

    def _draw(self, runner: Runner, trial: Trial, draw: object, rng: np.random.Generator | None = None) -> None:
        """With `rng`, the inputs are moved by one rounding step, which redraws every rounding after them."""
        self._draws[trial][draw] = None
        ports, rounded = self._bench.original.interface.inputs, frozenset().union(*self._bench.rounding_types)
        # Nudge a float16 input only if the model also computes in float16, or the noise would be far too large.
        moved = {name for name in trial.feed if ports[name].dtype in {*rounded, TensorProto.FLOAT, TensorProto.DOUBLE}}
        feed = {name: nudge(data, rng) if rng and name in moved else data for name, data in trial.feed.items()}
        if not rng or any(feed[name] is not data and (feed[name] != data).any() for name, data in trial.feed.items()):
            with suppress(RunError):
                self._draws[trial][draw] = runner.run(feed)


def _nudge_weights(model: ir.Model, seed: int) -> bool:
    """Move the float matrices by one rounding step. False if there are none."""
    weights = model.graph.initializers
    matrices = [value for value, tensor in weights.items() if len(tensor.shape) > 1 and tensor.dtype in FLOATS]
    for value in matrices:
        weights[value] = weights[value].derive(weights[value].shape, partial(_nudged, seed))
    return bool(matrices)


def _nudged(seed: int, data: Any) -> Any:
    return nudge(data, np.random.default_rng(seed))


def _shake_results(model: ir.Model, seed: int) -> bool:
    """Scale each element of inexact results by about 1 ± 1e-5. Consecutive seeds go opposite ways, to break any tie."""
    nodes = [node for node in model.graph.walk() if node.op in _INEXACT and node.output.dtype in FLOATS]
    for index, node in enumerate(nodes):
        graph, dtype = node.graph, node.output.dtype
        result = graph.add(node.op, *node.inputs, **node.attributes)
        most = graph.constant(np.array(max(_SUM_ERROR, 2 * np.finfo(numpy_dtype(dtype)).eps), np.float32))
        share = graph.add("Mul", _scatter_like(result, _SHAKES * index + seed // 2), most)
        node.op, node.attributes = "Div" if seed % 2 else "Mul", {}
        node.set_inputs([result, graph.add("Exp", graph.add("Cast", share, to=dtype))])
    return bool(nodes)


def _widen_sums(model: ir.Model, seed: int) -> bool:
    """Sum in float64. The errors of equal terms add up, so the mean of a large flat image can be off by 0.1%."""
    sums = [node for node in model.graph.walk() if node.op in _SUMS and node.output.dtype == TensorProto.FLOAT]
    for node in sums:
        wide = node.graph.add("Cast", node.operand(), to=TensorProto.DOUBLE)
        result = node.graph.add(node.op, wide, *node.inputs[1:], **node.attributes)
        node.op, node.attributes = "Cast", {"to": TensorProto.FLOAT}
        node.set_inputs([result])
    return bool(sums)


def _scatter_like(value: ir.Value, seed: int) -> ir.Value:
    """Pseudo-random numbers in -1 to 1. Old opsets lack Range, and new ones a kernel for RandomUniformLike."""
    graph = value.graph
    if graph.model.opset < _RANGE_OPSET:
        return graph.add("RandomUniformLike", value, low=-1.0, high=1.0, dtype=TensorProto.FLOAT, seed=float(seed))
    zero, one = (graph.constant(np.array(number, np.int64)) for number in (0, 1))
    places = graph.add("Cast", graph.add("Range", zero, graph.add("Size", value), one), to=TensorProto.FLOAT)
    angles = graph.add("Mul", places, graph.constant(np.array(1 + np.random.default_rng(seed).random(), np.float32)))
    return graph.add("Reshape", graph.add("Sin", angles), graph.add("Shape", value))
