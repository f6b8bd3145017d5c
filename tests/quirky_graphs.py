"""Random models around onnxruntime's quirks: float16, empty tensors, and the operators that `untranspose.quirks` names.

Some of them crash onnxruntime as they are, so run them in a child process.
"""

import random

import numpy as np
import onnx
from onnx import TensorProto as Type
from onnx import helper, numpy_helper

import random_graphs as graphs
from random_graphs import RUNS, Builder, UnfitError, is_static, need
from support import nodes, run


def _as_run(b, op, x, *parameters, **attributes):
    """A node with constant `parameters`, whose sizes are what onnxruntime makes them."""
    need(min(graphs.times(x.dims)))
    stored = {f"p{place}": array for place, array in enumerate(parameters) if array is not None}
    names = [f"p{place}" * (array is not None) for place, array in enumerate(parameters)]
    inputs, outputs = [helper.make_tensor_value_info("x", Type.FLOAT, None)], [onnx.ValueInfoProto(name="y")]
    weights = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    graph = helper.make_graph([helper.make_node(op, ["x", *names], ["y"], **attributes)], "g", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", b.opset)], ir_version=10)
    try:
        feeds = [{"x": np.zeros([dim[index] for dim in x.dims], np.float32)} for index in range(RUNS)]
        shapes = [run(model, feed)[0].shape for feed in feeds]
    except Exception as error:  # onnxruntime's errors have no common base
        raise UnfitError from error
    need(all(map(all, shapes)))
    given = ["" if array is None else _parameter(b, array) for array in parameters]
    return b.op(op, x, *given, dims=list(zip(*shapes, strict=True)), **attributes)


def _parameter(b, array):
    """A constant, a computed constant, or an input."""
    if array.dtype.kind == "f" or b.maybe(0.7):
        return b.constant(array, array.dtype)
    if b.maybe():
        return b.given([array] * RUNS, array.shape)
    return b.raw("Neg", b.constant(-array, array.dtype))


def hidden(b, x):
    """A Reshape that keeps the shape, and even the rank, from onnx's inference until it is folded."""
    target = b.raw("Reshape", b.raw("Shape", x), b.raw("Neg", b.constant([1])))
    return b.op("Reshape", x, target, allowzero=1 if b.opset >= 14 else None)


def odd_pool(b, x):
    need(3 <= x.rank <= 4)
    op = b.pick(["MaxPool", "MaxPool", "AveragePool", "LpPool"])
    kernel, strides, dilations = ([b.pick(sizes) for _ in x.dims[2:]] for sizes in ([1, 2, 3], [1, 2, 2, 3], [1, 2]))
    attributes = {"kernel_shape": kernel, "strides": strides, "ceil_mode": int(b.maybe(0.7))}
    if b.maybe(0.4):
        attributes["auto_pad"] = b.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        attributes["pads"] = [b.random.randrange(min(size, 2)) for size in kernel * 2]
    if op == "AveragePool":
        attributes["count_include_pad"] = int(b.maybe())
    return _as_run(b, op, b.floats(x), dilations=dilations if b.maybe(0.4) else None, **attributes)


def resize_axes(b, x):
    need(x.rank >= 2)
    axes = b.shuffled(b.pick([(2, 3), (1, 2)])) if x.rank == 4 and b.maybe(0.7) else b.axes(x)
    attributes = {"axes": [b.signed(axis, x.rank) for axis in axes], "mode": b.pick(["nearest", "nearest", "linear"])}
    if b.maybe():
        scales = np.array([b.pick([1, 2, 2, 1.5]) for _ in axes], np.float32)
        return _as_run(b, "Resize", b.floats(x), None, scales, **attributes)
    policy = b.pick(["stretch", "stretch", "not_larger", "not_smaller"])
    sizes = np.array([b.pick([2, 3, 4, 8]) for _ in axes])
    return _as_run(b, "Resize", b.floats(x), None, None, sizes, keep_aspect_ratio_policy=policy, **attributes)


def backward_slice(b, x):
    axes, dtype = b.axes(x), b.pick([np.int64, np.int32])
    top = np.iinfo(dtype).max
    cuts = [b.pick([(-1, top, -1), (-1, 2**31 - 1, -2), (top, -top, -1), (1, top, -1), (0, top, 1)]) for _ in axes]
    starts, ends, steps = zip(*cuts, strict=True)
    lists = starts, ends, [b.signed(axis, x.rank) for axis in axes], steps
    return _as_run(b, "Slice", b.floats(x), *(np.array(each, dtype) for each in lists))


def pad_axes(b, x):
    axes = [b.signed(axis, x.rank) for axis in b.axes(x)]
    pads, named = np.array([b.pick([0, 1, 2]) for _ in axes * 2]), np.array(axes, b.pick([np.int64, np.int32]))
    x = hidden(b, b.floats(x)) if named.dtype == np.int32 else b.floats(x)
    return _as_run(b, "Pad", x, pads, None, named, mode=b.pick(["constant", "edge"]))


def odd_keepdims(b, x):
    return _as_run(b, "ReduceSum", b.floats(x), np.array(b.axes(x)), keepdims=b.pick([2, -1]))


def einsum(b, x):
    need(2 <= x.rank <= 4 and b.opset >= 12)
    x, left = b.floats(x), "abcd"[: x.rank]
    summed, row = b.shuffled(left)[:2]
    sizes = dict(zip(left, x.dims, strict=True))
    sizes["z"] = sizes[row]
    result = b.shuffled(left.replace(summed, "z"))
    equation = f"{left},{left.replace(row, 'z')}->{''.join(result)}"
    return b.op("Einsum", x, b.partner(x), dims=[sizes[letter] for letter in result], equation=equation)


def rotated_product(b, x):
    """A dense layer, and then the Transpose that crashes onnxruntime if it comes ahead of it."""
    need(x.rank >= 3 and is_static(x.dims[-1]))
    y = b.op("MatMul", b.floats(x), b.weights(x.dims[-1][0], 16), dims=[*x.dims[:-1], graphs.static(16)])
    return b.turned(y, [*range(1, x.rank - 1), 0, x.rank - 1])


def table(b, x):
    """Constants whose rounding a Cos magnifies, as in a table of positions."""
    need(x.rank and is_static(x.dims[-1]))
    positions = b.raw("Cast", b.constant(700 * np.arange(x.dims[-1][0]) % 4000), to=Type.FLOAT)
    angles = b.raw("Mul", positions, b.raw("Sqrt", b.constant(b.pick([0.3, 0.7]), np.float32)))
    return b.op("Mul", b.floats(x), b.raw("Cos", angles))


_ODD = [odd_pool, odd_pool, resize_axes, resize_axes, backward_slice, pad_axes, odd_keepdims, hidden]
_AROUND = [graphs.unary, graphs.join, graphs.broadcast, graphs.stored, graphs.matmul, graphs.window]
_PRODUCTS = [graphs.matmul, rotated_product] * 3
SIZES = [*graphs.VIEWS[2:], *_AROUND, *_ODD, *_ODD, graphs.depth_and_space, graphs.shape_as_data, graphs.concat]
EMPTY = [*graphs.PLAIN, einsum, einsum, einsum, graphs.select, graphs.select, graphs.select, graphs.matmul]
CASTS = [graphs.transpose, graphs.transpose, graphs.unit_axes, graphs.cast, graphs.cast, *_AROUND, *_PRODUCTS]
HALVES = [*graphs.VIEWS, *_AROUND, *_PRODUCTS, graphs.reduce, graphs.concat, graphs.normalize, table, einsum]


def _in_float16(case):
    def narrow(tensor):
        if tensor.data_type == Type.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))

    graph = case.model.graph
    for tensor in graph.initializer:
        narrow(tensor)
    for attribute in (attribute for node in nodes(graph) for attribute in node.attribute):
        narrow(attribute.t)
        if attribute.name == "to" and attribute.i == Type.FLOAT:
            attribute.i = Type.FLOAT16
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == Type.FLOAT:
            value.type.tensor_type.elem_type = Type.FLOAT16
    for feed in case.feeds:
        feed.update({name: array.astype(np.float16) for name, array in feed.items() if array.dtype == np.float32})
    return case


def quirky_case(seed):
    chooser = random.Random(-seed)
    kinds = chooser.choice([SIZES, SIZES, SIZES, EMPTY, CASTS, HALVES, HALVES])
    builder = Builder(seed, kinds)
    builder.opset, builder.ir_version = chooser.choice([13, 17, 18, 18, 19, 21, 22, 23]), 10
    case = builder.build(chooser.choice([2, 3, 4, 6]))
    return _in_float16(case) if kinds is HALVES else case
