"""Operators that work along axes which they name: reductions, Softmax, sorting, scans."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from untranspose import quirks
from untranspose.analysis import is_raw
from untranspose.ir import Value
from untranspose.layout.forms.axes import Axes, Operand, labels, zoned
from untranspose.layout.forms.editor import NodeEditor, follows_axis, typed
from untranspose.layout.forms.form import AxisRule, Form, Op, operand, pick, require
from untranspose.ops.traits import COPIES
from untranspose.ops.values import ORDER_FREE, POOL_AS_REDUCTION, SUMMING

_LONGEST_SUM = 1024  # a longer one as a MatMul would add too many weights to the file


def _without(axis_labels: str, dropped: str) -> str:
    return "".join(label for label in axis_labels if label not in dropped)


def along_computed_axes(op: Op, position: int) -> Sequence[Form]:
    """For an operator that keeps its rank and gets its axes at run time: a Gather maps them to their new places."""
    axes = labels(len(op.dims()))
    require(op.opset >= 11 and len(op.dims(position)) <= 1, "has axes that are only known at run time")

    def rewrite(new: NodeEditor) -> None:
        given = new.node.operand(position)
        new.node.set_input(position, new.add("Gather", typed(new.axes(axes), given), given))

    return [Form([Operand(axes, op.dims())], [operand(axes, op.output_dims())], Axes(rigid=True), rewrite)]


def reduce(op: Op) -> Sequence[Form]:
    if op.node.op not in ORDER_FREE:
        op.pin_if_rounding_shows()
    if op.is_computed(1) and quirks.keeps_dims(op.node):
        return along_computed_axes(op, 1)
    axes, named = labels(len(op.dims())), op.ints("axes", 1)
    reduced = pick(axes, named) if named else "" if op.integer("noop_with_empty_axes", 0) else axes
    kept = axes if quirks.keeps_dims(op.node) else _without(axes, reduced)

    def rewrite(new: NodeEditor) -> None:
        if named or 0 < len(new.axes(reduced)) < new.rank("b"):  # without `axes` it reduces every axis
            new.set(axes=sorted(new.axes(reduced)))

    rule = Axes(along=reduced, loop="reduce")
    return [
        Form([Operand(axes, op.dims())], [operand(kept, op.output_dims())], rule, rewrite),
        *_as_matmul(op, named or []),
    ]


def _as_matmul(op: Op, named: Sequence[int]) -> list[Form]:
    """A sum or mean over neighbouring axes as a product with one row of equal weights: fast if they are outer axes."""
    dims = op.dims()
    places = sorted(axis % len(dims) for axis in named)
    is_sum = op.node.op in SUMMING and op.node.output.dtype == TensorProto.FLOAT
    if not is_sum or not places or places != list(range(places[0], places[-1] + 1)):
        return []
    before, length, after = dims[: places[0]], math.prod(dims[place] for place in places), dims[places[-1] + 1 :]
    if length == 1 or not op.is_at_most(length, _LONGEST_SUM):
        return []
    is_rounded = op.node.op != "ReduceSum" and length.bit_count() > 1
    if is_rounded and _is_subtracted(op.node.output) and is_raw(op.node.operand()):
        return []  # 1/length is rounded, so a constant image minus its mean would no longer be exactly 0
    axes = labels(len(before)) + "k" + labels(len(after), start=len(before))

    def rewrite(new: NodeEditor) -> None:
        weights = np.full((1, length), 1 if new.node.op == "ReduceSum" else 1 / length, np.float32)
        new.become("MatMul", weights, new.node.operand())

    rule = Axes(zoned(k="k"), single="ks", along="k", whole="k", loop="columns")
    data, result = (Operand(axes, (*before, size, *after), "bks") for size in (length, 1))
    return op.alternative("sum-as-matmul", Form([data], [result], rule, rewrite), writes=["MatMul"])


def _is_subtracted(mean: Value) -> bool:
    return any(node.op == "Sub" or (node.op in COPIES and _is_subtracted(node.output)) for node in mean.readers)


def global_pool(op: Op) -> Sequence[Form]:
    """A pool over all of space, which in another layout is a reduction."""
    if op.node.op not in ORDER_FREE:
        op.pin_if_rounding_shows()
    space = labels(len(op.dims()) - 2)
    data, pooled = operand("nc" + space, op.dims(), "ncs"), operand("nc" + space, op.output_dims(), "ncs")
    pool = Axes(zoned(n="n", c="c"), single="nc", spans=(("s", 1, 3),), along=space, loop="reduce")
    forms = [Form([data], [pooled], pool)]
    reduction = POOL_AS_REDUCTION.get(op.node.op)

    def rewrite(new: NodeEditor) -> None:
        new.become(str(reduction), new.node.operand(), axes=sorted(new.axes(space)))

    if reduction and space:
        form = Form([data._replace(zones="b")], [pooled._replace(zones="b")], Axes(along=space, loop="reduce"), rewrite)
        forms += op.alternative("pool-as-reduction", form, writes=[reduction])
    return forms + _as_matmul(op, range(2, len(op.dims())))


def quantized_global_pool(op: Op) -> Sequence[Form]:
    """QLinearGlobalAveragePool, which takes its channels first or last, and sums integers."""
    space = labels(len(op.dims()) - 2)
    axes = f"n{space}c" if op.integer("channels_last", 0) else f"nc{space}"
    rule = Axes(zoned(n="n", c="c"), single="nc", spans=(("s", 1, 3),), along=space)

    def form(zones: str) -> Form:
        def rewrite(new: NodeEditor) -> None:
            new.node.set_attributes(channels_last=int(zones == "nsc"))

        return Form([operand(axes, op.dims(), zones)], [operand(axes, op.output_dims(), zones)], rule, rewrite)

    return [form("ncs"), form("nsc")]


def along(attribute: str = "axis", default: int = -1, *, strided: float = 0) -> AxisRule:
    """The rule of an operator that treats each line of its first input along one axis by itself.

    Its outputs have the same axes, and its other inputs are parameters. `attribute` names the axis. `strided` is
    the extra time, in moves of the tensor, that it takes along any axis but the last, unless the target gives one.
    """

    def rule(op: Op) -> Sequence[Form]:
        axes = labels(len(op.dims()))
        line = pick(axes, [op.integer(attribute, default)])
        kept = axes if quirks.keeps_dims(op.node) else _without(axes, line)
        outputs = [
            operand(kept, op.output_dims(position)) if op.has_output(position) else None
            for position in range(len(op.node.outputs))
        ]
        rewrite = follows_axis(line, attribute)
        return [Form([Operand(axes, op.dims())], outputs, Axes(along=line, whole=line, strided=strided), rewrite)]

    return rule


def lp_normalization(op: Op) -> Sequence[Form]:
    op.pin_if_rounding_shows()
    return along()(op)


def softmax(op: Op) -> Sequence[Form]:
    """Softmax, LogSoftmax and Hardmax: along one axis, or before opset 13 over all axes from that one on."""
    if op.opset >= 13:
        return along()(op)
    axes = labels(len(op.dims()))
    group = axes[axes.index(pick(axes, [op.integer("axis", 1)])) :]
    keeps_order = op.shows_rounding or op.node.op == "Hardmax"  # Hardmax gives a tie to the first element
    data = Operand(axes, op.dims(), "br")

    def rewrite(new: NodeEditor) -> None:
        new.node.set_attributes(axis=new.rank("b"))

    rule = Axes(zoned(r=group), spans=(("r", 1, len(axes)),), along=group, fixed=group * keeps_order)
    return [Form([data], [data], rule, rewrite)]


def cumulative(op: Op) -> Sequence[Form]:
    """CumSum and CumProd, whose axis is an input."""
    if op.is_computed(1):
        return along_computed_axes(op, 1)
    axes = labels(len(op.dims()))
    line = pick(axes, op.ints("axis", 1) or [])
    require(len(line) == 1, "names no single axis")

    def rewrite(new: NodeEditor) -> None:
        new.set_constant(1, new.top(line)[0], new.node.operand(1))

    data = Operand(axes, op.dims())
    return [Form([data], [data], Axes(along=line, whole=line, loop="gather"), rewrite)]


def mean_variance(op: Op) -> Sequence[Form]:
    op.pin_if_rounding_shows()
    axes = labels(len(op.dims()))
    reduced = pick(axes, op.node.attributes.get("axes", (0, 2, 3)))
    require(reduced, "names no axis")

    def rewrite(new: NodeEditor) -> None:
        new.node.set_attributes(axes=tuple(sorted(new.axes(reduced))))

    data = Operand(axes, op.dims())
    return [Form([data], [data], Axes(along=reduced, rigid=True), rewrite)]


def fourier(op: Op) -> Sequence[Form]:
    """DFT, whose last axis holds the real and the imaginary part. Its axis is an input since opset 20."""
    axes = labels(len(op.dims()) - 1) + "z"
    line = pick(axes, [op.integer("axis", 1)] if op.opset < 20 else op.ints("axis", 2) or [-2])
    require(len(axes) >= 3 and len(line) == 1 and line != "z", "names no axis of a signal")
    rule, rewrite = Axes(zoned(z="z"), single="z", along=line, rigid=True), follows_axis(line)
    return [Form([Operand(axes, op.dims(), "bz")], [operand(axes, op.output_dims(), "bz")], rule, rewrite)]


def determinant(op: Op) -> Sequence[Form]:
    batch = labels(len(op.dims()) - 2)
    rule = Axes(zoned(r="r", c="c"), single="rc", whole="rc")
    return [Form([operand(batch + "rc", op.dims(), "brc")], [operand(batch, op.output_dims())], rule)]
