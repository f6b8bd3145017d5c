"""Follows an axis through a node that neither mixes nor reorders the positions along it.

Whatever acts along that axis alone (a scale for each channel, a layer, a Slice) can then move to the other side of the
node, as far as indices go. Whether the node's arithmetic allows it too is for the caller to check.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple

from untranspose.ir import Node, Value
from untranspose.ir.sizes import Shape, Size, exact_div, product
from untranspose.layout.forms.form import Form, Op, PinnedError
from untranspose.layout.memory.codes import SizeCodes, codes_of_all_sizes
from untranspose.layout.memory.views import perm_of
from untranspose.layout.rules import RULES, port_groups
from untranspose.ops.traits import RESHAPES, RESIZES
from untranspose.passes import resizes
from untranspose.passes.padding import pads_of
from untranspose.rewrite import Builder, DeclinedError, require
from untranspose.targets import PORTABLE


class Place(NamedTuple):
    """Where the followed axis lies in a value. A Reshape may have merged it with its neighbours."""

    axis: int  # counted from the end, as in broadcasting
    length: Size  # of the followed axis
    inner: Size = 1  # the product of the axes that are merged in behind it

    def is_whole_axis(self, value: Value) -> bool:
        return (value.shape or ())[self.axis] == self.length


def places_before(node: Node, place: Place, build: Builder) -> dict[int, Place]:
    """For a place in the result: the place in each input that has the axis. Empty if the node works along it."""
    before, after = source.shape if (source := node.input(0)) else None, node.output.shape
    if before is None or not after or len(node.outputs) != 1:
        return {}
    if node.op in RESHAPES:
        return {0: found} if (found := _reshaped(place, after, before)) else {}
    if node.op == "Transpose":
        return {0: place._replace(axis=perm_of(node, len(after))[place.axis] % len(after) - len(after))}
    with suppress(DeclinedError, PinnedError):
        # Their axis rules also restrict axes that the node leaves alone, so they are handled here.
        if node.op in RESIZES:
            return {0: place} if resizes.leaves_alone(node, place.axis) else {}
        if node.op == "Pad":
            return {0: place} if pads_of(node, len(after))[place.axis] == (0, 0) else {}
        if node.op == "Tile":
            return {0: place} if len(before) == len(after) and before[place.axis] == after[place.axis] else {}
        return {at: place._replace(axis=axis) for at, axis in by_axis_rule(node, place.axis, build).items()}
    return {}


def place_after(node: Node, place: Place, build: Builder) -> Place | None:
    """For a place in the first input: the place in the result."""
    before, after = node.operand().shape or (), node.output.shape or ()
    if node.op in RESHAPES:
        return _reshaped(place, before, after)
    candidates = (place._replace(axis=axis) for axis in range(-len(after), 0))
    return next((each for each in candidates if places_before(node, each, build).get(0) == place), None)


def rebuilt(node: Node, inputs: Sequence[Value | None], place: Place, length: Size, build: Builder) -> Value:
    """`node` on inputs in which the followed axis has another length. `place` is where it lies in the result."""
    if node.op in RESHAPES and inputs[0]:
        return build.reshape(inputs[0], with_length(node.output.shape or (), place, length))
    if node.op in RESIZES and inputs[0]:
        return resizes.resized(node, inputs[0], place.axis, build)
    return build.like(node, *inputs)


def with_length(shape: Shape, place: Place, length: Size) -> Shape:
    others = exact_div(shape[place.axis], place.length)
    assert others is not None
    return (*shape[: place.axis], others * length, *shape[place.axis :][1:])


def spans_of(concat: Node, axis: int) -> list[range] | None:
    """The positions along `axis` that each input of a Concat fills. None if it joins along another axis."""
    if (concat.attributes.get("axis", 1) - axis) % len(concat.output.shape or ()):
        return None
    sizes = [size for each in concat.inputs if each and each.shape and isinstance(size := each.shape[axis], int)]
    require(len(sizes) == len(concat.inputs) and all(sizes), "an input of the Concat is empty or of unknown size")
    return [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def _reshaped(place: Place, old: Shape, new: Shape) -> Place | None:
    return min(places_in(place, old, new), key=lambda each: new[each.axis] != place.length, default=None)


def places_in(place: Place, old: Shape, new: Shape) -> list[Place]:
    """The places with the same stride in memory that lie within one axis of `new`. A length of 1 fits several."""
    stride, found = product(old[place.axis :][1:]) * place.inner, []
    for axis in range(-len(new), 0):
        inner = exact_div(stride, product(new[axis:][1:]))
        if inner is not None and new[axis] != 0 and exact_div(new[axis], inner * place.length) is not None:
            found.append(Place(axis, place.length, inner))
    return found


def by_axis_rule(node: Node, axis: int, build: Builder) -> dict[int, int]:
    """The inputs that have this axis of the result, and where."""
    is_grouped = node.attributes.get("group", 1) != 1 and axis == 1 - len(node.output.shape or ())
    if node.op not in RULES or is_grouped:  # the attribute counts channels, so their number cannot change
        return {}
    codes = build.once(codes_of_all_sizes)
    forms = (form for group in port_groups(Op(node, codes, PORTABLE, False)) for form in group.forms)
    return next(filter(None, (_in_form(form, node, axis, codes) for form in forms)), {})


def _in_form(form: Form, node: Node, axis: int, codes: SizeCodes) -> dict[int, int]:
    result, rule, found = form.outputs[0], form.axes, {}
    if result is None or result.sizes != codes.dims(node.output) or rule.rigid:
        return {}
    if (label := result.labels[axis]) in rule.along + rule.whole + rule.fixed + rule.ragged:
        return {}
    for position, operand in enumerate(form.inputs):
        if operand and label in operand.labels:
            at, dims = operand.labels.index(label) - len(operand.labels), codes.dims(node.input(position)) or ()
            if operand.sizes[at] == 1 and (result.sizes[axis] != 1 or -at > len(dims)):
                continue  # it is broadcast along the axis
            if operand.sizes[at] != result.sizes[axis] or operand.sizes[-len(dims) :] != dims:
                return {}
            found[position] = at
    return found
