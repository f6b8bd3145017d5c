"""The plan: the choices that replace what a target, a default or an estimate would decide."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from untranspose.ir import Node, Value
from untranspose.ops.work import nominal_dims
from untranspose.targets import Target

ALL_PASSES = "default"  # with it off, only the passes that are turned on by name run
TURNED = "_turned"  # ends the name of a value that the layout solver has put in another order


@dataclass(frozen=True)
class Choice:
    """A form, rule, pass or other alternative, turned on or off: everywhere, in one kind of region, or at one site."""

    name: str
    is_on: bool = True
    region: str = ""  # as `region_of` writes it
    site: str = ""  # as `site_of` writes it
    data: Mapping[str, Any] = field(default_factory=dict, hash=False)  # JSON that the alternative needs, such as scales

    @property
    def is_local(self) -> bool:
        return bool(self.region or self.site)

    @property
    def everywhere(self) -> Choice:
        return Choice(self.name, self.is_on)

    def __str__(self) -> str:
        place = f" at {self.site}" if self.site else f" for {self.region}" * bool(self.region)
        return f"{self.name} {'on' if self.is_on else 'off'}{place}"


@dataclass(frozen=True)
class Plan:
    """A list of choices. If two have the same name and place, the later one counts."""

    items: tuple[Choice, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict, hash=False)  # the nominal sizes that regions use

    def plus(self, *items: Choice) -> Plan:
        return replace(self, items=tuple(Plan((*self.items, *items))._by_place.values()))

    @cached_property
    def _by_place(self) -> dict[tuple[str, str, str], Choice]:
        return {(each.name, each.region, each.site): each for each in self.items}

    def find(self, name: str, region: str = "", site: str = "") -> Choice | None:
        """The choice for the site, or else for its kind of region, or else the one for everywhere."""
        places = [(name, "", site)] * bool(site) + [(name, region, ""), (name, "", "")]
        return next(filter(None, map(self._by_place.get, places)), None)

    def at(self, name: str, nodes: Sequence[Node], sizes: Mapping[str, int]) -> Choice | None:
        """The choice for these nodes, the first of which gives their result."""
        if name not in self.local_names:
            return self.find(name)
        exact = self._by_place.get((name, "", _result_name(nodes[0])))
        return exact or self.find(name, region_of(nodes, sizes), site_of(nodes[0]))

    def is_on(self, name: str, default: bool = True) -> bool:
        """Whether `name` is on for the whole model. Choices for regions and sites are ignored."""
        return choice.is_on if (choice := self.find(name)) else default

    @cached_property
    def local_names(self) -> frozenset[str]:
        """The names that have a choice for a region or a site."""
        return frozenset(each.name for each in self.items if each.is_local)

    def sizes_for(self, nominal: Mapping[str, int]) -> dict[str, int]:
        """The nominal sizes, overridden by those at which the choices were made."""
        return {name: self.sizes.get(name, size) for name, size in nominal.items()}

    def target(self, base: Target) -> Target:
        """`base`, with the forms allowed or forbidden that are on or off everywhere."""
        chosen = {name: choice.is_on for name in base.forms if (choice := self.find(name))}
        return replace(base, forms={**base.forms, **chosen})


def site_of(node: Node) -> str:
    """The name of its first output, as it was before any change of layout. Rules keep the names that they replace."""
    return re.sub(rf"{TURNED}(_\d+)?$", "", _result_name(node))


def _result_name(node: Node) -> str:
    return next((value.name for value in node.outputs if value.name), "")


def region_of(nodes: Iterable[Node], sizes: Mapping[str, int]) -> str:
    """A text that is the same for nodes which take the same time: their operators, shapes and integer attributes."""

    def shape(value: Value) -> str:
        return "x".join(map(str, nominal_dims(value, sizes))) if value.shape else "scalar"

    def described(node: Node) -> str:
        numbers = ((name, given) for name, given in sorted(node.attributes.items()) if _tells_apart(name, given))
        attributes = [f"{name}={given}".replace(" ", "") for name, given in numbers]
        return " ".join([node.op, *map(shape, filter(None, node.inputs)), *attributes])

    return ", ".join(map(described, nodes))


def _tells_apart(name: str, given: object) -> bool:
    """Whether an attribute sets regions apart. `kernel_shape` repeats the weights' shape, and 1s are defaults."""
    items = given if isinstance(given, tuple) else (given,)
    is_plain = name == "kernel_shape" or (name in ("dilations", "group", "strides") and set(items) == {1})
    return not is_plain and all(isinstance(item, int) for item in items)
