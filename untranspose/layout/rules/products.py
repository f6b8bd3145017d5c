"""Matrix products and attention, with their equivalent forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product

from untranspose.analysis import is_stored
from untranspose.layout.forms.axes import Axes, Operand, labels, zoned
from untranspose.layout.forms.editor import NodeEditor
from untranspose.layout.forms.form import Form, Op, broadcast, operand, require
from untranspose.ops.types import KERNEL_FLOATS

_MATRICES = Axes(zoned(m="m", k="k", n="n"), single="mkn")
_ROWS = Axes(zoned(k="k", n="n"), single="kn")


def _swap_operands(new: NodeEditor) -> None:
    new.node.set_inputs([new.node.operand(1), new.node.operand(0), *new.node.inputs[2:]])


def _dense(op: Op, weights: int) -> tuple[Operand, Operand, Operand]:
    """The operands of a product with one matrix, where every leading axis only counts rows."""
    rows = labels(len(op.dims()) - 1)
    data, result = operand(rows + "k", op.dims(), "bk"), operand(rows + "n", op.output_dims(), "bn")
    return data, operand("kn", op.dims(weights), "kn"), result


def _as_conv(op: Op, data: Operand, weights: Operand, result: Operand, *bias: Operand | None) -> list[Form]:
    """A dense layer on channels-first data is a 1×1 Conv. Unlike a MatMul, a Conv refuses an empty image."""
    output = op.node.output
    if not op.is_constant(1) or output.dtype not in KERNEL_FLOATS:
        return []
    rows = data.labels.replace("k", "")
    kernel = Operand(weights.labels + rows, weights.sizes + (1,) * len(rows), "nks")
    rule = Axes(zoned(k="k", n="n"), single="bkn", spans=(("s", 1, 3),), filled=("s", op.codes.zeros(data.sizes)))

    def rewrite(new: NodeEditor) -> None:
        new.become("Conv", *new.node.inputs, kernel_shape=(1,) * new.rank("s"))

    form = Form([data._replace(zones="bks"), kernel, *bias], [result._replace(zones="bns")], rule, rewrite)
    return op.alternative("dense-as-conv", form, writes=["Conv"])


def _per_head(data: Operand, weights: Operand, result: Operand) -> Form:
    """A batched MatMul with one matrix for each attention head writes the heads outside the rows."""
    spread = Operand(data.labels + "n", (*data.sizes, 1), "bhmk")
    rule = Axes(zoned(k="k", hn="n"), single="hmkn")
    return Form([spread, weights._replace(zones="hkn")], [result._replace(zones="bhmn")], rule)


def _gemm_forms(op: Op, first: str, second: str, bias: Operand | None) -> list[Form]:
    """Gemm's flags transpose either operand, and exchanging the operands transposes the result."""

    def form(left: str, right: str, result: str) -> Form:
        def rewrite(new: NodeEditor) -> None:
            flags = [left != result[0] + "k", right != "k" + result[1]]
            if result == "nm":
                flags = [right != "nk", left != "km"]
                _swap_operands(new)
            new.node.op = "Gemm"
            new.node.set_attributes(transA=int(flags[0]) or None, transB=int(flags[1]) or None)

        inputs = [operand(first, op.dims(), left), operand(second, op.dims(1), right)]
        addend = bias and bias._replace(zones=result)
        return Form([*inputs, addend], [operand("mn", op.output_dims(), result)], _MATRICES, rewrite)

    lefts = [first, first[::-1]][: 2 - op.is_constant(0)]
    rights = [second, second[::-1]][: 2 - op.is_constant(1)]
    may_swap = _may_swap(op) and op.target.price_of("swapped-matmul", ()) is not None
    results = ["mn", "nm"][: 1 + may_swap]
    return [form(left, right, result) for result, left, right in product(results, lefts, rights)]


def _with_vector(op: Op, position: int) -> list[Form]:
    """The product with the vector at `position`, on either side of it."""
    vector, dims = operand("k", op.dims(position), "k"), op.dims(1 - position)
    kept = labels(len(dims) - 1)
    axes = kept + "k" if position else kept[:-1] + "k" + kept[-1:]

    def form(zones: str, rewrite: Callable[[NodeEditor], None] | None) -> Form:
        inputs = [operand(axes, dims, zones), vector]
        result = operand(kept, op.output_dims(), zones.replace("k", ""))
        return Form(inputs if position else inputs[::-1], [result], Axes(zoned(k="k"), single="kn"), rewrite)

    present, swapped = ("bk", "bkn") if position else ("bkn", "bk")
    return [form(present, None), *op.alternative("swapped-matmul", form(swapped, _swap_operands)) * _may_swap(op)]


def _may_swap(op: Op) -> bool:
    """A constant first operand must stay first. Quantizers would take it for a weight if it came second."""
    return not is_stored(op.node.operand())


def matmul(op: Op) -> Sequence[Form]:
    left, right = op.dims(), op.dims(1)
    if min(len(left), len(right)) < 2:
        op.pin_if_rounding_shows()
        return _with_vector(op, int(len(right) == 1))
    forms, is_float = [], op.node.output.dtype in KERNEL_FLOATS
    if len(right) == 2:
        data, weights, result = _dense(op, 1)
        if op.shows_rounding:  # only the rows may move, which reorders no sum
            return [Form([data, weights], [result], _ROWS._replace(whole="kn"))]
        forms.append(Form([data, weights], [result], _ROWS))
        forms += _as_conv(op, data, weights, result)
        if op.is_constant(1):
            forms += op.alternative("per-head-matmul", _per_head(data, weights, result))
    op.pin_if_rounding_shows()
    batch = labels(max(len(left), len(right)) - 2)

    def batched(zones: Sequence[str], rewrite: Callable[[NodeEditor], None] | None, surcharge: float) -> Form:
        inputs = [broadcast(batch + "mk", left, zones[0]), broadcast(batch + "kn", right, zones[1])]
        result = operand(batch + "mn", op.output_dims(), zones[2])
        return Form(inputs, [result], _MATRICES._replace(surcharge=surcharge), rewrite)

    forms.append(batched(("bmk", "bkn", "bmn"), None, 0))
    if len(left) == len(right) == 2 and is_float and op.opset >= 11:
        forms += op.alternative("matmul-as-gemm", *_gemm_forms(op, "mk", "kn", None), writes=["Gemm"])
    swapped = batched(
        ("bkm", "bnk", "bnm"), _swap_operands, op.target.costs.unpacked_weights * is_stored(op.node.operand(1))
    )
    return forms + op.alternative("swapped-matmul", swapped) * _may_swap(op)


def gemm(op: Op) -> Sequence[Form]:
    op.pin_if_rounding_shows()
    first, second = "km" if op.integer("transA", 0) else "mk", "nk" if op.integer("transB", 0) else "kn"
    forms = _gemm_forms(op, first, second, broadcast("mn", op.dims(2)) if op.has(2) else None)
    columns = op.output_dims()[1:]
    is_dense = op.attributes.get("alpha", 1) == op.attributes.get("beta", 1) == 1
    has_plain_bias = not op.has(2) or op.dims(2) in (columns, (1, *columns))
    if is_dense and has_plain_bias:
        data, weights, result = operand(first, op.dims()), operand(second, op.dims(1)), operand("mn", op.output_dims())
        forms += _as_conv(op, data, weights, result, Operand("n", columns, "n") if op.has(2) else None)
    return forms


def integer_matmul(op: Op) -> Sequence[Form]:
    """MatMulInteger and QLinearMatMul with one matrix, where only the rows move."""
    weights, per_row, per_column = (1, [2], [3]) if op.node.op == "MatMulInteger" else (3, [1, 2, 6, 7], [4, 5])
    require(len(op.dims(weights)) == 2, "has a batch of matrices")
    require(all(math.prod(op.dims(at)) == 1 for at in filter(op.has, per_row)), "quantizes row by row")
    require(all(len(op.dims(at)) <= 1 for at in filter(op.has, per_column)), "has a batch of zero points")
    data, _, result = _dense(op, weights)
    return [Form([data], [result], _ROWS._replace(whole="kn"))]


def attention(op: Op) -> Sequence[Form]:
    """Attention takes its heads as an axis ahead of the tokens, or packed into the last axis."""
    op.pin_if_rounding_shows()
    require(not any(op.node.inputs[6:]) and not op.has_output(3), "has a cache of fixed length, or gives its scores")
    shapes = [op.dims(), op.dims(1), op.dims(2), op.output_dims()]
    require(all(len(dims) == 4 for dims in shapes), "has its heads packed already")
    heads = op.dims()[1], op.dims(1)[1]
    require(all(map(op.is_static, heads)), "has a number of heads that is only known at run time")
    # Each operand has labels and zones of its own, and `fixed` keeps their order: all four are packed, or none.
    names = [labels(4, start=4 * index) for index in range(4)]
    zone_names = ["ABC", "DEF", "GHI", "JKL"]
    parts = [part for name in names for part in (name[0], name[2], name[1] + name[3])]  # batch, tokens, heads and depth
    zones, fixed = tuple(zip("".join(zone_names), parts, strict=True)), "".join(parts)
    packed = [operand(*described) for described in zip(names, shapes, zone_names, strict=True)]

    def rewrite(new: NodeEditor) -> None:
        new.node.set_attributes(q_num_heads=heads[0], kv_num_heads=heads[1])

    rule = Axes(zones, single="".join(zone_names), fixed=fixed)
    return op.alternative("packed-heads", Form(packed[:3], packed[3:], rule, rewrite))


def rotary_embedding(op: Op) -> Sequence[Form]:
    """Like Attention, it can take its heads packed into the last axis."""
    data = operand("nhtd", op.dims(), "ntd")
    require(op.is_static(heads := data.sizes[1]), "has a number of heads that is only known at run time")
    rule = Axes(zoned(n="n", t="t", d="hd"), single="ntd", fixed="nthd")
    return op.alternative(
        "packed-heads", Form([data], [data], rule, lambda new: new.node.set_attributes(num_heads=heads))
    )
