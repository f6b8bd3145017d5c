"""Reads our versioned file formats, with errors that name the file and the field."""

from __future__ import annotations

import difflib
import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from untranspose.errors import BadInputError
from untranspose.names import canonical

_MAX_BYTES = 64 << 20

Schema = TypeVar("Schema", bound=BaseModel)
Item = TypeVar("Item")
Repeatable = Annotated[list[Item], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]


class Fields(BaseModel):
    """A table of known fields. Their names are read in any letter case, and with dashes as on the command line."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            raise ValueError(f"must be a table of {', '.join(cls.model_fields)}")
        fields: dict[str, Any] = {}
        for typed, value in table.items():
            name = known(typed, cls.model_fields, "field")
            if name in fields:
                raise ValueError(f"{name!r} is given twice; keep one")
            fields[name] = value
        return fields


def known(typed: str, names: Collection[str], kind: str, aside: str = "") -> str:
    """The one of `names` that the user means."""
    spelled = {_field_name(name): name for name in names}
    if (name := spelled.get(_field_name(typed))) is not None:
        return name
    close = difflib.get_close_matches(_field_name(typed), spelled, 1)
    advice = f"did you mean {spelled[close[0]]!r}?" if close else f"the {kind}s are {', '.join(names):.500}"
    raise ValueError(f"{typed!r} is no {kind}{aside}; {advice}")


def _field_name(typed: str) -> str:
    return canonical(typed).replace("license", "licence")


def parse_json(path: Path) -> Any:
    return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A careless merge leaves a key in twice, and JSON would silently keep the last."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it gives {key!r} twice")
    return dict(pairs)


def read_file(
    path: Path, kind: str, schemas: Sequence[type[Schema]], parse: Callable[[Path], Any], advice: str
) -> Schema:
    """Read a file by the schema of its version, counted from 1. `advice` ends the error for an unreadable file."""
    by_version, newest = {str(number): schema for number, schema in enumerate(schemas, 1)}, len(schemas)
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        table = parse(path)
        keys = table if isinstance(table, dict) else ()
        version = next((table[key] for key in keys if canonical(key) == "formatversion"), None)
        if version is None:
            raise ValueError(f"it lacks the field `format_version`, which is {newest}")
    except OSError as error:
        raise BadInputError(f"cannot read the {kind} {path} ({error.strerror}); {advice}") from None
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is no {kind}: {error}; {advice}") from None
    if (schema := by_version.get(str(version).strip().removesuffix(".0"))) is None:
        raise BadInputError(
            f"the {kind} {path} has format version {version!r}, not {newest}; upgrade untranspose to read it"
        )
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its top"
        found = "" if isinstance(first["input"], dict) else f" (found {first['input']!r:.80})"
        raise BadInputError(f"{path}, at {place}: {first['msg'].removeprefix('Value error, ')}{found}") from None
