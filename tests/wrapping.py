"""Putting a model between moves that undo one another if a layout can pass through it."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support import ops

MOVERS = ("Transpose", "DepthToSpace", "SpaceToDepth")


class Move(NamedTuple):
    """How a tensor lies outside: reshaped to `factors`, transposed by `perm`, and reshaped to `outer`."""

    perm: tuple
    inner: tuple = ()  # these three are left out for a plain Transpose
    factors: tuple = ()
    outer: tuple = ()

    def apply(self, array):
        if not self.factors:
            return array.transpose(self.perm).copy()
        return array.reshape(self.factors).transpose(self.perm).reshape(self.outer).copy()


def moves_in(model):
    return sum(op in MOVERS for op in ops(model))


def wrap(model, moves):
    """`model` with these of its inputs and outputs in another layout. Their names get the suffix `_outside`."""
    wrapped = onnx.ModelProto()
    wrapped.CopyFrom(model)
    graph, before, after = wrapped.graph, [], []

    def chain(source, result, first, perm, last):
        if not first:
            return [helper.make_node("Transpose", [source], [result], perm=perm)]
        shapes = [f"{result}_first", f"{result}_last"]
        for name, shape in zip(shapes, (first, last), strict=True):
            graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), name))
        return [
            helper.make_node("Reshape", [source, shapes[0]], [f"{result}_split"]),
            helper.make_node("Transpose", [f"{result}_split"], [f"{result}_moved"], perm=perm),
            helper.make_node("Reshape", [f"{result}_moved", shapes[1]], [result]),
        ]

    for value in (*graph.input, *graph.output):
        if (move := moves.get(value.name)) is None:
            continue
        name, outside, tensor = value.name, f"{value.name}_outside", value.type.tensor_type
        if value in graph.input:
            turned = move.factors and [move.factors[axis] for axis in move.perm]
            before += chain(outside, name, turned, np.argsort(move.perm).tolist(), move.inner)
        else:
            after += chain(name, outside, move.factors, move.perm, move.outer)
        if tensor.HasField("shape"):
            dims = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim]
            symbol = next((dim for dim in dims if not isinstance(dim, int)), None)
            dims = [symbol if size == -1 else size for size in move.outer] or [dims[axis] for axis in move.perm]
            value.type.CopyFrom(helper.make_tensor_type_proto(tensor.elem_type, dims))
        value.name = outside
    nodes = [*before, *model.graph.node, *after]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return wrapped


def wrap_feed(feed, moves):
    kept = {name: data for name, data in feed.items() if name not in moves}
    return kept | {f"{name}_outside": moves[name].apply(data) for name, data in feed.items() if name in moves}
