"""Operators whose operands turn independently: each value that control flow passes on, each term of an Einsum."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from untranspose import quirks
from untranspose.ir import Node, Value
from untranspose.layout.forms import Axes, Form, Op, Operand, labels, require, zoned
from untranspose.layout.forms.editor import Rewrite
from untranspose.layout.memory.codes import SizeCodes

# Where an operator meets a tensor: the value that it writes, or the node and position at which it reads one.
Port = Value | tuple[Node, int]

_RIGID = Axes(rigid=True)


class Tie(NamedTuple):
    """Ports whose layouts are chosen together, and the forms with one operand for each."""

    ports: Sequence[Port]
    forms: Sequence[Form]


def value_at(port: Port) -> Value:
    return port if isinstance(port, Value) else port[0].operand(port[1])


def same_order(codes: SizeCodes, ports: Sequence[Port], stacked: Port | None = None) -> Iterator[Tie]:
    """Tensors with the same axes. A `stacked` one has one more ahead of them, which counts iterations."""
    shapes = [codes.dims(value_at(port)) for port in ports]
    if None in shapes or len({len(dims or ()) for dims in shapes}) != 1:
        return
    operands = [Operand(labels(len(dims)), dims) for dims in shapes if dims is not None]
    if stacked is None:
        yield Tie(ports, [Form(operands, [], _RIGID)])
    elif (dims := codes.dims(value_at(stacked))) is not None and len(dims) == len(operands[0].sizes) + 1:
        operands.append(Operand("t" + operands[0].labels, dims, "tb"))
        yield Tie([*ports, stacked], [Form(operands, [], Axes(zoned(t="t"), single="t", rigid=True))])


def ties(op: Op) -> list[Tie]:
    return list({"CastLike": _cast_like, "Einsum": _einsum}.get(op.node.op, _control_flow)(op))


def _cast_like(op: Op) -> Iterator[Tie]:
    """Its second input only gives a type, in whatever layout it comes."""
    for ports in list[list[Port]]([[(op.node, 0), op.node.output], [(op.node, 1)]]):
        if (dims := op.codes.dims(value_at(ports[0]))) is not None:
            yield Tie(ports, [Form([Operand(labels(len(dims)), dims)] * len(ports), [])])


def _control_flow(op: Op) -> Iterator[Tie]:
    node = op.node
    if not node.subgraphs:
        return
    body, results = node.subgraphs[0], node.outputs
    if node.op == "If":
        for index, result in enumerate(results):
            if all(branch.sink.input(index) for branch in node.subgraphs):
                yield from same_order(op.codes, [*((branch.sink, index) for branch in node.subgraphs), result])
        return
    # A Loop's inputs start with a count and a condition, and its body's outputs with a condition.
    skipped, condition, scanned = (2, 1, 0) if node.op == "Loop" else (0, 0, op.integer("num_scan_inputs", 0))
    carried = len(node.inputs) - skipped - scanned
    if op.opset < 9 or len(body.inputs) != len(node.inputs) or len(body.outputs) != condition + len(results):
        return
    for index, result in enumerate(results):
        returned = body.sink, condition + index
        if index < carried and op.has(skipped + index):
            yield from same_order(op.codes, [(node, skipped + index), body.inputs[skipped + index], returned, result])
        elif index >= carried and not any(node.attributes.get("scan_output_axes", ())):
            yield from same_order(op.codes, [returned], stacked=result)
    if not any(node.attributes.get("scan_input_axes", ())):
        for index in range(carried, carried + scanned):
            yield from same_order(op.codes, [body.inputs[index]], stacked=(node, index))


def einsum_terms(node: Node) -> list[str]:
    """The terms of an Einsum, with that of its output last, and an ellipsis as one dot."""
    equation = "".join(str(node.attributes.get("equation", "")).split()).replace("...", ".")
    if "->" not in equation and equation.islower():  # runtimes disagree on how capitals sort
        once = sorted(label for label in equation if label.isalpha() and equation.count(label) == 1)
        equation += "->" + "." * ("." in equation) + "".join(once)
    return equation.replace("->", ",").split(",") if "->" in equation else []


def _einsum(op: Op) -> Iterator[Tie]:
    """A term may list its axes in any order, but the runtime then transposes inside the operator, which is charged."""
    node, terms = op.node, einsum_terms(op.node)
    if op.is_exact or len(terms) != len(node.inputs) + 1:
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

        def rewrite(new: Rewrite, index: int = index) -> None:
            terms = einsum_terms(new.node)
            before, after = ("".join(slot[0].label for slot in new.frame.slots[zone]) for zone in "ab")
            terms[index] = before + "." * ("." in terms[index]) + after
            *inputs, output = terms
            new.node.set_attributes(equation=f"{','.join(inputs)}->{output}".replace(".", "..."))

        # The axes of an ellipsis stay together and in order.
        operand, rule = Operand(axes, dims, "aeb"), Axes(zoned(e=dots), rigid=True, fixed=dots)
        # A move inside the operator is a move on every target. Above 1, or a tie would hide it there.
        forms = [Form([operand], [], rule._replace(surcharge=1.25 / op.target.costs.weight), rewrite)]
        if len(terms) == 3 and ("." in (ready := _as_matrices(*terms)[index])) == ("." in term):
            forms.insert(0, Form([operand], [], rule._replace(fixed=ready.replace(".", dots)), rewrite))
        yield Tie([port], forms)


def _as_matrices(left: str, right: str, result: str) -> tuple[str, str, str]:
    """The order of each term in which a product of two is a batched MatMul as it stands."""
    batch = "".join(label for label in result if label in left and label in right)
    rows, columns = ("".join(label for label in result if label not in other) for other in (right, left))
    summed = "".join(label for label in left if label not in result)
    return batch + rows + summed, batch + summed + columns, batch + rows + columns
