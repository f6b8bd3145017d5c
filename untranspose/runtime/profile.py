"""Where the time of a run goes, from the events that onnxruntime's profiler records."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from untranspose.runtime.errors import RunError

Event = Mapping[str, Any]  # in Chrome's trace format, whose times are microseconds

_KERNEL = "_kernel_time"


class NodeTime(NamedTuple):
    """A node of the graph that onnxruntime runs, which it has fused and laid out in its own way."""

    name: str
    op: str
    provider: str
    seconds: float


class OperatorSeconds(NamedTuple):
    op: str
    nodes: int
    seconds: float


@dataclass(frozen=True)
class Profile:
    """One run of one model."""

    nodes: tuple[NodeTime, ...]  # the slowest first

    @property
    def seconds(self) -> float:
        return sum(node.seconds for node in self.nodes)

    @property
    def operators(self) -> list[OperatorSeconds]:
        """The slowest first."""
        times: dict[str, list[float]] = defaultdict(list)
        for node in self.nodes:
            times[node.op].append(node.seconds)
        sums = (OperatorSeconds(op, len(each), sum(each)) for op, each in times.items())
        return sorted(sums, key=lambda each: -each.seconds)

    def nodes_on(self, provider: str) -> int:
        return sum(node.provider == provider for node in self.nodes)


@dataclass(frozen=True)
class Profiles:
    """Of the original and of the result. onnxruntime's optimizer breaks some originals whose results it runs."""

    before: Profile | None
    after: Profile
    input_shapes: dict[str, list[int]]  # of the result
    threads: int
    provider: str


def read_profile(events: Iterable[Event]) -> Profile:
    """Each node's least time in any run, since other jobs and cold caches only add to it. Raises RunError."""
    runs = list(_runs(events))
    if not runs:
        raise RunError("its profiler has no room for all the nodes of one run")
    nodes = (NodeTime(*node, min(run[node] for run in runs) / 1e6) for node in runs[-1])
    return Profile(tuple(sorted(nodes, key=lambda node: -node.seconds)))


def _runs(events: Iterable[Event]) -> Iterator[Counter[tuple[str, str, str]]]:
    """The microseconds of each node. An If or a Loop is listed after the nodes inside it, whose time is subtracted."""
    run: Counter[tuple[str, str, str]] = Counter()
    outermost: list[Event] = []
    for event in events:
        if event["name"] == "model_run":
            yield run
            run, outermost = Counter(), []
        elif event["name"].endswith(_KERNEL):
            own = event["dur"]
            while outermost and outermost[-1]["ts"] >= event["ts"]:
                own -= outermost.pop()["dur"]
            outermost.append(event)
            run[event["name"].removesuffix(_KERNEL), event["args"]["op_name"], event["args"]["provider"]] += max(own, 0)
