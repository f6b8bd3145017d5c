"""What a user can have changed ahead of the passes: the opset, and the sizes and layouts of inputs and outputs."""

from untranspose.interface.edges import EdgeChange, change_edges
from untranspose.interface.freeze import freeze_initializers
from untranspose.interface.opset import change_opset, require_opset
from untranspose.interface.pin import pin_sizes

__all__ = ["EdgeChange", "change_edges", "change_opset", "freeze_initializers", "pin_sizes", "require_opset"]
