"""Inference time before and after, as a user runs a model: with all of onnxruntime's optimizations on."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from untranspose import ir
from untranspose.errors import CannotVerifyError
from untranspose.runtime import Feed, RunError, Session, Settings
from untranspose.verify import VerifyOptions
from untranspose.verify.inputs.search import find_first
from untranspose.verify.inputs.space import InputSpace
from untranspose.verify.interface import Edge, feed_after
from untranspose.verify.runner import Runner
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
        with Runner(old, options) as runner:
            feed = find_first(InputSpace(ir.load(original), inputs, options), runner).feed
        with _load(old, options) as first, _load(new, options) as second:
            turns = (first, old.adapt(feed)), (second, new.adapt(feed_after(edges, feed)))
            runs: list[list[float]] = []
            deadline = time.monotonic() + _SECONDS
            while len(runs) < _LEAST_RUNS or time.monotonic() < deadline:
                runs.append([_seconds(*turn) for turn in turns])
    except RunError as error:
        raise CannotVerifyError(f"onnxruntime: {error}") from None
    before, after = map(statistics.median, zip(*runs, strict=True))
    return Timing(before, after, {name: list(x.shape) for name, x in feed.items() if isinstance(x, np.ndarray)})


def _load(model: StagedModel, options: VerifyOptions) -> Session:
    return Session(model.path, Settings(threads=1, custom_ops=options.custom_ops, data_folder=model.data_folder))


def _seconds(session: Session, feed: Feed) -> float:
    """Of the second of two runs: the first plans memory, and fills the caches after the other model's turn."""
    seconds = session.time(feed, runs=2)[-1]
    return seconds.wall if os.name == "nt" else seconds.cpu  # Windows counts CPU time in steps of 16 ms
