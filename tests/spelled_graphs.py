"""Random graphs in which an operator is spelled out as some exporter would, or nearly so.

Run a longer search with `python tests/spelled_graphs.py FIRST_SEED COUNT`.
"""

import random
import sys
from collections import Counter

import numpy as np
from onnx import shape_inference

import untranspose
from untranspose.rewrite.examples import example_model

from support import assert_same, ops, random_feed

LOWEST = "-3.4028234663852886e38"
MINUS_INFINITY = "-1e39"


class Speller:
    """Writes nodes. In a near miss, one of the choices that are made with `right` goes wrong."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.inputs, self.lines, self.is_miss = [], [], False
        self._countdown = self.random.choice([-1, self.random.randrange(7)])

    def pick(self, *options):
        return self.random.choice(options)

    def right(self, right, *wrong):
        self._countdown -= 1
        self.is_miss |= self._countdown == -1
        return self.pick(*wrong) if self._countdown == -1 else right

    def number(self, number):
        return self.right(number, number * 1.02, -number)

    def declare(self, kind, *shape):
        self.inputs.append(f"{kind}[{','.join(map(str, shape))}] i{len(self.inputs)}")
        return f"i{len(self.inputs) - 1}"

    def __call__(self, op, *operands):
        if op in ("Add", "Mul", "Max", "Min") and self.pick(True, False):
            operands = operands[::-1]
        self.lines.append(f"v{len(self.lines)} = {op}({', '.join(map(str, operands))})")
        return f"v{len(self.lines) - 1}"

    def product(self, *factors):
        first, *others = self.random.sample(factors, len(factors))
        if isinstance(first, float):
            first, others[0] = others[0], first
        for other in others:
            divides = isinstance(other, float) and self.pick(True, False)
            first = self("Div", first, 1 / other) if divides else self("Mul", first, other)
        return first

    def square(self, x):
        return self("Pow", x, self.right(2.0, 4.0)) if self.pick(True, False) else self("Mul", x, x)


def hard_swish(s):
    x = s.declare("float", "N", 50)
    line = s("Add", x, s.number(3.0))
    ramp = s.pick(lambda: s("Clip", line, s.right(0.0, -1.0), 6.0), lambda: s("Min", s("Relu", line), 6.0))()
    if s.pick(True, False):
        return s.product(ramp, s.number(1 / 6)), "HardSigmoid"
    return s.product(s.right(x, line), ramp, s.number(1 / 6)), "HardSwish"


def leaky_relu(s):
    x = s.declare("float", "N", 50)
    slope = s.right(0.2, 1.5, -0.5)
    return s.pick(
        lambda: s(s.right("Max", "Min"), x, s("Mul", x, slope)),
        lambda: s("Where", s("Greater", x, s.right(0.0, 0.5)), x, s("Mul", x, slope)),
        lambda: s("Where", s(s.right("Less", "Greater"), x, 0.0), s("Mul", x, slope), x),
        lambda: s(s.pick("Add", "Sub"), s("Relu", x), s("Mul", s("Relu", s(s.right("Neg", "Abs"), x)), slope)),
    )(), "LeakyRelu"


def gelu(s):
    x = s.declare("float", "N", 50)
    if s.pick(True, False):
        curve = s(s.right("Erf", "Tanh"), s.product(x, s.number(0.5**0.5)))
    else:
        cube = [s("Pow", x, s.right(3.0, 2.0))] if s.pick(True, False) else [x, x, x]
        curve = s("Tanh", s.product(s("Add", x, s.product(*cube, s.number(0.044715))), s.number(0.7978845608)))
    return s.product(x, s("Add", curve, s.number(1.0)), s.number(0.5)), "Gelu"


def mish(s):
    x = s.declare("float", "N", 50)
    softplus = s.pick(lambda: s("Softplus", x), lambda: s("Log", s("Add", s("Exp", x), s.right(1.0, 2.0))))()
    return s("Mul", x, s(s.right("Tanh", "Sigmoid"), softplus)), "Mish"


def reduction(s, op, x, axes):
    """On a cube, where a statistic that is put back along another axis still fits."""
    axes = s.right(axes, [1], [0, 2], [0, 1, 2])
    if s.pick(True, False):
        return s(op, x, axes)
    return s("Unsqueeze", s(f"{op}<keepdims=0>", x, axes), s.right(axes, list(range(len(axes)))))


def softmax(s):
    x = s.declare("float", 4, 4, 4)
    shifted = s("Sub", x, reduction(s, s.right("ReduceMax", "ReduceMin"), x, [2]))
    powers = s("Exp", shifted)
    total = reduction(s, s.right("ReduceSum", "ReduceMean"), powers, [2])
    if s.pick(True, False):
        return s("Div", powers, total), "Softmax"
    return s("Sub", s.right(shifted, x), s("Log", total)), "LogSoftmax"


def normalization(s):
    name = s.pick("Layer", "RMS", "Instance")
    axes, along = ([2, 3], (4, 1, 1)) if name == "Instance" else ([3], (4,))
    x = s.declare("float", 4, 4, 4, 4)

    def mean(value):
        if s.pick(True, False):
            return reduction(s, "ReduceMean", value, axes)
        return s.product(reduction(s, "ReduceSum", value, axes), s.right(0.25 ** len(axes), 0.2))

    centre = None if name == "RMS" else mean(x)
    centred = s("Sub", x, centre) if centre else x
    if centre and s.pick(True, False):
        variance = s("Max", s(s.right("Sub", "Add"), mean(s.square(x)), s.square(centre)), s.right(0.0, 0.9))
    else:
        variance = mean(s.square(s.right(centred, x)))
    is_inside = s.right(True, False)
    deviation = s("Sqrt", s("Add", variance, 0.1)) if is_inside else s("Add", s("Sqrt", variance), 0.1)
    scale, bias = (s.declare("weight", *s.pick(along, along, (4, 1), (1,), (4, 4, 4))) for _ in range(2))
    result = s.pick(
        lambda: s("Mul", s("Div", centred, deviation), scale),
        lambda: s("Mul", centred, s("Mul", s("Reciprocal", deviation), scale)),
        lambda: s("Mul", centred, s("Div", s.right(1.0, 2.0), deviation)),
    )()
    return s.pick(result, s("Add", result, bias)), f"{name}Normalization"


def rotated(s, x, angles):
    other = s.right(angles, s("Neg", angles))
    doubled = s("Unsqueeze", s("Concat<axis=-1>", angles, other), [0, 1])
    lower, upper = s("Slice", x, [0], [2], [3]), s("Slice", x, [2], [4], [-1])
    turned = s("Concat<axis=3>", *s.right((s("Neg", upper), lower), (s("Neg", lower), upper)))
    return s("Add", s("Mul", x, s("Cos", doubled)), s("Mul", turned, s("Sin", doubled)))


def rotary_embedding(s):
    return rotated(s, s.declare("float", "N", 4, 4, 4), s.declare("float", 4, 2)), "RotaryEmbedding"


def attention(s):
    is_grouped, past = s.pick(True, False), s.pick(0, 0, 2)
    x = s.declare("float", *((2, 3) if past else ("N", "S")), 3)

    def heads(count):
        split = s("Reshape", s("MatMul", x, s.declare("weight", 3, 4 * count)), [0, 0, -1, 4])  # so x is not empty
        return s("Transpose<perm=[0,2,1,3]>", split)

    def keys():
        value = heads(2 if is_grouped else 4)
        if past:
            cache = s.declare("float", 2, 2 if is_grouped else 4, past, 4)
            value = s("Concat<axis=2>", *s.right([cache, value], [value, cache]))
        if is_grouped:
            axis = s.right(2, 1)
            copies = s("Expand", s("Unsqueeze", value, [axis]), [1 + (each == axis) for each in range(5)])
            value = s("Reshape", copies, [0, 4, -1, 4])
        return value

    query, key = heads(4), s("Transpose<perm=[0,1,3,2]>", keys())
    if s.pick(True, False):
        scores = s("MatMul", s.product(query, 0.7), s.product(key, s.number(0.7)))
    else:
        scores = s.product(s("MatMul", query, key), s.number(0.5))
    fill = s.pick(LOWEST, MINUS_INFINITY, "-5.0")
    shape = s.pick((2, 1, 1, 5), (3, 5), (4, 3, 1)) if past else s.pick((1, 1, 1, "S"), (4, 1, "S"), (4, 1, 1))
    is_guarded, kind = s.pick(True, False), s.pick("none", "added", "chosen", "multiplied")
    if kind == "added":
        scores = s("Add", scores, s("Where", s.declare("bool", *shape), 0.0, fill))
    elif kind == "chosen":
        scores = s("Where", s.declare("bool", *shape), scores, fill)
    elif kind == "multiplied":
        fill = LOWEST
        scores = s("Add", scores, s("Mul", s("Sub", 1.0, s("Cast<to=1>", s.declare("bool", *shape))), fill))
    s.is_miss |= kind != "none" and fill == MINUS_INFINITY and not is_guarded
    s.is_miss |= kind == "chosen" and fill == "-5.0"
    s.is_miss |= bool(past) and (is_guarded or kind == "chosen")  # this cache is no output, so it may hold NaN
    shares = s(s.right("Softmax", "Softmax<axis=2>"), scores)
    if is_guarded:
        shares = s("Where", s("IsNaN", shares), s.right(0.0, 0.5), shares)
    merged = s("Transpose<perm=[0,2,1,3]>", s("MatMul", shares, keys()))
    return s("Reshape", merged, [0, 0, 16]), "Attention"


def depth_to_space(s):
    x = s.declare("float", "N", 8, 2, 2)
    perm = s.right(s.pick([0, 3, 4, 1, 5, 2], [0, 1, 4, 2, 5, 3]), [0, 1, 4, 3, 5, 2], [0, 3, 5, 1, 4, 2])
    moved = s(f"Transpose<perm={perm}>", s("Reshape", x, [0, 2, 2, 2, 2, 2]))
    return s("Reshape", moved, s.right([0, 2, 4, 4], [0, 2, 2, 8])), "DepthToSpace"


FAMILIES = (hard_swish, leaky_relu, gelu, mish, softmax, normalization, rotary_embedding, attention, depth_to_space)


def check(seed):
    """The result is right, and holds the operator unless the graph was a near miss. Returns it, or None."""
    s = Speller(seed)
    result, operator = FAMILIES[seed % len(FAMILIES)](s)
    with np.errstate(over="ignore"):
        before = example_model(f"opset 23; {', '.join(s.inputs)}: {' '.join(s.lines)} y = Identity({result})")
    before = shape_inference.infer_shapes(before)
    after = untranspose.optimize(before, verify=False).model
    for variant, sizes in enumerate([{"N": 2, "S": 3}, {"N": 3, "S": 1}]):
        assert_same(before, after, random_feed(before, variant, **sizes))
    assert s.is_miss or operator in ops(after), f"{operator} is not among {ops(after)}"
    return operator if operator in ops(after) else None


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    found = Counter()
    for seed in range(first, first + count):
        try:
            found[check(seed)] += 1
        except Exception as error:
            print(seed, " ".join(str(error).split())[:300], flush=True)
    print(found)
