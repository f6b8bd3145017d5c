"""Inference time as a user meets it: with all of onnxruntime's optimizations on, at sizes that they use."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from untranspose.errors import CannotVerifyError
from untranspose.ir import Model
from untranspose.runtime import Feed, RunError, Settings
from untranspose.runtime.timing import Effort, Timing, summarize, take_turns
from untranspose.verify.bench import Bench
from untranspose.verify.inputs.edges import Dim
from untranspose.verify.inputs.search import GLANCE, Search
from untranspose.verify.inputs.space import Guess
from untranspose.verify.inputs.workload import MOST_ELEMENTS, elements
from untranspose.verify.interface import Edge, Interface, Port, feed_after
from untranspose.verify.runner import Runner

BRIEF, LONG = Effort(seconds=1, rounds=11), Effort(seconds=2, rounds=1000)

_COLD_SECONDS = 0.02  # a shorter run is slowed by the caches that the other model left
_LONGEST_RUN = 5  # seconds, as estimated; the nominal size of an image is far too large for a decoder of latents
_TICK = 1e-7  # for a clock that stood still


def time_models(
    bench: Bench, result: Model, settings: Settings, sizes: Mapping[str, int], edges: Sequence[Edge], effort: Effort
) -> Timing:
    """Time the original and `result` in turns. `edges` are those whose layout changed. Raises CannotVerifyError."""
    try:
        with Runner(bench.untraced, bench.options, settings=settings) as first:
            feed = _usual_feed(bench, Interface.of_graph(result).before(edges), first, sizes)
            with Runner(bench.staged(result), bench.options, settings=settings) as second:
                first.time(feed)  # the first run plans memory
                second.time(new_feed := feed_after(edges, feed))
                runs = partial(seconds_of, first, feed), partial(seconds_of, second, new_feed)
                before, after = take_turns(runs, effort)
    except RunError as error:
        raise CannotVerifyError(f"onnxruntime: {error}") from None
    return summarize(before, after, shapes_of(feed), settings.threads, settings.provider)


def find_feed(
    bench: Bench, changed: Model, settings: Settings, sizes: Mapping[str, int], edges: Sequence[Edge]
) -> Feed:
    """The inputs at which `time_models` times, for a model whose sizes may be pinned and whose `edges` are changed."""

    def feed_with(settings: Settings) -> Feed:
        with Runner(bench.untraced, bench.options, settings=settings) as runner:
            return _usual_feed(bench, Interface.of_graph(changed).before(edges), runner, sizes)

    try:
        return feed_after(edges, bench.usual_feed or feed_with(settings))
    except (RunError, CannotVerifyError):  # onnxruntime's optimizer breaks some originals whose results it runs
        return feed_after(edges, feed_with(replace(settings, optimized=False)))


def _usual_feed(bench: Bench, new: Interface, runner: Runner, sizes: Mapping[str, int]) -> Feed:
    """Inputs of the user's shapes, and else of the nominal `sizes`, unless the model refuses those or takes long."""
    if bench.usual_feed is None:
        found, space = bench.first(new, runner), bench.spaces(new)[0]
        nominal = space.resized([_at_sizes(port, sizes) for port in space.ports])
        shapes = nominal.shapes(Guess((1,) * len(nominal.free), ()))
        is_quick = elements(shapes) <= MOST_ELEMENTS and space.workload.seconds(shapes) <= _LONGEST_RUN
        if shapes != found.shapes and is_quick:
            found = Search(nominal, runner, nominal.settings()[0], 0).find(GLANCE) or found
        bench.usual_feed = found.feed
    return bench.usual_feed


def seconds_of(runner: Runner, feed: Feed) -> float:
    """Of one run. On one CPU thread that is its CPU time, which other jobs on the machine hardly change."""
    seconds = runner.time(feed)
    if seconds.cpu < _COLD_SECONDS:
        seconds = runner.time(feed)
    is_one_thread = runner.settings.threads == 1 and runner.settings.provider == Settings.provider
    return max(seconds.cpu if is_one_thread and os.name != "nt" else seconds.wall, _TICK)  # Windows counts in 16 ms


def shapes_of(feed: Feed) -> dict[str, list[int]]:
    return {name: list(data.shape) for name, data in feed.items() if isinstance(data, np.ndarray)}


def _at_sizes(port: Port, sizes: Mapping[str, int]) -> Port:
    dims = [
        dim if isinstance(dim, int) else sizes.get(dim or str(Dim(port.name, axis)), dim)
        for axis, dim in enumerate(port.dims or ())
    ]
    return replace(port, dims=tuple(dims))
