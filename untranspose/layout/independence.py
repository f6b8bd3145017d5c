"""Which axes an operator treats independently, as its axis rule tells."""

from __future__ import annotations

from collections.abc import Iterator

from untranspose.ir import Node
from untranspose.layout.forms.form import Form, Op, PinnedError
from untranspose.layout.memory.codes import SizeCodes
from untranspose.layout.memory.views import perm_of
from untranspose.layout.rules import RULES, port_groups
from untranspose.targets import PORTABLE


def aligned_axes(node: Node, axis: int, codes: SizeCodes) -> dict[int, int] | None:
    """If each position along an axis of the result is computed by itself: the inputs that have that axis, and where.

    The same node on some of those positions of these inputs, and on all of the others, gives those of the result.
    """
    if node.op == "Transpose":
        return {0: perm_of(node, len(node.output.shape or ()))[axis]}
    if len(node.outputs) != 1 or (axis == 1 and node.attributes.get("group", 1) != 1):  # groups count channels
        return None
    try:
        groups = port_groups(Op(node, codes, PORTABLE, False)) if node.op in RULES else []
    except PinnedError:
        return None
    return next(
        (found for group in groups for form in group.forms for found in _aligned_in(form, node, axis, codes)), None
    )


def _aligned_in(form: Form, node: Node, axis: int, codes: SizeCodes) -> Iterator[dict[int, int]]:
    result, axes = form.outputs[0], form.axes
    if result is None or result.sizes != codes.dims(node.output) or axes.rigid:
        return
    label, aligned = result.labels[axis], {}
    if label in axes.along + axes.whole + axes.fixed + axes.ragged:
        return
    for position, operand in enumerate(form.inputs):
        size = dict(zip(operand.labels, operand.sizes, strict=True)).get(label, 1) if operand else 1
        if operand and size != 1:
            dims = codes.dims(node.input(position)) or ()
            missing = len(operand.sizes) - len(dims)  # leading axes that broadcasting adds
            if size != result.sizes[axis] or operand.sizes[missing:] != dims:
                return
            aligned[position] = operand.labels.index(label) - missing
    if aligned:
        yield aligned
