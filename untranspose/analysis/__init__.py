"""What rewrites ask of a graph: which numbers a value can hold, and where a rounding error would show."""

from untranspose.analysis.layers import is_stored, spoils_all_outputs
from untranspose.analysis.ranges import Range, range_of
from untranspose.analysis.rounding import Rounding, feeding_quantizers, rounding_of
from untranspose.analysis.trained import is_raw, is_scattered, is_trained_layer

__all__ = [
    "Range",
    "Rounding",
    "feeding_quantizers",
    "is_raw",
    "is_scattered",
    "is_stored",
    "is_trained_layer",
    "range_of",
    "rounding_of",
    "spoils_all_outputs",
]
