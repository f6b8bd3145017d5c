"""Variants of a rule's example, and special inputs for it, on which rules tend to go wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper, shape_inference, version_converter

from untranspose.ir.elements import numpy_dtype
from untranspose.ops.traits import MAXIMA, RESIZES, SEQUENCE_MAKERS
from untranspose.runtime import Feed

_OPSETS = (11, 13, 17, 23)
_LARGEST_TRIED = 1e4  # larger constants are masks, and as inputs they would only overflow


def variants_of(example: ModelProto) -> Iterator[tuple[str, ModelProto]]:
    """The variants, each with a phrase that says how it differs."""
    graph = example.graph
    for opset in _OPSETS:
        with suppress(RuntimeError):
            yield f"at opset {opset}", version_converter.convert_version(shape_inference.infer_shapes(example), opset)
    for node in graph.node[:-1]:
        if node.op_type not in SEQUENCE_MAKERS:
            (model := deepcopy(example)).graph.output.add(name=node.output[0])
            yield f"with {node.output[0]} as an output", model
    for tensor in graph.initializer:
        model = deepcopy(example)
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        yield f"with {tensor.name} overridden", model
    if graph.initializer:
        yield "with its constants shared", _sharing_constants(example)
    yield "in a branch", _in_branch(example)


def _sharing_constants(example: ModelProto) -> ModelProto:
    model = deepcopy(example)
    for tensor in model.graph.initializer:
        model.graph.node.append(helper.make_node("Identity", [tensor.name], [f"{tensor.name}_again"]))
        model.graph.output.add(name=f"{tensor.name}_again")
    return model


def _in_branch(example: ModelProto) -> ModelProto:
    model = deepcopy(example)
    branch = helper.make_graph(list(example.graph.node), "branch", [], list(example.graph.output))
    del model.graph.node[:]
    model.graph.node.append(helper.make_node("If", ["choice"], ["result"], then_branch=branch, else_branch=branch))
    model.graph.input.append(helper.make_tensor_value_info("choice", TensorProto.BOOL, []))
    model.graph.output[0].name = "result"
    return model


def in_float16(example: ModelProto) -> ModelProto:
    model = deepcopy(example)
    scales = {name for node in model.graph.node if node.op_type in RESIZES for name in node.input[1:]}
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for value in model.graph.input:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT and tensor.name not in scales:
            with np.errstate(over="ignore"):
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.FLOAT16
    return model


def random_feed(model: ModelProto, seed: int = 0, size: int | None = None, only: str = "") -> Feed:
    """Each symbol has a size of its own. With `size`, all have that one, or the symbol `only` alone does."""
    rng, sizes, feed = np.random.default_rng(seed), dict[str, int](), {}
    defaults = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for value in model.graph.input:
        dims, dtype = value.type.tensor_type.shape.dim, numpy_dtype(value.type.tensor_type.elem_type)
        for name in (dim.dim_param for dim in dims if dim.dim_param):
            sizes.setdefault(name, size if size is not None and only in ("", name) else 2 + len(sizes) + seed)
        shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in dims]
        if (default := defaults.get(value.name)) is not None:
            data = default / 2 + 0.125 if dtype.kind == "f" else default
        elif dtype.kind == "f":
            data = rng.standard_normal(shape)
        else:
            data = rng.integers(0, 2 if dtype.kind == "b" else 50, shape)
        feed[value.name] = np.array(data, dtype)
    return feed


def special_feeds(model: ModelProto, is_finite: bool) -> Iterator[tuple[str, Feed]]:
    """Sizes of 0 and 1, and the numbers at which algebra that holds for real numbers goes wrong."""
    yield "sizes of 1", random_feed(model, size=1)
    dims = (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim)
    for name in sorted({dim.dim_param for dim in dims} - {""}):
        yield f"{name} = 0", random_feed(model, size=0, only=name)
    tensors = [numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    own = [number for tensor in tensors for number in tensor.flat[:8] if abs(number) < _LARGEST_TRIED]
    # The numbers to draw from, and the share of the elements that they replace. A share of 0 means three elements.
    pools: dict[str, tuple[Sequence[float], float]] = {
        "zeros": ([0.0], 1.0),
        "zeros of both signs": ([0.0, -0.0], 0.7),
        "whole numbers": (range(-6, 7), 1.0),
        "its own constants": ([*own, *(-number for number in own), 1], 1.0),
    }
    if not is_finite:
        pools["infinities"] = [np.inf, -np.inf], 0
        if MAXIMA.isdisjoint(node.op_type for node in model.graph.node):  # quirk max-skips-nan
            pools["NaN"] = [np.nan], 0
    rng = np.random.default_rng(0)
    for name, (pool, share) in pools.items():
        feed = random_feed(model, seed=5)
        for data in (data for data in feed.values() if data.dtype.kind == "f" and data.size):
            count = math.ceil(share * data.size) if share else min(data.size, 3)
            data.flat[rng.choice(data.size, count, replace=False)] = rng.choice(np.array(pool, float), count)
        yield name, feed
