"""One model that holds every alternative behind an If, so that any plan can be tried without loading it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from untranspose.ir import Graph, Model, Value, substitute
from untranspose.ir.tensor import Array
from untranspose.passes import Context
from untranspose.precision.alternatives import Alternative
from untranspose.precision.calibration import Calibration
from untranspose.precision.writing import Writer, copy_for, repeat
from untranspose.runtime import Feed
from untranspose.shapes import infer_shapes
from untranspose.verify.agreement import ExactResults

_DEVIATIONS, _WIDEST_MARGIN = 2, 1.5
_EVEN_SHARE = 0.1  # so that a sample still counts if the plan that ranks the samples happens to suit it


def probe_model(model: Model, alternatives: Sequence[Alternative], calibration: Calibration, context: Context) -> Model:
    """Its last input has a switch for each alternative."""
    probe, sites = copy_for(model, alternatives, context)
    graph, by_site = probe.graph, {site: list[tuple[int, Alternative]]() for site in sites}
    switches = Value(graph, probe.fresh_name("switches"))
    switches.declared = helper.make_tensor_value_info(switches.name, TensorProto.BOOL, [len(alternatives)])
    graph.inputs.append(switches)
    for position, each in enumerate(alternatives):
        by_site[each.site].append((position, each))

    def branch(fill: Callable[[Graph], Value]) -> Graph:
        inner = Graph(probe)
        inner.proto.name = "branch"
        inner.sink.set_inputs([fill(inner)])
        return inner

    def choice(outer: Graph, site: Any, left: Sequence[tuple[int, Alternative]]) -> Value:
        if not left:
            return repeat(outer, site.nodes)
        (position, each), *others = left
        narrow = branch(lambda inner: Writer(inner, calibration).write(site, each))
        switch = outer.add("Gather", switches, outer.constant([position]))
        return outer.add(
            "If", switch, then_branch=narrow, else_branch=branch(lambda inner: choice(inner, site, others))
        )

    for site, left in by_site.items():
        substitute(sites[site].result, choice(graph, sites[site], left), is_new=True)
    infer_shapes(probe)
    return probe


class Probe:
    """Measures plans against the same model with every switch off."""

    def __init__(
        self,
        model: Model,
        run: Callable[[Feed], list[Any]],
        alternatives: Sequence[Alternative],
        samples: Sequence[Feed],
    ) -> None:
        self._run, self._samples, self._switches = run, samples, model.graph.inputs[-1].name
        self._positions = {each: position for position, each in enumerate(alternatives)}
        self._exact = ExactResults([self._results([], sample) for sample in samples])

    def error(self, plan: Sequence[Alternative], weights: Mapping[int, float]) -> float:
        """Of the worst output over all samples, as estimated from the few that have `weights`."""
        return self._exact.error(np.sum([weight * self._differences(plan, at) for at, weight in weights.items()], 0))

    def likely_bound(self, plan: Sequence[Alternative]) -> float:
        """What the error on other inputs should stay under.

        Where it differs much between samples, as for photographs, inputs of another kind can have twice their mean.
        """
        each = np.array([self._differences(plan, at) for at in range(len(self._samples))])
        with np.errstate(invalid="ignore"):
            high = np.fmin(each.mean(0) + _DEVIATIONS * each.std(0), _WIDEST_MARGIN**2 * each.mean(0))
        return self._exact.error(len(each) * high)

    def shares(self, plan: Sequence[Alternative]) -> Array:
        """Of each sample in the plan's squared error. A classifier's may be nearly all on a few doubtful inputs."""
        squares = np.square([self.error(plan, {at: 1}) for at in range(len(self._samples))]).clip(1e-30, 1e30)
        return np.asarray((1 - _EVEN_SHARE) * squares / squares.sum() + _EVEN_SHARE / len(squares))

    def _differences(self, plan: Sequence[Alternative], at: int) -> Array:
        return self._exact.differences(at, self._results(plan, self._samples[at]))

    def _results(self, plan: Iterable[Alternative], sample: Feed) -> list[Any]:
        switches = np.zeros(len(self._positions), bool)
        switches[[self._positions[each] for each in plan]] = True
        return self._run({**sample, self._switches: switches})


def most_telling(shares: Array, count: int) -> dict[int, float]:
    """Importance sampling: up to `count` samples, and the weights with which they stand for all."""
    order = np.argsort(-shares, kind="stable")
    drawn = order[np.searchsorted(np.cumsum(shares[order]), (np.arange(count) + 0.5) / count)]
    return {at: times / (count * shares[at]) for at, times in Counter(drawn.tolist()).items()}
