"""What a model shows to others: its inputs and outputs with their sizes and layouts, and `value_info`."""

from untranspose.interface.cut import cut
from untranspose.interface.edges import EdgeChange, change_edges
from untranspose.interface.freeze import fix_inputs, freeze_initializers
from untranspose.interface.pin import pin_sizes
from untranspose.interface.rename import rename
from untranspose.interface.value_info import declare_scan_outputs, declare_values, hide_disputed_sizes

__all__ = [
    "EdgeChange",
    "change_edges",
    "cut",
    "declare_scan_outputs",
    "declare_values",
    "fix_inputs",
    "freeze_initializers",
    "hide_disputed_sizes",
    "pin_sizes",
    "rename",
]
