"""Computes the outputs of a node from constant inputs, as onnxruntime would.

Only operators that are known to agree with it are listed. Where the two could differ, or where the runtime would
refuse the inputs, a function here raises and the node stays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto as Type
from onnx import helper

from untranspose import quirks
from untranspose.errors import log_surprise
from untranspose.ir import Node, Tensor, Value
from untranspose.ir.elements import element_bits, numpy_dtype
from untranspose.ir.tensor import Array
from untranspose.ir.write import lone_node
from untranspose.ops.runtimes import EVALUATED_BY_ONNX
from untranspose.ops.traits import CASTS, VIEWS
from untranspose.ops.types import FLOATS
from untranspose.ops.values import EXTREMES
from untranspose.passes.canonicalize.interpolate import resized

_NUMPY_TYPES = FLOATS | {Type.BOOL} | {getattr(Type, f"{u}INT{bits}") for u in ("", "U") for bits in (8, 16, 32, 64)}


class _UncertainError(Exception):
    """onnxruntime may compute something else, or refuse."""


def can_evaluate(node: Node) -> bool:
    """Whether `evaluate` knows this operator at these types, and folding it would keep weights narrow."""
    opset = node.graph.model.opset
    if node.op in VIEWS:  # they keep their data, and so work on every type
        return True
    if opset < 7 or not (node.op in _BY_NUMPY or opset >= EVALUATED_BY_ONNX.get(node.op, opset + 1)):
        return False  # before opset 7, broadcasting followed other rules
    if any(value.dtype not in _NUMPY_TYPES for value in (*node.inputs, *node.outputs) if value and value.name):
        return False
    return not (node.op in CASTS and _widens_weights(node))


def evaluate(node: Node, inputs: Sequence[Array | None]) -> list[Array] | None:
    """The outputs of a node other than a view, or None if they are not certain.

    Quirk float16-chain: a float16 input may come in float32, and a float16 output is left in it, not yet rounded.
    """
    inputs = [array if array is None else array.astype(_computed_in(array.dtype), copy=False) for array in inputs]
    try:
        _require(node.op not in EXTREMES or not _has_both_zeros(inputs))
        with np.errstate(all="ignore"):
            result = _BY_NUMPY[node.op](node, *inputs) if node.op in _BY_NUMPY else _by_onnx(node, inputs)
            _require(result is not None)
            results = zip(node.outputs, result if isinstance(result, list) else [result], strict=True)
            return [np.array(array, _result_type(value)) for value, array in results]
    except _UncertainError:
        return None
    except Exception:  # a malformed node that no check foresaw, or a bug of ours
        log_surprise(f"the evaluation of {node.op}")
        return None


def _has_both_zeros(inputs: Sequence[Array | None]) -> bool:
    """0 and -0 compare equal, so which is the larger depends on the kernel. A later division would tell them apart."""
    zeros = (array[array == 0] for array in inputs if array is not None and array.dtype.kind == "f")
    return len({sign for each in zeros for sign in np.unique(np.signbit(each))}) == 2


def _computed_in(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def _result_type(value: Value) -> np.dtype[Any]:
    return _computed_in(numpy_dtype(value.dtype))


def _widens_weights(node: Node) -> bool:
    source, target = node.operand(), node.output.dtype
    is_narrow = source.dtype != Type.BOOL and element_bits(source.dtype) < min(element_bits(target), 32)
    return is_narrow and source.shape not in ((), (1,))


def _require(condition: object) -> None:
    if not condition:
        raise _UncertainError


def _by_onnx(node: Node, inputs: Sequence[Array | None]) -> list[Array]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    feed = {f"x{position}": array for position, array in enumerate(inputs) if array is not None}
    _require(all(np.isfinite(array).all() and array.size for array in feed.values()))
    _require(node.op != "Pad" or (node.attributes.get("mode", "constant") == "constant" and (feed["x1"] >= 0).all()))
    _require(node.op != "ScatterElements" or node.attributes.get("reduction", "none") == "none")
    names = [f"x{position}" if f"x{position}" in feed else "" for position in range(len(inputs))]
    proto = lone_node(node, names, ["y"])
    declared = [helper.make_empty_tensor_value_info(name) for name in (*feed, "y")]
    graph = helper.make_graph([proto], "node", declared[:-1], declared[-1:])
    try:
        return list(map(np.asarray, ReferenceEvaluator(graph, opsets={"": node.graph.model.opset}).run(None, feed)))
    except Exception as error:  # onnx's evaluator refuses with all kinds
        raise _UncertainError from error


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *inputs: function(*inputs)


def _variadic(function: Callable[[Array, Array], Array]) -> Callable[..., Any]:
    return lambda node, *inputs: reduce(function, inputs)


def _finite(array: Array) -> Array:
    _require(np.isfinite(array).all())
    return array


def _cast(node: Node, x: Array, like: Array | None = None) -> Array:
    dtype = _result_type(node.output)
    if x.dtype.kind == "f" and dtype.kind in "iu" and x.size:  # out of range, the result is up to the processor
        _require(np.iinfo(dtype).min <= int(x.min()) and int(x.max()) <= np.iinfo(dtype).max)
    return x.astype(dtype)


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    _require(b.all())
    return np.asarray((a - np.fmod(a, b)) // b)  # towards zero


def _mod(node: Node, a: Array, b: Array) -> Array:
    _require(b.all() and (a.dtype.kind == "f" or np.abs(a).max(initial=0) < 2**53))
    return np.asarray(np.fmod(a, b) if node.attributes.get("fmod") else np.mod(a, b))


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f" and b.size == 1 and b.item() == 3:  # onnxruntime multiplies, and so rounds twice
        return np.asarray(a * a * a * np.ones(b.shape, a.dtype))
    result = np.asarray(np.power(_finite(a).astype(np.float64), b.astype(np.float64)))
    _require(a.dtype.kind == "f" or (np.abs(result) < min(2**53, np.iinfo(a.dtype).max)).all())
    return np.where(b == 0.5, result + 0, result)  # numpy takes a square root, which keeps the sign of -0


def _where(condition: Array, a: Array, b: Array) -> Array:
    """With quirk where-clears-sign."""
    return np.where(condition, a + 0 if a.dtype.kind == "f" else a, b)


def _range(node: Node, start: Array, limit: Array, delta: Array) -> Array:
    """With the rounding errors of quirk range-accumulates."""
    _require(node.output.dtype != Type.FLOAT16)
    count = max(int(np.ceil((float(limit.item()) - float(start.item())) / float(delta.item()))), 0)
    _require(node.output.shape == (count,) or count < 2**16)
    steps = np.full(count, delta.item(), start.dtype)
    steps[:1] = start.item()
    return np.cumsum(steps, dtype=start.dtype)


def _constant_of_shape(node: Node, shape: Array) -> Array:
    fill: Tensor | None = node.attributes.get("value")
    return np.full(shape.tolist(), 0 if fill is None else fill.numpy().reshape(()))


def _slice(node: Node, x: Array, *given: Array | None) -> Array:
    listed = [None if array is None else array.tolist() for array in (*given, None, None)]
    starts, ends, axes, steps = listed[:4] if given else map(node.attributes.get, ("starts", "ends", "axes", "steps"))
    assert starts is not None and ends is not None
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes or range(len(starts)), steps or [1] * len(ends), strict=True):
        # Going backwards, onnxruntime and Python clamp these two cases differently.
        _require(step > 0 or (start >= -x.shape[axis] and end < 2**31 - 1))
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def _gather(node: Node, x: Array, indices: Array) -> Any:
    axis = node.attributes.get("axis", 0)
    _require(-x.ndim <= axis < x.ndim and ((-x.shape[axis] <= indices) & (indices < x.shape[axis])).all())
    return np.take(x, indices, axis)


def _split(node: Node, x: Array, given: Array | None = None) -> list[Array]:
    axis, count = node.attributes.get("axis", 0), len(node.outputs)
    sizes = node.attributes.get("split") if given is None else given.tolist()
    _require(not sizes or sum(sizes) == x.shape[axis])
    return np.split(x, np.cumsum(sizes or [-(-x.shape[axis] // count)] * count)[:-1], axis)


def _scatter_nd(node: Node, x: Array, indices: Array, updates: Array) -> Array:
    _require(node.attributes.get("reduction", "none") == "none")
    result, index = np.copy(x), tuple(np.moveaxis(indices, -1, 0))
    result[index] = updates
    _require((result[index] == updates).all())  # else two updates went to one place, in no set order
    return result


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def compute(node: Node, x: Array, given: Array | None = None) -> Any:
        axes = tuple(node.attributes.get("axes", ()) if given is None else given.reshape(-1).tolist())
        if not axes and node.attributes.get("noop_with_empty_axes"):
            return x
        _require(x.size)
        wide = _finite(x).astype(np.float64)
        result = function(wide, axis=axes or None, keepdims=quirks.keeps_dims(node))
        if x.dtype.kind in "iu":  # runtimes differ on overflow, and go through floats for integers
            _require(max(np.abs(wide).max(), np.abs(result).max()) < min(2**53, np.iinfo(x.dtype).max))
        return result

    return compute


def _norm(node: Node, x: Array, given: Array | None = None) -> Any:
    _require(x.dtype.kind == "f" and np.isfinite(x * x).all())
    return np.sqrt(_reduction(np.sum)(node, x * x, given))


# Each is called with the node and its inputs.
_BY_NUMPY: dict[str, Any] = {
    "Abs": _plain(np.abs),
    "Add": _plain(np.add),
    "And": _plain(np.logical_and),
    "Cast": _cast,
    "CastLike": _cast,
    "Ceil": _plain(np.ceil),
    "Concat": lambda node, *inputs: np.concatenate(inputs, node.attributes["axis"]),
    "ConstantOfShape": _constant_of_shape,
    "Cos": _plain(np.cos),
    "Div": _plain(_divide),
    "Equal": _plain(np.equal),
    "Exp": _plain(np.exp),
    "Expand": lambda node, x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.reshape(-1)))),
    "Floor": _plain(np.floor),
    "Gather": _gather,
    "Greater": _plain(np.greater),
    "GreaterOrEqual": _plain(np.greater_equal),
    "IsNaN": _plain(np.isnan),
    "Less": _plain(np.less),
    "LessOrEqual": _plain(np.less_equal),
    "Log": _plain(np.log),
    "MatMul": _plain(np.matmul),
    "Max": _variadic(np.maximum),
    "Mean": lambda node, *inputs: reduce(np.add, inputs) / len(inputs),
    "Min": _variadic(np.minimum),
    "Mod": _mod,
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "NonZero": lambda node, x: np.array(np.nonzero(x)),
    "Not": _plain(np.logical_not),
    "Or": _plain(np.logical_or),
    "Pow": _plain(_power),
    "Range": _range,
    "Reciprocal": _plain(np.reciprocal),
    "ReduceL2": _norm,
    "ReduceMax": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Relu": lambda node, x: np.where(_finite(x) < 0, 0, x),
    "Resize": resized,
    "Round": _plain(np.rint),
    "ScatterND": _scatter_nd,
    "Sigmoid": lambda node, x: 1 / (1 + np.exp(-x)),
    "Sign": lambda node, x: np.sign(_finite(x)),
    "Sin": _plain(np.sin),
    "Slice": _slice,
    "Split": _split,
    "Sqrt": _plain(np.sqrt),
    "Sub": _plain(np.subtract),
    "Sum": _variadic(np.add),
    "Tanh": _plain(np.tanh),
    "Tile": lambda node, x, repeats: np.tile(x, repeats.tolist()),
    "Where": _plain(_where),
    "Xor": _plain(np.logical_xor),
}
