"""Checking a user's target file, and bringing one of format version 1 up to date."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
from onnx import TensorProto, defs
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, create_model

from untranspose.errors import BadInputError
from untranspose.formats import Fields, known, read_file
from untranspose.names import canonical, choose
from untranspose.ops.schemas import standard_operators
from untranspose.targets import files
from untranspose.targets.files import BUILT_IN, DEFAULT, REMOVE, Table

_DEFAULTS = files.built_in(DEFAULT)
_PRECISIONS = sorted(set[str]().union(*(files.built_in(name)["precisions"] for name in BUILT_IN)))
_BLOCKS = sorted(set[str]().union(*(files.built_in(name)["keeps"] for name in BUILT_IN)))
_MAX_COST = 1000  # keeps every cost far below the one that stands for "forbidden"
_MOST_FILES = 32  # that extend one another


def _operator(typed: str) -> str:
    """A standard operator in ONNX's spelling, or one of another domain as `domain::Name`."""
    is_spelled = defs.has(typed) or re.fullmatch(r"[\w.]+::\w+", typed, re.ASCII)
    return typed if is_spelled else known(typed, standard_operators(), "operator")


def _element_type(typed: str) -> str:
    """An element type in ONNX's spelling. numpy's is taken too."""
    aliases = {"float32": "float", "float64": "double"}
    name = known(typed, [*map(str.lower, TensorProto.DataType.keys()[1:]), *aliases], "element type")
    return aliases.get(name, name)


def _list_of(spelled: Callable[[str], str]) -> Any:
    def entry(typed: str) -> str:
        return REMOVE * typed.startswith(REMOVE) + spelled(typed.removeprefix(REMOVE).strip())

    return list[Annotated[str, AfterValidator(entry)]]


def _table_of(spelled: Callable[[str], str], kind: Any) -> Any:
    def respelled(table: object) -> object:
        if not isinstance(table, dict):
            raise ValueError("must be a table, which starts with its name in square brackets")
        for typed in table:
            if canonical(typed) in map(canonical, _DEFAULTS):  # in TOML, all that follows a heading belongs to it
                raise ValueError(f"{typed} does not belong here; move it above the first table")
        if len(entries := {spelled(typed): value for typed, value in table.items()}) < len(table):
            raise ValueError("a key is given twice; keep one")
        return entries

    return Annotated[dict[str, kind], BeforeValidator(respelled)]


def _among(names: Collection[str], kind: str) -> Callable[[str], str]:
    return lambda typed: known(typed, names, kind)


def _number(lowest: float, highest: float = _MAX_COST) -> Any:
    return Annotated[float, Field(strict=True, ge=lowest, le=highest, allow_inf_nan=False)]


def _rank_or_false(given: object) -> object:
    if given is not False and (type(given) is not int or given < 2):
        raise ValueError("must be a whole number from 2 up, or false")
    return given


def _has_weight(costs: dict[str, float]) -> dict[str, float]:
    if costs.get("weight", 1) < 1 / _MAX_COST:
        raise ValueError(f"weight must be {1 / _MAX_COST} or more")
    return costs


def _has_byte(work: dict[str, float]) -> dict[str, float]:
    if not 1 <= work.get("byte", 1) <= _MAX_COST:
        raise ValueError(f"byte must be from 1 to {_MAX_COST}")
    return work


_WORK = _among(_DEFAULTS["work"], "kind of work")
_FORM, _TILE = _among(_DEFAULTS["forms"], "form"), Annotated[int, Field(strict=True, ge=1, le=1 << 16)]
_SWITCHES = [key for key, default in _DEFAULTS.items() if isinstance(default, bool)]
_SINCE_1 = dict.fromkeys(_SWITCHES, StrictBool) | {
    "format_version": Any,
    "extends": str,
    "description": str,
    "max_rank": Annotated[Any, AfterValidator(_rank_or_false)],
    "lacks": _list_of(_operator),
    "lacks_types": _list_of(_element_type),
    "compiler": Annotated[Literal["", "qnn"], BeforeValidator(lambda given: str(given).strip().lower())],
    "slow_operators": _list_of(_operator),
    "ranks": _table_of(_operator, Annotated[int, Field(strict=True, ge=2)]),
    "forms": _table_of(_FORM, Literal[True, False, "tune"]),
    "prices": _table_of(_FORM, _number(-_MAX_COST)),
    "strided": _table_of(_operator, _number(0)),
    "costs": Annotated[_table_of(_among(_DEFAULTS["costs"], "cost"), _number(0)), AfterValidator(_has_weight)],
}
# Plug-ins bring rules too, so their names are checked once the passes are known.
_RULES = _table_of(lambda typed: typed.strip().lower().replace("_", "-"), StrictBool)
_SINCE_2 = {"tile_side": _TILE, "tile_depth": _TILE, "rules": _RULES} | {
    "keeps": _list_of(_among(_BLOCKS, "block")),
    "precisions": _list_of(_among(_PRECISIONS, "form of --precision")),
    "work": Annotated[_table_of(_WORK, _number(0, _MAX_COST**2)), AfterValidator(_has_byte)],
    "multiply_add": _table_of(_element_type, _number(0)),
}
_KEEPS_1 = {f"keeps_{block.replace('-', '_')}": block for block in _BLOCKS}
_ONLY_1 = ("image_tiles", "turns_normalizations", "gates_by_hard_sigmoid", "slow_depth_to_space", "tiles_convs")


def _schema(keys: dict[str, Any]) -> type[Fields]:
    fields: dict[str, Any] = {key: (kind, None) for key, kind in keys.items()}
    return create_model("TargetFile", __base__=Fields, **fields)


_SCHEMAS = [_schema(_SINCE_1 | dict.fromkeys([*_ONLY_1, *_KEEPS_1], StrictBool)), _schema(_SINCE_1 | _SINCE_2)]


def read_target(path: Path, depth: int = 0) -> Table:
    """Every key: from the file, or else from the target that it extends."""
    advice = "`untranspose targets portable` prints one"
    checked = read_file(path, "target file", _SCHEMAS, lambda file: tomli.loads(file.read_text("utf-8-sig")), advice)
    given = {key: value for key, value in checked if key in checked.model_fields_set - {"format_version"}}
    parent = given.pop("extends", DEFAULT)
    try:
        if depth == _MOST_FILES:
            raise BadInputError("it extends itself")
        name = None if files.is_file_name(parent) else choose(parent, BUILT_IN, "built-in target")
    except BadInputError as error:
        raise BadInputError(f"in the target file {path}: {error}") from None
    base = files.built_in(name) if name else read_target(path.parent / Path(parent).expanduser(), depth + 1)
    return files.extended(base, _from_version_1(given, base) if isinstance(checked, _SCHEMAS[0]) else given)


def _from_version_1(given: Table, base: Table) -> Table:
    """In version 1, a list replaced the inherited one, a form could not be "tune", and rules and blocks had keys."""
    new = {key: value for key, value in given.items() if key not in (*_ONLY_1, *_KEEPS_1)}
    new["keeps"] = [block if given[key] else REMOVE + block for key, block in _KEEPS_1.items() if key in given]
    slow = set((base | given)["slow_operators"]) - {"DepthToSpace"}
    is_slow = given.get("slow_depth_to_space", "DepthToSpace" in base["slow_operators"])
    new["slow_operators"] = [*slow, *["DepthToSpace"] * is_slow]
    for key in new.keys() & {"lacks", "lacks_types", "slow_operators"}:
        new[key] = files.replacing(base[key], frozenset(new[key]))
    new["forms"] = {name: False for name, old in base["forms"].items() if old == "tune"} | given.get("forms", {})
    if "image_tiles" in given:
        new["tile_side"], new["tile_depth"] = (8, 32) if given["image_tiles"] else (1, 1)
    switches = [  # the key, the value that left its rules off, and those rules
        ("compiler", "", ["bound-integers-by-clip", "drop-default-activations", "respell-mirrored-gelu"]),
        ("gates_by_hard_sigmoid", False, ["hard-swish-by-hard-sigmoid"]),
        ("tiles_convs", False, ["conv-in-tiles"]),
        ("turns_normalizations", True, ["fuse-layer-norm-early"]),
    ]
    new["rules"] = {rule: given[key] != off for key, off, rules in switches if key in given for rule in rules}
    return new
