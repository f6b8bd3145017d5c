"""Inference time as a user meets it: with all of onnxruntime's optimizations on, at sizes that they use."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from untranspose.errors import CannotVerifyError
from untranspose.ir import Model
from untranspose.runtime import Feed, RunError, Settings
from untranspose.runtime.profile import Profile, Profiles
from untranspose.runtime.timing import Effort, Timing, take_turns, time_until_settled
from untranspose.shapes.inputs import one_token_sizes
from untranspose.verify.bench import Bench
from untranspose.verify.inputs.edges import Dim
from untranspose.verify.inputs.search import GLANCE, Search
from untranspose.verify.inputs.space import Guess, InputSpace
from untranspose.verify.inputs.workload import MOST_ELEMENTS, elements
from untranspose.verify.interface import Edge, Interface, Port, feed_after
from untranspose.verify.runner import Runner
from untranspose.verify.staging import StagedModel

BRIEF, LONG = Effort(seconds=1, rounds=11), Effort(seconds=2, rounds=1000)
_PROFILED = Effort(seconds=0.5, rounds=10)

_COLD_SECONDS = 0.02  # a shorter run is repeated, as the other model has just filled the caches
_LONGEST_RUN = 5  # seconds, as estimated; the nominal size of an image is far too large for a decoder of latents
_LEAST_HALVED = 16  # a smaller size is likely a number of channels, and is not halved
_TICK = 1e-7  # the least time that is reported, so that ratios stay finite


def time_models(
    bench: Bench, result: Model, settings: Settings, sizes: Mapping[str, int], edges: Sequence[Edge], effort: Effort
) -> tuple[Timing, Timing | None]:
    """Time the original and `result` in turns, and a decoder with a cache also for one token.

    `edges` are those whose layout changed. Raises CannotVerifyError.
    """
    new, one_token = Interface.of_graph(result).before(edges), None
    try:
        with Runner(bench.untraced, bench.options, settings=settings) as first:
            feed = _usual_feed(bench, new, first, sizes)
            with Runner(bench.staged(result), bench.options, settings=settings) as second:
                timed = partial(_timed, first, second, edges, effort)
                timing = timed(feed)
                if timing.verdict == "slower" and (larger := _larger_feed(bench, new, first, sizes)):
                    timing = timed(feed := larger)  # at a few tokens, starting the nodes is most of the time
                if (step := one_token_sizes(sizes)) != sizes and (short := _feed_at(bench, new, first, step, feed)):
                    with suppress(RunError):
                        one_token = timed(short)
    except RunError as error:
        raise CannotVerifyError(f"onnxruntime: {error}") from None
    if settings.provider != Settings.provider:
        with suppress(RunError):
            profile = _profiled(bench, bench.staged(result), settings, feed_after(edges, feed))
            on_cpu = profile.nodes_on(Settings.provider)
            timing = replace(timing, nodes_on_provider=len(profile.nodes) - on_cpu, nodes_on_cpu=on_cpu)
    return timing, one_token


def profile_models(
    bench: Bench, result: Model, settings: Settings, sizes: Mapping[str, int], edges: Sequence[Edge]
) -> Profiles:
    """Profile the original and then `result`, with one in memory at a time. Raises CannotVerifyError."""
    try:
        feed, before = find_feed(bench, result, settings, sizes, edges), None
        assert bench.usual_feed is not None
        with suppress(RunError):
            before = _profiled(bench, bench.untraced, settings, bench.usual_feed)
        after = _profiled(bench, bench.staged(result), settings, feed)
    except RunError as error:
        raise CannotVerifyError(f"onnxruntime: {error}") from None
    return Profiles(before, after, shapes_of(feed), settings.threads, settings.provider)


def _timed(first: Runner, second: Runner, edges: Sequence[Edge], effort: Effort, feed: Feed) -> Timing:
    first.time(feed)  # the first run plans memory
    second.time(new_feed := feed_after(edges, feed))
    runs = partial(seconds_of, first, feed), partial(seconds_of, second, new_feed)
    return time_until_settled(runs, effort, shapes_of(feed), first.settings.threads, first.settings.provider)


def _profiled(bench: Bench, model: StagedModel, settings: Settings, feed: Feed) -> Profile:
    with (
        tempfile.TemporaryDirectory(prefix="untranspose-") as folder,
        Runner(model, bench.options, settings=replace(settings, profile_folder=Path(folder))) as runner,
    ):
        take_turns([lambda: runner.time(feed).wall], _PROFILED)
        return runner.profile()


def find_feed(
    bench: Bench, changed: Model, settings: Settings, sizes: Mapping[str, int], edges: Sequence[Edge]
) -> Feed:
    """The inputs at which `time_models` times, for a model whose sizes may be pinned and whose `edges` are changed."""

    def feed_with(settings: Settings) -> Feed:
        with Runner(bench.untraced, bench.options, settings=settings) as runner:
            return _usual_feed(bench, Interface.of_graph(changed).before(edges), runner, sizes)

    try:
        return feed_after(edges, bench.usual_feed or feed_with(settings))
    except (RunError, CannotVerifyError):  # onnxruntime's optimizer may break the original, and yet run our result
        return feed_after(edges, feed_with(replace(settings, optimized=False)))


def _usual_feed(bench: Bench, new: Interface, runner: Runner, sizes: Mapping[str, int]) -> Feed:
    """Inputs of the user's shapes, and else of the nominal `sizes`, unless the model refuses those or takes long."""
    if bench.usual_feed is None:
        least = bench.first(new, runner).feed
        bench.usual_feed = _feed_at(bench, new, runner, sizes, least) or least
    return bench.usual_feed


def _larger_feed(bench: Bench, new: Interface, runner: Runner, sizes: Mapping[str, int]) -> Feed | None:
    """Halve the nominal `sizes` until a run is quick, and use those inputs from now on if they are larger."""
    usual = _usual_feed(bench, new, runner, sizes)
    least = sum(map(math.prod, shapes_of(usual).values()))
    while (halved := {name: size // 2 if size >= _LEAST_HALVED else size for name, size in sizes.items()}) != sizes:
        if elements(_shapes(_space_at(bench, new, sizes := halved))) <= least:
            break
        if feed := _feed_at(bench, new, runner, sizes, usual):
            bench.usual_feed = feed
            return feed
    return None


def _feed_at(bench: Bench, new: Interface, runner: Runner, sizes: Mapping[str, int], known: Feed) -> Feed | None:
    """None if the model refuses these sizes or takes long, or if the `known` inputs have them."""
    shapes = _shapes(space := _space_at(bench, new, sizes))
    is_quick = elements(shapes) <= MOST_ELEMENTS and space.workload.seconds(shapes) <= _LONGEST_RUN
    is_new = any(list(shapes.get(name, shape)) != shape for name, shape in shapes_of(known).items())
    found = Search(space, runner, space.settings()[0], 0).find(GLANCE) if is_quick and is_new else None
    return found.feed if found else None


def _space_at(bench: Bench, new: Interface, sizes: Mapping[str, int]) -> InputSpace:
    space = bench.spaces(new)[0]
    return space.resized([_at_sizes(port, sizes) for port in space.ports])


def _shapes(space: InputSpace) -> Mapping[str, tuple[int, ...]]:
    return space.shapes(Guess((1,) * len(space.free), ()))


def seconds_of(runner: Runner, feed: Feed) -> float:
    """The time of one run. On one CPU thread that is its CPU time, which other jobs on the machine hardly change."""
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
