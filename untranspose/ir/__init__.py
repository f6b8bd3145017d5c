"""The graph that passes work on, and its way to and from ONNX."""

from untranspose.ir.edit import remove_unused, replace
from untranspose.ir.graph import Graph, Model, Node, Value
from untranspose.ir.tensor import Tensor

__all__ = ["Graph", "Model", "Node", "Tensor", "Value", "remove_unused", "replace"]
