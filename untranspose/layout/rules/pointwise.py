"""Operators that treat all axes alike, and quantization."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from untranspose.layout.forms.axes import Axes, Operand, labels, zoned
from untranspose.layout.forms.editor import NodeEditor
from untranspose.layout.forms.form import (
    AxisRule,
    Form,
    Op,
    Port,
    PortGroup,
    broadcast,
    operand,
    pick,
    require,
    value_at,
)

_BROADCASTING = Axes(loop="broadcast")


def elementwise(op: Op) -> Sequence[Form]:
    """The rule of an operator whose inputs broadcast together and that treats each position by itself."""
    return _on_inputs(op, range(len(op.node.inputs)))


def _on_inputs(op: Op, positions: Sequence[int], outputs: int | None = None) -> Sequence[Form]:
    axes = labels(len(op.output_dims()))
    inputs = [
        broadcast(axes, op.dims(position)) if position in positions and op.has(position) else None
        for position in range(len(op.node.inputs))
    ]
    results = range(len(op.node.outputs[:outputs]))
    written = [operand(axes, op.output_dims(position)) if op.has_output(position) else None for position in results]
    return [Form(inputs, written, _BROADCASTING)]


def on_inputs(*positions: int, outputs: int | None = None) -> AxisRule:
    """Elementwise in some inputs and the first `outputs`; the others are scalars."""

    def rule(op: Op) -> Sequence[Form]:
        others = [position for position in range(len(op.node.inputs)) if position not in positions and op.has(position)]
        require(all(math.prod(op.dims(position)) == 1 for position in others), "has a parameter that is no scalar")
        return _on_inputs(op, positions, outputs)

    return rule


def cast_like(op: Op) -> Iterator[PortGroup]:
    """Its second input only gives a type, so that may have any layout."""
    for ports in list[list[Port]]([[(op.node, 0), op.node.output], [(op.node, 1)]]):
        if (dims := op.codes.dims(value_at(ports[0]))) is not None:
            yield PortGroup(ports, [Form([Operand(labels(len(dims)), dims)] * len(ports), [])])


def dropout(op: Op) -> Sequence[Form]:
    require(not op.has(2) or op.ints("training_mode", 2) == [0], "is random")
    return _on_inputs(op, [0])


def last_axis_bias(op: Op) -> Sequence[Form]:
    """An activation that first adds an optional bias along the last axis."""
    if not op.has(1):
        return elementwise(op)
    data = operand(labels(len(op.dims()) - 1) + "c", op.dims(), "bc")
    return [Form([data, operand("c", op.dims(1), "c")], [data], Axes(zoned(c="c"), single="c"))]


def quantize(op: Op) -> Sequence[Form]:
    """QuantizeLinear and DequantizeLinear, with one scale, one for each slice along an axis, or one for each block."""
    dims, scale = op.dims(), op.dims(1)
    zero_point = op.dims(2) if op.has(2) else scale
    require(zero_point == scale or math.prod(zero_point + scale) == 1, "has a zero point of another shape")
    axes = labels(len(dims))
    parameters = len([position for position in (1, 2) if op.has(position)])
    is_blocked = op.integer("block_size", 0) > 0
    if math.prod(scale) == 1 and len(scale) <= 1 and not is_blocked:

        def forget_axis(new: NodeEditor) -> None:
            new.node.set_attributes(axis=None)

        return [Form([Operand(axes, dims)], [Operand(axes, dims)], rewrite=forget_axis)]
    along = pick(axes, [op.integer("axis", 1)])

    def rewrite(new: NodeEditor) -> None:
        new.node.set_attributes(axis=new.axes(along)[0])

    data = Operand(axes, dims, "b" if is_blocked else "bas")
    if is_blocked:
        return [Form([data, *[operand(axes, scale)] * parameters], [data], Axes(rigid=True), rewrite)]
    per_axis = Axes(zoned(a=along), single="a", along=along, loop="copy")
    return [Form([data, *[operand(along, scale, "a")] * parameters], [data], per_axis, rewrite)]
