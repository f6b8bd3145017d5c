"""Measurements from outside: onnxruntime and the operating system are asked, and nothing of untranspose is imported."""

import json
import math
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import tomli

Feed = Event = dict[str, Any]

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


def models_in(paths: Iterable[Path]) -> list[Path]:
    return [model for path in paths for model in (sorted(path.glob("*.onnx")) if path.is_dir() else [path])]


def make_feed(path: Path, batch: int | None = None) -> Feed:
    """Seeded inputs, after the hints of a manifest.toml beside the model. A free batch is 1, and other sizes 64.

    `batch` overrules the hints. It is an error if an input has another, fixed, first size.
    """
    manifest = path.with_name("manifest.toml")
    entries = tomli.loads(manifest.read_text()).get("models", {}).values() if manifest.exists() else ()
    hints = next((entry for entry in entries if entry.get("path") == path.name), {})
    graph, rng, feed = onnx.load(path, load_external_data=False).graph, np.random.default_rng(0), {}
    defaults = {tensor.name for tensor in graph.initializer}
    for info in (info for info in graph.input if info.name not in defaults):
        tensor = info.type.tensor_type
        sizes = [max(dim.dim_value, 0) or (UNHINTED_SIZE if axis else 1) for axis, dim in enumerate(tensor.shape.dim)]
        shape = hints.get("shapes", {}).get(info.name, sizes)
        if batch and shape:
            if tensor.shape.dim and tensor.shape.dim[0].dim_value > 0 and sizes[0] != batch:
                raise ValueError(f"the batch of {info.name} is fixed at {sizes[0]}")
            shape = [batch, *shape[1:]]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        data = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        feed[info.name] = np.full(shape, hints.get("values", {}).get(info.name, data), dtype)
    return feed


def session(path: Path, optimized: bool, threads: int = 1, profile: str = "") -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it takes a core from the next model
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, profile
    ort.set_seed(0)
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def traced(path: Path, feed: Feed, optimized: bool, runs: int = 1) -> tuple[list[Any], list[list[Event]]]:
    """The outputs, and for each run what the profiler recorded of each node."""
    traces: list[list[Event]] = [[]]
    with tempfile.TemporaryDirectory() as folder:
        running = session(path, optimized, profile=f"{folder}/trace")
        for _ in range(runs):
            outputs = running.run(None, feed)
        for event in json.loads(Path(running.end_profiling()).read_text()):
            if event["name"].endswith("_kernel_time"):
                traces[-1].append(event)
            elif event["name"] == "model_run":
                traces.append([])
    return outputs, traces[:runs]


def profile(path: Path, feed: Feed) -> tuple[list[Any], Counter[str]]:
    """The outputs of the graph as it stands, and the bytes that each kind of operator wrote on the way."""
    outputs, (trace,) = traced(path, feed, optimized=False)
    written: Counter[str] = Counter()
    for event in trace:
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
