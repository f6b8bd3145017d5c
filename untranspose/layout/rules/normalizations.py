"""Normalization layers."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto

from untranspose.ir import Value
from untranspose.layout.forms.axes import Axes, Operand, labels, zoned
from untranspose.layout.forms.editor import NodeEditor
from untranspose.layout.forms.form import Form, Op, broadcast, operand, pick, require


def _epsilon(op: Op) -> float:
    return float(op.node.attributes.get("epsilon", 1e-5))


def layer_norm(op: Op) -> Sequence[Form]:
    """LayerNormalization and RMSNormalization, over the last axes."""
    dims = op.dims()
    axes = labels(len(dims))
    start = axes.index(pick(axes, [op.integer("axis", -1)]))
    group, data = axes[start:], Operand(axes, dims, "br")
    parameters = [op.dims(position) if op.has(position) else None for position in range(1, len(op.node.inputs))]
    require(op.has(1), "has no scale")
    weights = [
        None if sizes is None else Operand(group, sizes, "r") if sizes == dims[start:] else broadcast(axes, sizes, "br")
        for sizes in parameters
    ]
    statistics = [
        operand(axes, op.output_dims(position), "br") if op.has_output(position) else None
        for position in range(1, len(op.node.outputs))
    ]

    def rewrite(new: NodeEditor) -> None:
        new.node.set_attributes(axis=-new.rank("r"))

    rule = Axes(zoned(r=group), spans=(("r", 1, len(axes)),), along=group, fixed=group * op.shows_rounding)
    forms = [Form([data, *weights], [data, *statistics], rule, rewrite)]

    def spell_out(new: NodeEditor) -> None:
        def mean(value: Value) -> Value:
            return new.add("ReduceMean", value, axes=sorted(new.axes(group)))

        x, scale, bias = new.node.operand(), new.node.operand(1), new.node.input(2)
        centred = new.add("Sub", x, mean(x)) if new.node.op == "LayerNormalization" else x
        spread = new.add("Sqrt", new.add("Add", mean(new.add("Mul", centred, centred)), _epsilon(op)))
        unit = new.add("Div", centred, spread)
        new.become(*(("Mul", unit, scale) if bias is None else ("Add", new.add("Mul", unit, scale), bias)))

    # Narrower types are left out because the operator computes their statistics in float32.
    is_float = all(value.dtype == TensorProto.FLOAT for value in filter(None, op.node.inputs))
    if not op.shows_rounding and is_float and not any(statistics):
        free = data._replace(zones="b")
        inputs = [free, *(None if sizes is None else broadcast(axes, sizes) for sizes in parameters)]
        form = Form(inputs, [free], Axes(along=group, loop="broadcast"), spell_out)
        forms += op.alternative(
            "layer-norm-as-arithmetic", form, writes=["Add", "Div", "Mul", "ReduceMean", "Sqrt", "Sub"]
        )
    return forms


def _per_channel(op: Op, axes: Axes) -> Form:
    data = operand("nc" + labels(len(op.dims()) - 2), op.dims(), "ncs")
    parameters = [operand("c", op.dims(position), "c") for position in range(1, len(op.node.inputs))]
    return Form([data, *parameters], [data], axes)


def batch_norm(op: Op) -> Sequence[Form]:
    is_inference = not op.integer("training_mode", 0) and len(op.node.outputs) == 1
    require(len(op.node.inputs) == 5, "lacks a parameter")
    require(is_inference and op.integer("spatial", 1), "computes statistics of its own")
    forms = [_per_channel(op, Axes(zoned(c="c"), single="nc", along="c", loop="copy"))]

    def as_arithmetic(new: NodeEditor) -> None:
        x, scale, bias, mean, variance = (new.node.operand(position) for position in range(5))
        gain = new.add("Div", scale, new.add("Sqrt", new.add("Add", variance, _epsilon(op))))
        new.become("Add", new.add("Mul", x, gain), new.add("Sub", bias, new.add("Mul", mean, gain)))

    is_float = all(value.dtype == TensorProto.FLOAT for value in filter(None, op.node.inputs))
    if is_float and not op.shows_rounding:
        data = forms[0].operands[0]._replace(zones="bc")
        rule = Axes(zoned(c="c"), single="c", loop="broadcast")
        form = Form([data, *forms[0].inputs[1:]], [data], rule, as_arithmetic)
        forms += op.alternative("batch-norm-as-arithmetic", form, writes=["Add", "Div", "Mul", "Sqrt", "Sub"])
    return forms


def instance_norm(op: Op) -> Sequence[Form]:
    space = labels(len(op.dims()) - 2)
    rule = Axes(zoned(n="n", c="c"), single="nc", spans=(("s", 1, 3),), along=space, fixed=space * op.shows_rounding)
    return [_per_channel(op, rule)]


def across_channels(op: Op) -> Sequence[Form]:
    """GroupNormalization and LRN, which mix neighbouring channels: only the spatial axes move."""
    if op.node.op != "LRN":
        op.pin_if_rounding_shows()
    data = operand("nc" + labels(len(op.dims()) - 2), op.dims(), "ncs")
    return [Form([data], [data], Axes(zoned(n="n", c="c"), single="nc", rigid=True))]
