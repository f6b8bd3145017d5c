"""Inference time before and after, as a user runs a model: with all of onnxruntime's optimizations on."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from untranspose import ir
from untranspose.errors import CannotVerifyError
from untranspose.verify import VerifyOptions
from untranspose.verify.inputs import InputSpace
from untranspose.verify.interface import Edge
from untranspose.verify.search import find_trials
from untranspose.verify.session import Feed, RunError, Session
from untranspose.verify.staging import StagedModel
from untranspose.zoo.result import Timing

_SECONDS = 1.0
_LEAST_RUNS = 5


def time_models(original: Path, optimized: Path, options: VerifyOptions, edges: Sequence[Edge]) -> Timing:
    """The two take turns, and one thread's CPU time is counted, so that other jobs on the machine matter little."""
    old = StagedModel(original)
    new = StagedModel(optimized, like=old)
    inputs = old.interface.narrowed_to(new.interface.before(edges)).inputs
    try:
        with Session(old, options.custom_ops) as session:
            trials, _ = find_trials(InputSpace(ir.load(original), inputs, options), session)
        feed = trials[0].feed
        moved = {edge.name: edge.to_new(feed[edge.name]).copy() for edge in edges if edge.side == "input"}
        clocks = _stopwatch(old, feed, options), _stopwatch(new, {**feed, **moved}, options)
    except RunError as error:
        raise CannotVerifyError(f"onnxruntime: {error}") from None
    runs: list[list[float]] = []
    deadline = time.monotonic() + _SECONDS
    while len(runs) < _LEAST_RUNS or time.monotonic() < deadline:
        runs.append([clock() for clock in clocks])
    before, after = map(statistics.median, zip(*runs, strict=True))
    return Timing(before, after, {name: list(x.shape) for name, x in feed.items() if isinstance(x, np.ndarray)})


def _stopwatch(model: StagedModel, feed: Feed, options: VerifyOptions) -> Callable[[], float]:
    """A function that times one run. The first run, which plans memory, is already done."""
    import onnxruntime as ort

    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4
    settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(model.data_folder))
    names = model.feed_names
    feed = {names.get(name, name): np.asarray(x, np.float32) if name in names else x for name, x in feed.items()}
    try:
        for library in options.custom_ops:
            settings.register_custom_ops_library(os.fspath(library))
        session = ort.InferenceSession(model.serialized, settings, ["CPUExecutionProvider"])
        session.run(None, feed)
    except Exception as error:  # its errors share no narrower base
        raise RunError(error) from None
    # Windows counts a thread's time in steps of 16 ms.
    now = time.perf_counter if os.name == "nt" else time.thread_time

    def clock() -> float:
        started = now()
        session.run(None, feed)
        return now() - started

    return clock
