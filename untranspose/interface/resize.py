"""Changes sizes that the inputs of a model fix, and frees them, as `--input-shape` asks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from untranspose.errors import BadInputError
from untranspose.interface.batch import change_batch
from untranspose.interface.lookup import find_input, forget_declarations, redeclare
from untranspose.interface.pin import pin_sizes
from untranspose.interface.rename import rename_sizes
from untranspose.ir import Model, Value, clone
from untranspose.ir.sizes import product, symbols
from untranspose.ops.traits import RESIZES
from untranspose.shapes import declared_shape, infer_shapes

Wanted = Mapping[str, Sequence[int | str]]  # for each input its sizes, where a name is a free one


class Rows(NamedTuple):
    """The axis of the batch in each input and output that has one."""

    inputs: Mapping[str, int] = {}
    outputs: Mapping[str, int] = {}


def needs_resizing(model: Model, name: str, shape: Sequence[int | str]) -> bool:
    """Whether pinning cannot give the input this shape."""
    old = next((declared_shape(value) for value in model.graph.inputs if value.name == name), None) or ()
    changes = (isinstance(had, int) and had != new for had, new in zip(old, shape, strict=False))
    return any(isinstance(size, str) for size in shape) or (len(old) == len(shape) and any(changes))


def change_sides(model: Model, shapes: Wanted) -> bool:
    """Give the inputs all of `shapes` but the batch. Returns whether a fixed size has changed."""
    pinned: dict[str, int] = {}
    names: dict[str, str] = {}
    sides: dict[Value, dict[int, int | str]] = {}
    for name, shape in shapes.items():
        value = find_input(name, model, "--input-shape")
        if len(old := declared_shape(value) or ()) != len(shape):
            raise BadInputError(f"--input-shape: the input {name!r} has {len(old)} axes; give a size for each")
        for axis, (had, new) in enumerate(zip(old, shape, strict=True)):
            if not isinstance(had, int):
                if isinstance(new, int):
                    pinned[str(had)] = new
                else:
                    names[str(had)] = new
                    redeclare(value, {axis: new})
            elif had != new and axis != _batch_axis(value, shape):
                if axis == 0 and len(old) > 1:
                    raise BadInputError(
                        f"--input-shape cannot change the batch size of {name!r}: the original takes {had} rows at "
                        "once, so it cannot judge one alone; export it with a batch of 1"
                    )
                sides.setdefault(value, {})[axis] = new
    if sides:
        _free_sides(model, sides)
    rename_sizes(model, names)
    pin_sizes(model, {}, pinned)
    return bool(sides)


def _free_sides(model: Model, sides: Mapping[Value, Mapping[int, int | str]]) -> None:
    """No node changes, so the original's own nodes judge the result."""
    numbers, trial = dict[str, int](), dict[str, int]()
    for value, wanted in sides.items():
        for axis, size in wanted.items():
            name = size if isinstance(size, str) else f"{value.name} axis {axis}"
            trial[name] = size if isinstance(size, int) else 2 * int(str((declared_shape(value) or ())[axis]))
            numbers |= {name: size} if isinstance(size, int) else {}
            redeclare(value, {axis: name})
    for graph in model.graphs():
        forget_declarations(graph)
    model.graph.sink.touch()
    try:
        infer_shapes(model)
        for node in (node for node in model.graph.walk() if node.op == "Reshape" or node.op in RESIZES):
            before, after = (product(value.shape or ()) for value in (node.operand(), node.output))
            if {*symbols(before)} & {*trial} and (before != after if node.op == "Reshape" else not symbols(after)):
                raise BadInputError(f"{node.op} {node.label!r} is written for the present sizes")
        for value in model.graph.outputs:
            named = {axis: size for axis, size in enumerate(value.shape or ()) if not isinstance(size, int)}
            redeclare(value, {axis: str(size) if str(size) in trial else "" for axis, size in named.items()})
        pin_sizes(clone(model), {}, trial)
    except BadInputError as error:
        cause = str(error).partition(";")[0].removeprefix("the pinned sizes contradict the model: ")
        raise BadInputError(
            f"--input-shape contradicts the model, which cannot judge a result at those sizes: {cause}; export it "
            "again at them, or give the sizes in the order that it takes, even where --input-layout changes that"
        ) from None
    pin_sizes(model, {}, numbers)


def change_rows(model: Model, shapes: Wanted) -> Rows:
    """Give the inputs the batch of `shapes`. Those that are not among them serve all rows alike."""
    found = {name: _batch_axis(find_input(name, model, "--input-shape"), shape) for name, shape in shapes.items()}
    axes = {name: axis for name, axis in found.items() if axis is not None}
    batches = list(dict.fromkeys(shapes[name][axis] for name, axis in axes.items()))
    if len(batches) > 1 or 0 in batches:
        raise BadInputError(f"--input-shape asks for a batch of {' and of '.join(map(str, batches))}; give one above 0")
    return Rows(axes, change_batch(model, axes, batches[0])) if axes else Rows()


def _batch_axis(value: Value, shape: Sequence[int | str]) -> int | None:
    """The first axis of size 1 that is to have another."""
    pairs = enumerate(zip(declared_shape(value) or (), shape, strict=True))
    return next((axis for axis, (had, new) in pairs if had == 1 and new != 1), None)
