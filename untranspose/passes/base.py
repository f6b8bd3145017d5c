"""What a pass is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from untranspose.choose.plan import Plan
from untranspose.ir import Model
from untranspose.rewrite import Builder, Match, Replacement, Rule, apply_rules, require
from untranspose.rewrite.driver import Listener
from untranspose.targets import PORTABLE, Target

# A phase runs only when those before it have nothing left to do. The last runs once.
PHASES = ("canonicalize", "fuse", "restructure", "combine", "layout", "select", "lower")


@dataclass
class Context:
    """What all passes of one run share."""

    target: Target = PORTABLE
    sizes: Mapping[str, int] = field(default_factory=dict)  # nominal size of each input symbol, for costs alone
    notes: list[str] = field(default_factory=list)
    fired: Counter[str] = field(default_factory=Counter)  # how often each rule has fired in the present step
    size_limit: int | None = None  # what `choose.growth.stored_bytes` may reach; the manager sets it when a run starts
    solved_revision: int = -1  # the model's revision when the layout solver last converged
    limited_solves: int = 0  # how often the layout solver has changed the model after reaching a limit on its work
    choices: Plan = field(default_factory=Plan)
    listener: Listener | None = None  # is told of each edit that a rule makes

    def note(self, text: str) -> None:
        """Tell the user something in the summary, once."""
        if text not in self.notes:
            self.notes.append(text)


class Pass(ABC):
    """A rewrite of the whole model. Write it as a dataclass: its fields are its options, its docstring its help.

    Shapes are up to date when `run` starts. The manager sees by itself whether anything changed.
    """

    name: ClassVar[str]
    phase: ClassVar[str] = "layout"  # it runs at the end of this one of `PHASES`
    rules: ClassVar[Sequence[Rule]] = ()  # those that it applies
    alternatives: ClassVar[Sequence[str]] = ()  # names besides its rules that a plan may choose at a region or site
    sharpens_shapes: ClassVar[bool] = False  # it makes more sizes known, so a later shape error is a fault of the input

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if getattr(cls, "costly", False) and cls.phase != "lower":  # plugins may write this for phase = "select"
            cls.phase = "select"

    @property
    def after_loop(self) -> bool:
        """Whether it runs once, after the loop. The option `once=true` asks that of any pass."""
        return self.phase == "lower"

    @property
    def choosable(self) -> list[str]:
        """The names by which a plan steers it."""
        return [self.name, *self.alternatives, *(rule.name for rule in self.rules)]

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith(f"{__package__}.")

    @abstractmethod
    def run(self, model: Model, context: Context) -> None: ...


@dataclass
class RulePass(Pass):
    """Applies its `rules`. The options name those to keep and those to leave out, separated by spaces."""

    only: str = ""
    skip: str = ""

    def run(self, model: Model, context: Context) -> None:
        only, skipped = self.only.split(), self.skip.split()
        rules = [each for each in self.rules if each.name not in skipped and (each.name in only or not only)]
        plan = context.choices
        defaults = {each: bool(only) or context.target.rules.get(each.name, each.is_on) for each in rules}
        chosen = [
            _where_chosen(each, plan, default) if each.name in plan.local_names else each
            for each, default in defaults.items()
            if each.name in plan.local_names or plan.is_on(each.name, default)
        ]
        if chosen:
            context.fired += apply_rules(
                model, chosen, context.target, context.sizes, context.size_limit, context.listener
            )
        for each in (each for each in chosen if each.caveat and context.fired[each.name]):
            context.note(f"{each.name} {each.caveat}. To avoid that, add --skip {each.name}.")


def _where_chosen(rule: Rule, plan: Plan, default: bool) -> Rule:
    """`rule`, restricted to the sites and regions in which it is on."""

    def function(m: Match, build: Builder) -> Replacement:
        choice = plan.at(rule.name, m.nodes, build.sizes)
        require(choice.is_on if choice else default, "it is not chosen for this region")
        build.choice = choice
        return rule.function(m, build)

    return replace(rule, function=function)
