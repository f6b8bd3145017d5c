"""float16 as a GPU computes it. On a CPU, onnxruntime hides roundings and overflows (quirk float16-chain)."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto as Type

from untranspose.ir import Model, Node, Value, clone, replace
from untranspose.ops.traits import CASTS, COPIES, MEASURES
from untranspose.shapes import infer_shapes


def has_half_arithmetic(model: Model) -> bool:
    return any(map(_computes_in_half, model.graph.walk()))


def rounding_every_half(model: Model) -> Model | None:
    """A copy that computes in float32 and rounds each float16 result. None if it has no float16 arithmetic.

    Run it with onnxruntime's optimizations off.
    """
    if not has_half_arithmetic(model):
        return None
    model = clone(model)
    for node in filter(_computes_in_half, list(model.graph.walk())):
        graph, results = node.graph, [value for value in node.outputs if value.dtype == Type.FLOAT16]
        node.set_inputs(
            _widened(value, node) if value and value.dtype == Type.FLOAT16 else value for value in node.inputs
        )
        for value in results:
            rounded = graph.add("Cast", None, name=value.name, to=Type.FLOAT16)
            rounded.dtype = Type.FLOAT16
            replace(value, rounded)
            assert rounded.producer is not None
            rounded.producer.set_input(0, value)
            value.declared = None
    infer_shapes(model)
    return model


def _widened(value: Value, reader: Node) -> Value:
    if (half := value.tensor) is not None:  # or it would be cast in every run
        wide = half.derive(half.shape, lambda data: data.astype(np.float32))
        wide.dtype = Type.FLOAT
        return reader.graph.constant(wide, value.name)
    return reader.graph.add("Cast", value, to=Type.FLOAT)


def _computes_in_half(node: Node) -> bool:
    if node.subgraphs or node.op in COPIES | CASTS | MEASURES:
        return False
    return any(value and value.dtype == Type.FLOAT16 for value in node.inputs)
