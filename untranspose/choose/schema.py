"""Checking a file of choices, and bringing one of format version 1 up to date."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StrictBool, StrictInt, field_validator

from untranspose.formats import Fields, parse_json, read_file
from untranspose.names import canonical

# In version 1, each rule or pass on the left also did the work of the one on the right.
_SPLIT_OFF = {
    canonical("fuse-layer-norm"): "fuse-layer-norm-early",
    canonical("gate-by-hard-sigmoid"): "hard-swish-by-hard-sigmoid",
    canonical("normalize-permutations"): "write-chosen-forms",
    canonical("push-linear-map"): "upsample-by-conv-transpose",
}


class Entry(Fields):
    name: str
    on: StrictBool
    region: str = ""
    site: str = ""
    data: dict[str, Any] = Field(default_factory=dict)


class Document(Fields):
    format_version: StrictInt
    model: str = ""
    sizes: dict[str, Annotated[StrictInt, Field(ge=0, lt=2**63)]] = Field(default_factory=dict)
    choices: list[Entry]


class _Version1(Document):
    @field_validator("choices")
    @classmethod
    def _migrated(cls, entries: list[Entry]) -> list[Entry]:
        split = [
            entry.model_copy(update={"name": _SPLIT_OFF[name]})
            for entry in entries
            if not entry.on and (name := canonical(entry.name)) in _SPLIT_OFF
        ]
        return [entry for entry in (*entries, *split) if canonical(entry.name) != canonical("fuse-group-norm")]


def read_document(path: Path) -> Document:
    return read_file(path, "file of choices", [_Version1, Document], parse_json, "write it with --save-choices")
