"""What the manifest and the baseline share: a version, and errors that name the file and the field."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from untranspose.errors import BadInputError

VERSION = 1
_MAX_BYTES = 64 << 20

Schema = TypeVar("Schema", bound=BaseModel)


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
            name = _field_name(typed)
            if name not in cls.model_fields:
                close = difflib.get_close_matches(name, cls.model_fields, 1)
                advice = f"did you mean {close[0]!r}?" if close else f"the fields are {', '.join(cls.model_fields)}"
                raise ValueError(f"{typed!r} is no field; {advice}")
            if name in fields:
                raise ValueError(f"{name!r} is given twice; keep one")
            fields[name] = value
        return fields


def _field_name(typed: str) -> str:
    return typed.strip().lstrip("-").lower().replace("-", "_").replace("license", "licence")


def read_file(path: Path, kind: str, parse: Callable[[Path], Any], schema: type[Schema], advice: str) -> Schema:
    """Read a versioned file. `advice` is for one that is no `kind` at all."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        table = parse(path)
        keys = table if isinstance(table, dict) else ()
        version = next((table[key] for key in keys if _field_name(key) == "format_version"), None)
        if version is None:
            raise ValueError(f"it lacks the field `format_version`, which is {VERSION}")
    except OSError as error:
        raise BadInputError(f"cannot read the {kind} {path} ({error.strerror}); {advice}") from None
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is no {kind}: {error}; {advice}") from None
    if str(version).strip() not in (f"{VERSION}", f"{VERSION}.0"):
        raise BadInputError(
            f"the {kind} {path} has format version {version!r}, not {VERSION}; upgrade untranspose to read it"
        )
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its top"
        found = "" if isinstance(first["input"], dict) else f" (found {first['input']!r:.80})"
        raise BadInputError(f"{path}, at {place}: {first['msg'].removeprefix('Value error, ')}{found}") from None
