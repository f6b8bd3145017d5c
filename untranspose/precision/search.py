"""From an exact model and samples to narrower models, the fastest within the budget first."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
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
from untranspose.precision.probe import Probe, most_telling, probe_model
from untranspose.precision.sites import Kind, split_residuals
from untranspose.precision.statistics import Scale
from untranspose.precision.stored import StoredPrecision, as_choices
from untranspose.precision.timing import measure_times
from untranspose.precision.writing import narrowed
from untranspose.verify.samples import Sample

# Estimated work, never the clock, decides how many samples a measurement gets.
_WORK_FOR_SITES, _WORK_FOR_A_PLAN = 1.2e12, 2e11
_MOST_FOR_A_SITE, _FEWEST_FOR_A_PLAN, _MOST_FOR_A_PLAN = 8, 6, 32  # samples
_PASSES_OVER_EDGES = 10  # that it takes to hand over and compare the inputs and outputs of a run
_HEADROOM_SHARE = 0.5  # of the budget, which is a quarter of its square
_MARGIN = 0.98  # of the budget, on the samples that the weights were fitted to
_WIDE_MISS = 2  # times the error that was expected


class Search:
    """Measures every alternative once, and then builds the plans that are asked for."""

    def __init__(
        self, exact: Model, forms: Set[Form], budget: float, context: Context, lab: Lab, stored: StoredPrecision | None
    ) -> None:
        self.model, self.context, self._lab, self._budget, self._forms = clone(exact), context, lab, budget, set(forms)
        self.whole = Cost(total_work(exact, context.sizes, context.target).time, stored_bytes(exact))
        self.points, self.best = [Point((), self.whole)], 0
        self.fastest, self._bounds = self.points[0], dict[tuple[Alternative, ...], float]()
        self.is_measured = self._has_blamed = False
        split_residuals(self.model)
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
            self._choose()

    def build(self, point: Point) -> Model:
        return narrowed(self.model, point.plan, self._calibration, self.context)

    def choices(self, point: Point) -> list[Choice]:
        return list(as_choices(point.plan, self._balances, self._calibration)) if point.plan else []

    def back_off(self, share: float, missed: Sequence[Sample] = ()) -> None:
        """Go back to a plan that is expected to have at most this share of the best one's error.

        A wide miss on other samples means that some layer's error was misjudged. It is then sought on those, once.
        """
        if not self.is_measured:
            self.context.note("the stored precisions do not hold on these samples, so they were chosen anew")
            self._choose()
            return
        expected = self._bounds.get(self.points[self.best].plan, self._budget)
        if missed and self._budget > _WIDE_MISS * expected * share and not self._has_blamed:
            self._blame(missed)
        limit = share * self.points[self.best].cost.error
        self.best = max(at for at, point in enumerate(self.points[: self.best]) if not at or point.cost.error <= limit)

    def _blame(self, missed: Sequence[Sample]) -> None:
        """Rank the plans anew, among the sites of the best one. That one comes last, with its new error."""
        self._has_blamed, (plan, cost) = True, self.points[self.best]
        self.context.note("a faster plan had far more error on the held-back samples, so its worst layers stayed")
        with self._probing(missed) as probe:
            self._measure_errors(probe, plan)
        failed = Point(plan, replace(cost, error=math.hypot(*(each.cost.error for each in plan))))
        points = self._frontier({each.site: self.alternatives[each.site] for each in plan})
        self.points = [points[0], *(point for point in points[1:] if point.cost.error < failed.cost.error), failed]
        self.best = len(self.points) - 1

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
            context.note(f"the model cannot be raised to opset {opset}, which some narrow forms need")
            self._forms = {form for form in self._forms if form.least_opset < opset}

    def _choose(self) -> None:
        self.is_measured, lab = True, self._lab
        if lab.judge:
            measure_times(self.model, self._listed, self._calibration, self.context, lab)
        with ExitStack() as loaded:
            probe = loaded.enter_context(self._probing(lab.choosing))
            self._measure_errors(probe, self._frontier(self.alternatives)[-1].plan)
            lab.tell("choosing the fastest plan within the budget")
            if self._add_headroom():  # plans are tried with the scales that they will have
                loaded.close()
                probe = loaded.enter_context(self._probing(lab.choosing))
            self.points = self._frontier(self.alternatives)
            self.best, self.fastest = len(self.points) - 1, self.points[-1]

            def is_over(point: Point) -> bool:
                self._bounds[point.plan] = probe.likely_bound(point.plan)
                return not self._bounds[point.plan] <= _MARGIN * self._budget

            if is_over(self.points[-1]):
                self.best = bisect_left(self.points, True, 1, self.best, key=is_over) - 1

    def _frontier(self, found: Alternatives) -> list[Point]:
        return frontier(found, self.whole, self._budget, self.context.target, self.context.sizes)

    @contextmanager
    def _probing(self, samples: Sequence[Sample]) -> Iterator[Probe]:
        count = min(max(int(_WORK_FOR_A_PLAN / self._run_time), _FEWEST_FOR_A_PLAN), _MOST_FOR_A_PLAN)
        feeds = [samples[at].read() for at in _spread_out(len(samples))[:count]]
        model = probe_model(self.model, self._listed, self._calibration, self.context)
        with self._lab.load(model) as run:
            yield Probe(model, run, self._listed, feeds)

    @property
    def _run_time(self) -> float:
        graph, sizes = self.model.graph, self.context.sizes
        edges = sum(bytes_of(value, sizes) for value in (*graph.inputs, *graph.outputs) if value.tensor is None)
        return self.whole.time + time_of(self.context.target, bytes=_PASSES_OVER_EDGES * edges)

    def _measure_errors(self, probe: Probe, plan: Sequence[Alternative]) -> None:
        """On the samples that make most of the error of `plan`. An error that was measured before can only rise."""
        groups, shares = _measured_together(self._listed), probe.shares(plan)
        count = min(max(int(_WORK_FOR_SITES / self._run_time / len(groups)), 1), _MOST_FOR_A_SITE)
        for number, group in enumerate(groups):
            self._lab.tell(f"measuring the error of alternative {number + 1} of {len(groups)}")
            error = probe.error(group, most_telling(shares, count if group[0].form.changes_kernel else 1))
            for each in group:
                each.cost = replace(each.cost, error=max(each.cost.error, error / math.sqrt(len(group))))

    def _add_headroom(self) -> bool:
        """Double the ranges whose rounding matters least, as other inputs will exceed them. False if there is none."""
        fixed = {each: scaled_values(each, self._calibration) for each in self._listed if each.form is Form.INT8_FIXED}
        errors: dict[str, float] = {}
        for each, values in fixed.items():
            errors |= {name: min(errors.get(name, math.inf), each.cost.error) for name in values}
        added, scales, widened = 0.0, self._calibration.scales, set[str]()
        groups = [(max(errors[name] for name in names), names) for names in _by_scale(errors, scales).values()]
        for error, names in sorted(groups):
            added = math.hypot(added, math.sqrt(3) * error)  # twice the step gives four times the square
            if not added <= _HEADROOM_SHARE * self._budget:
                break
            scales |= dict.fromkeys(names, scales[names[0]].widened(2))
            widened.update(names)
        for each, values in fixed.items():
            share = len(widened.intersection(values)) / len(values)
            each.cost = replace(each.cost, error=each.cost.error * math.sqrt(1 + 3 * share))
        return bool(widened)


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
