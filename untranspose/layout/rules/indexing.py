"""Operators that read or write by index."""

from __future__ import annotations

from collections.abc import Sequence

from untranspose.layout.forms.axes import Axes, Operand, labels, zoned
from untranspose.layout.forms.editor import NodeEditor, follows_axis
from untranspose.layout.forms.form import Form, Op, operand, pick, require
from untranspose.layout.rules.reductions import along


def gather(op: Op) -> Sequence[Form]:
    """The axes of the indices take the place of the indexed axis, wherever that goes."""
    axes = labels(len(op.dims()))
    indexed, picked = pick(axes, [op.integer("axis", 0)]), labels(len(op.dims(1)), start=len(axes))
    inputs = [Operand(axes, op.dims(), "bas"), Operand(picked, op.dims(1), "i")]
    output = operand(axes.replace(indexed, picked), op.output_dims(), "bis")

    def rewrite(new: NodeEditor) -> None:
        new.node.set_attributes(axis=new.rank("b"))

    rule = Axes(zoned(a=indexed, i=picked), single="a", along=indexed + picked, whole=indexed, loop="gather")
    return [Form(inputs, [output], rule, rewrite)]


def by_element(op: Op) -> Sequence[Form]:
    """GatherElements, ScatterElements and Scatter: all operands have the same axes, and none is broadcast."""
    axes = labels(len(op.dims()))
    indexed = pick(axes, [op.integer("axis", 0)])
    inputs = [operand(axes, op.dims(position)) for position in range(len(op.node.inputs))]
    # Along an axis that is shorter in the indices, even of size 1, a scatter writes only the first positions.
    sizes = zip(axes, op.dims(1), op.output_dims(), strict=False)
    whole = "".join(label for label, listed, size in sizes if label == indexed or listed != size)
    return [Form(inputs, [operand(axes, op.output_dims())], Axes(along=indexed, whole=whole), follows_axis(indexed))]


def by_tuple(op: Op) -> Sequence[Form]:
    """GatherND and ScatterND: the axes that the index tuples address come first, ahead of those of the slices."""
    dims, indices = op.dims(), op.dims(1)
    batch = op.integer("batch_dims", 0)
    require(
        indices and batch >= 0 and op.is_at_most(indices[-1], len(dims) - batch), "has index tuples of unknown length"
    )
    axes, listed = labels(len(dims)), labels(len(indices) - 1, start=len(dims))
    addressed, slices = axes[: batch + indices[-1]], axes[batch + indices[-1] :]
    data, tuples = Operand(axes, dims, "ab"), Operand(listed + "t", indices, "it")
    if op.node.op == "GatherND":
        inputs, output = [data, tuples], operand(listed + slices, op.output_dims(), "ib")
    else:
        inputs, output = [data, tuples, operand(listed + slices, op.dims(2), "ib")], data

    def rewrite(new: NodeEditor) -> None:
        if (columns := [addressed.index(slot[0].label) for slot in new.frame.slots["a"]]) != sorted(columns):
            new.pick_from_input(1, columns, axis=new.rank("i"))

    # The tuples keep their order in ScatterND, where the last of equal indices wins, and if there are batch axes.
    stay = listed if op.node.op == "ScatterND" or batch else ""
    fixed = stay if op.is_constant(1) and not batch else addressed + stay
    rule = Axes(zoned(a=addressed, i=listed, t="t"), single="t", whole=addressed + stay + "t", fixed=fixed)
    return [Form(inputs, [output], rule, rewrite)]


def compress(op: Op) -> Sequence[Form]:
    require("axis" in op.attributes, "flattens its input")
    return along()(op)


def one_hot(op: Op) -> Sequence[Form]:
    axes = labels(len(op.output_dims()))
    hot = pick(axes, [op.integer("axis", -1)])
    rule, rewrite = Axes(along=hot, rigid=True), follows_axis(hot, operand=1)
    return [Form([operand(axes.replace(hot, ""), op.dims())], [Operand(axes, op.output_dims())], rule, rewrite)]
