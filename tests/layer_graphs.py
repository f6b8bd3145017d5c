"""Seeded graphs of layers, scales, shifts and what stands between them, with near misses of every fold."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class LayerGraph:
    """Sizes come from a few small numbers, so that a constant along a wrong axis often fits."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick(9, 11, 13, 17, 19)
        self.nodes, self.constants, self.outputs, self.earlier = [], {}, [], []
        self.value, self.shape = "x", [self.pick(2, 4, 4, 6) for _ in range(self.pick(2, 3, 4, 4))]
        self.input_shape = self.shape
        self.declared = [f"S{axis}" if axis != 1 and self.chance(0.2) else size for axis, size in enumerate(self.shape)]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, share):
        return self.rng.random() < share

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = array
        return name

    def weight(self, *shape, positive=False):
        """Now and then one that another node reads already."""
        known = [name for name, array in self.constants.items() if array.shape == shape and array.dtype == np.float32]
        if known and not positive and self.chance(0.1):
            return self.pick(*known)
        signs = 1 if positive else self.rng.choice([-1, 1], shape)
        return self.constant(np.asarray(self.rng.uniform(0.5, 1.5, shape) * signs, np.float32))

    def add(self, op, inputs, shape=None, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [name := f"v{len(self.nodes)}"], **attributes))
        self.value, self.shape = name, list(self.shape if shape is None else shape)

    def step(self):
        rank = len(self.shape)
        axis = self.pick(None, 1, 1, rank - 1, int(self.rng.integers(rank)))
        shape = [] if axis is None else [self.shape[axis]] + [1] * (rank - 1 - axis)
        if self.chance(0.1):
            shape = self.pick(self.shape[-2:], [1] * min(rank + 1, 4), [self.pick(1, 2) if self.shape[-1] == 1 else 1])
        inputs = [self.value, self.weight(*shape, positive=self.chance(0.6))]
        op = self.pick("Mul", "Mul", "Add", "Add", "Sub", "Div")
        self.add(op, inputs[:: 1 if op == "Div" else self.pick(1, -1)], np.broadcast_shapes(self.shape, shape))

    def normalization(self):
        channels, kind = self.shape[1], self.pick("Batch", "Batch", "Instance", "Layer")
        if kind == "Layer" and self.opset >= 17 and self.shape[-1] > 2:
            axis = self.pick(-1, -1, -2)
            inputs = [self.weight(*self.shape[axis:]) for _ in range(self.pick(1, 2))]
            self.add("LayerNormalization", [self.value, *inputs], axis=axis, epsilon=0.1)
        elif kind == "Instance" and math.prod(self.shape[2:]) > 2:
            self.add("InstanceNormalization", [self.value, self.weight(channels), self.weight(channels)], epsilon=0.1)
        else:
            vectors = [self.weight(channels, positive=at == 3 or self.chance(0.5)) for at in range(4)]
            self.add("BatchNormalization", [self.value, *vectors], epsilon=self.pick(1e-5, 0.5))

    def window(self, kernel):
        """Attributes of a Conv or a pool, and the sides of its result."""
        sides, stride = self.shape[2:], self.pick(1, 1, 2)
        attributes = {"kernel_shape": kernel, "strides": [stride] * len(sides)}
        if stride == 1 and self.chance(0.15):
            return attributes | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER")}, sides
        is_padded = self.chance(0.4)
        pads = [int(self.rng.integers(size)) * is_padded for size in kernel * 2]
        spans = [side + pads[at] + pads[at + len(sides)] - kernel[at] for at, side in enumerate(sides)]
        return attributes | {"pads": pads}, [span // stride + 1 for span in spans]

    def conv(self):
        batch, channels, *sides = self.shape
        if not sides:
            return self.dense()
        groups = self.pick(1, channels, math.gcd(channels, 2))
        outputs, kernel = groups * self.pick(1, 2, 4), [min(side, self.pick(1, 2, 3)) for side in sides]
        bias = self.pick([], [self.weight(outputs)], [self.constant(np.zeros(outputs, np.float32))])
        if self.chance(0.3):
            weights, sides = self.weight(channels, outputs // groups, *kernel), np.add(sides, kernel) - 1
            return self.add(
                "ConvTranspose", [self.value, weights, *bias], [batch, outputs, *sides.tolist()], group=groups
            )
        weights, (attributes, sides) = self.weight(outputs, channels // groups, *kernel), self.window(kernel)
        return self.add("Conv", [self.value, weights, *bias], [batch, outputs, *sides], group=groups, **attributes)

    def dense(self):
        *lead, rows, columns = self.shape
        size = self.pick(2, 4, 6)
        if not lead and self.chance(0.6):
            turn_x, turn_w = self.pick(0, 0, 1), self.pick(0, 1)
            rows, columns = (columns, rows) if turn_x else (rows, columns)
            weights = self.weight(*(columns, size)[:: -1 if turn_w else 1])
            bias = self.weight(*self.pick([size], [1, size], [], [rows, 1], [rows, size]))
            factors = {"alpha": self.pick(1.0, 0.5), "beta": self.pick(1.0, -2.0)}
            self.add("Gemm", [self.value, weights, bias], [rows, size], transA=turn_x, transB=turn_w, **factors)
        elif self.chance(0.25):
            self.add("MatMul", [self.weight(size, rows), self.value], [*lead, size, columns])
        else:
            self.add("MatMul", [self.value, self.weight(columns, size)], [*lead, rows, size])

    def pool(self):
        if len(self.shape) == 2:
            return
        op = self.pick("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
        attributes, sides = self.window([min(side, self.pick(2, 3)) for side in self.shape[2:]])
        if op.startswith("Global"):
            attributes, sides = {}, [1] * len(sides)
        if op == "AveragePool":
            attributes["count_include_pad"] = self.pick(0, 1)
        self.add(op, [self.value], self.shape[:2] + sides, **attributes)

    def pad(self):
        rank, mode = len(self.shape), self.pick("constant", "constant", "constant", "edge")
        pads = [self.pick(0, 1, 2) * (at % rank > 1 or self.chance(0.1)) for at in range(2 * rank)]
        shape = [size + pads[axis] + pads[axis + rank] for axis, size in enumerate(self.shape)]
        fill = self.pick(0.0, 0.0, 0.0, 1.0, -1.0)
        if self.opset < 11:
            self.add("Pad", [self.value], shape, mode=mode, pads=pads, value=fill)
        else:
            inputs = [self.constant(np.array(pads)), self.constant(np.array(fill, np.float32))]
            self.add("Pad", [self.value, *inputs], shape, mode=mode)
        if self.chance(0.3):
            self.view()
        self.pick(self.conv, self.pool, self.step)()

    def view(self):
        if self.chance(0.5):
            perm = self.rng.permutation(len(self.shape)).tolist()
            return self.add("Transpose", [self.value], [self.shape[axis] for axis in perm], perm=perm)
        first, second, *rest = self.shape
        shapes = [first, second * math.prod(rest)], [first * second, *(rest or [1])], [first, second, math.prod(rest)]
        shape = self.pick(*shapes, self.shape[::-1], [first, 1, second, math.prod(rest)])
        return self.add("Reshape", [self.value, self.constant(np.array(shape))], shape)

    def along_an_axis(self):
        axis, shape = int(self.rng.integers(len(self.shape))), list(self.shape)
        op = self.pick("ReduceMean", "ReduceMax", "Slice", "Gather", "Resize")
        if op.startswith("Reduce"):
            keeps = int(len(shape) == 2 or self.chance(0.5))
            shape[axis : axis + 1] = [1] * keeps
            axes = ([], {"axes": [axis]}) if self.opset < 18 else ([self.constant(np.array([axis]))], {})
            self.add(op, [self.value, *axes[0]], shape, keepdims=keeps, **axes[1])
        elif op == "Gather" or self.opset < 11:
            self.add("Gather", [self.value, self.constant(self.rng.permutation(shape[axis]))], axis=axis)
        elif op == "Slice":
            self.add(op, [self.value, *(self.constant(np.array([each])) for each in (-1, -99, axis, -1))])
        elif shape[axis] < 8:
            scales = np.ones(len(shape), np.float32)
            scales[axis], shape[axis] = 2, shape[axis] * 2
            self.add(op, [self.value, self.constant(np.zeros(0, np.float32)), self.constant(scales)], shape)

    def activation(self):
        op = self.pick("Relu", "Relu", "LeakyRelu", "Neg", "Tanh", "HardSigmoid", "Clip")
        count = self.pick(1, 2, 2) if op == "Clip" and self.opset >= 11 else 0
        self.add(op, [self.value, *(self.constant(np.array(bound, np.float32)) for bound in (-0.5, 2)[:count])])

    def join(self):
        """The value and an earlier one, or two layers on the value."""
        source = self.value, self.shape
        if self.chance(0.6):
            self.pick(self.conv, self.dense)()
            self.earlier.append((self.value, self.shape))
            self.value, self.shape = source
            self.pick(self.conv, self.dense, self.pool, self.activation)()
        for other, shape in reversed([source, *self.earlier]):
            if other != self.value and len(shape) == len(self.shape):
                differing = [axis for axis, size in enumerate(shape) if size != self.shape[axis]]
                if all(1 in (shape[axis], self.shape[axis]) for axis in differing) and self.chance(0.7):
                    return self.add(
                        self.pick("Add", "Mul"), [self.value, other], np.maximum(shape, self.shape).tolist()
                    )
                if len(differing) <= 1:
                    axis = differing[0] if differing else self.pick(0, 1)
                    joined = [size + shape[axis] * (at == axis) for at, size in enumerate(self.shape)]
                    return self.add("Concat", [self.value, other], joined, axis=axis - len(shape) * self.pick(0, 1))
        return None

    def model(self):
        moves = [self.step] * 7 + [self.conv] * 3 + [self.dense, self.normalization, self.view, self.activation] * 2
        while len(self.nodes) < 9:
            self.pick(*moves, self.pool, self.pad, self.along_an_axis, self.join, self.join)()
            self.earlier.append((self.value, self.shape))
            if self.value != "x" and self.chance(0.04):
                self.outputs.append(self.value)
        graph = helper.make_graph(
            self.nodes,
            "layers",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.declared)],
            [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys([*self.outputs, self.value])],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items()],
        )
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", self.opset)])

    def feed(self):
        return {"x": self.rng.standard_normal(self.input_shape).astype(np.float32)}
