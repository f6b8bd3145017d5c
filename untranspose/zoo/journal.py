"""Stores finished rows, so that an interrupted run can resume."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from untranspose.errors import BadInputError
from untranspose.targets import load_target
from untranspose.zoo.download import cache_folder
from untranspose.zoo.job import Job, files_named
from untranspose.zoo.result import Outcome, Row


class Journal:
    """One file in the user's cache for each job that passed, named by a hash of its inputs. Errors are ignored."""

    def __init__(self, zoo: Path, jobs: Sequence[Job]) -> None:
        self._folder = cache_folder() / "unfinished" / _digest(str(zoo.resolve()))
        sources = [file for kind in ("*.py", "*.toml") for file in Path(__file__).parents[1].rglob(kind)]
        # By their files, since onnxruntime is distributed under several names.
        libraries = [Path(spec.origin) for spec in map(find_spec, ("onnx", "onnxruntime")) if spec and spec.origin]
        code = _digest(_stamps([*libraries, *sources]))
        self._files: dict[str, Path] = {}
        for job in jobs:
            read = [*files_named(job.flags), *[Path(job.source.path)] * job.source.is_local]
            with suppress(TypeError, BadInputError):  # a job with an array or a Pass in its flags cannot be hashed
                target = load_target(job.flags.get("target", "portable")).to_toml()  # with all that it extends
                self._files[job.name] = self._folder / _digest([code, asdict(job), target, _stamps(read)])

    def recall(self, job: Job) -> Row | None:
        with suppress(KeyError, OSError, ValueError):
            row, stamps = json.loads(self._files[job.name].read_bytes())
            if _stamps(map(Path, stamps)) == stamps:
                return replace(Row.from_dict(row), resumed=True)
        return None

    def note(self, outcome: Outcome) -> None:
        """A failure is not kept: whatever interrupts the run may have caused it."""
        if not outcome.row.broke and (file := self._files.get(outcome.row.name)):
            with suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps([asdict(outcome.row), _stamps(outcome.data_files)]))

    def clear(self) -> None:
        for file in self._files.values():
            with suppress(OSError):
                file.unlink()
        with suppress(OSError):
            self._folder.rmdir()


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=os.fspath).encode()).hexdigest()[:32]


def _stamps(files: Iterable[Path]) -> dict[str, list[int]]:
    stamps = {}
    for file in files:
        stamps[str(file)] = list[int]()
        with suppress(OSError):
            status = file.stat()
            stamps[str(file)] = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return stamps
