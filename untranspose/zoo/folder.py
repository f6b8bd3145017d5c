"""`optimize DIR OUT_DIR`: each model of a folder is a job of a zoo, and the other files are copied.

The zoo's parts are imported where they are used, since every worker process imports this package.
"""

from __future__ import annotations

import math
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from untranspose import ir
from untranspose.api.destinations import write_json
from untranspose.errors import BadInputError, UntransposeError
from untranspose.ir.save import cannot_write, data_files, write_text
from untranspose.options import File, Progress, ZooOptions, silent
from untranspose.shapes import nominal_sizes
from untranspose.zoo.job import Job, Limits
from untranspose.zoo.result import Row, ZooReport

# Their values name inputs, outputs, other values or sizes.
_NAMING = {"dim", "rename", "constant", "test_data", "inputs", "outputs"}
_NAMING |= {"input_layout", "output_layout", "input_shape", "test_input_shape"}


def optimize_folder(
    source: File,
    output: File,
    *,
    time: bool | None = None,
    json: File | None = None,
    html: File | None = None,
    progress: Progress = silent,
    **flags: Any,
) -> ZooReport:
    """Write a copy of a folder in which each model is optimized. On any failure it raises, and writes no folder.

    `flags` are keywords of `optimize`, written as on the command line. One that names an input, an output or a size
    applies to the models that have it.
    """
    from untranspose.zoo import views
    from untranspose.zoo.plan import check_reports, make_plan

    folder, destination = Path(source).absolute(), Path(os.path.realpath(output))
    if flags.get("save_choices") or flags.get("choices"):
        raise BadInputError("a file of choices belongs to one model; name that model in place of its folder")
    given = ZooOptions(time=flags.get("verify", True) if time is None else time, json=json, html=html)
    jobs = _with_own_flags(make_plan(folder, given, flags).jobs)
    check_reports([job.source.path for job in jobs], given)
    try:
        _require_free(destination, folder, list(filter(None, [json, html])))
        with tempfile.TemporaryDirectory(prefix=".untranspose-", dir=destination.parent) as scratch:
            draft, rows = Path(scratch, "folder"), []
            _copy_the_rest(folder, draft, [Path(job.source.path) for job in jobs])
            for number, job in enumerate(jobs, 1):
                progress(f"optimizing {job.name}, model {number} of {len(jobs)}")
                rows.append(_run(replace(job, output=str(draft / Path(job.source.path).relative_to(folder)))))
            report = ZooReport(tuple(rows))
            if json is not None:
                write_json(json, report.to_dict())
            if html is not None:
                write_text(html, views.page(report))
            with suppress(FileNotFoundError):
                destination.rmdir()
            draft.rename(destination)
    except OSError as error:
        raise cannot_write(Path(output), error) from None
    return report


def _require_free(destination: Path, folder: Path, reports: Sequence[File]) -> None:
    if destination.is_relative_to(folder.resolve()):
        raise BadInputError(f"cannot write {destination}: it is the input folder or lies in it; choose another place")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise BadInputError(f"cannot write {destination}: it exists and is no empty folder; choose a new name")
    if any(Path(file).resolve().is_relative_to(destination) for file in reports):
        raise BadInputError(f"a report cannot be written into {destination}; put it beside that folder")


def _copy_the_rest(folder: Path, draft: Path, models: Collection[Path]) -> None:
    """Links are followed, as each file in Hugging Face's cache is one. Version control is left behind."""
    replaced = {*(model.parent.resolve() / model.name for model in models)}
    replaced.update(Path(os.path.normpath(file)) for model in models for file in data_files(model))
    for parent, folders, files in os.walk(folder, followlinks=True):
        here, real = Path(parent), Path(parent).resolve()
        above = {each.resolve() for each in (here, *here.parents)}  # a link to one of these would recurse forever
        folders[:] = [name for name in folders if name != ".git" and (here / name).resolve() not in above]
        (copy := draft / here.relative_to(folder)).mkdir()
        for name in (name for name in files if real / name not in replaced):
            if not (here / name).is_file() or not os.access(here / name, os.R_OK):
                raise BadInputError(f"cannot copy {here / name}: it is no readable file; repair or remove it")
            shutil.copy(here / name, copy / name)


def _run(job: Job) -> Row:
    from untranspose.zoo.isolate import run_job

    row, _, exit_code = run_job(job, Limits(seconds=math.inf, memory=None))
    print(row.output, end="")
    if row.broke:
        error = UntransposeError(f"{job.name}: {row.message}\nNo folder was written.")
        error.exit_code = exit_code
        raise error
    return row


def _with_own_flags(jobs: Sequence[Job]) -> list[Job]:
    """Give each job the flag values that name something in its model. A value that fits none goes to all."""
    named = {flag: given for flag, given in jobs[0].flags.items() if flag in _NAMING and isinstance(given, list)}
    if not named:
        return list(jobs)
    known = {job.name: _names_in(ir.load(job.source.path, checks_sums=False)) for job in jobs}
    for old, _, new in (str(item).partition("=") for item in named.get("rename", ())):  # other flags use the new name
        for names in (names for by_flag in known.values() for names in by_flag.values() if old.strip() in names):
            names.add(new.strip())

    def is_for(job: Job, flag: str, item: object) -> bool:
        takers = [name for name, names in known.items() if _fits(str(item), names.get(flag, names[""]))]
        return job.name in takers or not takers

    def own(job: Job) -> Mapping[str, Any]:
        return {flag: [item for item in given if is_for(job, flag, item)] or None for flag, given in named.items()}

    return [replace(job, flags={**job.flags, **own(job)}) for job in jobs]


def _names_in(model: ir.Model) -> dict[str, set[str]]:
    """The names that each flag may use. The key "" is for all other flags, which name inputs."""
    inputs, outputs = ({value.name for value in side} for side in (model.graph.inputs, model.graph.outputs))
    sizes, values = set(nominal_sizes(model)), set(model.names)
    return {
        "": inputs,
        "output_layout": outputs,
        "dim": sizes,
        "rename": inputs | outputs | sizes,
        "inputs": values,
        "outputs": values,
    }


def _fits(item: str, names: set[str]) -> bool:
    """Whether a flag's value is or starts with one of `names`, or is test data whose arrays are all in `names`."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(min(Path(item).glob("*.npz"), default=item)) as sample:
        return {name.removesuffix(".npy") for name in sample.namelist()} <= names
    return any(item[: end.start()].strip() in names for end in re.finditer("[:=]|$", item))
