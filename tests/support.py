"""Small tools that all tests share. They judge with onnx and onnxruntime alone."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from versions import IS_NEWEST, skip_if_too_new

FEWEST_BYTES = str(Path(__file__).with_name("fewest_bytes.toml"))

_EMPTY_INPUT = re.compile(r'(?<=, )""(?=[^][{}()]*\))')
_NAMED_NODE = re.compile(r'(?<=[\s{])\["?([^]"\n]+)"?\] +(?=(\w+)[\w, ]* = )')


def parse(text, opset=18, ir_version=9):
    """A model from ONNX text; the header may be left out."""
    if not text.lstrip().startswith("<"):
        text = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]>\n{text}'
    return onnx.parser.parse_model(text) if IS_NEWEST else _parse_with_older_onnx(text)


def _parse_with_older_onnx(text):
    """Its parser takes no names of nodes, and no name in quotes."""
    names = {output: name for name, output in _NAMED_NODE.findall(text)}
    plain = _EMPTY_INPUT.sub("", _NAMED_NODE.sub("", text))
    try:
        model = onnx.parser.parse_model(plain)
    except onnx.parser.ParseError:
        pytest.skip("needs the text syntax of a newer onnx")
    for node in (node for body in (model.graph, *model.functions) for node in nodes(body)):
        if node.output and node.output[0] in names:
            node.name = names[node.output[0]]
    return model


def run(model, feed, optimized=False):
    skip_if_too_new(model)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feed)


def operators_in_onnxruntime(model, folder):
    """What is left to run after onnxruntime's own optimizations."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(folder / "fused.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    return ops(onnx.load(options.optimized_model_filepath))


def runs(model, feed):
    try:
        run(model, feed)
    except Exception:  # onnxruntime's errors share no narrower base
        return False
    return True


def random_feed(model, seed=0, **symbols):
    """Inputs for `model`. A symbol that is not given gets a size of its own."""
    rng, feed = np.random.default_rng(seed), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [
            dim.dim_value
            if dim.HasField("dim_value")
            else symbols.setdefault(dim.dim_param or f"{value.name}{axis}", 2 + len(symbols) + seed)
            for axis, dim in enumerate(tensor.shape.dim)
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind == "b":
            data = rng.random(shape) > 0.5 if shape else seed % 2
        else:
            data = rng.integers(0, 50, shape) if dtype.kind in "iu" else rng.standard_normal(shape)
        feed[value.name] = np.array(data, dtype)
    return feed


def assert_same(before, after, feed=None, **symbols):
    """Both models give the same results, on `feed` or on two random sets of inputs."""
    for inputs in [feed] if feed is not None else [random_feed(before, seed, **symbols) for seed in (0, 1)]:
        for expected, actual in zip(run(before, inputs), run(after, inputs), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind == "f":
                peak = np.abs(expected[np.isfinite(expected)]).max(initial=0)
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * peak + 1e-7)
            else:
                np.testing.assert_array_equal(actual, expected)


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def ops(model):
    """The operators of a model in order, those of subgraphs too."""
    return [node.op_type for node in nodes(model.graph)]
