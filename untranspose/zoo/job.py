"""One model of a zoo, and the work to do on it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from untranspose.api.arguments import is_array_file
from untranspose.options import OptimizeOptions, flags_of
from untranspose.targets import is_file_name
from untranspose.verify.options import name_and_file

FLAGS = flags_of(OptimizeOptions)
_FILE_FLAGS = [name for name, flag in FLAGS.items() if flag.reads_files] + ["constant"]
_LIST_FLAGS = [name for name, flag in FLAGS.items() if flag.repeats and flag.adds_up]


@dataclass(frozen=True)
class Source:
    """Where a model is: at `url`, at `path` in the repository `huggingface`, or at `path` on disk."""

    path: str = ""
    url: str = ""
    huggingface: str = ""
    revision: str = ""
    sha256: str = ""
    external_data: Mapping[str, str] = field(default_factory=dict)  # the checksum of each file beside the model

    @property
    def is_local(self) -> bool:
        return not self.url and not self.huggingface


@dataclass(frozen=True)
class Job:
    """Everything that a worker needs. Paths are absolute, since it may run in another folder or on another machine."""

    name: str
    source: Source
    licence: str = ""
    shapes: Mapping[str, list[int]] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    flags: Mapping[str, Any] = field(default_factory=dict)  # keywords of `optimize`
    time: bool = False
    output: str = ""  # where to keep the result, for a user who wants the model and not just its figures


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory: int | None  # in bytes; None for an equal share of the machine's or container's
    sharers: int = 1


def anchor_flags(flags: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The flags with their paths made absolute, and a list wherever one may be repeated."""
    anchored = {name: given for name, given in flags.items() if given is not None}
    for name in _LIST_FLAGS:
        given = anchored.get(name)
        items = [given] if isinstance(given, str | os.PathLike) else given
        if isinstance(items, list | tuple):
            anchored[name] = [_anchor(name, item, folder) for item in items]
    if is_file_name(anchored.get("target")):
        anchored["target"] = str(folder / Path(anchored["target"]).expanduser())
    if "dump_dir" in anchored:
        anchored["dump_dir"] = str(folder / anchored["dump_dir"])
    return anchored


def merge_flags(own: Mapping[str, Any], common: Mapping[str, Any]) -> dict[str, Any]:
    """Flags that may be repeated add up. For the others, `common` overrides `own`."""
    merged = {**own, **common}
    for name in _LIST_FLAGS:
        if isinstance(own.get(name), list) and isinstance(common.get(name), list):
            merged[name] = own[name] + [item for item in common[name] if item not in own[name]]
    return merged


def files_named(flags: Mapping[str, Any]) -> Iterator[Path]:
    """The files that anchored flags read."""
    if is_file_name(flags.get("target")):
        yield Path(flags["target"])
    for name in _FILE_FLAGS:
        for item in flags.get(name, ()):
            if isinstance(item, str) and (found := _split(name, item, Path())):
                yield (path := found[1])
                yield from sorted(path.rglob("*"))  # the samples in a folder


def _anchor(flag: str, item: object, folder: Path) -> object:
    found = _split(flag, os.fspath(item), folder) if isinstance(item, str | os.PathLike) else None
    return f"{found[0]}{found[1]}" if found else item


def _split(flag: str, text: str, folder: Path) -> tuple[str, Path] | None:
    """The text before the file's name and the file, if this value of a flag names one."""
    if flag == "constant":
        name, mark, value = text.partition("=")
        return (name + mark, folder / Path(value.strip()).expanduser()) if is_array_file(value) else None
    return name_and_file(text, folder) if flag in _FILE_FLAGS else None
