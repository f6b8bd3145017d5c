"""Targets as TOML: the built-in ones, how one extends another, and how one is printed."""

from __future__ import annotations

import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

import tomli

Table = dict[str, Any]

DEFAULT = "portable"
BUILT_IN = (DEFAULT, "ort-cpu", "npu")
REMOVE = "-"  # a list entry with this prefix removes the inherited one

_FOLDER = Path(__file__).parent


def is_file_name(given: object) -> bool:
    """Whether `--target` was given a file: the name of a target has no dot and no slash."""
    return isinstance(given, os.PathLike) or (isinstance(given, str) and bool(re.search(r"[./\\]", given)))


@cache
def built_in(name: str) -> Table:
    """Every key of one of our own targets. The tests validate these files, which saves that time at start-up."""
    given = tomli.loads((_FOLDER / f"{name}.toml").read_text("utf-8"))
    del given["format_version"]
    return extended(built_in(given.pop("extends")) if "extends" in given else {}, given)


def extended(base: Table, given: Table) -> Table:
    """`base` overridden by `given`. Tables merge, lists add or remove entries, and any other value replaces."""

    def merged(key: str, value: Any) -> Any:
        if isinstance(value, list):
            removed = {each.removeprefix(REMOVE) for each in value if each.startswith(REMOVE)}
            return frozenset(each for each in (*base.get(key, ()), *value) if not each.startswith(REMOVE)) - removed
        return base.get(key, {}) | value if isinstance(value, dict) else value

    return base | {key: merged(key, value) for key, value in given.items()}


def replacing(inherited: frozenset[str], wanted: frozenset[str]) -> list[str]:
    """The list to write so that `inherited` becomes `wanted`."""
    return [*sorted(wanted), *(REMOVE + each for each in sorted(inherited - wanted))]


def write(table: Table) -> str:
    """portable.toml with its comments, and with the values of `table`."""
    lines = []
    values, defaults = table, built_in(DEFAULT)
    for line in (_FOLDER / f"{DEFAULT}.toml").read_text("utf-8").splitlines():
        key = line.partition(" = ")[0]
        if line.startswith("["):
            values = table[name := line.strip("[]")]
            left = {key: value for key, value in values.items() if key not in defaults[name]}
            lines += [line, *(f"{_literal(key)} = {_literal(value)}" for key, value in left.items())]
        elif key in values:
            value = replacing(defaults[key], values[key]) if isinstance(values[key], frozenset) else values[key]
            lines.append(f"{key} = {_literal(value)}")
        else:
            lines.append(line)
    return "\n".join(lines) + "\n"


def _literal(value: Any) -> str:
    """JSON and TOML spell strings, numbers, booleans and lists alike."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08X}" for char in text)
