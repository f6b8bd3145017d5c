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
    session = Session(model, options.custom_ops, optimized=True, timed=True)
    session.run(feed)
    now = time.perf_counter if os.name == "nt" else time.thread_time  # Windows counts the latter in steps of 16 ms

    def clock() -> float:
        started = now()
        session.run(feed, repeatable=False)
        return now() - started

    return clock
