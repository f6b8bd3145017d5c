"""The sweep that keeps types, shapes and contents up to date, through If, Loop and Scan too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from onnx import TensorProto

from untranspose.errors import BadInputError, log_surprise
from untranspose.ir.graph import Graph, InputDim, Model, Node, Value
from untranspose.ir.polynomial import leaf
from untranspose.ir.sizes import Expr, Size, at_least, bounded, lowest
from untranspose.ir.walks import origin
from untranspose.ops.types import INDEX_TYPES, WIDE_FLOATS
from untranspose.shapes import elementwise, indexing, neural, reshaping  # noqa: F401 (they fill RULES)
from untranspose.shapes.contents import FOLLOWED_TYPES, contents_of, integers_of, small_shape
from untranspose.shapes.fallback import infer_with_onnx
from untranspose.shapes.inputs import declared_shape, input_shapes
from untranspose.shapes.narrow import NARROW_TYPES, fits
from untranspose.shapes.rules import RULES, Dims, Inferred, MalformedError, MisfitError, axis_of, rule, unknown_of

_UNKNOWN = Inferred()
_MAX_DIM = 2**63 - 1
# Each loop tries its body several times, so the work multiplies with nesting. Deeper loops carry unknown shapes.
_MAX_NESTED_LOOPS = 3
_MAX_ATTEMPTS = 16


def infer_shapes(model: Model) -> None:
    """Bring every value up to date. Only edited nodes, and those that a change reaches, are looked at again."""
    infer_inputs(model)
    _sweep(model.graph)


def infer_inputs(model: Model, empty: InputDim | None = None) -> None:
    for value in model.graph.inputs:
        if value.tensor is not None:
            _record(value, Inferred(value.tensor.dtype, value.tensor.shape, contents_of(value)))
    for value, shape in input_shapes(model, empty):
        assert value.declared is not None
        _record(value, Inferred(value.declared.type.tensor_type.elem_type, shape))


def infer_node(node: Node) -> None:
    """Infer the outputs of one node from its inputs as they stand."""
    results: Inferred | list[Inferred]
    try:
        results = RULES.get(node.op, _unruled)(node)
    except MisfitError as error:
        if node.graph.owner is None:  # a subgraph may never run, and exporters do leave such code in them
            raise BadInputError(f"{node.op} {node.label!r} cannot run: {error}; export the model again") from None
        results = []
    except (ValueError, LookupError, ArithmeticError, TypeError) as error:
        if not isinstance(error, MalformedError):  # a malformed node that no rule checks for, or a bug of ours
            log_surprise(f"the shape rule for {node.op}")
        results = []
        for graph in node.subgraphs:
            _run_body(graph, [])
    if isinstance(results, Inferred):
        results = [results]
    for position, value in enumerate(node.outputs):
        if value.tensor is None:
            _record(value, results[position] if position < len(results) else _UNKNOWN)
    node.stale = False


def _sweep(graph: Graph) -> None:
    for node in graph:
        if node.stale:
            infer_node(node)


def _record(value: Value, result: Inferred) -> None:
    """Store what was inferred, with an atom for each unknown size, and queue the readers if it changed."""
    dtype, dims, elements = result
    if dims is None:
        dims = _rank_from_readers(value)
    shape = None if dims is None else _completed_shape(value, dims)
    contents = None if elements is None else _completed_contents(value, dtype, shape, elements)
    if dtype == value.dtype and _is_same(shape, value.shape) and _is_same(contents, value.contents):
        return
    value.dtype, value.shape, value.contents = dtype, shape, contents
    for node, _ in value.uses:
        node.stale = True
        while node.graph is not value.graph and node.graph.owner is not None:
            node = node.graph.owner
            node.stale = True


def _rank_from_readers(value: Value) -> Dims | None:
    """Infer an unknown rank, as after a custom operator, from the `perm` of a Transpose that always runs."""
    readers = (node for node in value.readers if node.op == "Transpose" and node.graph is value.graph)
    return next(([None] * len(perm) for node in readers if (perm := node.attributes.get("perm"))), None)


def _completed_shape(value: Value, dims: Dims) -> tuple[Size, ...] | None:
    shape: list[Size] = []
    for dim in dims:
        if dim is None:
            dim = unknown_of(value, len(shape))
        elif isinstance(dim, Expr):
            dim = at_least(bounded(dim), int(dim in value.graph.model.positive_sizes))
        elif not 0 <= dim <= _MAX_DIM:
            return None
        shape.append(dim)
    return tuple(shape)


def _completed_contents(value: Value, dtype: int, shape: Dims | None, elements: Dims) -> tuple[Size, ...] | None:
    dims = small_shape(shape)
    if dims is None or math.prod(dims) != len(elements) or dtype not in FOLLOWED_TYPES:
        return None
    kept = [bounded(element) if isinstance(element, Expr) else element for element in elements]
    if dtype in NARROW_TYPES:
        model = value.graph.model
        kept = [None if isinstance(each, Expr) and not fits(each, dtype, model) else each for each in kept]
    if dtype in WIDE_FLOATS and (None in kept or kept != list(elements)):  # an atom would be taken for a whole number
        return None
    kept = [at_least(each, 1) if each in value.graph.model.positive_sizes else each for each in kept]
    if kept and all(element is None for element in kept):
        return None
    return tuple(
        unknown_of(value, position, is_element=True) if element is None else element
        for position, element in enumerate(kept)
    )


def _is_same(new: tuple[Size, ...] | None, old: tuple[Size, ...] | None) -> bool:
    if new != old:
        return False
    pairs = zip(new or (), old or (), strict=True)
    return all(a.least == b.least for a, b in pairs if isinstance(a, Expr) and isinstance(b, Expr))


def _unruled(node: Node) -> list[Inferred]:
    for graph in node.subgraphs:
        _run_body(graph, [])
    return [] if node.subgraphs else infer_with_onnx(node)


def _run_body(graph: Graph, arguments: Sequence[Inferred]) -> list[Value]:
    for position, value in enumerate(graph.inputs):
        _record(value, arguments[position] if position < len(arguments) else _UNKNOWN)
    _sweep(graph)
    return graph.outputs


def _agreed(a: Dims | None, b: Dims | None) -> Dims | None:
    """The sizes on which both agree, each with the weaker of its two lower bounds."""
    if a is None or b is None or len(a) != len(b):
        return None
    return [None if x is None or y is None or x != y else min(x, y, key=lowest) for x, y in zip(a, b, strict=True)]


@rule("If")
def _if(node: Node) -> list[Inferred]:
    then, otherwise = (_run_body(node.attributes[name], []) for name in ("then_branch", "else_branch"))
    if condition := integers_of(node.operand()):
        then = otherwise = then if condition[0] else otherwise
    return [
        Inferred(a.dtype or b.dtype, _agreed(a.shape, b.shape), _agreed(contents_of(a), contents_of(b)))
        for a, b in zip(then, otherwise, strict=True)
    ]


def _settle(body: Graph, before: list[Inferred], carried: list[Inferred], after: list[Inferred]) -> list[Inferred]:
    """The fixed point of the carried values: start from their initial shapes, and drop what the body changes."""
    depth, graph = 0, body
    while graph.owner is not None:
        depth += graph.owner.op != "If"
        graph = graph.owner.graph
    if depth > _MAX_NESTED_LOOPS:
        carried = [Inferred(state.dtype) for state in carried]
    for attempt in itertools.count():
        outputs = _run_body(body, [*before, *carried, *after])
        weaker = [
            Inferred(state.dtype, _agreed(state.shape, value.shape) if attempt < _MAX_ATTEMPTS else None)
            for state, value in zip(carried, outputs[: len(carried)], strict=True)
        ]
        if all(_bounds(old.shape) == _bounds(new.shape) for old, new in zip(carried, weaker, strict=True)):
            break
        carried = weaker
    return carried


def _bounds(shape: Dims | None) -> list[float | None] | None:
    return None if shape is None else [None if dim is None else lowest(dim) for dim in shape]


def _start(value: Value | None) -> Inferred:
    return _UNKNOWN if value is None else Inferred(value.dtype, value.shape)


@rule("Loop")
def _loop(node: Node) -> list[Inferred]:
    body = node.attributes["body"]
    # onnxruntime hands the body its counter and its first condition in the rank that the body declares.
    counter, condition = (
        shape if (shape := declared_shape(value)) in ((), (1,)) else None for value in body.inputs[:2]
    )
    starts = [Inferred(TensorProto.BOOL, condition), *map(_start, node.inputs[2:])]
    carried = _settle(body, [Inferred(TensorProto.INT64, counter)], starts, [])
    limit = contents_of(node.input(0))
    does_run = _does_start(node) and (node.input(0) is None or bool(limit and lowest(limit[0]) >= 1))
    does_stack = len(body.outputs) > len(carried)
    count = limit[0] if limit and does_run and does_stack and _runs_to_limit(node, limit[0], carried) else None
    stacked = [  # with no iteration, onnxruntime makes up the other dims
        Inferred(value.dtype, (count, *value.shape) if does_run and value.shape is not None else None)
        for value in body.outputs[len(carried) :]
    ]
    return [*carried[1:], *stacked]


def count_rounds(loop: Node) -> int | None:
    """How often an inferred Loop runs its body, if that is a fixed number above 0."""
    limit = (contents_of(loop.input(0)) or (None,))[0]
    if not isinstance(limit, int) or limit < 1 or not _does_start(loop):
        return None
    carried = [Inferred(value.dtype, value.shape, value.contents) for value in loop.attributes["body"].inputs[1:]]
    return limit if _runs_to_limit(loop, limit, carried) else None


def _does_start(loop: Node) -> bool:
    return loop.input(1) is None or contents_of(loop.input(1)) == (1,)


def _runs_to_limit(node: Node, limit: Size, carried: list[Inferred]) -> bool:
    """Whether a Loop's condition holds after every iteration but the last."""
    body = node.attributes["body"]
    going_on = origin(body.outputs[0], {"Identity"})
    if limit == 1 or going_on is body.inputs[1] or contents_of(going_on) == (1,):
        return True
    if not isinstance(limit, int) or node.graph.owner is not None:
        return False
    # TensorFlow's loops test counters of their own. Suppose that each counts iterations, and see if the body agrees.
    counter = Inferred(TensorProto.INT64, body.inputs[0].shape)
    index = leaf("unknown", f"iteration below {limit - 1}", "?iteration", 0, limit - 2)
    supposed = [carried[0]._replace(contents=(1,))]
    for state, start in zip(carried[1:], node.inputs[2:], strict=True):
        first = (
            integers_of(start) if state.dtype in INDEX_TYPES and state.shape is not None and not state.shape else None
        )
        supposed.append(state._replace(contents=first and (first[0] + index,)))
    outputs = _run_body(body, [counter._replace(contents=(index,)), *supposed])
    holds = contents_of(outputs[0]) == (1,) and all(
        contents_of(value) == (state.contents[0] + 1,)
        for state, value in zip(supposed[1:], outputs[1:], strict=False)
        if state.contents and state.contents[0] is not None
    )
    _run_body(body, [counter, *carried])
    return holds


@rule("Scan")
def _scan(node: Node) -> list[Inferred]:
    if node.graph.model.opset < 9:  # it had a batch axis then
        return _unruled(node)
    body, count = node.attributes["body"], node.attributes["num_scan_inputs"]
    slices, length = [], None
    axes = node.attributes.get("scan_input_axes") or (0,) * count
    for value, axis in zip(node.inputs[-count:], axes, strict=True):
        dims = None if value is None or value.shape is None else list(value.shape)
        if dims is not None:
            length = dims.pop(axis)
        slices.append(Inferred(_start(value).dtype, dims))
    results = _settle(body, [], list(map(_start, node.inputs[:-count])), slices)
    outputs = body.outputs[len(results) :]
    for value, axis in zip(outputs, node.attributes.get("scan_output_axes") or (0,) * len(outputs), strict=True):
        shape: Dims | None = None
        if value.shape is not None:
            axis = axis_of(axis, len(value.shape) + 1)
            does_run = length is not None and lowest(length) >= 1
            rest: Dims = value.shape if does_run else [None] * len(value.shape)
            shape = (*rest[:axis], length, *rest[axis:])
        results.append(Inferred(value.dtype, shape))
    return results
