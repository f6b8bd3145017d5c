"""What a rule is."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TypeAlias

from untranspose.ir import Value
from untranspose.rewrite.builder import Builder
from untranspose.rewrite.match import Match
from untranspose.rewrite.patterns import Pattern

# A value for the root's result, a list with one for each of its results, or a mapping from old values to new ones.
Replacement: TypeAlias = Value | Sequence[Value] | Mapping[Value, Value] | None
Function: TypeAlias = Callable[[Match, Builder], Replacement]


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    pattern: Pattern
    function: Function
    examples: tuple[str, ...] = ()
    exact: bool = False  # it gives the same bits for every input; else it fires only where rounding would not show
    finite: tuple[str, ...] = ()  # names in its pattern whose values must be known to hold no infinity or NaN
    keeps_spelling: bool = False  # it only moves blocks whole, so it may touch those that a later tool fuses
    is_on: bool = True  # false for one that only sometimes wins, which fires where it is chosen
    caveat: str = ""  # how its result harms a later tool; the summary warns of that if it fires

    @property
    def summary(self) -> str:
        """The first paragraph of its docstring, on one line."""
        return " ".join(inspect.cleandoc(self.function.__doc__ or "").partition("\n\n")[0].split())


def rule(
    pattern: Pattern,
    *examples: str,
    exact: bool = False,
    finite: str = "",
    keeps_spelling: bool = False,
    is_on: bool = True,
    caveat: str = "",
) -> Callable[[Function], Rule]:
    """Make a rule of a function that builds the replacement for a match. `fold_relus` is then called `fold-relus`.

    Each example is a small graph on which it fires, written as `rewrite.examples` describes. Its tests come from those.
    """
    if not pattern.roots:
        raise ValueError("a rule's pattern must end in an operator, as op.Relu(...) does")
    return lambda function: Rule(
        function.__name__.strip("_").replace("_", "-"),
        pattern,
        function,
        examples,
        exact,
        tuple(finite.split()),
        keeps_spelling,
        is_on,
        caveat,
    )


def rules_in(*modules: ModuleType) -> tuple[Rule, ...]:
    """The rules that these modules and their submodules define, in the order of the source."""
    return tuple(
        each
        for module in modules
        for each in vars(module).values()
        if isinstance(each, Rule) and f"{each.function.__module__}.".startswith(f"{module.__name__}.")
    )
