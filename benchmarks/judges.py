"""The runtimes that time a model, each with all of its own optimizations on. Each is imported only if it is used."""

import base64
import json
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import measure
import numpy as np
import onnx
from measure import Feed


class Loaded(NamedTuple):
    """A model that has run once in some runtime."""

    outputs: Sequence[Any]
    time: Callable[[], float]  # runs it again, and returns the seconds


def _timed(run: Callable[[], Sequence[Any]], threads: int) -> Loaded:
    """On one thread the clock is CPU time, which other jobs hardly change."""
    clock = time.process_time if threads == 1 else time.perf_counter

    def seconds() -> float:
        start = clock()
        run()
        return clock() - start

    return Loaded(run(), seconds)


def onnxruntime(path: Path, feed: Feed, threads: int) -> Loaded:
    session = measure.session(path, optimized=True, threads=threads)
    return _timed(lambda: session.run(None, feed), threads)


def tract(path: Path, feed: Feed, threads: int) -> Loaded:
    """It plans for the shapes of `feed`, and its Python package has only one thread."""
    import tract

    # tract refuses a fixed input shape if the file names that size in other places too, so those names go.
    pinned = onnx.load(path)
    pinned.graph.ClearField("value_info")
    for value in pinned.graph.output:
        value.type.tensor_type.ClearField("shape")
    inputs = [value for value in pinned.graph.input if value.name in feed]
    for value in inputs:
        value.type.CopyFrom(
            onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, feed[value.name].shape)
        )
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(pinned, copy := Path(folder, path.name))
        runnable = tract.onnx().load(copy).into_model().into_runnable()
    arrays = [feed[value.name] for value in inputs]
    return _timed(lambda: [output.to_numpy() for output in runnable.run(arrays)], threads)


def opencv(path: Path, feed: Feed, threads: int) -> Loaded:
    import cv2

    cv2.setNumThreads(threads)
    net = cv2.dnn.readNetFromONNX(str(path))
    names = [value.name for value in onnx.load(path, load_external_data=False).graph.output]

    def run() -> Sequence[Any]:
        for name, data in feed.items():
            net.setInput(data, name)
        return net.forward(names)

    return _timed(run, threads)


def web(path: Path, feed: Feed, threads: int) -> Loaded:
    """The WebAssembly build of onnxruntime, in a Node.js process that runs web.js."""
    # With Liftoff, V8 starts on unoptimized code and replaces it while the model is being timed.
    command = ["node", "--no-liftoff", Path(__file__).with_name("web.js"), path, str(threads)]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(request: object) -> Any:
        print(json.dumps(request), file=child.stdin, flush=True)
        if "error" in (reply := json.loads(child.stdout.readline() or '{"error": "node ended"}')):
            raise RuntimeError(reply["error"])
        return reply

    def packed(data: np.ndarray) -> dict[str, object]:
        return {"type": data.dtype.name, "dims": data.shape, "data": base64.b64encode(data.tobytes()).decode()}

    weakref.finalize(ask, child.communicate)  # closes its input, which ends it
    outputs = ask({name: packed(data) for name, data in feed.items()})["outputs"]
    arrays = [np.frombuffer(base64.b64decode(each["data"]), each["type"]).reshape(each["dims"]) for each in outputs]
    return Loaded(arrays, lambda: ask(None)["seconds"])


JUDGES = {judge.__name__: judge for judge in (onnxruntime, tract, opencv, web)}


def inference_seconds(models: Mapping[str, Loaded], budget: float) -> dict[str, float]:
    """The time of each: the first's median, times the median ratio to it within a round, in which drift cancels."""
    samples: dict[str, list[float]] = {name: [] for name in models}
    rng, end, rounds = np.random.default_rng(0), time.perf_counter() + budget * len(models), 0
    while rounds < 15 or time.perf_counter() < end:
        rounds += 1
        for name in rng.permutation(list(models)):
            samples[name].append(max(models[name].time(), 1e-9))
    first = np.array(next(iter(samples.values())))
    return {name: float(np.median(first) * np.median(times / first)) for name, times in samples.items()}
