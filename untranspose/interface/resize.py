"""Changes sizes that the inputs of a model fix, and frees them, as `--input-shape` asks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from untranspose.errors import BadInputError
from untranspose.interface.batch import Batch, change_batch
from untranspose.interface.lookup import find_input, forget_declarations, redeclare
from untranspose.interface.pin import pin_sizes
from untranspose.interface.rename import rename_sizes
from untranspose.ir import Model, Value, clone
from untranspose.ir.sizes import product, symbols
from untranspose.ops.traits import RESIZES
from untranspose.shapes import declared_shape, infer_shapes

Wanted = Mapping[str, Sequence[int | str]]  # the sizes of each input; a name stands for a free size


def needs_resizing(model: Model, name: str, shape: Sequence[int | str]) -> bool:
    """Whether `shape` changes or frees a size, and does not just pin some."""
    old = next((declared_shape(value) for value in model.graph.inputs if value.name == name), None) or ()
    changes = (isinstance(had, int) and had != new for had, new in zip(old, shape, strict=False))
    return any(isinstance(size, str) for size in shape) or (len(old) == len(shape) and any(changes))


def change_sides(model: Model, shapes: Wanted) -> bool:
    """Apply all sizes of `shapes` except the batch size. Returns whether a fixed size has changed."""
    pinned: dict[str, int] = {}
    names: dict[str, str] = {}
    sides: dict[Value, dict[int, int | str]] = {}
    _, batch_axes = _batch_axes(model, shapes)
    for name, shape in shapes.items():
        value = find_input(name, model, "--input-shape")
        for axis, (had, new) in enumerate(zip(declared_shape(value) or (), shape, strict=True)):
            if not isinstance(had, int):
                if isinstance(new, int):
                    pinned[str(had)] = new
                else:
                    names[str(had)] = new
                    redeclare(value, {axis: new})
            elif had != new and axis != batch_axes.get(name):
                sides.setdefault(value, {})[axis] = new
    if sides:
        _free_sides(model, sides)
    rename_sizes(model, names)
    pin_sizes(model, {}, pinned)
    return bool(sides)


def _free_sides(model: Model, sides: Mapping[Value, Mapping[int, int | str]]) -> None:
    """Redeclare the sizes, and refuse if a node is written for the old ones. No node is changed."""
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


def change_rows(model: Model, shapes: Wanted) -> Batch:
    """Give the inputs the batch size that `shapes` ask for. Inputs that are not named serve all rows alike."""
    rows, axes = _batch_axes(model, shapes)
    batches = list(dict.fromkeys(shapes[name][axis] for name, axis in axes.items()))
    if len(batches) > 1 or 0 in batches:
        raise BadInputError(f"--input-shape asks for a batch of {' and of '.join(map(str, batches))}; give one above 0")
    return change_batch(model, axes, rows, batches[0]) if axes else Batch()


def _batch_axes(model: Model, shapes: Wanted) -> tuple[int, dict[str, int]]:
    """The present batch size, and the batch axis of each input: the first of that size that is to change.

    The batch size is 1 if a size of 1 changes, and otherwise that of a leading axis that changes.
    """
    changes: dict[str, dict[int, int]] = {}  # for each input, the fixed sizes that change, by axis
    for name, shape in shapes.items():
        old = declared_shape(find_input(name, model, "--input-shape")) or ()
        if len(old) != len(shape):
            raise BadInputError(f"--input-shape: the input {name!r} has {len(old)} axes; give a size for each")
        changes[name] = {axis: had for axis, had in enumerate(old) if isinstance(had, int) and had != shape[axis]}
    leading = [sizes[0] for name, sizes in changes.items() if sizes.get(0) and len(shapes[name]) > 1]
    rows = 1 if any(1 in sizes.values() for sizes in changes.values()) else min(leading, default=1)
    found = {name: [axis for axis, had in sizes.items() if had == rows] for name, sizes in changes.items()}
    return rows, {name: axes[0] for name, axes in found.items() if axes}
