"""One model that holds every alternative behind an If, so that any plan can be tried without loading it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from untranspose.ir import Graph, Model, Value, substitute
from untranspose.passes import Context
from untranspose.precision.alternatives import Alternative
from untranspose.precision.calibration import Calibration
from untranspose.precision.writing import Writer, copy_for, repeat
from untranspose.runtime import Feed
from untranspose.shapes import infer_shapes
from untranspose.verify.agreement import agreement, worst_error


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
        self._names = [value.name for value in model.graph.outputs]
        self._exact = [self._results([], sample) for sample in samples]

    def error(self, plan: Iterable[Alternative], count: int | None = None) -> float:
        """Of the worst output, on the first `count` samples or on all."""
        plan = list(plan)
        results = (self._results(plan, sample) for sample in self._samples[:count])
        return worst_error(agreement(self._names, zip(self._exact, results, strict=False)))

    def _results(self, plan: Iterable[Alternative], sample: Feed) -> list[Any]:
        switches = np.zeros(len(self._positions), bool)
        switches[[self._positions[each] for each in plan]] = True
        return self._run({**sample, self._switches: switches})
