"""The text of a pass list, `a,b{option=value}`, read and written."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from untranspose.errors import BadInputError, described
from untranspose.names import choose
from untranspose.passes.base import Pass

ONCE = "once"  # the option that every pass has: run it a single time, after the loop

Entry = tuple[Pass, bool]  # a pass, and whether it runs after the loop

_QUOTED = r"""(?:"(?:[^"]|"")*"(?!")|'(?:[^']|'')*'(?!'))"""  # a quote inside is doubled
# The alternatives inside the braces exclude one another, so that a failing match takes no exponential time.
_ENTRY = re.compile(rf"([^{{}},]+)(?:\{{((?:=\s*{_QUOTED}|=(?!\s*{_QUOTED})|[^{{}}=])*)\}})?[\s,]*")
_OPTION = re.compile(rf"([\w-]+)(?:\s*=\s*({_QUOTED}|[^\s,]+))?[\s,]*")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def read_spec(text: str) -> list[tuple[str, dict[str, str]]]:
    """Each name in a pass list, with its options as they are written. An option without a value is true."""
    entries = []
    for name, inside in _split(_ENTRY, text):
        options = {option: value or "true" for option, value in _split(_OPTION, inside)}
        entries.append((name.strip(), options))
    return entries


def write_spec(each: Pass, once: bool = False) -> str:
    """The text that makes this pass again."""
    defaults = options_of(type(each))
    values = {name: getattr(each, name) for name, default in defaults.items() if getattr(each, name) != default}
    if once and not each.after_loop:
        values[ONCE] = True
    options = ",".join(f"{name}={_written(value)}" for name, value in values.items())
    return f"{each.name}{{{options}}}" if options else each.name


def options_of(kind: type[Pass]) -> dict[str, Any]:
    """A pass's options with their defaults; `dataclasses.MISSING` where there is none."""
    return {field.name: field.default for field in _fields(kind)}


def configure(base: Pass | type[Pass], options: Mapping[str, str]) -> Entry:
    """`base` with `options` applied."""
    kind = base if isinstance(base, type) else type(base)
    types = {field.name: field.type for field in _fields(kind)} | {ONCE: bool}
    values = {}
    for typed, text in options.items():
        name = choose(typed, types, f"option of {kind.name}")
        values[name] = _converted(text, types[name], f"{name} of {kind.name}")
    once = values.pop(ONCE, False)
    if isinstance(base, Pass):
        if not values:
            return base, once or base.after_loop
        values = {name: getattr(base, name) for name in options_of(kind)} | values
    try:
        each = kind(**values)
    except (Exception, SystemExit) as error:
        raise BadInputError(f"cannot set up {kind.name}: it failed with {described(error)}") from error
    return each, once or each.after_loop


def _fields(kind: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.init] if dataclasses.is_dataclass(kind) else []


def _split(item: re.Pattern[str], text: str) -> list[tuple[str, ...]]:
    items, rest = [], text.strip().lstrip(", ")
    while rest:
        match = item.match(rest)
        if match is None:
            raise BadInputError(f"cannot read the pass list at {rest!r}; write it as a,b{{option=value}}")
        items.append(match.groups(""))
        rest = rest[match.end() :]
    return items


def _converted(written: str, annotation: Any, what: str) -> Any:
    """A value as the field's type, whether the annotation is a type or, under postponed evaluation, a string."""
    types = re.findall(r"\w+", annotation.__name__ if isinstance(annotation, type) else str(annotation))
    text = _unquoted(written)
    if text != written and "str" in types and text.lower() == "none":
        return text
    if text.lower() == "none" and ("None" in types or "Optional" in types):
        return None
    if "bool" in types:
        if text.lower() not in _TRUTH:
            raise BadInputError(f"the option {what} is true or false, not {text!r}")
        return _TRUTH[text.lower()]
    try:
        return float(text) if "float" in types else int(text) if "int" in types else text
    except ValueError:
        wanted = "a number" if "float" in types else "a whole number"
        raise BadInputError(f"the option {what} is {wanted}, not {text!r}") from None


def _written(value: object) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    if re.fullmatch(r"[^\s,'\"{}]+", value) and value.lower() != "none":
        return value
    quote = "'" if '"' in value else '"'
    return quote + value.replace(quote, 2 * quote) + quote


def _unquoted(text: str) -> str:
    return text[1:-1].replace(2 * text[0], text[0]) if re.fullmatch(_QUOTED, text) else text
