"""Cutting a few nodes out of a model, to measure them alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from onnx import TensorProto, helper

from untranspose import ir
from untranspose.choose.cost import is_fixed, work, work_of
from untranspose.errors import BadInputError
from untranspose.ir import Graph, Model, Node, Value
from untranspose.ir.sizes import nominal
from untranspose.runtime import Feed
from untranspose.shapes import infer_shapes

_MOST_BYTES = 2**32  # the most that a region may read and write
_REACH = 2  # steps from a match to the neighbours that may fuse with it, or set the layout of its operands


def cut_out(matched: Sequence[Node], sizes: Mapping[str, int]) -> tuple[Model, Feed] | None:
    """The nodes and their neighbours as a model of fixed sizes, and inputs for it.

    Nominal sizes are guesses, which need not fit each other or the memory. Then it is the nodes alone, or None.
    """
    for nodes in (with_neighbours(matched, sizes), dict.fromkeys(matched)):
        if work_of(nodes, sizes).bytes <= _MOST_BYTES:
            with suppress(BadInputError):
                return _as_model(nodes, matched[0].graph, sizes)
    return None


def _as_model(nodes: Mapping[Node, None], home: Graph, sizes: Mapping[str, int]) -> tuple[Model, Feed]:
    whole = home.model
    shapes = {value: [nominal(size, sizes) for size in value.shape or ()] for value in _operands(nodes)}
    random = np.random.default_rng(0)
    numbers = {value: random.random(shape, np.float32) for value, shape in shapes.items()}
    shapes = {value: shape for value, shape in shapes.items() if not is_fixed(value)}
    inputs = [helper.make_tensor_value_info(value.name, value.dtype, shape) for value, shape in shapes.items()]
    opsets = [helper.make_opsetid(domain, version) for domain, version in whole.opsets.items()]
    empty = helper.make_graph([], "region", inputs, [])
    model = ir.load(helper.make_model(empty, opset_imports=opsets, ir_version=max(whole.ir_version, 4)))
    graph, copies = model.graph, dict(zip(shapes, model.graph.inputs, strict=True))
    for node in (node for node in home if node in nodes):
        for value in filter(None, node.inputs):
            if value not in copies:
                copies[value] = graph.constant(value.tensor or numbers[value], value.name)
        operands = [value and copies[value] for value in node.inputs]
        twin = graph.add_node(node.op, operands, [value.name for value in node.outputs], **node.attributes)
        copies.update(zip(node.outputs, twin.outputs, strict=True))
    results = (value for node in nodes for value in node.outputs if not nodes.keys() >= set(value.readers))
    graph.sink.set_inputs(copies[value] for value in results)
    infer_shapes(model)
    return model, {value.name: numbers[value] for value in shapes}


def with_neighbours(matched: Sequence[Node], sizes: Mapping[str, int]) -> dict[Node, None]:
    """Add neighbours that together take no more time than `matched`, so that a change in those still shows."""
    nodes, room = dict.fromkeys(matched), work_of(matched, sizes).time
    for _ in range(_REACH):
        for other in [other for node in nodes for other in _neighbours(node)]:
            if other not in nodes and can_be_cut([other]) and (time := work(other, sizes).time) <= room:
                nodes[other], room = None, room - time
    return nodes


def _neighbours(node: Node) -> Iterator[Node]:
    readers = (reader for value in node.outputs for reader in value.readers)
    producers = (value.producer for value in node.inputs if value and not is_fixed(value))
    return (other for other in (*readers, *producers) if other is not None and other in node.graph)


def _operands(nodes: Iterable[Node]) -> dict[Value, None]:
    """What these nodes read from others, constants aside."""
    inside = dict.fromkeys(nodes)
    read = (value for node in inside for value in node.inputs if value)
    return dict.fromkeys(value for value in read if value.tensor is None and value.producer not in inside)


def can_be_cut(nodes: Sequence[Node]) -> bool:
    """Whether all their inputs are floats, for which random values will do. Sizes and indices need real ones."""
    are_data = all(value.dtype == TensorProto.FLOAT and value.shape is not None for value in _operands(nodes))
    return are_data and not any(node.subgraphs or "::" in node.op for node in nodes)
