"""The figures that a zoo is held to."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from untranspose.errors import BadInputError
from untranspose.zoo.formats import VERSION, Fields, read_file
from untranspose.zoo.result import Row


class Record(Fields):
    bytes_moved: NonNegativeInt
    transposes: NonNegativeInt = 0  # for whoever reads a diff: more but smaller ones are no regression


class _Baseline(Fields):
    format_version: int
    models: dict[str, Record]


def read_baseline(path: Path) -> dict[str, Record]:
    def parse(file: Path) -> Any:
        return json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)

    advice = "remove it and record it again with --update" if path.exists() else "record one with --update"
    return read_file(path, "baseline", parse, _Baseline, advice).models


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A careless merge leaves a model in twice, and JSON would silently keep the last."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it gives {key!r} twice")
    return dict(pairs)


def write_baseline(path: Path, records: Mapping[str, Record]) -> None:
    """One sorted line for each model, so that a line of a diff names the model and gives all its figures."""
    lines = [f"\n    {json.dumps(name)}: {json.dumps(records[name].model_dump())}" for name in sorted(records)]
    text = f'{{\n  "format_version": {VERSION},\n  "models": {{{",".join(lines)}\n  }}\n}}\n'
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_bytes(text.encode())
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise BadInputError(f"cannot write the baseline {path} ({error.strerror}); choose another place") from None


def judge(row: Row, records: Mapping[str, Record] | None) -> Row:
    """The row as it stands against the baseline, if there is one."""
    if records is None:
        return row
    if row.name not in records:
        return replace(row, status="new") if row.after else row
    expected = records[row.name].bytes_moved
    row = replace(row, baseline_bytes_moved=expected)
    if row.after is None or row.after.bytes_moved == expected:
        return row
    at_least = "at least " if row.after.unsized_moves else ""
    message = f"moves {at_least}{row.after.bytes_moved:,} bytes; the baseline has {expected:,}"
    return replace(row, status="worse" if row.after.bytes_moved > expected else "improved", message=message)


def updated(records: Mapping[str, Record], rows: list[Row]) -> dict[str, Record]:
    """A model that failed or was not run keeps its record. One that is gone loses it."""
    gone = {row.name for row in rows if row.status == "gone"}
    return {name: record for name, record in records.items() if name not in gone} | {
        row.name: Record(bytes_moved=row.after.bytes_moved, transposes=row.after.transposes)
        for row in rows
        if row.after
    }
