"""The search for the choices that make a model cheapest: region by region, then on the whole model."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from untranspose import ir
from untranspose.choose.cost import total_work
from untranspose.choose.growth import allowance
from untranspose.choose.plan import ALL_PASSES, Choice, Plan
from untranspose.errors import BadInputError
from untranspose.ir.write import skeleton
from untranspose.passes import Context, PassError, Pipeline, Step
from untranspose.passes.lower.leftovers import NameLeftovers
from untranspose.passes.lower.limit_rank import LimitRank
from untranspose.passes.lower.spell_out import SpellOut
from untranspose.rewrite import Rule
from untranspose.runtime import Feed, RunError
from untranspose.runtime.timing import LEAST_NOISE, Effort, ratio_of, take_turns
from untranspose.targets import Target
from untranspose.tune.candidates import whole_model_choices
from untranspose.tune.judge import Judge, Meter, Meters, Outcome, duel
from untranspose.tune.record import Trial, Tuning
from untranspose.tune.regions import cut_out, find_regions

_REGION, _WHOLE, _FINAL = Effort(0.1, 11), Effort(1, 21), Effort(1.5, 31)
_LEAST_SHARE = 0.005  # of the model's time, for a kind of region to be worth a trial
_CLEAR_RATIO = 0.85  # a smaller gain may be chance, or come from having the cache to itself
_REGIONS_SHARE = 0.45  # of the budget
_TRIALS_AHEAD = 2.5  # a trial of the whole model needs time for itself and for the last measurement
_DEMANDS = (SpellOut, LimitRank, NameLeftovers)  # these run even for the original, since the target needs them
_ORIGINAL = (Choice(ALL_PASSES, False), *(Choice(each.name, True) for each in _DEMANDS))


class _OutOfTimeError(Exception):
    """The passes of a trial took longer than was foreseen."""


class Candidate(NamedTuple):
    choices: Plan
    looped: ir.Model  # before the passes that run once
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
        self._meters = Meters(self.judge)
        self._trials: list[Trial] = []
        self._untried = 0
        self._late = {rule.name for each in self.pipeline.once for rule in each.rules}
        self._late |= {each.name for each in self.pipeline.once}
        self._size_limit = (size := _file_size(self.start)) + allowance(size)
        self._whole_seconds = 0.0  # the longest that a trial of the whole model has taken

    def run(self) -> Tuning:
        """Raises RunError if the untuned result cannot be measured."""
        with closing(self._meters):
            return self._search()

    def _search(self) -> Tuning:
        self._tell("the untuned result")
        record = replace(self._context(self.context.choices), touched={})
        untuned = self._candidate(record.choices, context=record)
        self._whole_seconds = self._elapsed()
        best = self._with_regions(untuned)
        best = self._in_turn(best, ([each] for each in whole_model_choices(untuned.model, self.pipeline, record)))
        if best is not untuned:
            self._tell("checking the best model's results")
            if not self.is_right(best.model):
                self.context.note("the tuned model is left out, as its results are too far from the original's")
                best = untuned
        return self._final(untuned, best)

    def _with_regions(self, untuned: Candidate) -> Candidate:
        """What gained in its region is tried on the whole model: clear gains together, and then slight ones."""
        won = self._regional_choices(untuned.looped)
        clear = [choice for choice, outcome in won if outcome.ratio <= _CLEAR_RATIO]
        slight = [choice for choice, outcome in won if outcome.ratio > _CLEAR_RATIO]
        first, *others = [bundle for bundle in (clear, slight) if bundle] or [[]]
        return self._in_turn(self._better(untuned, first) if first else untuned, others)

    def _in_turn(self, best: Candidate, bundles: Iterable[Sequence[Choice]]) -> Candidate:
        for bundle in bundles:
            if self._elapsed() + _TRIALS_AHEAD * self._whole_seconds < self.budget:
                best = self._better(best, bundle)
            else:
                self._untried += 1
        return best

    def _regional_choices(self, model: ir.Model) -> list[tuple[Choice, Outcome]]:
        """For each kind of region, the fastest rule among those that are off by default and not in the target."""
        sizes, passes = self.context.sizes, (*self.pipeline.loop, *self.pipeline.once)
        rules = [
            rule for each in passes for rule in each.rules if not rule.is_on and rule.name not in self.target.rules
        ]
        total = total_work(model, sizes, self.target).time
        regions = [
            region for region in find_regions(model, rules, sizes, self.target) if region.time >= _LEAST_SHARE * total
        ]
        # Each further rule for a region is less likely to help, so it waits while smaller regions try their first.
        queue = [(each.time / 4**at, each, rule) for each in regions for at, rule in enumerate(each.rules)]
        best: dict[ir.Node, tuple[Choice, Outcome]] = {}  # by root, as only one rule can replace that
        for _, region, rule in sorted(queue, key=lambda entry: -entry[0]):
            if self._elapsed() >= _REGIONS_SHARE * self.budget:
                self._untried += 1
                continue
            choice = Choice(rule.name, True, region.kind)
            if (cut := cut_out(region.match, sizes)) is None:
                continue
            plain, feed = cut
            if self._applies(rule, choice, changed := ir.clone(plain)):
                self._tell(str(choice))
                outcome = self._challenge(plain, changed, feed, [choice], is_whole=False)
                self._meters.unload(plain, changed)
                rival = best.get(region.match.root)
                if outcome.is_gain and (rival is None or outcome.saved > rival[1].saved):
                    best[region.match.root] = choice, outcome
        return list(best.values())

    def _applies(self, rule: Rule, choice: Choice, model: ir.Model) -> bool:
        home = tuple(each for each in (*self.pipeline.loop, *self.pipeline.once) if rule in each.rules)
        try:
            steps = Pipeline((), home).run(model, self._context(Plan((choice,))))
        except (PassError, BadInputError) as error:
            self.context.note(f"tuning left a choice out: {error}")
            return False
        return any(choice.name in step.rules for step in steps)

    def _better(self, best: Candidate, choices: Sequence[Choice]) -> Candidate:
        """`best`, with `choices` if the whole model gains by them."""
        began = time.monotonic()
        self._tell(f"the whole model with {', '.join(dict.fromkeys(str(each.everywhere) for each in choices))}")
        are_late = all(each.name in self._late for each in choices)
        try:
            other = self._candidate(best.choices.plus(*choices), best.looped if are_late else None, is_optional=True)
        except _OutOfTimeError:
            self._untried += 1
            return best
        except (PassError, BadInputError) as error:
            self.context.note(f"tuning left a choice out: {error}")
            return best
        if _file_size(other.model) > self._size_limit:
            return self._better(best, choices[: len(choices) // 2]) if len(choices) > 1 else best
        if _outline(other.model) != _outline(best.model):
            outcome = self._challenge(best.model, other.model, self.feed, choices, is_whole=True)
            # A region is measured more exactly than the whole model, so there any gain will do.
            if outcome.is_gain or (choices[0].region and outcome.ratio < 1):
                best, other = other, best
            self._meters.unload(other.model)
        self._whole_seconds = max(self._whole_seconds, time.monotonic() - began)
        return best

    def _challenge(
        self, holder: ir.Model, challenger: ir.Model, feed: Feed, choices: Sequence[Choice], is_whole: bool
    ) -> Outcome:
        try:
            meters = self._meters.of(holder, feed), self._meters.of(challenger, feed)
            outcome = duel(self.judge, *meters, _WHOLE if is_whole else _REGION)
        except RunError:
            self._trials.append(Trial(tuple(choices), is_whole, None))
            return Outcome(1, 0, 0)
        self._trials.append(Trial(tuple(choices), is_whole, 1 / outcome.ratio))
        return outcome

    def _final(self, untuned: Candidate, best: Candidate) -> Tuning:
        """Measured afresh, since the best of many trials owes some of its lead to luck."""
        self._tell("the result against the original")
        original = self._candidate(Plan(_ORIGINAL, untuned.choices.sizes))
        finalists = {"untuned": untuned} | ({} if best is untuned else {"tuned": best})
        if self._elapsed() + self._whole_seconds < self.budget:
            self._meters.unload(best.model)  # load it again, as the addresses of its buffers affect its time
        kept, ratios = self._ranked(original, finalists)
        if kept == "original":  # that would discard all rewrites, so measure once more
            self._meters.close()
            kept, ratios = self._ranked(original, finalists)
        speedups = {name: 1 / ratio for name, ratio in ratios.items()} if "original" in ratios else {}
        choices = {"original": original, **finalists}[kept].choices
        return Tuning(kept, choices, speedups, tuple(self._trials), self._untried, self._elapsed())

    def _ranked(self, original: Candidate, finalists: Mapping[str, Candidate]) -> tuple[str, dict[str, float]]:
        """The name of the one to keep, and the costs of all."""
        meters = {name: self._meters.of(each.model, self.feed) for name, each in finalists.items()}
        with suppress(RunError):  # a compiler may refuse the original
            meters = {"original": self._meters.of(original.model, self.feed), **meters}
        ratios = _relative_costs(self.judge, meters)
        kept = min(finalists, key=ratios.__getitem__)
        return "original" if ratios[kept] > ratios.get("original", math.inf) * (1 + LEAST_NOISE) else kept, ratios

    def _candidate(
        self,
        choices: Plan,
        looped: ir.Model | None = None,
        context: Context | None = None,
        is_optional: bool = False,
    ) -> Candidate:
        """`looped` is what the loop makes with these choices, if that is known."""
        if looped is None:
            looped = ir.clone(self.start)
            Pipeline(self.pipeline.loop).run(looped, context or self._context(choices), [self._keep_time] * is_optional)
        model = ir.clone(looped)
        Pipeline((), self.pipeline.once).run(model, context or self._context(choices))
        return Candidate(choices, looped, model)

    def _keep_time(self, step: Step, model: ir.Model) -> None:
        if self._elapsed() + self._whole_seconds > self.budget:
            raise _OutOfTimeError

    def _context(self, choices: Plan) -> Context:
        return Context(choices.target(self.target), self.context.sizes, choices=choices)

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _tell(self, stage: str) -> None:
        self.progress(f"tuning, {self._elapsed():.0f} of {self.budget:g} s: {stage}")


def _relative_costs(judge: Judge, meters: Mapping[str, Meter]) -> dict[str, float]:
    """The cost of each model, divided by that of the first."""
    series = take_turns(list(meters.values()), _FINAL)
    ratios = (ratio_of(series[0], costs)[0] for costs in series)
    least = judge.resolution / min(series[0])
    return {name: ratio if abs(ratio - 1) >= least else 1 for name, ratio in zip(meters, ratios, strict=True)}


def _file_size(model: ir.Model) -> int:
    proto, weight_bytes = skeleton(model)
    return proto.ByteSize() + weight_bytes


def _outline(model: ir.Model) -> Counter[str]:
    """Equal for models that take the same time."""
    return Counter(
        f"{node.op} {[value and value.shape for value in (*node.inputs, *node.outputs)]}" for node in model.graph.walk()
    )
