"""Moves to and from images, spelled for a compiler that holds images channels-last.

Such a compiler puts Transposes around each Conv, pushes them through what lies between, and cancels them against
the model's own. A Reshape stops that, so a channels-first Reshape costs a Transpose that the graph does not show.
"""

from __future__ import annotations

from dataclasses import dataclass

from untranspose.ir import Model, Node, Value, substitute
from untranspose.layout import tidy
from untranspose.layout.memory import orders
from untranspose.layout.memory.chains import Link, chain, route
from untranspose.layout.memory.orders import Dims, Order
from untranspose.layout.memory.views import perm_of
from untranspose.layout.solver.costs import Pricing
from untranspose.ops.axes import RUN_CHANNELS_LAST, RUN_IN_ANY_ORDER
from untranspose.passes.base import Context, Pass

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_SHUFFLE = (0, 1, 2, 4, 3)


@dataclass
class MoveChannelsLast(Pass):
    """For a target that holds images channels-last, reshape and reorder them in that layout."""

    name = "move-channels-last"
    phase = "lower"

    def run(self, model: Model, context: Context) -> None:
        if not context.target.channels_last or model.opset < 5:
            return
        pricing, images = Pricing(model, context.target, context.sizes), _images(model)
        for run in list(tidy.runs(model, pricing, merging=True, at_any_price=True)):
            data, result = run.nodes[0].operand(), run.nodes[-1].output
            if run.transposes and (links := _respelled(run, data in images, result in images, pricing)):
                new = pricing.chains.write(result.graph, data, run.source, links)
                if result in images:
                    images.add(new)
                substitute(result, new, is_new=True)


def is_channel_shuffle(node: Node) -> bool:
    """Whether it swaps two factors of the channels of a channels-last image. Compilers have a kernel for that."""
    if node.op != "Transpose" or perm_of(node, len(node.output.shape or ())) != _SHUFFLE:
        return False
    split, shape = node.operand().producer, node.output.shape or ()
    ends = [split.operand(), *(reader.output for reader in node.output.readers if reader.outputs)] if split else []
    return bool(ends) and all(end.shape and len(end.shape) == 4 and end.shape[:3] == shape[:3] for end in ends)


def _images(model: Model) -> set[Value]:
    """The channels-first values that the compiler holds channels-last."""
    pending = [
        value for node in model.graph.walk() if node.op in RUN_CHANNELS_LAST for value in (node.operand(), node.output)
    ]
    images: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in images and value.tensor is None and len(value.shape or ()) == 4:
            images.add(value)
            around = (node for node in (value.producer, *value.readers) if node and node.op in RUN_IN_ANY_ORDER)
            pending += [other for node in around for other in (*node.inputs, *node.outputs) if other]
    return images


def _respelled(run: tidy.Run, from_image: bool, to_image: bool, pricing: Pricing) -> tuple[Link, ...]:
    """The run with a Transpose to channels-last ahead of it, and one back behind it. Empty where that gains nothing."""
    if not (from_image or to_image) or len(run.nodes) == 1 or not pricing.has_kernels(run.nodes[0].output.dtype):
        return ()
    source, start = _held(run.source, from_image)
    result, end = _held(run.result, to_image)
    finish = orders.compose(run.move, end)
    if finish is None or (move := orders.between(start, finish)) is None:
        return ()
    if orders.is_identity(move):
        links = chain(source, (), result, 0)
    elif from_image and to_image and source == result and (shuffle := _shuffle(source, move, pricing)):
        links = shuffle
    elif (moves := route(move, pricing.transpose_rank)) and len(moves) <= len(run.transposes) + from_image + to_image:
        links = chain(source, moves, result, pricing.transpose_rank)
    else:
        return ()
    if not links or not all(pricing.codes.is_writable(link.dims) for link in links):
        return ()
    return (*[Link(source, TO_LAST)] * from_image, *links, *[Link(run.result, TO_FIRST)] * to_image)


def _held(dims: Dims, is_image: bool) -> tuple[Dims, Order]:
    """The shape and the order that a value has inside the compiler."""
    perm = TO_LAST if is_image else tuple(range(len(dims)))
    return tuple(dims[axis] for axis in perm), orders.transposed(dims, perm)


def _shuffle(image: Dims, move: Order, pricing: Pricing) -> tuple[Link, ...]:
    dims, perm = orders.as_transpose(move)
    if perm != (0, 2, 1) or dims[1] * dims[2] != image[3] or (pricing.target.rank_of("Reshape") or 5) < 5:
        return ()
    return Link((*image[:3], *dims[1:])), Link((*image[:3], dims[2], dims[1]), _SHUFFLE), Link(image)
