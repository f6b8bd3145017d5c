"""The changes to a model's inputs and outputs that a user can ask for: fixed sizes, layouts and frozen weights."""

from untranspose.interface.edges import EdgeChange, change_edges
from untranspose.interface.freeze import freeze_initializers
from untranspose.interface.pin import pin_sizes

__all__ = ["EdgeChange", "change_edges", "freeze_initializers", "pin_sizes"]
