from dataclasses import dataclass

from untranspose.passes import Pass


@dataclass
class Wrong(Pass):
    name = "wrong"

    def run(self, model, context):
        for node in model.graph:
            if node.op == "Relu":
                node.op = "Abs"
