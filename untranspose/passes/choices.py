"""Choices: forms, rules and passes that are turned on or off by name, against the target's and their own default."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from untranspose.ir import Node, Value
from untranspose.ir.sizes import nominal
from untranspose.rewrite import Builder, Match, Replacement, Rule, require
from untranspose.targets import Target

ALL_PASSES = "default"  # with it off, only the passes that are turned on by name run
EVERYWHERE = ""

_FAVOURED_PRICE = -4  # a form that is turned on pays for a Transpose on either side, and for their share of its inputs


class Choice(NamedTuple):
    name: str
    is_on: bool
    region: str = EVERYWHERE  # a rule may be chosen for one kind of region, as `region_of` writes it

    @property
    def everywhere(self) -> Choice:
        return self._replace(region=EVERYWHERE)

    def __str__(self) -> str:
        return f"{self.name} {'on' if self.is_on else 'off'}" + f" for {self.region}" * bool(self.region)


@dataclass(frozen=True)
class Choices:
    """Of two choices for one name and region, the later counts."""

    items: tuple[Choice, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict, hash=False)  # at which regions were told apart

    def plus(self, *items: Choice) -> Choices:
        return replace(self, items=tuple({(each.name, each.region): each for each in (*self.items, *items)}.values()))

    def is_on(self, name: str, default: bool = True, region: str = EVERYWHERE) -> bool:
        made = {each.region: each.is_on for each in self.items if each.name == name}
        return made.get(region, made.get(EVERYWHERE, default))

    def sizes_for(self, nominal: Mapping[str, int]) -> dict[str, int]:
        """The nominal sizes, with those at which the choices were made in their place."""
        return {name: self.sizes.get(name, size) for name, size in nominal.items()}

    def target(self, base: Target) -> Target:
        """`base` without the forms that are off. Those that are on are preferred, and cheap enough to be taken."""
        forms, prices = dict(base.forms), dict(base.prices)
        for each in (each for each in self.items if each.name in forms):
            forms[each.name] = "prefer" if each.is_on else False
            if each.is_on:
                prices[each.name] = _FAVOURED_PRICE
        return replace(base, forms=forms, prices=prices)

    def rule(self, rule: Rule, default: bool) -> Rule | None:
        """`rule`, held to the regions in which it is on. None if there are none."""
        if not any(each.name == rule.name and each.region for each in self.items):
            return rule if self.is_on(rule.name, default) else None

        def where_chosen(m: Match, build: Builder) -> Replacement:
            require(self.is_on(rule.name, default, region_of(m, build.sizes)), "it is not chosen for this region")
            return rule.function(m, build)

        # Tuning names a region only if its values are finite, which a model of that region alone could not show.
        return replace(rule, function=where_chosen, finite=rule.finite if self.is_on(rule.name, default) else ())


def region_of(match: Match, sizes: Mapping[str, int]) -> str:
    """A text that is the same for matches which take the same time: their operators, shapes and integer attributes."""

    def shape(value: Value) -> str:
        return "x".join(str(nominal(size, sizes)) for size in value.shape or ()) or "scalar"

    def described(node: Node) -> str:
        numbers = ((name, given) for name, given in sorted(node.attributes.items()) if _is_telling(name, given))
        attributes = [f"{name}={given}".replace(" ", "") for name, given in numbers]
        return " ".join([node.op, *map(shape, filter(None, node.inputs)), *attributes])

    return ", ".join(map(described, match.nodes))


def _is_telling(name: str, given: object) -> bool:
    """Leaves out what the weights' shape says too, and the steps of 1 that only some exporters spell out."""
    items = given if isinstance(given, tuple) else (given,)
    is_plain = name == "kernel_shape" or (name in ("dilations", "group", "strides") and set(items) == {1})
    return not is_plain and all(isinstance(item, int) for item in items)
