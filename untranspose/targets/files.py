"""Reading, checking and writing target files. portable.toml is the schema: it has every key, with its type."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import tomli

from untranspose.errors import BadInputError
from untranspose.names import canonical, choose

Table = dict[str, Any]

FORMAT_VERSION = 1
DEFAULT = "portable"
BUILT_IN = (DEFAULT, "ort-cpu", "npu")

_FOLDER = Path(__file__).parent
_MAX_BYTES = 1 << 20
_MAX_COST = 1000  # keeps every cost far below the one that stands for "forbidden"
_LOWEST = {"costs.weight": 1 / _MAX_COST, "prices": -_MAX_COST}  # other numbers start at 0


def is_file_name(given: object) -> bool:
    """Whether `--target` was given a file: the name of a target has no dot and no slash."""
    return isinstance(given, os.PathLike) or (isinstance(given, str) and bool(re.search(r"[./\\]", given)))


@cache
def built_in(name: str) -> Table:
    if name != DEFAULT:
        return read(_FOLDER / f"{name}.toml")
    table = _parse(_FOLDER / f"{name}.toml")
    del table["format_version"]
    return {key: frozenset(value) if isinstance(value, list) else value for key, value in table.items()}


def read(path: Path) -> Table:
    """Every key: from the file, or else from the target that it extends."""
    try:
        given = dict(_entries(_parse(path), ["format_version", "extends", *built_in(DEFAULT)], "key"))
        if (version := given.pop("format_version", None)) is None:
            raise BadInputError(f"it has no format version; add the line `format_version = {FORMAT_VERSION}` on top")
        if str(version).strip() not in (f"{FORMAT_VERSION}", f"{FORMAT_VERSION}.0"):
            raise BadInputError(f"its format_version is {version!r}, not {FORMAT_VERSION}; upgrade untranspose")
        base = built_in(choose(str(given.pop("extends", DEFAULT)), BUILT_IN, "built-in target"))
        return base | {key: _checked(key, value, base[key]) for key, value in given.items()}
    except OSError as error:
        raise BadInputError(f"cannot read the target file {path} ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"the target file {path} is not TOML in UTF-8: {error}") from None
    except BadInputError as error:
        raise BadInputError(f"in the target file {path}: {error}") from None


def _parse(path: Path) -> Table:
    with path.open(encoding="utf-8-sig") as file:
        if len(text := file.read(_MAX_BYTES)) == _MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
    return tomli.loads(text)


def _entries(table: Table, names: Collection[str], kind: str) -> Iterator[tuple[str, Any]]:
    """The entries of a table under our spelling of their keys."""
    seen = set()
    for typed, value in table.items():
        if (key := choose(typed, names, kind)) in seen:
            raise BadInputError(f"{key} is given twice; keep one")
        seen.add(key)
        yield key, value


def _checked(key: str, value: Any, inherited: Any) -> Any:
    """`value`, which must be of the same kind as the one that it overrides."""

    def expect(condition: bool, what: str) -> None:
        if not condition:
            raise BadInputError(f"{key} must be {what}, not {_literal(value):.80}")

    if key == "max_rank":
        expect(value is False or (type(value) is int and value >= 2), "a whole number from 2 up, or false")
    elif key.startswith("ranks."):
        expect(type(value) is int and value >= 2, "a whole number from 2 up")
    elif key == "compiler":
        expect(isinstance(value, str) and value.strip().lower() in ("", "qnn"), '"qnn", or "" for none')
        return value.strip().lower()
    elif key == "lacks_types":
        expect(isinstance(value, list) and all(isinstance(each, str) for each in value), 'a list such as ["double"]')
        return frozenset(map(_element_type, value))
    elif isinstance(inherited, bool):
        expect(isinstance(value, bool), "true or false")
    elif isinstance(inherited, str):
        expect(isinstance(value, str), "text in quotes")
    elif isinstance(inherited, frozenset):
        expect(isinstance(value, list) and all(isinstance(op, str) for op in value), 'a list such as ["Gemm", "Gelu"]')
        return frozenset(_operator(op, key) for op in value)
    elif isinstance(inherited, dict):
        expect(isinstance(value, dict), f"a table, which starts with the line [{key}]")
        entries = _table_entries(key, value)
        return inherited | {name: _checked(f"{key}.{name}", each, inherited.get(name, 0)) for name, each in entries}
    else:
        lowest = _LOWEST.get(key, _LOWEST.get(key.partition(".")[0], 0))
        is_number = type(value) in (int, float)
        expect(is_number and lowest <= value <= _MAX_COST, f"a number from {lowest} to {_MAX_COST}")
    return value


def _table_entries(key: str, table: Table) -> Iterator[tuple[str, Any]]:
    schema = built_in(DEFAULT)
    for typed in table:
        if canonical(typed) in map(canonical, schema):  # in TOML, all that follows a heading belongs to that table
            raise BadInputError(f"{typed} does not belong in [{key}]; move it above the first table")
    if key in ("ranks", "strided"):
        return ((_operator(op, key), cost) for op, cost in table.items())
    return _entries(table, schema["forms" if key == "prices" else key], f"key of [{key}]")


def _operator(typed: str, key: str) -> str:
    """A standard operator in ONNX's spelling, or one of another domain as `domain::Name`."""
    from onnx import defs

    from untranspose.ir.validate import standard_operators

    if defs.has(typed) or re.fullmatch(r"[\w.]+::\w+", typed, re.ASCII):
        return typed
    return choose(typed, standard_operators(), f"operator for `{key}`")


def _element_type(typed: str) -> str:
    """An element type in ONNX's spelling. numpy's is taken too."""
    from onnx import TensorProto

    aliases = {"float32": "float", "float64": "double"}
    name = choose(typed, [*map(str.lower, TensorProto.DataType.keys()[1:]), *aliases], "element type")
    return aliases.get(name, name)


def write(table: Table, extends: str) -> str:
    """portable.toml with its comments, and with the values of `table`."""
    lines = []
    values, schema = table, built_in(DEFAULT)
    for line in (_FOLDER / f"{DEFAULT}.toml").read_text("utf-8").splitlines():
        if line.startswith("["):
            values = table[name := line.strip("[]")]
            left = {key: value for key, value in values.items() if key not in schema[name]}
            lines += [line, *(f"{_literal(key)} = {_literal(value)}" for key, value in left.items())]
        elif (key := line.partition(" = ")[0]) == "format_version":
            lines += [line, f"extends = {_literal(extends)}"]
        else:
            is_entry = bool(line) and not line.startswith("#")
            lines.append(f"{key} = {_literal(values.get(key, 0))}" if is_entry else line)
    return "\n".join(lines) + "\n"


def _literal(value: Any) -> str:
    """JSON and TOML spell strings, numbers, booleans and lists alike."""
    text = json.dumps(sorted(value) if isinstance(value, frozenset) else value, ensure_ascii=False, default=str)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08X}" for char in text)
