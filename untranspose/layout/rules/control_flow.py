"""If, Loop and Scan. Each value that they pass into or out of a subgraph has a layout of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from untranspose.layout.forms.axes import Axes, Operand, labels, zoned
from untranspose.layout.forms.form import Form, Op, Port, PortGroup, value_at
from untranspose.layout.memory.codes import SizeCodes


def same_order(codes: SizeCodes, ports: Sequence[Port], stacked: Port | None = None) -> Iterator[PortGroup]:
    """Ports that must have the same permutation. A `stacked` one has an extra first axis for the iterations."""
    shapes = [codes.dims(value_at(port)) for port in ports]
    if None in shapes or len({len(dims or ()) for dims in shapes}) != 1:
        return
    operands = [Operand(labels(len(dims)), dims) for dims in shapes if dims is not None]
    if stacked is None:
        yield PortGroup(ports, [Form(operands, [], Axes(rigid=True))])
    elif (dims := codes.dims(value_at(stacked))) is not None and len(dims) == len(operands[0].sizes) + 1:
        operands.append(Operand("t" + operands[0].labels, dims, "tb"))
        yield PortGroup([*ports, stacked], [Form(operands, [], Axes(zoned(t="t"), single="t", rigid=True))])


def control_flow(op: Op) -> Iterator[PortGroup]:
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
