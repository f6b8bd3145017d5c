"""Models that strain the optimizer itself: generate.py chain NODES OUT, or generate.py heavy GIGABYTES OUT."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Builder:
    """A graph that is one line of operators from the input `x`."""

    def __init__(self) -> None:
        self.graph = onnx.GraphProto(name="generated")
        self.last = "x"

    def then(self, op: str, *others: str, **attributes: object) -> str:
        output = f"v{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op, [self.last, *others], [output], **attributes))
        self.last = output
        return output

    def save(self, path: Path, shape: list[int | str]) -> None:
        self.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
        self.graph.output.append(helper.make_tensor_value_info(self.last, TensorProto.FLOAT, shape))
        onnx.save(helper.make_model(self.graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), path)


def chain(nodes: float, path: Path) -> None:
    """Gated channels-last blocks, each Conv between its own two Transposes, as a converter leaves them."""
    builder, rng = Builder(), np.random.default_rng(1)
    while len(builder.graph.node) < nodes:
        block_input, kernel = builder.last, f"kernel{len(builder.graph.initializer)}"
        builder.graph.initializer.append(numpy_helper.from_array(rng.standard_normal((6, 6, 1, 1), np.float32), kernel))
        builder.then("Transpose", perm=[0, 3, 1, 2])
        builder.then("Conv", kernel)
        builder.then("Transpose", perm=[0, 2, 3, 1])
        builder.then("Sigmoid")
        builder.then("Mul", block_input)
    builder.save(path, ["N", 8, 10, 6])


def heavy(gigabytes: float, path: Path) -> None:
    """Dense layers of 36 MiB in external data, each followed by a Softmax between two Transposes."""
    builder, rng, width = Builder(), np.random.default_rng(1), 3072
    with Path(f"{path}.data").open("wb") as data:
        while data.tell() < gigabytes * 1e9:
            matrix = rng.random((width, width), np.float32) - 0.5
            weight = builder.graph.initializer.add(
                name=f"dense{len(builder.graph.initializer)}", dims=matrix.shape, data_type=TensorProto.FLOAT
            )
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value=f"{path.name}.data")
            weight.external_data.add(key="offset", value=str(data.tell()))
            weight.external_data.add(key="length", value=str(data.write(matrix.data)))
            builder.then("MatMul", weight.name)
            builder.then("Transpose", perm=[0, 2, 1])
            builder.then("Softmax", axis=2)
            builder.then("Transpose", perm=[0, 2, 1])
    builder.save(path, ["N", 5, width])


GENERATORS = {"chain": chain, "heavy": heavy}

if __name__ == "__main__":
    kind, size, out = sys.argv[1:]
    GENERATORS[kind](float(size), Path(out))
