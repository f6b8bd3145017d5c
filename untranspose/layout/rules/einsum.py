"""Einsum."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import TensorProto

from untranspose import quirks
from untranspose.analysis import is_stored, is_trained_layer
from untranspose.ir import Node
from untranspose.layout.forms.axes import Axes, Operand, labels, zoned
from untranspose.layout.forms.editor import NodeEditor
from untranspose.layout.forms.form import Form, Op, Port, PortGroup, require, value_at


def terms_of(node: Node) -> list[str]:
    """The terms of an Einsum, with that of its output last, and an ellipsis as one dot."""
    equation = "".join(str(node.attributes.get("equation", "")).split()).replace("...", ".")
    if "->" not in equation and equation.islower():  # runtimes disagree on how capitals sort
        once = sorted(label for label in equation if label.isalpha() and equation.count(label) == 1)
        equation += "->" + "." * ("." in equation) + "".join(once)
    return equation.replace("->", ",").split(",") if "->" in equation else []


def einsum(op: Op) -> Iterator[PortGroup]:
    """Each term may list its axes in any order, at the cost of the Transpose that the runtime then does inside."""
    node, terms = op.node, terms_of(op.node)
    if op.shows_rounding or len(terms) != len(node.inputs) + 1:
        return
    if forms := _as_matmul(op, terms):
        yield PortGroup.of(node, forms)
        return
    require(not quirks.may_divide_by_zero(node), "may get an empty operand, which crashes onnxruntime in some orders")
    ports: list[Port] = [*((node, position) for position in range(len(node.inputs))), node.output]
    for index, (term, port) in enumerate(zip(terms, ports, strict=True)):
        if (dims := op.codes.dims(value_at(port))) is None:
            continue
        dots = labels(len(dims) - len(term) + 1) * ("." in term)
        axes = term.replace(".", dots)
        if not len(set(axes)) == len(axes) == len(dims):
            continue

        def rewrite(new: NodeEditor, index: int = index) -> None:
            terms = terms_of(new.node)
            before, after = ("".join(slot[0].label for slot in new.frame.slots[zone]) for zone in "ab")
            terms[index] = before + "." * ("." in terms[index]) + after
            *inputs, output = terms
            new.node.set_attributes(equation=f"{','.join(inputs)}->{output}".replace(".", "..."))

        # The axes of an ellipsis stay together and in order.
        operand, rule = Operand(axes, dims, "aeb"), Axes(zoned(e=dots), rigid=True, fixed=dots)
        # This is the time of a Transpose, so undo the target's `weight`, which applies only to other operators.
        surcharge = op.target.costs.einsum_move / op.target.costs.weight
        forms = [Form([operand], [], rule._replace(surcharge=surcharge), rewrite)]
        if len(terms) == 3 and ("." in (ready := _as_matrices(*terms)[index])) == ("." in term):
            forms.insert(0, Form([operand], [], rule._replace(fixed=ready.replace(".", dots)), rewrite))
        yield PortGroup([port], forms)


def _as_matrices(left: str, right: str, result: str) -> tuple[str, str, str]:
    """The order of each term in which a product of two is a batched MatMul without any Transpose."""
    batch = "".join(label for label in result if label in left and label in right)
    rows, columns = ("".join(label for label in result if label not in other) for other in (right, left))
    summed = "".join(label for label in left if label not in result)
    return batch + rows + summed, batch + summed + columns, batch + rows + columns


def _as_matmul(op: Op, terms: list[str]) -> list[Form]:
    """A product of two terms as a MatMul, which saves the copies that Einsum makes."""
    shapes = [op.codes.dims(value) or () for value in (*op.node.inputs, op.node.output)]
    is_plain = all(t.isalpha() and len(set(t)) == len(t) == len(dims) for t, dims in zip(terms, shapes, strict=True))
    is_explicit = "->" in str(op.attributes["equation"])
    if len(terms) != 3 or not is_plain or not is_explicit or op.node.output.dtype != TensorProto.FLOAT:
        return []
    if is_stored(op.node.operand(1)) and not is_trained_layer(op.node):  # quantizers would take it for a weight
        return []
    left, right, result = names = ["".join(labels(1, start=ord(letter)) for letter in term) for term in terms]
    operands = list(map(Operand, names, shapes, ("bmk", "bkn", "bmn")))
    zone_of = {(True, True, True): "b", (True, False, True): "m", (True, True, False): "k", (False, True, True): "n"}
    zones = {label: zone_of.get((label in left, label in right, label in result), "") for label in "".join(names)}
    sizes = {pair for each in operands for pair in zip(each.labels, each.sizes, strict=True)}
    if len(sizes) != len(zones) or not all(zones.values()):  # it broadcasts, or sums within one term
        return []
    named = zoned(**{zone: "".join(label for label in zones if zones[label] == zone) for zone in "mkn"})
    # Einsum copies its result, and transposes each term that is not in a MatMul's order.
    in_order = [[each.zones.index(zones[label]) for label in each.labels] for each in operands]
    counts = list(map(op.codes.count, shapes))
    copied = counts[2] + sum(count for count, places in zip(counts, in_order, strict=True) if places != sorted(places))
    rule = Axes(named, single="mkn", surcharge=-copied / counts[2])
    form = Form(operands[:2], operands[2:], rule, lambda new: new.become("MatMul", *new.node.inputs))
    return op.alternative("einsum-as-matmul", form, writes=["MatMul"])
