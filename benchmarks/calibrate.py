"""Measures the entries of `Costs` in onnxruntime on one CPU thread, beside the values that `ort-cpu` uses."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime as ort

from untranspose.targets import TARGETS

ELEMENTS = 3 << 17  # 1.5 MB of float32, a typical activation
RUN = 4  # a short inner loop


def per_element(body: str, *shapes: Sequence[int], constants: Sequence[onnx.TensorProto] = ()) -> float:
    """The least time that a graph with the inputs a, b takes, in nanoseconds for each of `ELEMENTS`."""
    rng = np.random.default_rng(0)
    feed = {name: rng.random(shape, np.float32) for name, shape in zip("ab", shapes, strict=False)}
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in feed.items())
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g ({inputs}) => (y) {{ {body} }}')
    model.graph.initializer.extend(constants)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(model.SerializeToString(), options)
    times = []
    for _ in range(60):
        start = time.thread_time_ns()
        session.run(None, feed)
        times.append(time.thread_time_ns() - start)
    return min(times) / ELEMENTS


def measure() -> dict[str, float]:
    rows, image = ELEMENTS // RUN, [1, 32, 96, 128]
    swap = np.mean(
        [
            per_element("y = Transpose <perm = [0, 2, 3, 1]> (a)", image),
            per_element("y = Transpose <perm = [0, 3, 1, 2]> (a)", [1, 96, 128, 32]),
        ]
    )
    weights = [
        onnx.numpy_helper.from_array(np.ones(shape, np.float32), name)
        for name, shape in (("w", (32, 32, 1, 1)), ("c", (32, 1, 1)), ("flat", (32, 1)))
    ]
    weights.append(onnx.numpy_helper.from_array(np.array([1, 32, -1]), "shape"))
    weights.append(onnx.numpy_helper.from_array(np.arange(RUN)[::-1], "picks"))
    fused = "t = Conv(a, w) u = Mul(t, c) v = Add(u, c) y = Relu(v)"
    parted = "s = Conv(a, w) t = Reshape(s, shape) u = Mul(t, flat) v = Add(u, flat) y = Relu(v)"
    mean = "y = ReduceMean <axes = [1]> (a)"
    halves = [[rows // 2, RUN]] * 2
    extra = {
        "broadcast_run": RUN * (per_element("y = Mul(a, b)", [rows, RUN], [RUN]) - per_element("y = Neg(a)", image)),
        "copy_run": RUN
        * (per_element("y = Concat <axis = 1> (a, b)", *halves) - per_element("y = Concat <axis = 0> (a, b)", *halves)),
        "gather_run": per_element("y = Gather <axis = 1> (a, picks)", [rows, RUN], constants=weights),
        "reduce_run": RUN * (per_element(mean, [rows, RUN]) - per_element(mean, [ELEMENTS // 1024, 1024])),
        "strided_reduce": per_element(mean, image) - per_element(mean, [ELEMENTS // 1024, 1024]),
        "unfused": per_element(parted, image, constants=weights) - per_element(fused, image, constants=weights),
        "general_run": RUN * (per_element("y = Transpose <perm = [2, 1, 0, 3]> (a)", [32, 48, 64, RUN]) - swap),
        "general_limit": per_element("y = Transpose <perm = [2, 1, 0]> (a)", [48, 64, 128]) - swap,
    }
    return {name: float(nanoseconds / swap) for name, nanoseconds in extra.items()}


if __name__ == "__main__":
    print("| cost | measured | in use |\n|---|---|---|")
    for name, value in measure().items():
        print(f"| `{name}` | {value:.1f} | {getattr(TARGETS['ort-cpu'].costs, name)} |")
