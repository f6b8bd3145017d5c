"""Seeded random graphs full of what `restructure-linear` looks for, and of its near misses."""

import os
import random
from collections import Counter

import numpy as np
import pytest

import untranspose
from untranspose.passes.restructure.linear import RestructureLinear
from untranspose.rewrite.examples import example_model
from untranspose.targets import PORTABLE

from support import assert_same, ops, random_feed, run

COUNT = int(os.environ.get("UNTRANSPOSE_RANDOM_GRAPHS", "150"))
COORDINATES = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners", "tf_half_pixel_for_nn"]
ROUNDINGS = ["floor", "floor", "round_prefer_floor", "round_prefer_ceil", "ceil"]


class Maker:
    """Each step takes the name of an image and returns that of another. Shapes come from onnxruntime."""

    def __init__(self, seed):
        self.rng, self.nodes = random.Random(seed), []
        self.pick = lambda *options: self.rng.choice(options)
        self.opset = self.pick(13, 17, 18)
        self.shapes = {"x": (2, self.pick(2, 4, 6), self.pick(5, 6), self.pick(6, 7))}
        self.declared = [f"float[N,{','.join(map(str, self.shapes['x'][1:]))}] x"]

    def model(self, result):
        return example_model(
            f"opset {self.opset}; {', '.join(self.declared)}: {' '.join(self.nodes)} y = Neg({result})"
        )

    def shape(self, name):
        if name not in self.shapes:
            self.shapes[name] = run(model := self.model(name), random_feed(model, N=2))[0].shape
        return self.shapes[name]

    def weight(self, *shape):
        self.declared.append(f"weight[{','.join(map(str, shape))}] w{len(self.declared)}")
        return f"w{len(self.declared) - 1}"

    def add(self, op, *inputs, **attributes):
        listed = ", ".join(f"{key}={value!r}".replace("'", '"') for key, value in attributes.items())
        self.nodes.append(f"v{len(self.nodes)} = {op}{f'<{listed}>' if listed else ''}({', '.join(map(str, inputs))})")
        return f"v{len(self.nodes) - 1}"

    def conv(self, x, outputs=None, kernel=None, **attributes):
        channels, outputs = self.shape(x)[1], outputs or self.pick(2, 4, 12)
        kernel = kernel or self.pick([1, 1], [1, 1], [3, 3], [2, 3], [1, 3])
        group = self.pick(1, 1, 1, 2) if channels % 2 == outputs % 2 == 0 else 1
        if not attributes:
            attributes = self.pick(
                {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")},
                {"pads": [self.pick(0, 1, 1, 2) for _ in range(4)]},
                *[{"pads": [size // 2 for size in kernel * 2]}] * 4,
                {"dilations": [1, 2], "pads": [0, 1, 0, 1]},
            ) | self.pick({}, {}, {}, {}, {"strides": [2, self.pick(1, 2)]})
        bias = self.pick([], [self.weight(outputs)])
        return self.add("Conv", x, self.weight(outputs, channels // group, *kernel), *bias, group=group, **attributes)

    def dense(self, x):
        outputs, perm = self.pick(2, 3, 8), self.pick([0, 2, 3, 1], [0, 2, 3, 1], [0, 1, 2, 3], [0, 3, 2, 1])
        shape = self.shape(x := self.add("Transpose", x, perm=perm))
        x = self.pick(x, self.add("Reshape", x, [0, -1, shape[3]]))
        x = self.add("MatMul", x, self.weight(shape[3], outputs))
        x = self.add("Add", x, self.weight(*self.pick([outputs], [1], [self.shape(x)[-2], 1])))
        x = self.add("Reshape", x, [0, *self.pick(shape[1:3], shape[2:0:-1]), outputs])
        return self.add("Transpose", x, perm=np.argsort(perm).tolist())

    def resize(self, x, scales=None):
        mode = self.pick("nearest", "nearest", "nearest", "linear", "cubic")
        scales = scales or [
            1.0,
            self.pick(1.0, 1.0, 1.0, 1.1, 2.0) if mode == "nearest" else 1.0,
            *self.pick([2.0, 2.0], [2.0, 2.0], [3.0, 1.0], [1.5, 2.0], [0.5, 4.0]),
        ]
        how = ["", scales]
        if self.pick(0, 0, 1):
            sizes = [int(size * scale) for size, scale in zip(self.shape(x), scales, strict=True)]
            how = ["", "", self.add("Concat", self.add("Slice", self.add("Shape", x), [0], [1]), sizes[1:], axis=0)]
        modes = {"coordinate_transformation_mode": self.pick(*COORDINATES), "nearest_mode": self.pick(*ROUNDINGS)}
        modes = self.pick(modes, {}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"})
        return self.add("Resize", x, *how, mode=mode, **modes)

    def chained(self, x):
        return self.conv(self.pick(self.dense, self.conv, lambda x: self.conv(x, 12, [1, 1], pads=[0] * 4))(x))

    def upsampled(self, x):
        x = self.resize(self.conv(x, 12, [1, 1], pads=[0] * 4), self.pick(None, [1.0, 1.0, 2.0, self.pick(2.0, 3.0)]))
        return self.conv(x, self.pick(2, 3))

    def joined(self, x):
        parts = [
            self.resize(self.conv(x, self.pick(5, 12), [1, 1], pads=[0] * 4), [1.0, 1.0, 2.0, 2.0]) for _ in range(3)
        ]
        parts = [self.pick(part, part, self.add("Abs", part)) for part in parts]
        return self.conv(self.add("Concat", *parts, *self.pick([], [], parts[:1]), axis=self.pick(1, -3, 1, 2)), 3)

    def parallel(self, x):
        outputs, stride, spacing = self.shape(x)[1], self.pick(1, 1, 2), self.pick(1, 1, 2)
        first = self.conv(x, outputs, [3, 3], pads=[spacing] * 4, strides=[stride] * 2, dilations=[spacing] * 2)
        kernel, pads = self.pick(
            ([1, 1], [0] * 4), ([1, 3], [0, 1, 0, 1]), ([3, 3], [2, 0, 0, 2]), ([2, 2], [1, 0, 0, 1])
        )
        second = (
            x if stride == 1 and self.pick(0, 1) else self.conv(x, outputs, kernel, pads=pads, strides=[stride] * 2)
        )
        return self.add("Add", *self.pick((first, second), (second, first)))

    def pointwise(self, x):
        _, channels, height, width = self.shape(x)
        constant = self.weight(*self.pick([channels, 1, 1], [1], [width], [1, 1, height, 1]))
        gate = self.add("Sigmoid", self.add(self.pick("Add", "Mul"), x, constant))
        return self.pick(gate, self.add("Mul", x, gate), self.add("Relu", x))

    def repeated(self, x):
        return self.pointwise(self.pick(self.resize(x), self.add("Tile", x, [1, self.pick(1, 2), 2, 1])))

    def gated(self, x):
        squeezed = self.conv(self.add("GlobalAveragePool", x), self.shape(x)[1], [1, 1], pads=[0] * 4)
        gate = self.add("HardSigmoid", squeezed, **self.pick({}, {"alpha": -0.25, "beta": 0.75}))
        return self.add(self.pick("Add", "Sub"), *self.pick(list, reversed)([x, self.add("Mul", x, gate)]))

    def averaged(self, x):
        x = self.pick(self.conv(x), self.conv(x, 12, [1, 1], pads=[0] * 4), self.dense(x))
        if self.pick(0, 1):
            axes = self.pick([2, 3], [-1], [1], [1, 2])
            return self.add("ReduceMean", x, axes) if self.opset >= 18 else self.add("ReduceMean", x, axes=axes)
        flags = {"count_include_pad": self.pick(0, 1), "pads": self.pick([0] * 4, [0] * 4, [1, 0, 0, 1])}
        return self.add("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=self.pick(0, 0, 1), **flags)

    def strided(self, x):
        inner = self.conv(x, self.shape(x)[1], [3, 3], **self.pick({"pads": [1] * 4}, {"auto_pad": "SAME_UPPER"}))
        x = self.pointwise(self.pick(inner, self.add("Add", inner, x)))
        readers = [self.conv(x, 4, [1, 1], strides=self.pick([2, 2], [2, 2], [2, 2], [2, 3])) for _ in range(2)]
        return self.add("Concat", *readers, axis=3)

    def maximum(self, x):
        x = self.conv(x, 12, [1, 1], strides=[1, 1])  # so that it is known to be finite
        gate = self.add("Sigmoid", self.add("Mul", x, self.pick(1.0, 1.7, -1.0)))
        x = self.add(
            "Mul",
            self.add("Mul", self.add("Sub", x, 0.0) if self.pick(0, 0, 0, 1) else x, gate),
            self.pick(1.0, 1.0, -2.0),
        )
        return self.add("GlobalMaxPool", x)

    def products(self, x):
        turned = self.add("Transpose", small := self.add("Tanh", x), perm=[0, 1, 3, 2])
        return self.add("MatMul", self.add("MatMul", small, turned), self.weight(self.shape(x)[2], 2))

    def looked_up(self, x):
        index = self.add("Cast", self.add("Mul", self.add("Slice", "x", [0], [1], [1]), 6.0), to=self.pick(6, 7, 7))
        if self.pick(0, 1):
            classes = self.pick([*range(7)], [*range(7)], [*range(1, 8)], [*range(7)][::-1])
            column = self.add("Reshape", self.add("Cast", index, to=7), [0, *self.shapes["x"][2:], 1])
            hot = self.add("Cast", self.add("Equal", column, classes), to=1)
        else:
            rows = self.add("Squeeze", self.add("Cast", index, to=7), [1])
            hot = self.add("OneHot", rows, 7, self.pick([0.0, 1.0], [0.0, 1.0], [0.5, 1.0]))
        return self.pointwise(self.add("MatMul", hot, self.weight(7, 64)))


STEPS = [
    "chained",
    "dense",
    "upsampled",
    "upsampled",
    "joined",
    "parallel",
    "repeated",
    "gated",
    "averaged",
    "strided",
    "products",
    "looked_up",
    "maximum",
]


def random_model(seed):
    """None if onnxruntime refuses it, as when a kernel is larger than its image."""
    maker, x = Maker(seed), "x"
    try:
        for step in maker.rng.choices(STEPS, k=maker.pick(1, 2, 3)):
            x = getattr(maker, step)(x)
        return maker.model(x) if all(maker.shape(x)) else None
    except Exception as error:  # onnxruntime's errors share no narrower base
        assert "onnxruntime" in type(error).__module__
        return None


def test_results_stay_and_a_second_run_changes_nothing(monkeypatch):
    monkeypatch.setitem(PORTABLE.work, "node", 0)  # so that tiny graphs are worth restructuring
    monkeypatch.setitem(PORTABLE.work, "scatter", 0)
    monkeypatch.setitem(PORTABLE.rules, "upsample-by-conv-transpose", True)
    fired = Counter()
    for seed in range(COUNT):
        if (before := random_model(seed)) is None:
            continue
        passes = "remove-dead,restructure-linear" if seed % 4 else None
        result = untranspose.optimize(before, verify=False, passes=passes)
        try:
            assert_same(before, result.model, random_feed(before, seed, N=1 + seed % 3))
            assert ops(untranspose.optimize(result.model, verify=False, passes=passes).model) == ops(result.model)
        except AssertionError as error:
            pytest.fail(f"seed {seed}: {error}")
        fired.update(name for step in result.report.steps for name in step.rules)
    # These graphs have no ConvTranspose, so test_cpu_kernels.py tests the one rule for that.
    assert {rule.name for rule in RestructureLinear.rules} - set(fired) == {"conv-transpose-as-conv"}
