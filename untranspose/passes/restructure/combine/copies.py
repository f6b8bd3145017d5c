"""Several copies from one value as a single operator, where the target's costs say that is no slower."""

from __future__ import annotations

import numpy as np

from untranspose.ir import Value
from untranspose.ir.sizes import highest, lowest, product
from untranspose.ops.traits import DEQUANTIZERS, PACKED_DEQUANTIZERS, RESHAPES
from untranspose.passes.canonicalize.algebra.parts import MOST_INDICES, Part, joined_axis, part_of
from untranspose.rewrite import ANY, Builder, Match, Replacement, op, require, rule

_FEW_ELEMENTS = 256  # looking these up takes less time than starting a few nodes


def _view_after(value: Value) -> Value | None:
    """The result of its only reader, if that is a view. One Reshape can then drop the Split's axis of size 1 too."""
    reader = value.only_reader
    is_view = reader and reader.op in RESHAPES and reader.inputs[0] is value
    return reader.output if reader and is_view and reader.output.shape is not None else None


@rule(
    op("Slice", "Gather")("x", ...),
    "float[N,6] x: a = Slice(x, [0], [2], [1])  b = Slice(x, [2], [9], [-1])  y = Concat<axis=1>(b, b, a)",
    """float[2,N,6] x: a = Gather(x, 0)  b = Gather(x, 1)  p = Reshape(a, [-1, 3])  q = Reshape(b, [-1, 3])
    y = Mul(p, q)""",
    exact=True,
)
def parts_as_split(m: Match, build: Builder) -> Replacement:
    """Slices and Gathers that between them take each position of an axis once are one Split."""
    x, first = m["x"], part_of(m.root.output)
    if first is None or first.positions[:1] != range(1):
        return None
    is_quantized = x.producer and x.producer.op in DEQUANTIZERS | PACKED_DEQUANTIZERS
    require(x.tensor is None and not is_quantized, "it is a weight, or quantized")
    starting_at: dict[int, tuple[Value, Part]] = {}
    for reader in (m.root, *x.readers):
        is_sibling = reader.op in ("Slice", "Gather") and reader.graph is m.root.graph and reader.output.uses
        part = part_of(reader.output) if is_sibling else None
        if not part or part.source is not x or part.axis != first.axis or not part.positions:
            continue
        if part.is_run or (part.drops_axis and _view_after(reader.output)):
            starting_at.setdefault(part.positions[0], (reader.output, part))
    chosen, reached = [], 0
    while reached in starting_at:
        chosen.append(starting_at[reached])
        reached += len(chosen[-1][1].positions)
    require(reached == first.length and len(chosen) > 1, "the parts leave something out")
    split = build.node("Split", [x], len(chosen), axis=first.axis, split=[len(part.positions) for _, part in chosen])
    changes = {}
    for (old, part), new in zip(chosen, split.outputs, strict=True):
        view = _view_after(old) if part.drops_axis else None
        changes[view or old] = build.reshape(new, view.shape or ()) if view else new
    return changes


@rule(
    op.Concat(...),
    "float[N,5,48] x: a = Slice(x, [2], [5], [1])  b = Slice(x, [0], [2], [1])  y = Concat<axis=1>(a, b)",
    "float[N,5,48] x: a, b = Split<axis=1>(x, [2, 3])  y = Concat<axis=1>(b, a)",
    exact=True,
)
def parts_as_gather(m: Match, build: Builder) -> Replacement:
    """Parts of one value that are joined again in another order, as by a roll, are one Gather."""
    inputs = list(filter(None, m.root.inputs))
    parts = [part for value in inputs if (part := part_of(value)) and not part.drops_axis]
    require(len(parts) == len(inputs) and len({part[:2] for part in parts}) == 1, "they are not parts of one value")
    require(parts[0].axis == joined_axis(m.root), "they are joined along another axis")
    require(all(set(value.readers) == {m.root} for value in inputs), "a part is needed anyway")
    require(lowest(parts[0].block) >= 4 * build.target.costs.gather_run, "a Gather of short rows would be slower")
    require(0 < sum(len(part.positions) for part in parts) <= MOST_INDICES, "it has too many positions")
    return parts[0]._replace(positions=[position for part in parts for position in part.positions]).written(build)


@rule(
    op.Reshape(op.Transpose(op.Reshape("x", ANY).named("grid")).named("turned"), ANY),
    """float[N,4] x: a = Slice(x, [0], [9], [0])  n = Shape<end=1>(a)  s = Concat<axis=0>(n, [2, 2])  b = Reshape(a, s)
    c = Transpose<perm=[0,2,1]>(b)  y = Reshape(c, [0, 4])""",
    exact=True,
)
def reorder_few_columns(m: Match, build: Builder) -> Replacement:
    """Reordering the columns of a short list of varying length, such as detected boxes, is one Gather."""
    shape, grid, perm = m.shape("x"), m.shape("grid"), m.node("turned").attributes.get("perm")
    require(len(shape) == 2 and shape == m.shape() and perm and perm[0] == 0 and grid[0] == shape[0], "rows move")
    require(not isinstance(shape[0], int) and highest(product(shape)) <= _FEW_ELEMENTS, "a Transpose is faster")
    sizes = [size for size in grid[1:] if isinstance(size, int)]
    require(perm and product(sizes) == shape[1] and len(sizes) == len(grid) - 1, "its columns are not fixed")
    order = np.arange(np.prod(sizes), dtype=np.int64).reshape(1, *sizes).transpose(perm)
    return build.Gather(m["x"], order.ravel(), axis=1)
