"""Forms that exist only to save time, and that a target asks for by name. They join the forms of an operator's rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
from onnx import TensorProto

from untranspose.layout.forms import Axes, Form, Op, Operand, PinnedError, labels, operand, pick, require, zoned
from untranspose.layout.forms.editor import Rewrite
from untranspose.layout.ties import einsum_terms

_PER_AXIS = ("kernel_shape", "strides", "dilations")
_LONGEST_SUM = 1024  # its row of weights goes into the file


def _planar_conv(op: Op) -> Form:
    """A 1-D Conv as a 2-D one of height 1, for which onnxruntime has kernels on blocked channels."""
    dims, kernel, result, groups = op.dims(), op.dims(1), op.output_dims(), op.integer("group", 1)
    require(len(dims) == 3 and op.is_constant(1), "is no 1-D Conv with constant weights")
    require(kernel[2] > 1, "is a plain matrix product, which gains less than reordering into blocks costs")
    require(result[1] % 8 == 0 and dims[1] % 8 == 0 and groups in (1, dims[1]), "has channels that fill no blocks")

    def lifted(channels: str, sizes: tuple[int, ...]) -> Operand:
        return Operand(channels + "hw", (*sizes[:2], 1, sizes[2]), channels + "s")

    def rewrite(new: Rewrite) -> None:
        old = new.node.attributes
        new.node.set_attributes(**{name: (1, *old[name]) for name in _PER_AXIS if old.get(name)})
        if pads := old.get("pads"):
            new.node.set_attributes(pads=(0, pads[0], 0, pads[1]))

    inputs = [lifted("nc", dims), lifted("mg", kernel), operand("m", op.dims(2), "m") if op.has(2) else None]
    rule = Axes(zoned(n="n", c="c", m="m", g="g"), single="ncmg", fixed="hw", rigid=True, surcharge=-0.5)
    return Form(inputs, [lifted("nm", result)], rule, rewrite)


def _sum_as_matmul(op: Op) -> Form:
    """A sum or mean over axes that are not innermost, as a product with one row of equal weights."""
    dims = op.dims()
    named = range(2, len(dims)) if op.node.op == "GlobalAveragePool" else op.ints("axes", 1) or []
    places = sorted(map(labels(len(dims)).index, pick(labels(len(dims)), named)))
    require(places and places == list(range(places[0], places[-1] + 1)), "reduces axes that are no neighbours")
    before, length, after = dims[: places[0]], math.prod(dims[place] for place in places), dims[places[-1] + 1 :]
    require(op.codes.is_static(length) and 1 < length <= _LONGEST_SUM, "reduces an axis of unknown or great length")
    axes = labels(len(before)) + "k" + labels(len(after), start=len(before))

    def rewrite(new: Rewrite) -> None:
        weights = np.full((1, length), 1 if new.node.op == "ReduceSum" else 1 / length, np.float32)
        new.become("MatMul", new.node.graph.constant(weights, f"{new.node.output.name}_weights"), new.node.operand())

    rule = Axes(zoned(k="k"), single="ks", along="k", whole="k", loop="columns")
    data, result = (Operand(axes, (*before, size, *after), "bks") for size in (length, 1))
    return Form([data], [result], rule, rewrite)


def _einsum_as_matmul(op: Op) -> Form:
    """A product of two terms as the MatMul that it is, without the copies that Einsum makes around it."""
    require("->" in str(op.attributes.get("equation", "")), "leaves its output implicit")
    terms = einsum_terms(op.node)
    require(len(op.node.inputs) == 2 and len(terms) == 3, "is no product of two terms")
    require(all(term.isalpha() and len(set(term)) == len(term) for term in terms), "has an ellipsis or a diagonal")
    names = {letter: labels(1, start=ord(letter)) for letter in "".join(terms)}
    left, right, result = ("".join(names[letter] for letter in term) for term in terms)
    operands = [operand(left, op.dims(), "bmk"), operand(right, op.dims(1), "bkn")]
    operands.append(operand(result, op.output_dims(), "bmn"))
    sizes = {pair for each in operands for pair in zip(each.labels, each.sizes, strict=True)}
    require(len(sizes) == len(names), "broadcasts")
    zone_of = {(True, True, True): "b", (True, False, True): "m", (True, True, False): "k", (False, True, True): "n"}
    zones = {label: zone_of.get((label in left, label in right, label in result)) for label in names.values()}
    require(all(zones.values()), "sums within one term")
    named = zoned(**{zone: "".join(label for label in zones if zones[label] == zone) for zone in "mkn"})
    # Einsum copies its result, and transposes each term that does not lie as a MatMul's would.
    in_order = [[each.zones.index(str(zones[label])) for label in each.labels] for each in operands]
    counts = [op.codes.nominal(math.prod(each.sizes)) for each in operands]
    copied = counts[2] + sum(count for count, places in zip(counts, in_order, strict=True) if places != sorted(places))
    rule = Axes(named, single="mkn", surcharge=-copied / counts[2])
    return Form(operands[:2], operands[2:], rule, lambda new: new.become("MatMul", *new.node.inputs))


_FORMS: dict[str, tuple[str, Callable[[Op], Form]]] = {
    "Conv": ("planar-conv", _planar_conv),
    "Einsum": ("einsum-as-matmul", _einsum_as_matmul),
    "GlobalAveragePool": ("sum-as-matmul", _sum_as_matmul),
    "ReduceMean": ("sum-as-matmul", _sum_as_matmul),
    "ReduceSum": ("sum-as-matmul", _sum_as_matmul),
}


def faster_forms(op: Op) -> Iterator[Form]:
    name, make = _FORMS.get(op.node.op, ("", None))
    if make and name in op.target.forms and not op.is_exact and op.node.output.dtype == TensorProto.FLOAT:
        with suppress(PinnedError):
            yield make(op)
