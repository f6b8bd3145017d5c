"""Measurements from outside: onnxruntime and the operating system are asked, and nothing of untranspose is imported."""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import tomli

Feed = dict[str, Any]

MOVERS = ("Transpose", "DepthToSpace", "SpaceToDepth")
# A move can hide in these, so what a family writes beyond what it wrote in the original counts as moved.
FAMILIES = (
    ("Einsum",),
    ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"),
    ("Concat", "Pad", "Slice", "Split"),
)
UNHINTED_SIZE = 64


class ToolFailedError(Exception):
    pass


def process_cost(command: Sequence[str | Path], timeout: float) -> tuple[float, int]:
    """The seconds and peak resident bytes of a whole process."""
    stopwatch = [sys.executable, "-S", Path(__file__).with_name("stopwatch.py"), str(timeout)]
    done = subprocess.run([*stopwatch, *command], capture_output=True, text=True)
    if done.returncode:
        raise ToolFailedError(" ".join(done.stderr.strip().splitlines()[-2:]))
    seconds, peak = done.stdout.split()
    return float(seconds), int(peak)


def node_count(path: Path) -> int:
    """Without Constants, and with the nodes of subgraphs and functions."""

    def count(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum((node.op_type != "Constant") + sum(count(each.g.node) for each in node.attribute) for node in nodes)

    model = onnx.load(path, load_external_data=False)
    return sum(count(body.node) for body in (model.graph, *model.functions))


def make_feed(path: Path) -> Feed:
    """Seeded inputs, after the hints of a manifest.toml beside the model. A free batch is 1, and other sizes 64."""
    manifest = path.with_name("manifest.toml")
    entries = tomli.loads(manifest.read_text()).get("models", {}).values() if manifest.exists() else ()
    hints = next((entry for entry in entries if entry.get("path") == path.name), {})
    graph, rng, feed = onnx.load(path, load_external_data=False).graph, np.random.default_rng(0), {}
    defaults = {tensor.name for tensor in graph.initializer}
    for info in (info for info in graph.input if info.name not in defaults):
        tensor = info.type.tensor_type
        sizes = [max(dim.dim_value, 0) or (UNHINTED_SIZE if axis else 1) for axis, dim in enumerate(tensor.shape.dim)]
        shape = hints.get("shapes", {}).get(info.name, sizes)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        data = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        feed[info.name] = np.full(shape, hints.get("values", {}).get(info.name, data), dtype)
    return feed


def _session(path: Path, optimized: bool, profile: str = "") -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, profile
    ort.set_seed(0)
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def profile(path: Path, feed: Feed) -> tuple[list[Any], Counter[str]]:
    """The outputs of the graph as it stands, and the bytes that each kind of operator wrote on the way."""
    written: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        session = _session(path, optimized=False, profile=f"{folder}/trace")
        outputs = session.run(None, feed)
        for event in json.loads(Path(session.end_profiling()).read_text()):
            if event["name"].endswith("_kernel_time"):
                written[event["args"]["op_name"]] += int(event["args"]["output_size"])
    return outputs, written


def bytes_moved(written: Counter[str], original: Counter[str]) -> int:
    growth = (sum(written[op] - original[op] for op in family) for family in FAMILIES)
    return sum(written[op] for op in MOVERS) + sum(max(0, grown) for grown in growth)


def worst_error(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    """The largest difference in any output, as a share of that output's peak."""
    if [np.shape(output) for output in expected] != [np.shape(output) for output in actual]:
        return math.inf
    worst = 0.0
    for pair in zip(expected, actual, strict=True):
        old, new = (np.asarray(output, np.float64) for output in pair)
        finite = np.isfinite(old)
        if not np.array_equal(old[~finite], new[~finite], equal_nan=True) or not np.isfinite(new[finite]).all():
            return math.inf
        peak = np.abs(old[finite]).max(initial=0) or 1
        worst = max(worst, float(np.abs(old[finite] - new[finite]).max(initial=0) / peak))
    return worst


def warm_session(path: Path, feed: Feed) -> ort.InferenceSession:
    """The model as users run it, with all of onnxruntime's optimizations, but on one thread."""
    session = _session(path, optimized=True)
    for _ in range(2):
        session.run(None, feed)
    return session


def inference_seconds(sessions: Mapping[str, ort.InferenceSession], feed: Feed, budget: float) -> dict[str, float]:
    """The CPU time of each: the first's median, times the median ratio to it within a round, in which drift cancels."""
    samples: dict[str, list[float]] = {name: [] for name in sessions}
    rng, end, rounds = np.random.default_rng(0), time.perf_counter() + budget * len(sessions), 0
    while rounds < 15 or time.perf_counter() < end:
        rounds += 1
        for name in rng.permutation(list(sessions)):
            start = time.process_time()
            sessions[name].run(None, feed)
            samples[name].append(max(time.process_time() - start, 1e-9))
    first = np.array(next(iter(samples.values())))
    return {name: float(np.median(first) * np.median(times / first)) for name, times in samples.items()}
