"""Seeded random graphs, rich in what the algebra rules look for and in what only looks like it."""

import math

import numpy as np
from onnx import TensorProto as Type
from onnx import helper, numpy_helper

from seeded_graphs import SeededGraph
from versions import IS_NEWEST

END = 2**63 - 1


class AlgebraGraph(SeededGraph):
    """Grows a graph step by step. A value is its name and its shape, where a symbolic size has its present value."""

    def __init__(self, seed):
        super().__init__(seed, 11, 13, 17, 18, 21)
        self.crops = False
        shape = [self.pick(1, 2, 3, 4, 6) for _ in range(self.pick(1, 2, 3, 3))] + [48] * self.chance(0.15)
        self.symbolic = self.pick(None, None, 0, len(shape) - 1)
        self.shape, values = tuple(shape), [("x", tuple(shape))]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        step = self.pick(*steps)
        for _ in range(self.pick(2, 3, 5, 8)):
            step = step if self.chance(0.4) else self.pick(*steps)
            name, shape = step(*(values[-1] if self.chance(0.85) else self.pick(*values)))
            if shape and 0 < math.prod(shape) < 5000:
                values.append((name, tuple(shape)))
        kept = dict.fromkeys([values[-1][0], *(name for name, _ in values if self.chance(0.12))])
        self.outputs = [self.add("Identity", name) for name in kept]

    def model(self):
        dims = ["N" if axis == self.symbolic else size for axis, size in enumerate(self.shape)]
        inputs = [helper.make_tensor_value_info("x", Type.FLOAT, dims)]
        outputs = [helper.make_tensor_value_info(name, Type.FLOAT, None) for name in self.outputs]
        return self.as_model(inputs, outputs)

    def feeds(self):
        # Where a Pad crops all that an axis had, an older onnxruntime leaves the padding uninitialized.
        sizes = (None, 9) if self.crops and not IS_NEWEST else (None, 1, 9)
        for size in sizes if self.symbolic is not None else (None,):
            shape = [size if size and axis == self.symbolic else old for axis, old in enumerate(self.shape)]
            yield {"x": (self.rng.integers(-24, 24, shape) / 8).astype(np.float32)}

    def axis(self, shape):
        return int(self.rng.integers(-len(shape), len(shape)))

    def add_with(self, op, x, since, name, numbers, **attributes):
        """With a list that is an input from opset `since`, and an attribute before."""
        if self.opset >= since:
            return self.add(op, x, numbers, **attributes)
        return self.add(op, x, **{name: numbers}, **attributes)

    def filled(self, x, shape, number):
        """Mostly `number`, in a shape that may enlarge the result."""
        if self.chance(0.2):
            value = numpy_helper.from_array(np.array([number], bool if isinstance(number, bool) else np.float32))
            return self.add("ConstantOfShape", self.add("Shape", x), value=value), shape
        own = self.pick((), (), (1,), shape[-1:], shape[-1:], (1,) * (len(shape) + 1), (2, *shape))
        array = np.full(own, number)
        if own and self.chance(0.25):
            array.flat[-1] = not number if isinstance(number, bool) else 0.5
        return self.constant(array), np.broadcast_shapes(shape, own)

    def step_arithmetic(self, x, shape):
        op = self.pick("Add", "Sub", "Mul", "Div", "Max", "Min")
        numbers = (1.0, -1.0, 2.0, 0.25) if op == "Div" else (0.0, 1.0, 1.0, -1.0, 2.0, 0.25)
        other, shape = self.filled(x, shape, self.pick(*numbers))
        return self.add(op, *((x, other) if op == "Div" or self.chance(0.6) else (other, x))), shape

    def step_unary(self, x, shape):
        return self.add(self.pick("Neg", "Neg", "Abs", "Relu", "Floor", "Ceil", "Round", "Sign"), x), shape

    def step_binary(self, x, shape):
        other = self.pick(x, self.add("Neg", x), self.add("Neg", self.add("Relu", x)))
        return self.add(self.pick("Add", "Sub", "Max"), *self.pick((x, other), (other, x))), shape

    def step_bound(self, x, shape):
        low, high = (self.pick("", -2.0, -0.5, 0.0, 1.0), self.pick("", -1.0, 0.0, 0.5, 2.0))
        if self.chance(0.5):
            return self.add("Clip", x, low, high), shape
        return self.add(
            self.pick("Min", "Max"), x, self.pick(0.0, 1.0, [-0.5], -math.inf) if self.chance(0.7) else x
        ), shape

    def step_casts(self, x, shape):
        x = self.add("Cast", self.add("Clip", self.add("Mul", x, 64.0), -999.0, 999.0), to=Type.INT32)
        for _ in range(self.pick(1, 2, 3)):
            x = self.add("Cast", x, to=self.pick(Type.INT8, Type.UINT8, Type.INT16, Type.INT64, Type.BOOL, Type.INT32))
        return self.add("Cast", self.add("Cast", x, to=self.pick(Type.DOUBLE, Type.INT64)), to=Type.FLOAT), shape

    def step_where(self, x, shape):
        compared = self.pick((x, 0.5), (self.add("Cast", x, to=Type.INT64), 1))
        condition = self.add(self.pick("Less", "Greater"), *compared)
        for _ in range(self.pick(0, 1, 2)):
            if self.chance(0.5):
                condition = self.add("Not", condition)
            else:
                other, shape = self.filled(condition, shape, self.chance(0.5))
                condition = self.pick(other, self.add(self.pick("And", "Or", "Xor"), condition, other))
        other, larger = self.filled(x, shape, 3.0)
        inner = self.pick(other, self.add("Where", condition, *self.pick((x, other), (other, x))))
        picked = self.add("Where", condition, *self.pick((inner, x), (x, inner)))
        return picked, larger

    def cut(self, x, shape, axis, start, end, step=1):
        new = list(shape)
        new[axis] = len(range(shape[axis])[start:end:step])
        return self.add("Slice", x, [start], [end], [axis], [step]), new

    def step_slice(self, x, shape):
        if self.chance(0.2):
            return self.cut(x, shape, self.axis(shape), self.pick(-1, 2, 9), self.pick(-END, 0), self.pick(-1, -2))
        window = self.pick(0, 0, 1, 2, -2), self.pick(END, END, 1, 3, 7, -1), self.pick(1, 1, 1, 2)
        return self.cut(x, shape, self.axis(shape), *window)

    def step_gather(self, x, shape):
        axis = self.axis(shape) % len(shape)
        length = shape[axis]
        lists = [self.rng.integers(-length, length, self.pick((), (), 1, 3)), np.arange(self.pick(0, -1), length)]
        indices = np.asarray(self.pick(*lists))
        if self.chance(0.2):
            count = self.add("Gather", self.add("Shape", x), self.pick(axis, axis, 0))
            return self.add("Gather", x, self.add("Range", 0, count, 1), axis=axis), shape
        return self.add("Gather", x, indices, axis=axis), (*shape[:axis], *indices.shape, *shape[axis + 1 :])

    def step_view(self, x, shape):
        if 1 in shape and self.chance(0.6):
            axis = shape.index(1)
            return self.add_with("Squeeze", x, 13, "axes", [axis]), shape[:axis] + shape[axis + 1 :]
        axis = self.axis((*shape, 1)) % (len(shape) + 1)
        return self.add_with("Unsqueeze", x, 13, "axes", [axis]), (*shape[:axis], 1, *shape[axis:])

    def step_reduce(self, x, shape):
        axis, keeps = self.axis(shape) % len(shape), self.pick(0, 1)
        op = self.pick("ReduceSum", "ReduceSum", "ReduceMax", "ReduceL1")
        y = self.add_with(op, x, 13 if op == "ReduceSum" else 18, "axes", [axis], keepdims=keeps)
        y = self.add("Div", y, float(self.pick(shape[axis], 2))) if self.chance(0.3) else y
        return self.step_view(y, (*shape[:axis], *[1] * keeps, *shape[axis + 1 :]))

    def joined(self, parts, shape, axis):
        """Some of `parts`, each a name and its length, mostly in order."""
        order = self.pick(parts, parts, parts[::-1], parts[1:] or parts, parts + parts[:1])
        new = list(shape)
        new[axis] = sum(length for _, length in order)
        names = [self.add("Abs", name) if self.chance(0.2) else name for name, _ in order]
        return self.add("Concat", *names, axis=axis), new

    def step_parts(self, x, shape):
        axis = self.axis(shape)
        ends = sorted({*self.rng.integers(1, shape[axis] + 1, 2).tolist(), shape[axis]})
        lengths = np.diff([0, *ends]).tolist()
        if self.chance(0.4) and len(ends) > 1:
            names = self.add_with("Split", x, 13, "split", lengths, axis=axis, outputs=len(ends))
            return self.joined(list(zip(names, lengths, strict=True)), shape, axis)
        starts = [max(end - length - self.chance(0.1), 0) for end, length in zip(ends, lengths, strict=True)]
        cuts = [self.cut(x, shape, axis, *window) for window in zip(starts, ends, strict=True)]
        return self.joined([(name, new[axis]) for name, new in cuts], shape, axis)

    def step_sequence(self, x, shape):
        axis = self.axis(shape)
        if self.chance(0.5):
            size = self.pick(1, 2, 4)
            lengths = [min(size, shape[axis] - start) for start in range(0, shape[axis], size)]
            position, new = self.axis(lengths), list(shape)
            new[axis] = lengths[position]
            sequence = self.add("SplitToSequence", x, self.pick(size, lengths), axis=axis)
            return self.add("SequenceAt", sequence, position), new
        sequence = self.add("SequenceConstruct", x, self.add("Neg", x))
        sequence = self.add("SequenceInsert", sequence, self.add("Abs", x), self.pick("", 0, -1, 2))
        sequence = self.add("SequenceErase", sequence, self.pick("", 0, -2))
        if self.chance(0.5):
            return self.add("SequenceAt", sequence, self.pick(0, 1, -1)), shape
        return self.add("ConcatFromSequence", sequence, axis=0, new_axis=1), (2, *shape)

    def step_grid(self, x, shape):
        """Indices as PyTorch writes them for `x[:, 1:3] = u`, which may also run backwards or change places."""
        depth = self.axis(shape) % len(shape) + 1
        ranges, counts = [], []
        for axis, length in enumerate(shape[:depth]):
            start, end, step = self.pick(
                (0, length, 1), (length - 1, length, 1), (0, 1, 1), (length - 1, -1, -1), (-1, 0, 1)
            )
            if self.chance(0.6):
                start, end, step = 0, length, 1
            limit = self.add("Gather", self.add("Shape", x), axis) if (start, end) == (0, length) else end
            ranges.append(self.add("Range", start, limit, step))
            counts.append(len(range(start, end, step)))
        places = self.rng.permutation(depth).tolist() if self.chance(0.2) else range(depth)
        columns = [
            self.add("Reshape", each, [-1 if at == place else 1 for at in range(depth + 1)])
            for each, place in zip(ranges, places, strict=True)
        ]
        total = columns[0]
        for column in columns[1:]:
            total = self.add("Add", total, column)
        indices = self.add("Concat", *(self.add("Expand", each, self.add("Shape", total)) for each in columns), axis=-1)
        taken = self.add("GatherND", x, indices)
        if self.chance(0.3):
            return taken, (*(counts[list(places).index(at)] for at in range(depth)), *shape[depth:])
        mode = {"reduction": "add"} if self.opset >= 16 and self.chance(0.15) else {}
        return self.add("ScatterND", x, indices, self.add("Add", taken, 5.0), **mode), shape

    def step_enlarge(self, x, shape):
        axis, rank = self.axis(shape) % len(shape), len(shape)
        kind, new = self.pick("Pad", "Pad", "Tile", "Expand"), list(shape)
        if kind == "Expand":
            return self.add("Expand", x, [2, *[1] * rank]), (2, *shape)
        if kind == "Tile":
            new[axis] *= 2
            return self.add("Tile", x, [1 + (at == axis) for at in range(rank)]), new
        pads = [0] * 2 * rank
        pads[axis], pads[rank + axis] = self.pick(0, 1, -1) if shape[axis] > 1 else 1, self.pick(0, 2)
        new[axis] += pads[axis] + pads[rank + axis]
        self.crops |= pads[axis] < 0
        return self.add("Pad", x, pads, self.pick("", 0.0, 1.0)), new
