"""Rows of tokens as images. An accelerator takes `[1, 3136, C]` as an image one pixel high, and wastes its tiles."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from untranspose.analysis import feeding_quantizers
from untranspose.choose.cost import tile_count
from untranspose.ir import Model, Node, Value
from untranspose.layout.forms.form import PinnedError
from untranspose.layout.memory.orders import Dims
from untranspose.layout.ranks import Fit, before_reshapes, fits, refit, skip_reshapes
from untranspose.layout.rules import OLDEST_OPSET
from untranspose.layout.solver.costs import Pricing
from untranspose.ops.axes import ROW_WISE
from untranspose.passes.base import Context, Pass
from untranspose.shapes import infer_shapes
from untranspose.targets import Target

_IMAGE_RANK = 4
_LEAST_GAIN = 3  # the image must need this many times fewer tiles, to pay for the Reshapes around it

Sides = Mapping[int, Dims]  # a height and a width, by their area


@dataclass
class FoldRows(Pass):
    """For a target that computes in tiles, reshape long rows of tokens into images around dense layers."""

    name = "fold-rows"
    phase = "lower"

    def run(self, model: Model, context: Context) -> None:
        target = context.target
        if target.tile_side == 1 or model.opset < OLDEST_OPSET or (target.max_rank or _IMAGE_RANK) < _IMAGE_RANK:
            return
        pricing, sides = Pricing(model, target, context.sizes), _sides_of_images(model)
        quantized = feeding_quantizers(model)  # a Reshape would separate an operator from its quantizers
        row_wise = (node for node in model.graph.walk() if node.op in ROW_WISE and node not in quantized)
        folded = {node: fit for node in row_wise if (fit := _on_image(node, sides, pricing))}
        chosen = {
            node
            for region in _regions(folded)
            if _is_worth_folding(region, sides, target.tile_depth)
            for node in region
        }
        for node in (node for node in folded if node in chosen):
            refit(node, folded[node], pricing)
        if chosen:
            infer_shapes(model)
            skip_reshapes(model, Pricing(model, target, context.sizes), lambda value: len(value.shape or ()) == 3)


def _static(value: Value) -> Dims:
    """Its shape, or () if a size is unknown."""
    sizes = tuple(size for size in value.shape or () if isinstance(size, int) and size > 0)
    return sizes if sizes == value.shape else ()


def _sides_of_images(model: Model) -> Sides:
    """The sides of the images that the model's Convs write. Rows folded to these need no Reshape next to a Conv."""
    shapes = (_static(node.output) for node in model.graph.walk() if node.op == "Conv")
    return {math.prod(dims[2:]): dims[2:] for dims in shapes if len(dims) == _IMAGE_RANK}


def _images_for(value: Value, known: Sides, target: Target) -> Iterator[Dims]:
    count = partial(tile_count, target)
    dims = _static(value)
    if len(dims) == 3 and (rows := dims[0] * dims[1]) >= target.tile_side**2:
        options = ((height, rows // height) for height in range(math.isqrt(rows), 0, -1) if rows % height == 0)
        best: Dims = min(options, key=count)
        if rows in known and count(known[rows]) < 2 * count(best):
            best = known[rows]
        if _LEAST_GAIN * count(best) <= dims[0] * count([dims[1]]):
            yield (1, *best, dims[2])


def _on_image(node: Node, sides: Sides, pricing: Pricing) -> Fit | None:
    """Shapes in which every computed operand of `node` is an image with the same sides."""
    if all(value.shape == () or _static(value) for value in (*node.inputs, *node.outputs) if value):
        images = partial(_images_for, known=sides, target=pricing.target)
        with suppress(PinnedError):
            for fit, is_exact in fits(node, images, _IMAGE_RANK, pricing):
                if is_exact and len({dims[:-1] for value, dims in fit.shapes if value.tensor is None}) == 1:
                    return fit
    return None


def _regions(nodes: Collection[Node]) -> Iterator[set[Node]]:
    import networkx as nx  # slow to import, and other targets do not come here

    graph: nx.Graph[Node] = nx.Graph()
    graph.add_nodes_from(nodes)
    for node in nodes:
        sources = (before_reshapes(value).producer for value in node.inputs if value)
        graph.add_edges_from((node, source) for source in sources if source is not None and source in nodes)
    return nx.connected_components(graph)


def _is_worth_folding(region: Collection[Node], known: Sides, tile_depth: int) -> bool:
    """Folding pays for a dense layer that is deeper than a tile, or where the rows were an image before."""
    is_deep = any(node.op == "MatMul" and max(_static(node.operand(1))) > tile_depth for node in region)
    return is_deep or any(math.prod(_static(node.output)[:-1]) in known for node in region)
