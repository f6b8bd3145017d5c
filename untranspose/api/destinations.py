"""The files that a run writes besides the model. All are checked before the long work starts."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from untranspose.api.arguments import Source, path_of
from untranspose.errors import BadInputError
from untranspose.ir.save import cannot_write, data_files, require_storable_name, write_text
from untranspose.options import File
from untranspose.report.records import Document


def check_destinations(sources: Sequence[Source], output: File | None = None, **reports: File | None) -> None:
    """Refuse a path that cannot be written, and a report that would overwrite a model or another report."""
    if output is not None:
        _require_writable(output, in_place=False)
        if not str(output).isprintable() and any(data_files(Path(path)) for path in map(path_of, sources) if path):
            require_storable_name(Path(output))
    wanted = {flag.replace("_", "-"): file for flag, file in reports.items() if file is not None}
    if not wanted:
        return
    taken = {_identity(output): "the output"} if output is not None else {}
    for path in map(Path, filter(None, map(path_of, sources))):
        taken[_identity(path)] = "the input"
        taken |= dict.fromkeys(map(_identity, data_files(path)), "the input's external data")
    for flag, file in wanted.items():
        _require_writable(file, in_place=True)
        if _identity(file) in taken:
            raise BadInputError(f"--{flag} {file} would overwrite {taken[_identity(file)]}; choose another name")
        taken[_identity(file)] = f"the file of --{flag}"


def write_json(file: File, document: Document) -> None:
    write_text(file, json.dumps(document, indent=2) + "\n")


def _identity(file: File) -> object:
    """Equal for two names of one file."""
    path = Path(os.path.realpath(file))
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path


def _require_writable(file: File, in_place: bool) -> None:
    """A model is written by renaming, so its folder must be writable. A report goes `in_place`, even to a pipe."""
    path = Path(file)
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.lstat()  # from Python 3.14 on, is_dir and exists hide a name that is too long or a closed folder
        if path.is_dir() or os.fspath(file).endswith(("/", os.sep)):
            raise BadInputError(f"cannot write {os.fspath(file)!r}: it is a folder; name a file")
        if not in_place and path.exists() and not path.is_file():
            raise BadInputError(f"cannot write {path}: it is a device or a pipe; name a file")
        if not path.parent.is_dir():
            raise BadInputError(f"cannot write {path}: the folder {path.parent} does not exist; create it first")
        if not (in_place and path.exists()):
            tempfile.TemporaryFile(dir=path.parent).close()
        elif not os.access(path, os.W_OK):
            raise BadInputError(f"cannot write {path}: it is read-only; choose another place for it")
    except OSError as error:
        raise cannot_write(path, error) from None
