"""The pass `simplify-algebra`."""

from untranspose.passes.base import RulePass
from untranspose.passes.canonicalize.algebra import bounds, elements, grids, masks, parts, quantized, sequences, shapes
from untranspose.rewrite import rules_in


class SimplifyAlgebra(RulePass):
    """Drop neutral elements, and shorten chains of Casts, Clips, masks, Slices, Gathers, Scatters and sequences."""

    name = "simplify-algebra"
    phase = "canonicalize"
    sharpens_shapes = True
    rules = rules_in(elements, masks, bounds, quantized, parts, grids, sequences, shapes)
