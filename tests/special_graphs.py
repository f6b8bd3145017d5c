"""Seeded random graphs that end in an edge, with inputs that put their values on it.

Each value carries what it is on a few special inputs, computed in float32 as the graph does. Later constants are drawn
from those numbers, so that a shift cancels it or a threshold meets it exactly. Sums are left to onnxruntime, and their
results are not known here, so nothing is made to meet them.
"""

import math

import numpy as np
from onnx import TensorProto as Type
from onnx import helper

from seeded_graphs import SeededGraph

SHAPE = (1, 4, 6, 6)
LOWEST = float(np.finfo(np.float32).min)
_FACTORS = (0.1, 0.3, 0.5, 2.0, 3.0, 41.0, 47.0, 55.4, 255.0, 1 / 255, -1.0, -0.7, 1.0)
_TERMS = (0.0, 0.1, 0.485, 0.5, 1.0, 3.0, 14.4, 51.2, 128.0, -1.0, 1e-8)
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_ARITHMETIC |= {"Min": np.minimum, "Max": np.maximum}


class SpecialGraph(SeededGraph):
    """All values have four channels, on axis 1. `level` is what they hold on the flat image, or None if unknown."""

    def __init__(self, seed):
        super().__init__(seed, 13, 17, 18, 21, 23)
        self.flat = self.level = self.numbers(0.0, 0.0, 1.0, 41.0, 82.0, 255.0, 51.2, 0.485, 128.0)
        self.x = "x"
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.pick(1, 2, 3, 4, 6)):
            (self.step_affine if self.chance(0.45) else self.pick(*steps))()
        self.edge = self.pick(*(name for name in dir(self) if name.startswith("end_")))
        if self.chance(0.6) and self.edge != "end_attention":  # whose Tanh would hide how large the terms were
            self.step_cancel()
            for _ in range(self.pick(0, 1, 2)):
                self.pick(self.step_scale, self.step_scale, self.step_view, self.step_layer, self.step_pool)()
        self.output = getattr(self, self.edge)(self.x)
        if self.edge in ("end_ratio", "end_mask", "end_unit", "end_norm") and self.chance(0.5):
            self.output = self.add("Mul", self.output, 0.3)
        self.nodes.append(helper.make_node("Cast", [self.output], ["y"], to=Type.FLOAT))

    def model(self):
        inputs = [helper.make_tensor_value_info(name, Type.FLOAT, ["N", *SHAPE[1:]]) for name in "xz"]
        return self.as_model(inputs, [helper.make_tensor_value_info("y", Type.FLOAT, None)])

    def feeds(self):
        """A flat image, a black one, whole numbers with flat padding, and an empty batch. `z` is always 0."""
        flat = np.broadcast_to(self.flat, SHAPE)
        padded = np.where(np.arange(SHAPE[2])[:, None] < 2, self.rng.integers(0, 256, SHAPE), flat)
        others = () if self.edge == "end_norm" else (np.zeros(SHAPE), padded)  # whose mean the original rounds
        for x in (flat, *others, flat[:0]):
            yield {"x": np.array(x, np.float32), "z": np.zeros(x.shape, np.float32)}

    def numbers(self, *choices):
        """One for all channels, or one for each."""
        return np.float32(self.pick(*choices) if self.chance(0.55) else self.rng.choice(choices, (4, 1, 1)))

    def weights(self, *shape):
        return self.rng.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))

    def reduce(self, op, x, axes):
        return self.add(op, x, axes) if self.opset >= 18 or op == "ReduceSum" else self.add(op, x, axes=axes)

    def apply(self, op, numbers, *, is_reversed=False):
        order = -1 if is_reversed else 1
        self.x = self.add(op, *(self.x, numbers)[::order])
        if self.level is not None:
            self.level = _ARITHMETIC[op](*(self.level, np.float32(numbers))[::order])

    def met(self):
        """A constant that the flat image meets."""
        return 0.0 if self.level is None else self.level

    def step_scale(self):
        self.apply(self.pick("Mul", "Div"), self.numbers(*_FACTORS))

    def step_affine(self):
        if self.chance(0.55):
            self.step_scale()
        else:
            self.apply(self.pick("Add", "Sub"), self.numbers(*_TERMS), is_reversed=self.chance(0.2))

    def step_cancel(self):
        self.apply("Sub", self.met(), is_reversed=self.chance(0.3))

    def step_clip(self):
        low, high = self.pick(0.0, 0.0, -1.0), self.pick(1.0, 6.0, 41.0, 255.0)
        if self.chance(0.5):
            self.x = self.add("Clip", self.x, low, high) if self.chance(0.6) else self.add("Relu", self.x)
            bounds = (low, high) if self.nodes[-1].op_type == "Clip" else (0, np.inf)
            self.level = None if self.level is None else np.float32(np.clip(self.level, *bounds))
        else:
            self.apply("Max", low)
            self.apply("Min", high)

    def step_mask(self):
        mask = self.rng.random((6, 6)) < 0.7
        self.x = self.add("Where", mask, self.x, 0.0) if self.chance(0.5) else self.add("Mul", self.x, mask * 1.0)

    def step_view(self):
        kind = self.pick("turn", "flatten", "last", "pad")
        if kind == "turn":
            self.x = self.add("Transpose", self.x, perm=[0, 1, 3, 2])
        elif kind == "flatten":
            self.x = self.add("Reshape", self.add("Reshape", self.x, [-1, 4, 36]), [-1, 4, 6, 6])
        elif kind == "last":
            last = self.add("Mul", self.add("Transpose", self.x, perm=[0, 2, 3, 1]), np.ones(4))
            self.x = self.add("Transpose", last, perm=[0, 3, 1, 2])
        else:
            self.x = self.add("Slice", self.add("Pad", self.x, [0, 0, 1, 0, 0, 0, 0, 0]), [0], [6], [2])

    def step_pool(self):
        op = self.pick("MaxPool", "AveragePool")
        small = self.add(op, self.x, kernel_shape=[2, 2], strides=[2, 2])
        self.x = self.add("Resize", small, "", [1.0, 1.0, 2.0, 2.0], mode=self.pick("nearest", "linear"))

    def step_layer(self):
        """A layer without a bias keeps zeros. At most two are added, as three are taken for a trained network."""
        if sum(node.op_type in ("Conv", "MatMul") for node in self.nodes) >= 2:
            return
        kind, side = self.pick("trained", "unbiased", "unbiased", "whole", "filter"), self.pick(1, 1, 3)
        w = self.weights(4, 4, side, side)
        w = np.rint(w * side * 2) if kind == "whole" else abs(w) if kind == "filter" else w
        if side == 1 and self.chance(0.5):
            product = self.add("MatMul", self.add("Transpose", self.x, perm=[0, 2, 3, 1]), w[:, :, 0, 0])
            product = self.add("Add", product, self.weights(4)) if kind == "trained" else product
            self.x = self.add("Transpose", product, perm=[0, 3, 1, 2])
        else:
            self.x = self.add("Conv", self.x, w, *[self.weights(4)] * (kind == "trained"), pads=[side // 2] * 4)
        is_zero = kind != "trained" and self.level is not None and not np.any(self.level)
        self.level = np.float32(0) if is_zero else None

    def step_activation(self):
        x, kind = self.x, self.pick("hard swish", "gelu", "leaky", "swish")
        if kind == "hard swish":
            self.x = self.add("Div", self.add("Mul", x, self.add("Clip", self.add("Add", x, 3.0), 0.0, 6.0)), 6.0)
        elif kind == "gelu":
            gate = self.add("Add", self.add("Erf", self.add("Div", x, math.sqrt(2))), 1.0)
            self.x = self.add("Mul", self.add("Mul", x, gate), 0.5)
        elif kind == "leaky":
            self.x = self.add("Max", x, self.add("Mul", x, 0.1))
        else:
            self.x = self.add("Mul", x, self.add("Sigmoid", x))
        self.level = None if self.level is None or np.any(self.level) else self.level

    def step_twins(self):
        """Two ways from one value, which meet at its minimum."""
        first, second = self.pick(*_FACTORS[:8]), self.pick(*_FACTORS[:8])
        ways = (self.x, self.reduce("ReduceMin", self.x, [2, 3]))
        a, b = (self.add("Mul", self.add("Div", each, first), second) for each in ways)
        self.x = self.add("Sub", a, b) if self.chance(0.7) else self.add("Add", a, self.add("Neg", b))
        self.level = np.float32(0)

    def end_root(self, x):
        return self.add("IsNaN", self.add("Sqrt", x) if self.chance(0.6) else self.add("Pow", x, 0.45))

    def end_log(self, x):
        return self.add("Log", self.add("Add", self.add("Abs", x), self.pick(0.0, 1e-8, 1e-12)))

    def end_step(self, x):
        op = self.pick("Floor", "Ceil", "Round", "Sign", "Cast")
        return self.add(op, self.add("Clip", x, -1e6, 1e6), to=Type.INT32) if op == "Cast" else self.add(op, x)

    def end_threshold(self, x):
        return self.add(self.pick("Greater", "Less", "Equal", "GreaterOrEqual"), x, self.met())

    def end_choice(self, x):
        if self.chance(0.5):
            return self.add("ArgMax", x, axis=1)
        return self.add("Equal", x, self.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4))

    def end_angle(self, x):
        return self.add("Atan", self.add("Div", *self.pick((1.0, x), (x, "z"))))

    def end_ratio(self, x):
        divisor = self.add("Add", "z", 1e-8)
        inverse = self.add("Reciprocal", divisor) if self.chance(0.5) else None
        return self.add("Mul", x, inverse) if inverse else self.add("Div", x, divisor)

    def end_mask(self, x):
        x = self.add("Abs", x) if self.chance(0.5) else x
        large = self.add("Mul", x, self.pick(-1e9, -1e5, LOWEST)) if self.chance(0.7) else self.add("Div", x, -1e-9)
        return self.add("Sigmoid", self.add("Add", "z", large))

    def end_unit(self, x):
        return self.add("Div", x, self.add("Max", self.reduce("ReduceL2", x, [1]), 1e-12))

    def end_norm(self, x):
        """Of values that are 0 on the flat image, or else the original's own result is noise."""
        if self.level is None or np.any(self.level):
            return x
        axes, epsilon = self.pick([3], [2, 3], [1]), self.pick(1e-5, 1e-12)
        centred = self.add("Sub", x, self.reduce("ReduceMean", x, axes))
        square = self.add("Pow", centred, 2.0) if self.chance(0.5) else self.add("Mul", centred, centred)
        deviation = self.add("Sqrt", self.add("Add", self.reduce("ReduceMean", square, axes), epsilon))
        return self.add("Add", self.add("Div", centred, deviation), self.weights(4, 1, 1))

    def end_attention(self, x):
        """Some of its rows are masked whole."""
        x, allowed = self.add("Tanh", x), (self.rng.random((6, 6)) < 0.6) & (self.rng.random((6, 1)) < 0.7)
        scores = self.add("Div", self.add("MatMul", x, self.add("Transpose", x, perm=[0, 1, 3, 2])), 2.5)
        fill = self.pick(-np.inf, LOWEST, -1e9, -1e30)
        if self.chance(0.5):
            scores = self.add("Where", allowed, scores, fill)
        else:
            scores = self.add("Add", scores, np.where(allowed, 0, fill))
        shares = self.add("Softmax", scores, axis=-1)
        shares = self.add("Where", self.add("IsNaN", shares), 0.0, shares) if self.chance(0.4) else shares
        return self.add("MatMul", shares, x)
