"""Writes rewrites.md from the docstrings of the passes and rules, and from the built-in targets."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import untranspose
from untranspose.passes import available_passes
from untranspose.rewrite import Rule
from untranspose.targets import load_target

PAGE = Path(__file__).with_name("rewrites.md")
PACKAGE = Path(untranspose.__file__).parent
TARGETS = {name: load_target(name) for name in ("portable", "ort-cpu", "npu")}

INTRODUCTION = """\
<!-- Written by make_rewrites.py. Edit the docstrings of the passes and rules instead. -->
# Rewrites

These are the passes in their order, by [phase](internals.md#phases), each with its rules. All work inside If, Loop and
Scan too. `--skip NAME` leaves one out, and `--why-not RULE` says why a rule did not fire. None changes a rounding
[where that would show](extending.md#what-the-driver-checks). Parentheses name the targets that use a rule, if
not all do. One marked "off" is left to [`--tune` and `--choices`](tuning.md).
"""


def page() -> str:
    return "\n".join([INTRODUCTION, *_passes(), *_forms()]) + "\n"


def _passes() -> Iterator[str]:
    for phase, kinds in groupby(available_passes().values(), key=lambda kind: kind.phase):
        yield f"## {phase.capitalize()}\n"
        for kind in kinds:
            source = Path(inspect.getfile(kind)).relative_to(PACKAGE.parent).as_posix()
            yield f"### {kind.name}\n\n{inspect.cleandoc(kind.__doc__ or '')} ([source](../{source}))\n"
            if kind.rules:
                yield "".join(map(_rule, kind.rules))


def _rule(rule: Rule) -> str:
    users = [name for name, target in TARGETS.items() if target.rules.get(rule.name, rule.is_on)]
    return _entry(rule.name, rule.summary, users)


def _forms() -> Iterator[str]:
    yield "## Forms\n\nThe layout solver may write operators in these ways, if the [target](targets.md) allows it.\n"
    table = TARGETS["portable"].to_toml().partition("\n[forms]\n")[2].partition("\n\n")[0]
    for comment, name in re.findall(r"^# (.*)\n(\S+) =", table, re.MULTILINE):
        users = [each for each, target in TARGETS.items() if target.price_of(name, ()) is not None]
        yield _entry(name, comment, users).rstrip()


def _entry(name: str, sentence: str, users: list[str]) -> str:
    where = "" if len(users) == len(TARGETS) else f" ({', '.join(users) or 'off'})"
    return f"- `{name}`{where}: {sentence}\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
