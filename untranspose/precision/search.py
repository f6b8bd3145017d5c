"""From an exact model and samples to narrower models, the fastest within the budget first."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace

from untranspose.choose.cost import Cost, bytes_of, time_of, total_work
from untranspose.choose.growth import stored_bytes
from untranspose.choose.plan import Choice
from untranspose.errors import BadInputError
from untranspose.ir import Model, clone
from untranspose.passes import Context
from untranspose.passes.lower.opsets import change_opset
from untranspose.precision.alternatives import Alternative, Alternatives, propose
from untranspose.precision.balancing import fold_balances
from untranspose.precision.calibration import Calibration, calibrate, readers_by_input, scaled_values, wanted_balances
from untranspose.precision.forms import Form
from untranspose.precision.frontier import Point, frontier
from untranspose.precision.lab import Lab
from untranspose.precision.probe import Probe, probe_model
from untranspose.precision.sites import Kind
from untranspose.precision.statistics import Scale
from untranspose.precision.stored import StoredPrecision, as_choices
from untranspose.precision.timing import measure_times
from untranspose.precision.writing import narrowed

# Estimated work, never the clock, decides how many samples a measurement gets.
_WORK_FOR_SITES, _WORK_FOR_A_PLAN = 8e11, 1.5e11
_MOST_FOR_A_SITE, _MOST_FOR_A_PLAN = 8, 32  # samples
_PASSES_OVER_EDGES = 10  # that it takes to hand over and compare the inputs and outputs of a run
_HEADROOM_SHARE = 0.5  # of the budget, which is a quarter of its square
_MARGIN = 0.9  # of the budget, on the samples that the weights were fitted to


class Search:
    """Measures every alternative once, and then builds the plans that are asked for."""

    def __init__(
        self, exact: Model, forms: Set[Form], budget: float, context: Context, lab: Lab, stored: StoredPrecision | None
    ) -> None:
        self.model, self.context, self._lab, self._budget, self._forms = clone(exact), context, lab, budget, set(forms)
        self.whole = Cost(total_work(exact, context.sizes, context.target).time, stored_bytes(exact))
        self.points, self.best, self.is_measured = [Point((), self.whole)], 0, False
        lab.tell("evening out channels")
        readers = readers_by_input(self._propose())
        self._balances = stored.balances if stored else wanted_balances(self.model, readers, lab)
        wanted = [
            (sites, self._balances[sites[0].name]) for sites in readers.values() if sites[0].name in self._balances
        ]
        self._calibration = Calibration(
            fold_balances(self.model, wanted, context.target), dict(stored.scales if stored else {})
        )
        self.alternatives = self._propose()
        lab.tell("running the samples")
        unfit = calibrate(self.model, self.alternatives, self._calibration, lab)
        self.unfit = {each.site for each in unfit}
        for each in unfit:
            self.alternatives[each.site].remove(each)
        self._listed = [each for alternatives in self.alternatives.values() for each in alternatives]
        if stored:
            self._repeat(stored.forms)
        elif self._listed:
            self._measure()

    def build(self, point: Point) -> Model:
        return narrowed(self.model, point.plan, self._calibration, self.context)

    def choices(self, point: Point) -> list[Choice]:
        return list(as_choices(point.plan, self._balances, self._calibration)) if point.plan else []

    def back_off(self, share: float) -> None:
        """Go back to a plan that is expected to have at most this share of the best one's error."""
        if not self.is_measured:
            self.context.note("the stored precisions do not hold on these samples, so they were chosen anew")
            self._measure()
            return
        limit = share * self.points[self.best].cost.error
        self.best = max(at for at, point in enumerate(self.points[: self.best]) if not at or point.cost.error <= limit)

    def _repeat(self, forms: Mapping[str, Form]) -> None:
        plan = tuple(each for each in self._listed if forms.get(each.site.name) is each.form)
        if missing := sorted(forms.keys() - {each.site.name for each in plan}):
            raise BadInputError(
                f"--choices: {missing[0]!r} cannot be written as {forms[missing[0]].value}; "
                "give the flags that the choices were saved with"
            )
        self.points.append(Point(plan, sum((each.cost for each in plan), self.whole)))
        self.best = 1

    def _propose(self) -> Alternatives:
        """Without the forms that need an opset which the model cannot be raised to."""
        context = self.context
        while True:
            found = propose(self.model, self._forms, context.target, context.sizes)
            opset = max((each.form.least_opset for alternatives in found.values() for each in alternatives), default=0)
            if opset <= self.model.opset or _can_raise(self.model, opset, context):
                return found
            self._forms = {form for form in self._forms if form.least_opset < opset}

    def _measure(self) -> None:
        listed, self.is_measured = self._listed, True
        context, lab, graph = self.context, self._lab, self.model.graph
        edges = sum(bytes_of(value, context.sizes) for value in (*graph.inputs, *graph.outputs) if value.tensor is None)
        run_time = self.whole.time + time_of(context.target, bytes=_PASSES_OVER_EDGES * edges)
        if lab.judge:
            measure_times(self.model, listed, self._calibration, context, lab)
        groups = _measured_together(listed)
        for_site = min(max(int(_WORK_FOR_SITES / run_time / len(groups)), 1), _MOST_FOR_A_SITE)
        count = min(max(int(_WORK_FOR_A_PLAN / run_time), 2 * for_site), _MOST_FOR_A_PLAN, len(lab.choosing))
        samples = [lab.choosing[at].read() for at in _spread_out(len(lab.choosing))[:count]]
        model = probe_model(self.model, listed, self._calibration, context)
        with lab.load(model) as run:
            probe = Probe(model, run, listed, samples)
            for number, group in enumerate(groups):
                lab.tell(f"measuring the error of alternative {number + 1} of {len(groups)}")
                error = probe.error(group, for_site if group[0].form.changes_kernel else 1) / math.sqrt(len(group))
                for each in group:
                    each.cost = replace(each.cost, error=error)
            lab.tell("choosing the fastest plan within the budget")
            widened = self._add_headroom()
            self.points = frontier(self.alternatives, self.whole, self._budget, context.target, context.sizes)
            self.best = len(self.points) - 1

            def is_over(point: Point) -> bool:
                return not math.hypot(probe.error(point.plan), widened) <= _MARGIN * self._budget

            if is_over(self.points[-1]):
                self.best = bisect_left(self.points, True, 1, self.best, key=is_over) - 1

    def _add_headroom(self) -> float:
        """Double the ranges whose rounding matters least, as other inputs will exceed them. Returns the added error."""
        errors: dict[str, float] = {}
        for each in (each for each in self._listed if each.form is Form.INT8_FIXED):
            for name in scaled_values(each, self._calibration):
                errors[name] = min(errors.get(name, math.inf), each.cost.error)
        added, scales = 0.0, self._calibration.scales
        for scale, names in sorted(
            _by_scale(errors, scales).items(), key=lambda item: max(map(errors.__getitem__, item[1]))
        ):
            more = math.hypot(added, math.sqrt(3) * max(errors[name] for name in names))
            if not more <= _HEADROOM_SHARE * self._budget:
                break
            added = more
            scales |= dict.fromkeys(names, scale.widened(2))
        return added


def _by_scale(names: Iterable[str], scales: Mapping[str, Scale]) -> dict[Scale, list[str]]:
    """Values that share a scale must go on sharing it."""
    groups = defaultdict[Scale, list[str]](list)
    for name in names:
        groups[scales[name]].append(name)
    return groups


def _measured_together(listed: Sequence[Alternative]) -> list[list[Alternative]]:
    """Each by itself, but for the many small operators between two float16 layers, which go with the first."""
    groups, last = list[list[Alternative]](), list[Alternative]()
    for each in listed:
        if each.form is Form.FLOAT16 and each.site.kind is Kind.BETWEEN and last:
            last.append(each)
        else:
            groups.append([each])
            last = groups[-1] if each.form is Form.FLOAT16 else last
    return groups


def _spread_out(count: int) -> list[int]:
    """All positions, in an order whose every beginning covers them evenly: neighbouring samples are often alike."""
    return sorted(range(count), key=lambda at: f"{at:032b}"[::-1])


def _can_raise(model: Model, opset: int, context: Context) -> bool:
    try:
        change_opset(copy := clone(model), replace(context, notes=[]), opset)
    except BadInputError:
        return False
    return copy.opset == opset
