"""A pass of your own: `untranspose optimize IN OUT --plugin examples/fold_double_relu.py`."""

from dataclasses import dataclass

from untranspose.ir import Model, remove_unused, replace
from untranspose.passes import Context, Pass


@dataclass
class FoldDoubleRelu(Pass):
    """Drop a Relu whose input cannot be negative."""

    name = "fold-double-relu"
    after_sigmoid: bool = True  # an option: --passes "default,fold-double-relu{after_sigmoid=false}"

    def run(self, model: Model, context: Context) -> None:
        never_negative = {"Relu", "Sigmoid"} if self.after_sigmoid else {"Relu"}
        for node in model.graph.walk():
            if node.op == "Relu" and (source := node.operand().producer) and source.op in never_negative:
                replace(node.output, source.output)
                remove_unused(node)
