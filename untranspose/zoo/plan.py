"""Turns a zoo and its options into jobs. Bad options are reported here, before any model runs."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import ByteSize, TypeAdapter

from untranspose.api.arguments import read_verify_options, several
from untranspose.api.config import Config
from untranspose.api.destinations import check_destinations
from untranspose.errors import BadInputError
from untranspose.names import choose
from untranspose.options import File, OptimizeOptions, ZooOptions
from untranspose.zoo.baseline import Record, read_baseline
from untranspose.zoo.checks import Checks, judge
from untranspose.zoo.job import FLAGS, Job, Limits, anchor_flags, files_named, merge_flags
from untranspose.zoo.manifest import read_zoo
from untranspose.zoo.result import Row

_MOST_DEFAULT_JOBS = 4  # each job runs onnxruntime on several threads, and needs its share of memory
_GONE = "is in the baseline but not in the zoo; restore it, or drop it with --update"


@dataclass(frozen=True)
class Agenda:
    jobs: list[Job]
    gone: list[Row]
    records: dict[str, Record] | None
    checks: dict[str, Checks]

    def judge(self, row: Row) -> Row:
        return judge(row, self.records, self.checks[row.name])


def make_plan(zoo: Path, given: ZooOptions, flags: Mapping[str, Any]) -> Agenda:
    listed = read_zoo(zoo)
    everything = {job.name: job for job in listed.jobs}
    records = _read_records(given.baseline, given.update)
    chosen = _choose([*everything, *(records or ())], several(given.only))
    common = anchor_flags(flags, Path.cwd())
    _check_flags(common, has_plugins=any("plugin" in job.flags for job in everything.values()))
    jobs = [
        replace(job, flags=_own_dump_dir(merge_flags(job.flags, common), name), time=given.time)
        for name, job in everything.items()
        if name in chosen and (job.source.is_local or not given.local_only)
    ]
    gone = [
        Row(name, "gone", _GONE, baseline_bytes_moved=record.bytes_moved, baseline=record.figures)
        for name, record in (records or {}).items()
        if name in chosen and name not in everything
    ]
    # If the user named the wrong folder, the run must not pass, and --update must not empty the baseline.
    if not jobs and (not gone or (given.update and not everything)):
        raise BadInputError(f"{zoo} has no model to run; give a folder of .onnx files, or a manifest that lists some")
    return Agenda(jobs, gone, records, _with_speed_limit(listed.checks, given.time, given.min_speedup))


def make_limits(given: ZooOptions) -> Limits:
    timeout, jobs = given.timeout, given.jobs
    if not timeout > 0:
        raise BadInputError(f"--timeout must be a number of seconds above 0, not {timeout:g}")
    if jobs is not None and jobs < 1:
        raise BadInputError(f"--jobs must be 1 or more, not {jobs}")
    memory = None if given.max_memory is None else _parse_size(given.max_memory)
    return Limits(timeout, memory, jobs or min(os.cpu_count() or 1, _MOST_DEFAULT_JOBS))


def check_reports(inputs: Sequence[File | None], given: ZooOptions) -> None:
    reports = {"json": given.json, "junit": given.junit, "html": given.html, "markdown": given.markdown}
    check_destinations([], None, **reports)
    taken = {os.path.realpath(file) for file in inputs if file}
    for flag, file in reports.items():
        if file is not None and os.path.realpath(file) in taken:
            raise BadInputError(f"--{flag} {file} would overwrite a model, the manifest or the baseline; rename it")


def _with_speed_limit(checks: dict[str, Checks], time: bool, least: float | None) -> dict[str, Checks]:
    """`--min-speedup` replaces the manifest's limit. Without `--time`, no limit applies."""
    if least is not None and not (time and 0 < least < math.inf):
        raise BadInputError("--min-speedup takes a ratio above 0, such as 0.95, and needs --time")
    if time and least is None:
        return checks
    return {name: each.model_copy(update={"min_speedup": least}) for name, each in checks.items()}


def _parse_size(given: int | str) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(given))
    except (ValueError, OverflowError):
        size = 0
    # A bare number could as well mean megabytes. pydantic ignores the rest of a text: "1.GB" is one byte to it.
    if size <= 0 or (isinstance(given, str) and not re.fullmatch(r"\s*[0-9]*\.?[0-9]+\s*[A-Za-z]+\s*", given)):
        raise BadInputError(f"--max-memory {given!r} is no size with a unit; write it like 4GB, 1.5GB or 512MiB")
    return size


def _choose(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        matches = [name for name in names if pattern in (name, f"{name}.onnx") or fnmatchcase(name, pattern)]
        if not matches:
            raise BadInputError(f"--only {pattern!r} matches no model; give a name, or a pattern such as 'tf_*'")
        chosen.update(matches)
    return chosen


def _read_records(baseline: File | None, update: bool) -> dict[str, Record] | None:
    if baseline is None:
        if update:
            raise BadInputError("--update records a baseline; say where with --baseline FILE")
        return None
    path = Path(baseline)
    if update and not os.access(path.resolve().parent, os.W_OK):
        raise BadInputError(f"cannot write the baseline {path}: its folder is missing or read-only")
    is_new = not path.exists() or (path.is_file() and not path.stat().st_size)
    return {} if update and is_new else read_baseline(path)


def _check_flags(flags: Mapping[str, Any], has_plugins: bool) -> None:
    """Check the flags for all models once, so that a mistake is one error and not a failed row for each."""
    for name in flags:
        choose(name, FLAGS, "keyword")
    for file in files_named(flags):
        if not file.exists():
            raise BadInputError(f"there is no file {file}; correct the flag that names it")
    options = OptimizeOptions(**flags)
    read_verify_options(replace(options, test_data=None, custom_ops=None), [])
    if has_plugins or options.plugin:  # a plugin may crash or hang, so only a model's own process loads it
        options = replace(options, plugin=None, passes=None, skip=None, why_not=None)
    Config.without_runs(options)


def _own_dump_dir(flags: dict[str, Any], name: str) -> dict[str, Any]:
    if "dump_dir" not in flags:
        return flags
    folder = quote(os.fsencode(name), safe="")
    return {**flags, "dump_dir": str(Path(flags["dump_dir"], folder if folder.strip(".") else f"%{folder}%"))}
