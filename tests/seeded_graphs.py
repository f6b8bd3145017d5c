"""What the generators of seeded random graphs share."""

import numpy as np
from onnx import helper, numpy_helper


class SeededGraph:
    """Collects nodes and constants. A value is its name, and any other input of a node becomes a constant."""

    def __init__(self, seed, *opsets):
        self.rng = np.random.default_rng(seed)
        self.opset, self.nodes, self.constants = self.pick(*opsets), [], []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share):
        return bool(self.rng.random() < share)

    def add(self, op, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{at}" for at in range(outputs)]
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, data):
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def as_model(self, inputs, outputs):
        graph = helper.make_graph(self.nodes, type(self).__name__, inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
