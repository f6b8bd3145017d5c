"""Compares all that inference claims of a model's main graph with what onnxruntime computes."""

import math

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as state

from untranspose.ir import load
from untranspose.ir.polynomial import as_atom, terms_of
from untranspose.shapes import infer_shapes

from support import parse, random_feed

REFUSALS = (state.Fail, state.InvalidArgument, state.RuntimeException)
FUNCTIONS = {
    "floor": lambda a, b: a // b if b else 0,
    "trunc": lambda a, b: int(a / b),
    "ratio": lambda a, b: a / b,
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


def inferred(proto):
    model = load(proto)
    infer_shapes(model)
    return model


def exposed(proto, model):
    """A copy of `proto` that returns every tensor of its main graph, and those values of `model`."""
    values = [value for node in model.graph for value in node.outputs if value.name and value.dtype]
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    del copy.graph.output[:], copy.graph.value_info[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in values)
    return copy, values


def assert_claims_hold(model, feed, values, arrays):
    """A symbol or an unknown takes the value with which it is first seen alone, and must keep it."""
    bound = {}

    def value_of(size):
        return sum(
            factor * math.prod(FUNCTIONS[a.kind](*map(value_of, a.args)) if a.args else bound[a] for a in monomial)
            for monomial, factor in terms_of(size)
        )

    def compare(sizes, numbers, what):
        assert len(sizes) == len(numbers), what
        for size, number in zip(sizes, numbers, strict=True):
            if (atom := as_atom(size)) is not None and not atom.args:
                bound.setdefault(atom, number)
            assert number >= getattr(size, "least", number), what
            try:
                claimed = value_of(size)
            except KeyError:
                continue
            assert claimed == number or (isinstance(claimed, float) and np.float32(claimed) == np.float32(number)), what

    fed = [(value, feed[value.name]) for value in model.graph.inputs if value.name in feed]
    for value, array in [*fed, *zip(values, arrays, strict=True)]:
        if not isinstance(array, np.ndarray) or not value.dtype:
            continue
        what = f"{value.producer} {value.name}: {value.shape} {value.contents}, but {array.shape} {array.flat[:8]}"
        assert onnx.helper.tensor_dtype_to_np_dtype(value.dtype) == array.dtype, what
        if value.shape is not None:
            compare(value.shape, array.shape, what)
        if value.contents is not None:
            compare(value.contents, array.ravel().tolist(), what)


def graph(inputs, body, opset=18, **constants):
    """A model whose output `y` has no declared type. A constant is an array, or integers for an int64 tensor."""
    proto = parse(f"g ({inputs}) => (y) {{ {body} }}", opset)
    proto.opset_import.add(domain="com.microsoft", version=1)
    for name, data in constants.items():
        array = data if isinstance(data, np.ndarray | np.generic) else np.array(data, np.int64)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return proto


def check_at(proto, sizes):
    """Check the claims for each set of symbol sizes that onnxruntime accepts, and return how many those were."""
    model = inferred(proto)
    copy, values = exposed(proto, model)
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(copy.SerializeToString(), options)
    accepted = 0
    for seed, symbols in enumerate(sizes):
        feed = random_feed(proto, seed, **symbols)
        try:
            arrays = session.run(None, feed)
        except REFUSALS:
            continue
        assert_claims_hold(model, feed, values, arrays)
        accepted += 1
    return accepted


def random_chain(rng):
    """Operators that change sizes, one after another, some of them with arguments computed from a Shape."""
    lines, constants = ["v0 = Identity(x)"], {"w": np.ones((1, 1, 3), np.float32), "axis": [2], "first": [0, 1]}

    def vector(*numbers):
        constants[f"k{len(constants)}"] = numbers
        return f"k{len(constants) - 1}"

    def size(index):
        if rng.random() < 0.5:
            return vector(rng.choice([1 - 2**63, -5, -2, -1, 0, 1, 2, 3, 6, 2**63 - 1]))
        name, op = f"s{len(lines)}", rng.choice(["Add", "Sub", "Div", "Mod", "Mul", "Min", "Max"])
        lines.append(f"{name}_ = Shape<start=2>(v{rng.randint(0, index)})")
        lines.append(f"{name} = {op}({name}_, {vector(rng.choice([-3, -1, 1, 2, 4]))})")
        return name

    for index in range(4):
        last, stride, kernel, pad = f"v{index}", rng.randint(1, 3), rng.randint(2, 4), rng.randint(0, 1)
        window = f"strides=[{stride}], pads=[{pad},{rng.randint(0, 1)}]"
        match rng.randrange(8):
            case 0 | 1:
                step = f"Slice({last}, {size(index)}, {size(index)}, axis, {vector(rng.choice([-2, -1, 1, 1, 3]))})"
            case 2:
                step = f"MaxPool<kernel_shape=[{kernel}], {window}, ceil_mode={rng.randint(0, 1)}>({last})"
            case 3:
                step = f"{rng.choice(['Conv', 'ConvTranspose'])}<{window}>({last}, w)"
            case 4 if "Reshape" not in "".join(lines):  # onnxruntime joins misshapen empty inputs into garbage
                step = f"Concat<axis=2>({last}, v{rng.randint(0, index)})"
            case 5:
                step = f"Add({last}, v{rng.randint(0, index)})"
            case 6:
                step = f"Pad({last}, {vector(rng.randint(-1, 2), rng.randint(0, 2))}, , axis)"
            case _:
                lines.append(f"e{index} = Shape<start=2>(v{rng.randint(0, index)})")
                lines.append(f"t{index} = Concat<axis=0>({vector(rng.choice([0, -1]), 1)}, e{index})")
                step = f"Reshape({last}, t{index})"
        lines.append(f"v{index + 1} = {step}")
    return graph("float[N,1,H] x", f"{' '.join(lines)} y = Identity(v4)", 19, **constants)
