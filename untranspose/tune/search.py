"""`--tune`: measured costs in place of estimated ones, first of places that are cut out, then of the whole model."""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from untranspose import ir
from untranspose.choose.growth import allowance
from untranspose.choose.plan import ALL_PASSES, Choice, Plan
from untranspose.errors import BadInputError
from untranspose.ir.write import skeleton
from untranspose.passes import Context, Observer, PassError, Pipeline, Step
from untranspose.rewrite.driver import Listener
from untranspose.runtime import Feed, RunError
from untranspose.runtime.timing import LEAST_NOISE, Effort, take_turns
from untranspose.targets import Target
from untranspose.tune.judge import Judge, Meters, Outcome, duel
from untranspose.tune.proposals import DEMANDS, Place, find_places, whole_model_choices
from untranspose.tune.record import Trial, Tuning
from untranspose.tune.regions import cut_out

_REGION, _WHOLE, _FINAL = Effort(0.1, 11), Effort(1, 21), Effort(1.5, 31)
_PLACES_SHARE = 0.45  # of the budget that the untuned model and the last measurement leave
_NEXT_ODDS = 0.25  # each further alternative at a place is this much less likely to win
_LOSER_ODDS = 0.5  # and so is an alternative for each time in a row that it has lost at other places
_TRIALS_AHEAD = 2.5  # a trial of the whole model needs time for itself and for the last measurement
_ORIGINAL = (Choice(ALL_PASSES, False), *(Choice(each.name, True) for each in DEMANDS))


class _OutOfTimeError(Exception):
    """The passes of a trial took longer than was foreseen."""


class Build(NamedTuple):
    """What the passes make with a plan."""

    plan: Plan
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
    is_right: Callable[[ir.Model], bool]

    def __post_init__(self) -> None:
        self._started = time.monotonic()
        self._meters = Meters(self.judge)
        self._trials: list[Trial] = []
        self._untried = 0
        self._late = {name for each in self.pipeline.once for name in each.choosable}
        self._size_limit = (size := _file_size(self.start)) + allowance(size)
        self._whole_seconds = 0.0  # the longest that a trial of the whole model has taken

    def build_untuned(self, observer: Observer, listener: Listener) -> Build:
        self._tell("the untuned result")
        return self._build(self.context.choices, observers=[observer], listener=listener)

    def search(self, untuned: Build, savings: Mapping[str, float]) -> Tuning:
        """`savings` are those of each rule and pass in `untuned`. Raises RunError if that cannot be measured."""
        with closing(self._meters):
            self._meters.of(untuned.model, self.feed)
            self._whole_seconds = self._elapsed()
            places = find_places(untuned.looped, self.pipeline, self.context)
            best = self._with_winners(untuned, self._winners(places))
            for choices in whole_model_choices(places, savings, self.pipeline, self.context):
                if self._has_time():
                    best = self._better(best, choices)
            if best is not untuned:
                self._tell("checking the best model's results")
                if not self.is_right(best.model):
                    self.context.note("the tuned model is left out, as its results are too far from the original's")
                    best = untuned
            return self._final(untuned, best)

    def _winners(self, places: Sequence[Place]) -> list[list[Choice]]:
        """For each place at which an alternative gains, the choices of the best one. The clearest gain comes first."""
        deadline = self._elapsed() + _PLACES_SHARE * (self.budget - self._elapsed() - self._whole_seconds)
        waiting = {place: deque(place.names) for place in places if place.names}
        odds, losses = {place: place.share for place in places}, Counter[str]()
        won: dict[ir.Node, tuple[Outcome, list[Choice]]] = {}  # by root, as only one alternative can replace that
        while waiting and self._elapsed() < deadline:
            place = max(waiting, key=lambda each: odds[each] * _LOSER_ODDS ** losses[waiting[each][0]])
            name, root = waiting[place].popleft(), place.nodes[0]
            if not waiting[place]:
                del waiting[place]
            if outcome := self._measure_place(place, name):
                odds[place] *= _NEXT_ODDS
                losses[name] = 0 if outcome.is_gain else losses[name] + 1
                if outcome.is_gain and (root not in won or outcome.saved > won[root][0].saved):
                    won[root] = outcome, place.choices(name)
        self._untried += sum(map(len, waiting.values()))
        return [choices for _, choices in sorted(won.values(), key=lambda entry: entry[0].ratio)]

    def _measure_place(self, place: Place, name: str) -> Outcome | None:
        """None if the alternative does not apply there after all."""
        if (cut := cut_out(place.nodes, self.context.sizes)) is None:
            return None
        (plain, feed), choice = cut, Choice(name, region=place.region)
        home = Pipeline((), tuple(each for each in self.pipeline.passes if name in each.choosable))
        try:
            home.run(changed := ir.clone(plain), self._context(Plan((choice,))))
        except (PassError, BadInputError) as error:
            self.context.note(f"tuning left a choice out: {error}")
            return None
        self._tell(str(choice))
        outcome = self._measure(plain, changed, feed, place.choices(name))
        self._meters.unload(plain, changed)
        return outcome

    def _with_winners(self, untuned: Build, winners: Sequence[Sequence[Choice]]) -> Build:
        """Try them together on the whole model. If that loses, try the clearer half, and so on."""
        while winners:
            best = self._better(untuned, [choice for choices in winners for choice in choices], have_won=True)
            winners = winners[: len(winners) // 2]
            if best is not untuned or not (winners and self._has_time()):
                return best
        return untuned

    def _better(self, best: Build, choices: Sequence[Choice], have_won: bool = False) -> Build:
        """`best`, with `choices` if the whole model gains by them.

        Any gain will do for those that `have_won` at their places, which are measured more exactly.
        """
        began = time.monotonic()
        self._tell(f"the whole model with {', '.join(dict.fromkeys(str(each.everywhere) for each in choices))}")
        looped = best.looped if all(each.name in self._late for each in choices) else None
        try:
            other = self._build(best.plan.plus(*choices), looped, observers=[self._keep_time] * (looped is None))
        except _OutOfTimeError:
            self._untried += 1
            return best
        except (PassError, BadInputError) as error:
            self.context.note(f"tuning left a choice out: {error}")
            return best
        fits = _file_size(other.model) <= self._size_limit
        outcome = fits and self._measure(best.model, other.model, self.feed, choices)
        if outcome and (outcome.is_gain or (have_won and outcome.ratio < 1)):
            best, other = other, best
        self._meters.unload(other.model)
        self._whole_seconds = max(self._whole_seconds, time.monotonic() - began)
        return best

    def _measure(self, old: ir.Model, new: ir.Model, feed: Feed, choices: Sequence[Choice]) -> Outcome | None:
        """One trial. None if `choices` changed nothing, or if a model does not run."""
        if _outline(new) == _outline(old):
            return None
        is_whole, outcome = feed is self.feed, None
        with suppress(RunError):
            meter = self._meters.of(old, feed)
            outcome = duel(
                self.judge, meter, self._meters.of(new, feed, rival=meter()), _WHOLE if is_whole else _REGION
            )
        self._trials.append(Trial(tuple(choices), is_whole, 1 / outcome.ratio if outcome else None))
        return outcome

    def _final(self, untuned: Build, best: Build) -> Tuning:
        """Measure afresh, since the best of many trials owes some of its lead to luck."""
        self._tell("the result against the original")
        original = self._build(Plan(_ORIGINAL, untuned.plan.sizes))
        finalists = {"untuned": untuned} | ({} if best is untuned else {"tuned": best})
        if self._elapsed() + self._whole_seconds < self.budget:
            self._meters.unload(best.model)  # load it again, as the addresses of its buffers affect its time
        kept, ratios = self._ranked(original, finalists)
        if kept == "original":  # that would discard all rewrites, so measure once more
            self._meters.close()
            kept, ratios = self._ranked(original, finalists)
        speedups = {name: 1 / ratio for name, ratio in ratios.items()} if "original" in ratios else {}
        plan = {"original": original, **finalists}[kept].plan
        return Tuning(kept, plan, speedups, tuple(self._trials), self._untried, self._elapsed())

    def _ranked(self, original: Build, finalists: Mapping[str, Build]) -> tuple[str, dict[str, float]]:
        """The name of the one to keep, and the cost of each over that of the first."""
        meters = {name: self._meters.of(each.model, self.feed) for name, each in finalists.items()}
        with suppress(RunError):  # a compiler may refuse the original
            meters = {"original": self._meters.of(original.model, self.feed), **meters}
        series = dict(zip(meters, take_turns(list(meters.values()), _FINAL), strict=True))
        first = next(iter(series.values()))
        ratios = {name: Outcome.of(first, times, self.judge).ratio for name, times in series.items()}
        kept = min(finalists, key=ratios.__getitem__)
        return "original" if ratios[kept] > ratios.get("original", math.inf) * (1 + LEAST_NOISE) else kept, ratios

    def _build(
        self,
        plan: Plan,
        looped: ir.Model | None = None,
        observers: Sequence[Observer] = (),
        listener: Listener | None = None,
    ) -> Build:
        """`looped` is what the loop makes with this plan, if that is known."""
        context = replace(self._context(plan), listener=listener)
        if looped is None:
            Pipeline(self.pipeline.loop).run(looped := ir.clone(self.start), context, observers)
        Pipeline((), self.pipeline.once).run(model := ir.clone(looped), context, observers)
        return Build(plan, looped, model)

    def _has_time(self) -> bool:
        """Whether another trial of the whole model fits the budget. If not, it counts as untried."""
        fits = self._elapsed() + _TRIALS_AHEAD * self._whole_seconds < self.budget
        self._untried += not fits
        return fits

    def _keep_time(self, step: Step, model: ir.Model) -> None:
        if self._elapsed() + self._whole_seconds > self.budget:
            raise _OutOfTimeError

    def _context(self, plan: Plan) -> Context:
        return Context(plan.target(self.target), self.context.sizes, choices=plan)

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _tell(self, stage: str) -> None:
        self.progress(f"tuning, {self._elapsed():.0f} of {self.budget:g} s: {stage}")


def _file_size(model: ir.Model) -> int:
    proto, weight_bytes = skeleton(model)
    return proto.ByteSize() + weight_bytes


def _outline(model: ir.Model) -> Counter[str]:
    """Equal for models that take the same time."""
    return Counter(
        f"{node.op} {[value and value.shape for value in (*node.inputs, *node.outputs)]}" for node in model.graph.walk()
    )
