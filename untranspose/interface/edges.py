"""Changes the layout in which a model takes its inputs and gives its outputs.

This redeclares the input or output and inserts a conversion next to it. The passes then cancel that conversion against
the model's own Transposes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from onnx import TensorShapeProto

from untranspose import layout
from untranspose.errors import BadInputError
from untranspose.interface.conversion import (
    LayoutRequest,
    MergeAxes,
    Move,
    Permute,
    converted,
    numpy_line,
    read_request,
    undo,
)
from untranspose.interface.dim_order import contiguous, strides_of
from untranspose.interface.lookup import declared_tensor, fed_inputs, find_input, find_value, shape_text
from untranspose.ir import Model, Value
from untranspose.ir.graph import OUTPUTS
from untranspose.ir.sizes import Shape, Size, evaluate, lowest, symbols, unknown
from untranspose.ir.tensor import Array
from untranspose.passes.base import Context
from untranspose.shapes import SizeWriter, declared_shape, infer_shapes
from untranspose.shapes.inputs import input_shapes

Side = Literal["input", "output"]


@dataclass(frozen=True)
class EdgeChange:
    """An input or output in its new layout. `dim_order` and `strides` are those of the old axes in the new buffer.

    A blocked axis counts as two axes in both. `numpy_line` converts an array `x` from the old layout to the new.
    """

    name: str
    side: Side
    shape: tuple[int | str, ...]
    dim_order: tuple[int, ...]
    strides: tuple[int | str, ...]
    numpy_line: str
    moves: tuple[Move, ...]

    def to_new(self, array: Array) -> Array:
        return converted(array, self.moves)

    def to_old(self, array: Array) -> Array:
        return converted(array, undo(self.moves))


def change_edges(
    model: Model, context: Context, input_layouts: Sequence[str] = (), output_layouts: Sequence[str] = ()
) -> list[EdgeChange]:
    """Apply `--input-layout` and `--output-layout`. Names are kept, and identity layouts are ignored."""
    if not input_layouts and not output_layouts:
        return []
    infer_shapes(model)
    requests = [*_assign("input", model, input_layouts), *_assign("output", model, output_layouts)]
    # Plan all changes first, so that a bad flag raises before any edit.
    changes = [(value, _plan(side, value, request)) for side, value, request in requests if request.rank]
    changes = [(value, change) for value, change in changes if change.moves]
    for side, value, request in requests:
        if request.looks_reversed(shape := _shape_of(value) or ()):
            old, new = request.sides
            context.note(
                f"The {side} {value.name!r} was {shape_text(shape)}, which looks like {new}, but it was taken as "
                f"{old}. The layout that the model has comes first: did you mean {new}-to-{old}?"
            )
    _apply(model, context, changes)
    # `auto` comes second, so that the solver sees the layouts that the user has fixed.
    if free := [(side, value.name, request) for side, value, request in requests if not request.rank]:
        inputs, outputs = ([name for side, name, _ in free if side == wanted] for wanted in ("input", "output"))
        orders = layout.choose_edge_orders(model, context.target, context.sizes, inputs, outputs)
        values = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
        chosen = []
        for side, name, request in free:
            order = orders.get(name, ())
            if order == contiguous(len(order)):
                context.note(f"The {side} {name!r} keeps its layout, since no other is better.")
            else:
                fixed = LayoutRequest(request.flag, name, len(order), (Permute(order),))
                chosen.append((values[name], _plan(side, values[name], fixed)))
        _apply(model, context, chosen)
        changes += chosen
    return [change for _, change in changes]


def _assign(side: Side, model: Model, texts: Sequence[str]) -> Iterator[tuple[Side, Value, LayoutRequest]]:
    """Match requests to values. A request by name wins over one by rank, which wins over a plain `auto`."""
    values = fed_inputs(model) if side == "input" else model.graph.outputs
    matches: dict[Value, list[LayoutRequest]] = {value: [] for value in values}
    for text in texts:
        request = read_request(f"--{side}-layout", text)
        if request.name.strip():
            name, flag = request.name, request.flag
            found = [find_input(name, model, flag) if side == "input" else find_value(name, values, side, flag)]
        elif not (found := [value for value in matches if _takes(request, value)]):
            ranks = ", ".join(f"{value.name!r} has {_rank_text(value)}" for value in values[:8])
            raise BadInputError(f"{request.flag}: no {side} has rank {request.rank or '2 or more'} ({ranks})")
        for value in found:
            matches[value].append(request)
    for value, requests in matches.items():
        named = [request for request in requests if request.name.strip()]
        best = named or [request for request in requests if request.rank] or requests
        for other in best[1:]:
            if (other.moves, other.strides) != (best[0].moves, best[0].strides):
                raise BadInputError(f"{best[0].flag} and {other.flag} both apply to {value.name!r}; give one")
        if best:
            _require_fit(side, value, best[0])
            yield side, value, best[0]


def _require_fit(side: Side, value: Value, request: LayoutRequest) -> None:
    if value.is_output and value in value.graph.inputs:
        raise BadInputError(f"{request.flag}: {value.name!r} is both an input and an output; name the others")
    if _shape_of(value) is None or request.rank not in (None, _rank(value)):
        advice = "give shapes with --input-shape" if _shape_of(value) is None else "give a layout of that rank"
        raise BadInputError(f"{request.flag}: the {side} {value.name!r} has {_rank_text(value)}; {advice}")


def _takes(request: LayoutRequest, value: Value) -> bool:
    if request.rank:
        return _rank(value) == request.rank
    return _rank(value) >= 2 and not (value.is_output and value in value.graph.inputs)


def _rank(value: Value) -> int:
    return len(_shape_of(value) or ())


def _rank_text(value: Value) -> str:
    return "no known rank" if _shape_of(value) is None else f"rank {_rank(value)}"


def _dims(value: Value) -> list[TensorShapeProto.Dimension] | None:
    """The declared dims of `value`; None if there are none or the inferred rank differs."""
    if value.declared is None or not value.declared.type.tensor_type.HasField("shape"):
        return None
    dims = value.declared.type.tensor_type.shape.dim[:]
    return dims if value.shape is None or len(value.shape) == len(dims) else None


def _shape_of(value: Value) -> Shape | None:
    """The inferred shape of `value`, with data-dependent sizes replaced by declared ones where there are any."""
    if (dims := _dims(value)) is None:
        return value.shape
    shape = value.shape or [unknown(f"{value.name}:{axis}", dim.dim_param) for axis, dim in enumerate(dims)]
    return tuple(
        dim.dim_value if dim.dim_value > 0 and not isinstance(size, int) and not symbols(size) else size
        for size, dim in zip(shape, dims, strict=True)
    )


def _shapes_along(shape: Shape, moves: Sequence[Move]) -> list[Shape]:
    """`shape`, and the shape after each move."""
    return list(accumulate(moves, lambda before, move: move.apply(before), initial=shape))


def _plan(side: Side, value: Value, request: LayoutRequest) -> EdgeChange:
    shape = _shape_of(value) or ()
    try:
        moves = request.moves_for(shape)
        shapes = _shapes_along(shape, moves)
        for before, move in zip(shapes, moves, strict=False):
            if side == "input" and isinstance(move, MergeAxes) and not isinstance(before[move.axis], int):
                raise ValueError("its number of blocks is dynamic; pin it with --dim or --input-shape")
    except ValueError as error:
        raise BadInputError(
            f"{request.flag} does not fit the {side} {value.name!r} {shape_text(shape)}: {error}"
        ) from None
    permutes = [(before, move.order) for before, move in zip(shapes, moves, strict=False) if isinstance(move, Permute)]
    axes, order = permutes[-1] if permutes else (shapes[-1], contiguous(len(shapes[-1])))
    strides = strides_of(axes, order)
    line = numpy_line(shape, moves)
    return EdgeChange(value.name, side, _plain(shapes[-1]), order, _plain(strides), line, tuple(moves))


def _plain(sizes: Sequence[Size]) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in sizes)


def _apply(model: Model, context: Context, changes: Sequence[tuple[Value, EdgeChange]]) -> None:
    for value, change in changes:
        (_change_input if change.side == "input" else _change_output)(value, change.moves, context)
        infer_shapes(model)


def _change_input(value: Value, moves: Sequence[Move], context: Context) -> None:
    expected, readers = _shapes_along(value.shape or (), moves)[-1], list(value.uses)
    _redeclare(value, moves)
    # An unnamed size has a symbol such as x[2], which must follow its axis.
    pairs = zip(expected, declared_shape(value) or (), strict=True)
    renamed = {name: old for old, new in pairs for name in symbols(new) if symbols(old) != (name,)}
    context.sizes = {**context.sizes, **{name: evaluate(old, context.sizes, 1) for name, old in renamed.items()}}
    if (model := value.graph.model).positive_dims is not None:
        others = (dim for dim in model.positive_dims if dim[0] != value.name)
        moved = ((value.name, axis) for axis, size in enumerate(expected) if lowest(size) >= 1)
        model.positive_dims, model.positive_sizes = frozenset([*others, *moved]), frozenset()
        model.ties = {dim: tie for dim, tie in model.ties.items() if value.name not in (dim[0], tie.dim[0])}
    value.shape = dict(input_shapes(model))[value]  # inference has to wait until its readers get the old layout again
    as_before = _emit(value, value.shape or (), undo(moves), f"{value.name}_old_layout")
    for reader, position in readers:
        reader.set_input(position, as_before)


def _change_output(value: Value, moves: Sequence[Move], context: Context) -> None:
    name, shape = value.name, _shape_of(value) or ()
    value.name = value.graph.model.fresh_name(f"{name}_old_layout")
    if value.producer is not None:
        value.producer.touch()  # the names of its unknown sizes derive from the value's name
    new = _emit(value, shape, moves, name)
    _redeclare(value, moves)
    new.name, new.declared, value.declared = name, value.declared, None
    for reader, position in list(value.uses):
        if reader.op == OUTPUTS:
            reader.set_input(position, new)


def _emit(source: Value, shape: Shape, moves: Sequence[Move], name: str) -> Value:
    graph, writer, inferred = source.graph, SizeWriter(source.graph.model), source.shape
    value, source.shape = source, shape
    for move in moves:
        shape = move.apply(shape)
        if isinstance(move, Permute):
            value = graph.add("Transpose", value, perm=move.order, name=name)
            value.dtype, value.shape = source.dtype, shape
        else:
            value = writer.reshape(graph, value, shape, name)
    source.shape = inferred
    return value


def _redeclare(value: Value, moves: Sequence[Move]) -> None:
    """Apply `moves` to the declared shape, keeping each dim's name and denotation."""
    dims, shape = _dims(value), _shape_of(value) or ()
    if (tensor := declared_tensor(value)) is None:
        return
    tensor.ClearField("shape")
    if dims is None:
        return
    for move, after in zip(moves, _shapes_along(shape, moves)[1:], strict=True):
        if isinstance(move, Permute):
            dims = [dims[axis] for axis in move.order]
        else:
            taken, made = (2, 1) if isinstance(move, MergeAxes) else (1, 2)
            sizes = [size if isinstance(size, int) else None for size in after[move.axis : move.axis + made]]
            dims[move.axis : move.axis + taken] = [TensorShapeProto.Dimension(dim_value=size) for size in sizes]
    tensor.shape.dim.extend(dims)
