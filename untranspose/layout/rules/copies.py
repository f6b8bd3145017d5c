"""Operators that join, cut, pad and repeat."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from untranspose.layout.forms.axes import Axes, Operand, labels, zoned
from untranspose.layout.forms.editor import NodeEditor, follows_axis
from untranspose.layout.forms.form import Form, Op, broadcast, operand, pick, require
from untranspose.layout.rules.reductions import along_computed_axes


def _one_to_one(op: Op, along: str, rewrite: Callable[[NodeEditor], None], rigid: bool = False) -> Sequence[Form]:
    axes = labels(len(op.dims()))
    rule = Axes(along=along, whole=along, rigid=rigid, loop="copy")
    return [Form([Operand(axes, op.dims())], [operand(axes, op.output_dims())], rule, rewrite)]


def concat(op: Op) -> Sequence[Form]:
    """Concat, and QLinearConcat, which lists a scale and a zero point for the result and after each tensor."""
    axes, count = labels(len(op.output_dims())), len(op.node.inputs)
    joined = pick(axes, [op.integer("axis", 1)])
    tensors = range(count) if op.node.op == "Concat" else range(2, count, 3)
    inputs = [operand(axes, op.dims(position)) if position in tensors else None for position in range(count)]
    rule = Axes(along=joined, ragged=joined, loop="copy")
    return [Form(inputs, [Operand(axes, op.output_dims())], rule, follows_axis(joined))]


def split(op: Op) -> Sequence[Form]:
    axes = labels(len(op.dims()))
    parted = pick(axes, [op.integer("axis", 0)])
    require(all(map(op.has_output, range(len(op.node.outputs)))), "leaves an output out")
    outputs = [operand(axes, op.output_dims(position)) for position in range(len(op.node.outputs))]
    lengths = None if op.is_computed(1) else op.ints("split", 1)

    def rewrite(new: NodeEditor) -> None:
        axis, top = new.top(parted)
        new.node.set_attributes(axis=axis)
        if lengths and top.stride > 1:
            new.set(split=[length // top.stride for length in lengths])

    rule = Axes(along=parted, ragged=parted, whole=parted * op.is_computed(1), loop="copy")
    return [Form([Operand(axes, op.dims())], outputs, rule, rewrite)]


def slice_(op: Op) -> Sequence[Form]:
    if op.is_computed(3):
        return along_computed_axes(op, 3)
    axes, named = labels(len(op.dims())), op.ints("axes", 3)
    if not named:
        named = list(range(len(op.node.attributes["starts"]) if "starts" in op.attributes else op.length(1, len(axes))))
    sliced = pick(axes, named)

    def rewrite(new: NodeEditor) -> None:
        if "starts" in op.attributes:
            new.node.set_attributes(axes=new.axes(sliced))
        else:  # all lists have one type
            new.set_constant(3, new.axes(sliced), new.node.operand(1))

    return _one_to_one(op, sliced, rewrite)


def pad(op: Op) -> Sequence[Form]:
    if op.is_computed(3):
        return along_computed_axes(op, 3)
    axes, named = labels(len(op.dims())), op.ints("axes", 3)
    if named is not None:

        def pad_every_axis(new: NodeEditor) -> None:
            """Quirk pad-axes-overlooked."""
            new.arrange_input(1, pick(axes, named), 0, parts=2)
            new.node.set_inputs(new.node.inputs[: 2 + op.has(2)])

        return _one_to_one(op, pick(axes, named), pad_every_axis)
    if op.is_computed(1):
        require(op.dims(1) == (2 * len(axes),), "has `pads` of unknown length")
        return _one_to_one(op, axes, lambda new: new.arrange_input(1, axes, 0, parts=2), rigid=True)
    pads = op.ints("pads", 1) or []
    require(len(pads) == 2 * len(axes), "has the wrong number of `pads`")
    begins, ends = pads[: len(axes)], pads[len(axes) :]
    padded = "".join(label for label, begin, end in zip(axes, begins, ends, strict=True) if begin or end)

    def rewrite(new: NodeEditor) -> None:
        new.set(pads=new.arrange(begins, axes, 0) + new.arrange(ends, axes, 0))

    return _one_to_one(op, padded, rewrite, rigid=not padded)


def center_crop_pad(op: Op) -> Sequence[Form]:
    axes = labels(len(op.dims()))
    resized = pick(axes, op.ints("axes", 2) or range(len(axes)))
    return _one_to_one(op, resized, lambda new: new.node.set_attributes(axes=new.axes(resized)))


def tile(op: Op) -> Sequence[Form]:
    axes = repeated = labels(len(op.dims()))
    require(op.dims(1) == (len(axes),), "has the wrong number of `repeats`")
    if op.is_constant(1):
        repeats = op.ints("repeats", 1) or []
        repeated = "".join(label for label, count in zip(axes, repeats, strict=True) if count != 1)
    return _one_to_one(op, repeated, lambda new: new.arrange_input(1, axes, 1), rigid=repeated in ("", axes))


def expand(op: Op) -> Sequence[Form]:
    axes = labels(len(op.output_dims()))
    listed = axes[len(axes) - op.length(1, len(axes)) :]
    inputs, outputs = [broadcast(axes, op.dims())], [Operand(axes, op.output_dims())]
    return [Form(inputs, outputs, Axes(rigid=True), lambda new: new.arrange_input(1, listed, 1))]


def constant_of_shape(op: Op) -> Sequence[Form]:
    axes = labels(op.length(0, len(op.output_dims())))
    return [Form([], [operand(axes, op.output_dims())], Axes(rigid=True), lambda new: new.arrange_input(0, axes, 1))]


def trilu(op: Op) -> Sequence[Form]:
    """A triangle of the last two axes. Swapping those mirrors the triangle."""
    data = operand(labels(len(op.dims()) - 2) + "rc", op.dims(), "brc")
    rule = Axes(zoned(r="r", c="c"), single="rc", whole="rc")

    def mirror(new: NodeEditor) -> None:
        new.node.set_attributes(upper=1 - bool(op.integer("upper", 1)))
        if op.has(1):
            new.node.set_input(1, new.add("Neg", new.node.operand(1)))

    swapped = data._replace(zones="bcr")
    return [Form([data], [data], rule), *op.alternative("mirrored-trilu", Form([swapped], [swapped], rule, mirror))]


def reverse_sequence(op: Op) -> Sequence[Form]:
    """Time and batch are the first two axes, either way round."""
    present = "tn" if op.integer("time_axis", 0) == 0 else "nt"
    rule = Axes(zoned(t="t", n="n"), single="tn", whole="tn")

    def form(first: str) -> Form:
        data = operand(present + labels(len(op.dims()) - 2), op.dims(), first + "b")
        attributes = {"time_axis": first.index("t"), "batch_axis": first.index("n")}
        return Form([data], [data], rule, lambda new: new.node.set_attributes(**attributes))

    return [form(present), form(present[::-1])]
