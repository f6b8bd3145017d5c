"""The process in which one model is optimized. Its argument is the folder that holds its job."""

from __future__ import annotations

import gc
import os
import pickle
import shutil
import sys
import tempfile
import threading
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from untranspose.api import optimize, reproducing
from untranspose.api.arguments import read_shapes
from untranspose.api.config import STRICT_VARIABLE
from untranspose.errors import BadInputError, ResultsDifferError, UntransposeError
from untranspose.ir.save import data_files
from untranspose.passes import PassError
from untranspose.report import wording
from untranspose.verify.samples import read_samples
from untranspose.zoo.census import take_census
from untranspose.zoo.job import Job
from untranspose.zoo.result import Outcome, Row


def measure(job: Job, path: Path, scratch: Path) -> Row:
    shapes = {**job.shapes, **read_shapes(job.flags.get("test_input_shape"), "--test-input-shape")}
    data = {name: _fill(name, value, shapes.get(name)) for name, value in job.values.items()}
    samples = read_samples(job.flags.get("test_data"))
    feeds = ({**data, **sample.read()} for sample in samples) if samples else data or None
    result = optimize(path, **{**job.flags, "test_input_shape": shapes, "test_data": feeds, "time": job.time})
    optimized = Path(job.output or scratch / "model.onnx")
    result.save(optimized)
    report, verification = result.report, result.report.verification
    notes = [*(verification.warnings if verification else ()), *report.notes]
    if job.output:  # all that the user of a single model would be told about the result
        notes += [f"{wording.edge(change)} {change.numpy_line}" for change in report.edges]
        notes += [*filter(None, [wording.assumed(report)]), *map(wording.left_out, report.left_out)]
    error = verification.relative_error if verification else None
    if report.narrowing and not report.narrowing.is_exact:
        error = report.narrowing.agreement.error
    return Row(
        job.name,
        "ok",
        before=report.before,
        after=report.after,
        relative_error=error,
        inference=report.inference,
        notes=tuple(notes),
        census=replace(
            take_census(optimized, report),
            error_ppm=round(1e6 * report.narrowing.agreement.error) if report.narrowing else None,
        ),
    )


def _fill(name: str, value: Any, shape: Any) -> Any:
    try:
        return np.array(value if shape is None else np.broadcast_to(value, shape))
    except ValueError:
        wanted = "an array" if shape is None else f"an array of shape {list(shape)}"
        raise BadInputError(f"the manifest's values for {name!r} do not make {wanted}; correct them") from None


def _end_with_parent(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    folder = Path(sys.argv[1])
    gc.set_threshold(500_000)  # as the command line does: the objects of a graph all stay alive
    # This process may be killed, so its temporary files go where its parent clears them away.
    reproducing.default_parent, tempfile.tempdir = tempfile.gettempdir(), str(folder)
    threading.Thread(target=_end_with_parent, args=[folder], daemon=True).start()
    job, path = pickle.loads((folder / "job").read_bytes())
    if not job.output:
        os.environ[STRICT_VARIABLE] = "1"  # a zoo is there to find faults
    try:
        outcome = Outcome(measure(job, path, folder), data_files(path))
    except UntransposeError as error:
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        # The search for the pass at fault reports a pass that raised as a difference too.
        differs = isinstance(error, ResultsDifferError) and not isinstance(error.__context__, PassError)
        outcome = Outcome(Row(job.name, "differs" if differs else "failed", message), exit_code=error.exit_code)
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome(Row(job.name, "failed", f"{type(error).__name__}: {error}"))
    (folder / "draft").write_bytes(pickle.dumps(outcome))
    (folder / "draft").replace(folder / "outcome")
    gc.freeze()
