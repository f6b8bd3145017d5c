"""The baseline file: the recorded figures that a zoo is compared with."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from untranspose.formats import Fields, parse_json, read_file
from untranspose.ir.save import write_text
from untranspose.zoo.result import Row

VERSION = 2


class Record(Fields):
    """One model's figures. Version 1 holds the first two; None stands for a figure that was not recorded."""

    bytes_moved: NonNegativeInt
    transposes: NonNegativeInt | None = None
    unsized_moves: NonNegativeInt | None = None
    nodes: NonNegativeInt | None = None
    work: NonNegativeInt | None = None
    file_size: NonNegativeInt | None = None
    error_ppm: NonNegativeInt | None = None
    operators: dict[str, NonNegativeInt] | None = None

    @property
    def figures(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    @classmethod
    def of(cls, row: Row) -> Record:
        """The figures of a row whose model was optimized."""
        counted = vars(row.after) | (vars(row.census) if row.census else {})
        return cls(**{figure: counted[figure] for figure in cls.model_fields if figure in counted})


class _Baseline(Fields):
    format_version: int
    models: dict[str, Record]


def read_baseline(path: Path) -> dict[str, Record]:
    advice = "remove it and record it again with --update" if path.exists() else "record one with --update"
    return read_file(path, "baseline", [_Baseline] * VERSION, parse_json, advice).models


def write_baseline(path: Path, records: Mapping[str, Record]) -> None:
    """One sorted line for each model, so that a line of a diff names the model and gives all its figures."""
    lines = [f"\n    {json.dumps(name)}: {json.dumps(records[name].figures)}" for name in sorted(records)]
    text = f'{{\n  "format_version": {VERSION},\n  "models": {{{",".join(lines)}\n  }}\n}}\n'
    write_text(path, text)


def updated(records: Mapping[str, Record], rows: list[Row]) -> dict[str, Record]:
    """A model that failed or was not run keeps its record. One that is gone loses it."""
    gone = {row.name for row in rows if row.status == "gone"}
    kept = {name: record for name, record in records.items() if name not in gone}
    return kept | {row.name: Record.of(row) for row in rows if row.after and not row.broke}
