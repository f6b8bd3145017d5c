"""The graph that passes work on, and its way to and from ONNX."""

from untranspose.ir.analysis import analysis
from untranspose.ir.check import check
from untranspose.ir.clone import clone
from untranspose.ir.edit import remove_unused, replace, substitute
from untranspose.ir.graph import Graph, Model, Node, Value
from untranspose.ir.read import load
from untranspose.ir.save import SharedWeights, save, size_on_disk
from untranspose.ir.tensor import Tensor
from untranspose.ir.text import to_text
from untranspose.ir.walks import upstream
from untranspose.ir.write import to_proto

__all__ = [
    "Graph",
    "Model",
    "Node",
    "SharedWeights",
    "Tensor",
    "Value",
    "analysis",
    "check",
    "clone",
    "load",
    "remove_unused",
    "replace",
    "save",
    "size_on_disk",
    "substitute",
    "to_proto",
    "to_text",
    "upstream",
]
