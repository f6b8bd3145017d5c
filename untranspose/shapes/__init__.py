"""Inference of types, symbolic shapes and the contents of small tensors, and the writing of sizes back into a graph."""

from untranspose.shapes.arithmetic import UnwritableError
from untranspose.shapes.assumptions import find_assumptions
from untranspose.shapes.contents import contents_of, integers_of
from untranspose.shapes.facts import prove_sizes
from untranspose.shapes.infer import infer_node, infer_shapes
from untranspose.shapes.inputs import declared_shape, nominal_sizes
from untranspose.shapes.rules import Inferred, broadcast_rule, register_shape_rule
from untranspose.shapes.writer import SizeWriter

__all__ = [
    "Inferred",
    "SizeWriter",
    "UnwritableError",
    "broadcast_rule",
    "contents_of",
    "declared_shape",
    "find_assumptions",
    "infer_node",
    "infer_shapes",
    "integers_of",
    "nominal_sizes",
    "prove_sizes",
    "register_shape_rule",
]
