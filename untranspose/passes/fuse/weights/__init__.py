"""What goes into a layer's weights and attributes: scales, shifts, padding and dilation."""

from untranspose.ir import Model
from untranspose.passes.base import Context, RulePass
from untranspose.passes.canonicalize.merge_duplicates import merge_constants
from untranspose.passes.fuse.weights import folding, spelling, windows
from untranspose.rewrite import rules_in


class FoldIntoWeights(RulePass):
    """Fold constant scales, shifts, BatchNormalization and padding into the layers beside them.

    A scale may cross up to eight nodes, such as views, pools and Relus. New weights are rounded once, from float64.
    Shared weights, float16 scales, extreme constants and attention's scale stay as they are.
    """

    name = "fold-into-weights"
    phase = "fuse"
    rules = rules_in(windows, folding)


class SpellScales(RulePass):
    """Write the scales and shifts that could not be folded with the operators that run fastest."""

    name = "spell-scales"
    phase = "lower"  # these operators fix the channel axis, which would constrain the solver
    rules = rules_in(spelling)

    def run(self, model: Model, context: Context) -> None:
        revision = model.revision
        super().run(model, context)
        for graph in model.graphs() if model.revision != revision else ():
            merge_constants(graph)  # the new BatchNormalizations can share their means and variances
