"""Which models a zoo holds: the files of a folder, or the entries of a manifest."""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple, NoReturn
from urllib.parse import urlsplit

import tomli
from pydantic import AfterValidator, Field, NonNegativeInt, create_model, model_validator

from untranspose.errors import BadInputError
from untranspose.formats import Fields, Repeatable, read_file
from untranspose.zoo.checks import Checks
from untranspose.zoo.job import FLAGS, Job, Source, anchor_flags


def _checksum(text: str) -> str:
    digits = text.lower().removeprefix("sha256:")
    if not re.fullmatch("[0-9a-f]{64}", digits):
        raise ValueError("a checksum is 64 hexadecimal digits, as `sha256sum FILE` prints them")
    return digits


def _slashes(text: str) -> str:
    return text.replace("\\", "/")


def _beside(text: str) -> str:
    path = PurePosixPath(_slashes(text))
    if path.is_absolute() or ".." in path.parts or ":" in text or not path.name:
        raise ValueError("a data file lies in the model's folder; give its location as the model names it")
    return str(path)


Checksum = Annotated[str, AfterValidator(_checksum)]


_FLAG_FIELDS: dict[str, Any] = {
    name: ((Repeatable[str] if flag.repeats else flag.kind) | None, None) for name, flag in FLAGS.items()
}
Flags = create_model("Flags", __base__=Fields, **_FLAG_FIELDS)  # the keywords of `optimize`, as text can give them


class Entry(Fields):
    path: Annotated[str, AfterValidator(_slashes)] = ""
    url: str = ""
    huggingface: str = ""
    revision: str = ""
    sha256: Checksum = ""
    external_data: dict[Annotated[str, AfterValidator(_beside)], Checksum] = Field({})
    licence: str = ""
    shapes: dict[str, list[NonNegativeInt]] = Field({})
    values: dict[str, bool | int | float | str | list[Any]] = Field({})
    flags: Flags = Flags()  # type: ignore[valid-type]
    checks: Checks = Checks()

    @model_validator(mode="after")
    def _has_one_source(self) -> Entry:
        if bool(self.path) == bool(self.url) or (self.url and self.huggingface):
            raise ValueError("give one source: `path`, or `url`, or `huggingface` with `path` and `revision`")
        if bool(self.huggingface) != bool(self.revision):
            raise ValueError("`huggingface` and `revision` go together; a commit hash pins the model")
        if self.url and urlsplit(self.url).scheme not in ("http", "https"):
            raise ValueError("`url` must start with https:// or http://; for a file on disk use `path`")
        if self.url and not self.sha256:
            raise ValueError("a model at a URL needs its `sha256`, or a change to it would go unseen")
        return self

    def to_job(self, name: str, folder: Path) -> Job:
        path = self.path if self.url or self.huggingface else str(folder / Path(self.path).expanduser())
        source = Source(path, self.url, self.huggingface, self.revision, self.sha256, self.external_data)
        return Job(name, source, self.licence, self.shapes, self.values, anchor_flags(dict(self.flags), folder))


class Manifest(Fields):
    format_version: int
    checks: Checks = Checks()
    models: dict[str, Entry] = Field({})


class Zoo(NamedTuple):
    jobs: list[Job]
    checks: dict[str, Checks]  # of each job, by its name


def read_zoo(path: Path) -> Zoo:
    """The models of a folder, of a manifest or of one .onnx file, sorted by name."""
    checks: dict[str, Checks] = {}
    if path.is_dir():
        jobs = _name_files(path, _find_models(path))
    elif _is_model(path.name) and path.is_file():
        jobs = _name_files(path.parent, [path])
    else:
        advice = "give a folder of .onnx files, or a manifest in TOML"
        manifest = read_file(
            path, "manifest", [Manifest], lambda file: tomli.loads(file.read_text("utf-8-sig")), advice
        )
        jobs = [entry.to_job(name, path.parent.absolute()) for name, entry in manifest.models.items()]
        checks = {name: entry.checks.over(manifest.checks) for name, entry in manifest.models.items()}
    return Zoo(sorted(jobs, key=lambda job: job.name), {job.name: checks.get(job.name, Checks()) for job in jobs})


def _is_model(name: str) -> bool:
    return name.lower().endswith(".onnx") and not name.startswith(".")


def _find_models(folder: Path) -> list[Path]:
    """Hidden files and folders are left out: they are version control, virtual environments and macOS's `._` files."""

    def refuse(error: OSError) -> NoReturn:
        raise BadInputError(f"cannot list {error.filename} ({error.strerror}); check its permissions")

    found, seen = [], set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in seen)
        found += [Path(parent, name) for name in files if _is_model(name)]
    return found


def _name_files(folder: Path, files: list[Path]) -> list[Job]:
    """A model is named by its path in the folder, with its extension only if that tells it from another."""
    paths = [file.relative_to(folder).as_posix() for file in files]
    stems = [path[: -len(".onnx")] for path in paths]
    uses = Counter([*stems, *paths])
    return [
        Job(stem if uses[stem] == 1 else path, Source(str(file.absolute())))
        for stem, path, file in zip(stems, paths, files, strict=True)
    ]
