"""The search for the choices that make a model cheapest: region by region, then on the whole model."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from untranspose import ir
from untranspose.passes import Context, Pass, PassError, Pipeline
from untranspose.passes.choices import LOOP, Choice, Choices
from untranspose.passes.growth import stored_bytes
from untranspose.rewrite.work import total_work
from untranspose.runtime import Feed, RunError
from untranspose.runtime.timing import Effort, ratio_of, take_turns
from untranspose.targets import Target
from untranspose.tune.candidates import whole_model_choices
from untranspose.tune.judge import LEAST_GAIN, Judge, Meter, Outcome, duel
from untranspose.tune.record import Trial, Tuning
from untranspose.tune.regions import Region, cut_out, find_regions

_REGION, _WHOLE, _FINAL = Effort(0.03, 7), Effort(0.25, 9), Effort(0.6, 21)
_LEAST_SHARE = 0.005  # of the model's time, for a kind of region to be worth a trial
_REGIONS_SHARE = 0.6  # of the budget
_GROWTH, _GROWTH_BYTES = 1.07, 32768  # names and declarations take the rest of a tenth


class Candidate(NamedTuple):
    choices: Choices
    model: ir.Model


@dataclass
class Tuner:
    """`start` is the model as `pipeline` gets it, and `feed` holds its inputs. Neither is changed."""

    start: ir.Model
    pipeline: Pipeline
    target: Target  # before any choice
    context: Context
    feed: Feed
    judge: Judge
    budget: float  # in seconds
    progress: Callable[[str], None]
    is_right: Callable[[ir.Model], bool] = lambda model: True

    def __post_init__(self) -> None:
        self._started = time.monotonic()
        self._trials: list[Trial] = []
        self._untried = 0
        self._looped: dict[tuple[Choice, ...], ir.Model] = {}
        self._late = {rule.name for each in self.pipeline.once for rule in each.rules}
        self._whole_seconds = 0.0  # that the last trial of the whole model took

    def run(self) -> Tuning:
        """Raises RunError if the untuned result cannot be measured."""
        self._tell("the untuned result")
        record = replace(self._context(self.context.choices), touched=Counter())
        untuned = self._candidate(record.choices, record)
        original = self._candidate(Choices((Choice(LOOP, False),), record.choices.sizes))
        regional = list(self._regional_choices(untuned))
        bundles = [regional] * bool(regional) + [
            [each] for each in whole_model_choices(untuned.model, self.pipeline, record)
        ]

        best = self._improved(untuned, bundles)
        if best is not untuned:
            self._tell("checking the best model's results")
            if not self.is_right(best.model):
                self.context.note("the tuned model is left out, as its results are too far from the original's")
                best = untuned
        return self._final(original, untuned, best)

    def _regional_choices(self, untuned: Candidate) -> Iterator[Choice]:
        """For each kind of region, the best of the rules that are off unless chosen."""
        sizes, passes = self.context.sizes, (*self.pipeline.loop, *self.pipeline.once)
        rules = [rule for each in passes for rule in each.rules if not rule.is_on]
        model = self._loop(untuned.choices)
        least = _LEAST_SHARE * total_work(model, sizes).time
        for region in (region for region in find_regions(model, rules, sizes) if region.time >= least):
            if self._elapsed() > _REGIONS_SHARE * self.budget:
                self._untried += 1
                continue
            with suppress(RunError):
                yield from self._best_for(region)

    def _best_for(self, region: Region) -> list[Choice]:
        plain, feed = cut_out(region.match, self.context.sizes)
        best: tuple[float, list[Choice]] = 1, []
        with ExitStack() as loaded:
            holder: Meter | None = None
            for rule in region.rules:
                choice, model = Choice(rule.name, True, region.kind), ir.clone(plain)
                home = tuple(each for each in (*self.pipeline.loop, *self.pipeline.once) if rule in each.rules)
                if not self._applies(choice, home, model):
                    continue
                self._tell(str(choice))
                holder = holder or loaded.enter_context(self.judge.load(plain, feed))
                outcome = self._challenge(holder, model, feed, [choice], _REGION)
                if outcome.is_gain and outcome.ratio < best[0]:
                    best = outcome.ratio, [choice]
        return best[1]

    def _applies(self, choice: Choice, passes: tuple[Pass, ...], model: ir.Model) -> bool:
        steps = Pipeline((), passes).run(model, self._context(Choices((choice,))))
        return any(choice.name in step.rules for step in steps)

    def _improved(self, best: Candidate, bundles: Sequence[Sequence[Choice]]) -> Candidate:
        """Each bundle of choices in turn is added to the best so far, and stays if it gains."""
        seen, limit = {_outline(best.model)}, _GROWTH * stored_bytes(self.start) + _GROWTH_BYTES
        with ExitStack() as loaded:
            holder: Meter | None = None
            for bundle in bundles:
                began = time.monotonic()
                is_measured = bool(bundle[0].region)  # what the regions gained is never left untried
                if not is_measured and self._elapsed() + 3 * self._whole_seconds >= self.budget:
                    self._untried += 1
                    continue
                self._tell(
                    f"the whole model with {', '.join(dict.fromkeys(str(each._replace(region='')) for each in bundle))}"
                )
                try:
                    other = self._candidate(best.choices.plus(*bundle))
                except PassError:  # as a pass fails only with a choice that we made, it is no failure of the run
                    continue
                if (outline := _outline(other.model)) in seen or stored_bytes(other.model) > limit:
                    continue
                seen.add(outline)
                holder = holder or loaded.enter_context(self.judge.load(best.model, self.feed))
                if self._challenge(holder, other.model, self.feed, bundle, _WHOLE, is_whole=True).is_gain:
                    loaded.close()
                    best, holder = other, None
                self._whole_seconds = time.monotonic() - began
        return best

    def _challenge(
        self,
        holder: Meter,
        model: ir.Model,
        feed: Feed,
        bundle: Sequence[Choice],
        effort: Effort,
        is_whole: bool = False,
    ) -> Outcome:
        try:
            with self.judge.load(model, feed) as challenger:
                outcome = duel(self.judge, holder, challenger, effort)
        except RunError:
            self._trials.append(Trial(tuple(bundle), is_whole, None))
            return Outcome(1, 0, 0)
        self._trials.append(Trial(tuple(bundle), is_whole, 1 / outcome.ratio))
        return outcome

    def _final(self, original: Candidate, untuned: Candidate, best: Candidate) -> Tuning:
        """Measured afresh, since the best of many trials owes some of its lead to luck."""
        self._tell("the result against the original")
        finalists = {"untuned": untuned} | ({} if best is untuned else {"tuned": best})
        with ExitStack() as loaded:
            meters = {
                name: loaded.enter_context(self.judge.load(each.model, self.feed)) for name, each in finalists.items()
            }
            with suppress(RunError):  # a compiler may take only what the passes make of it
                meters = {"original": loaded.enter_context(self.judge.load(original.model, self.feed)), **meters}
            ratios = _relative_costs(self.judge, meters)
        kept = "tuned" if ratios.get("tuned", math.inf) < ratios["untuned"] else "untuned"
        if ratios[kept] > ratios.get("original", math.inf) * (1 + LEAST_GAIN):
            kept = "original"
        speedups = {name: 1 / ratio for name, ratio in ratios.items()} if "original" in ratios else {}
        choices = {"original": original, **finalists}[kept].choices
        return Tuning(kept, choices, speedups, tuple(self._trials), self._untried, self._elapsed())

    def _candidate(self, choices: Choices, context: Context | None = None) -> Candidate:
        model = ir.clone(self._loop(choices, context))
        Pipeline((), self.pipeline.once).run(model, self._context(choices))
        return Candidate(choices, model)

    def _loop(self, choices: Choices, context: Context | None = None) -> ir.Model:
        """The model after the loop, which the choices of later rules share."""
        early = tuple(each for each in choices.items if each.name not in self._late)
        if early not in self._looped:
            model = ir.clone(self.start)
            Pipeline(self.pipeline.loop).run(model, context or self._context(choices))
            self._looped[early] = model
        return self._looped[early]

    def _context(self, choices: Choices) -> Context:
        return Context(choices.target(self.target), self.context.sizes, choices=choices)

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _tell(self, stage: str) -> None:
        self.progress(f"tuning, {self._elapsed():.0f} of {self.budget:g} s: {stage}")


def _relative_costs(judge: Judge, meters: Mapping[str, Meter]) -> dict[str, float]:
    """Of each model to the first."""
    series = take_turns(list(meters.values()), _FINAL)
    ratios = (ratio_of(series[0], costs)[0] for costs in series)
    least = judge.resolution / min(series[0])
    return {name: ratio if abs(ratio - 1) >= least else 1 for name, ratio in zip(meters, ratios, strict=True)}


def _outline(model: ir.Model) -> tuple[object, ...]:
    """Equal for models that take the same time."""
    return tuple(
        sorted(
            f"{node.op} {[value and value.shape for value in (*node.inputs, *node.outputs)]}"
            for node in model.graph.walk()
        )
    )
