"""Running an operator at another rank, by merging, splitting and dropping the axes that it treats alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, islice, pairwise
from typing import NamedTuple

from untranspose.ir import Model, Node, Value, substitute
from untranspose.layout.forms.editor import NodeEditor
from untranspose.layout.forms.form import Form, Op, PinnedError, PortGroup, require, value_at
from untranspose.layout.forms.frames import Frame, Layout, fitter_for
from untranspose.layout.memory import orders
from untranspose.layout.memory.chains import Link
from untranspose.layout.memory.orders import Dims
from untranspose.layout.rules import port_groups
from untranspose.layout.solver.costs import Pricing
from untranspose.ops.traits import RESHAPES
from untranspose.shapes import UnwritableError

_MOST_SHAPES = 64  # the most shapes that are tried for one operator


def tiles(size: int, step: int) -> int:
    return -(-size // step)


def rank_of(node: Node) -> int:
    """The highest rank among a node's inputs and outputs."""
    return max((len(value.shape or ()) for value in (*node.inputs, *node.outputs) if value), default=0)


def before_reshapes(value: Value) -> Value:
    """The earliest value that has the same elements in the same order."""
    while (node := value.producer) is not None and node.op in RESHAPES and node.operand().shape is not None:
        value = node.operand()
    return value


class Fit(NamedTuple):
    """An operator on its operands in other shapes. No sum is reordered, so it is safe ahead of a quantizer too."""

    group: PortGroup
    form: Form
    frame: Frame

    @property
    def shapes(self) -> list[tuple[Value, Dims]]:
        return [(value_at(port), each.dims) for port, each in zip(self.group.ports, self.frame.layouts, strict=True)]


def refit(node: Node, fit: Fit, pricing: Pricing) -> tuple[Value, ...]:
    """Replace `node` by the same operator between Reshapes, and return the results."""
    group, form, frame = fit
    inputs, results = list(node.inputs), {}
    for port, layout in zip(group.ports, frame.layouts, strict=True):
        if isinstance(port, Value):
            results[port] = layout.dims
        else:
            inputs[port[1]] = reshaped(node, value_at(port), layout.dims, pricing)
    new = node.graph.add_node(node.op, inputs, [old.name and f"{old.name}_merged" for old in node.outputs])
    new.attributes = node.attributes
    if form.rewrite is not None:
        form.rewrite(NodeEditor(new, frame))
    for old, value in zip(node.outputs, new.outputs, strict=True):
        value.dtype, value.shape = old.dtype, pricing.codes.shape(results[old]) if old in results else old.shape
    changes = {
        old: reshaped(node, value, pricing.codes.dims(old) or (), pricing) if old in results else value
        for old, value in zip(node.outputs, new.outputs, strict=True)
        if old.uses
    }
    name, node.name = node.name, ""
    for old, value in changes.items():
        substitute(old, value, is_new=True)
    new.name = name
    return tuple(changes.values())


def reshaped(reader: Node, value: Value, dims: Dims, pricing: Pricing) -> Value:
    """`value` in another shape, made without the Reshapes that lead up to it."""
    if pricing.codes.dims(value) == dims:
        return value
    if value.tensor is not None:
        return reader.graph.constant(value.tensor.derive(dims, lambda array: array.reshape(dims)), value.name)
    source = before_reshapes(value)
    if math.prod(pricing.codes.dims(source) or (0,)) != math.prod(dims):  # one of the Reshapes has an unknown size
        source = value
    present = pricing.codes.dims(source) or ()
    for other in source.readers if present != dims else ():
        is_literal = other.op == "Reshape" and other.graph is reader.graph and other.operand(1).tensor is not None
        if is_literal and other is not reader and pricing.codes.dims(other.output) == dims:
            return other.output
    return pricing.chains.write(reader.graph, source, present, [Link(dims)] * (present != dims))


def skip_reshapes(model: Model, pricing: Pricing, is_unwanted: Callable[[Value], bool]) -> None:
    """Make one Reshape of several in a row that have an unwanted value between them."""
    for node in list(model.graph.walk()):
        results = node.outputs
        if node.op in RESHAPES and node in node.graph and is_unwanted(node.operand()):
            source, dims = before_reshapes(node.operand()), pricing.codes.dims(node.output)
            if source is not node.operand() and dims is not None and pricing.codes.dims(source) is not None:
                with suppress(UnwritableError):
                    results = (reshaped(node, source, dims, pricing),)
                    substitute(node.output, results[0], is_new=not results[0].uses)
        for value in results:
            pricing.writer.offer(value)


def fit_within(node: Node, limit: int, pricing: Pricing) -> Fit:
    """How `node` runs at no rank above the limit. `PinnedError` says why it cannot."""
    near = None
    for fit, is_exact in fits(node, lambda value: _shapes_to_try(value, limit, pricing), limit, pricing):
        if is_exact:
            return fit
        near = near or fit
    if near is None:
        raise PinnedError("has too few axes that it treats alike")
    return near


def fits(
    node: Node, wanted: Callable[[Value], Iterable[Dims]], limit: int, pricing: Pricing
) -> Iterator[tuple[Fit, bool]]:
    """For each `wanted` operand shape, the nearest that the operator can run at, and whether it is exact."""
    groups = port_groups(Op(node, pricing.codes, replace(pricing.target, forms={}), False))
    require(len(groups) == 1 and not node.subgraphs, "has operands whose axes do not correspond")
    group = groups[0]
    values = [value_at(port) for port in group.ports]
    require(all(pricing.has_kernels(value.dtype) for value in values), "has a type that Reshape does not take")
    shapes = [pricing.codes.dims(value) or () for value in values]
    require(all(map(pricing.codes.is_writable, shapes)), "has sizes that are unknown")
    for form in group.forms:
        fitter = fitter_for(form.operands, form.axes)
        whole = (index for index in range(len(values)) if not fitter.is_broadcast[index])
        if (index := max(whole, key=lambda index: len(shapes[index]), default=None)) is None:
            continue
        for dims in wanted(values[index]):
            frame = fitter.fit(index, Layout(orders.contiguous(dims), dims), limit)
            if frame is not None and all(
                orders.is_identity(layout.order) and pricing.codes.is_writable(layout.dims) for layout in frame.layouts
            ):
                yield Fit(group, form, frame), frame.layouts[index].dims == dims


def _shapes_to_try(value: Value, limit: int, pricing: Pricing) -> Iterator[Dims]:
    """The shape that the data had before its Reshapes, then shapes with merged axes. The last axis is merged last."""
    if (earlier := pricing.codes.dims(before_reshapes(value))) is not None and len(earlier) == limit:
        yield earlier
    dims = pricing.codes.dims(value) or ()
    options = []
    for cuts in islice(combinations(range(len(dims) - 1, 0, -1), min(limit, len(dims)) - 1), _MOST_SHAPES):
        options.append(tuple(math.prod(dims[start:end]) for start, end in pairwise((0, *cuts[::-1], len(dims)))))

    def drawbacks(option: Dims) -> tuple[int, ...]:
        """A sort key for shapes. Accelerators loop over the first axis, and fill their tiles from the others."""
        side = pricing.target.tile_side
        count = math.prod(tiles(pricing.codes.nominal(size), side) for size in option[1:-1] if side > 1)
        return option[1:].count(1), option[0] != dims[0], option[-1] != dims[-1], count

    yield from sorted(options, key=drawbacks)
