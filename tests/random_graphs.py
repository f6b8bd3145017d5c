"""Seeded random models, thick with Transposes, each with inputs that it accepts.

A model is built for `RUNS` runs at once, so a dim is a tuple of its size in each: two ordinary runs, one with every
symbol at 1, and one in which whatever depends on the data is empty.
"""

import math
import random
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto as Type
from onnx import helper, numpy_helper

RUNS = 4
_MAX_ELEMENTS = 60_000


def static(size):
    return (size,) * RUNS


def is_static(dim):
    return len(set(dim)) == 1


def each(function, *dims):
    return tuple(map(function, *dims))


def times(dims):
    return tuple(math.prod(dim[run] for dim in dims) for run in range(RUNS))


ONE = static(1)


class Tensor(NamedTuple):
    name: str
    dims: tuple
    dtype: int = Type.FLOAT

    @property
    def rank(self):
        return len(self.dims)


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: list
    rank: int  # the highest of any tensor


class UnfitError(Exception):
    """A step does not apply to the tensor that it was given."""


def need(condition):
    if not condition:
        raise UnfitError


def replaced(dims, axis, *new):
    return (*dims[:axis], *new, *dims[axis + 1 :])


class Builder:
    def __init__(self, seed, steps):
        self.random, self.rng, self.steps = random.Random(seed), np.random.default_rng(seed), steps
        self.opset = self.pick([9, 10, 11, 12, 13, 13, 14, 15, 17, 18, 18, 19, 20, 21, 22, 23])
        self.ir_version = 3 if self.opset == 9 and self.maybe() else 10
        self.nodes, self.pool, self.depth, self.count, self.rank = [], [], 0, 0, 0
        self.inputs, self.initializers, self.constants = [], [], {}
        self.feeds = [{} for _ in range(RUNS)]
        self.symbols = {}

    def pick(self, options):
        return self.random.choice(list(options))

    def maybe(self, chance=0.5):
        return self.random.random() < chance

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def axis(self, x):
        need(x.rank)
        return self.random.randrange(x.rank)

    def axes(self, x):
        need(x.rank)
        return self.shuffled(range(x.rank))[: self.pick([1, 1, 2, 3])]

    def signed(self, axis, rank):
        return axis - rank if self.opset >= 11 and self.maybe(0.3) else axis

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def raw(self, op, *inputs, outputs=1, **attributes):
        """A node whose outputs no later step picks up."""
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, [getattr(x, "name", x) for x in inputs], names, **attributes))
        return names[0] if outputs == 1 else names

    def keep(self, name, dims, dtype=Type.FLOAT):
        need(max(times(dims)) <= _MAX_ELEMENTS and len(dims) <= 7)
        self.rank = max(self.rank, len(dims))
        self.pool.append(Tensor(name, tuple(dims), dtype))
        return self.pool[-1]

    def op(self, op, x, *others, dims=None, dtype=None, **attributes):
        return self.keep(self.raw(op, x, *others, **attributes), x.dims if dims is None else dims, dtype or x.dtype)

    def constant(self, data, dtype=np.int64):
        array = np.asarray(data, dtype)
        key = array.dtype.str, array.shape, array.tobytes()
        if key in self.constants and self.maybe(0.8):
            return self.constants[key]
        if self.maybe(0.7 if self.ir_version < 4 else 0.15):
            return self.raw("Constant", value=numpy_helper.from_array(array))
        name = self.constants[key] = self.name()
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def weights(self, *shape):
        """Those of one shape are often equal, and so shared."""
        need(math.prod(shape) <= _MAX_ELEMENTS)
        return self.constant(np.random.default_rng([self.pick([0, 1]), *shape]).normal(0, 0.5, shape), np.float32)

    def given(self, arrays, shape):
        name = self.name()
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(arrays[0].dtype), shape))
        for feed, array in zip(self.feeds, arrays, strict=True):
            feed[name] = array
        return name

    def input(self, dims):
        need(all(is_static(dim) or min(dim) for dim in dims) and max(times(dims)) <= _MAX_ELEMENTS)
        shape = [dim[0] if is_static(dim) else self.symbols.get(dim) if self.maybe(0.9) else None for dim in dims]
        arrays = [self.rng.standard_normal([dim[run] for dim in dims], np.float32) for run in range(RUNS)]
        return self.keep(self.given(arrays, shape), dims)

    def with_ints(self, op, x, since, dims, lists, **attributes):
        """An operator whose `lists` are attributes before the opset `since`, and inputs from then on."""
        if self.opset < since:
            return self.op(op, x, dims=dims, **lists, **attributes)
        return self.op(op, x, *map(self.constant, lists.values()), dims=dims, **attributes)

    def floats(self, x):
        if x.dtype == Type.FLOAT:
            return x
        if x.dtype == Type.UINT8 and self.opset >= 10:
            return self.op("DequantizeLinear", x, *self.quantization(()), dtype=Type.FLOAT)
        return self.op("Cast", x, to=Type.FLOAT, dtype=Type.FLOAT)

    def quantization(self, shape):
        scales = 0.05 + 0.01 * np.arange(math.prod(shape)).reshape(shape)
        return self.constant(scales, np.float32), self.constant(np.full(shape, 128), np.uint8)

    def measure(self, x, axis):
        if self.opset >= 15 and self.maybe(0.3):
            return self.raw("Shape", x, start=axis, end=axis + 1)
        return self.raw("Gather", self.raw("Shape", x), self.constant([axis]))

    def turned(self, x, perm):
        is_default = list(perm) == list(reversed(range(x.rank))) and (not perm or self.maybe())
        return self.op("Transpose", x, dims=[x.dims[axis] for axis in perm], perm=None if is_default else list(perm))

    def shaped_like(self, y, x):
        """`y` with the dims of `x`, by a Transpose or a Reshape."""
        if sorted(y.dims) == sorted(x.dims) and self.maybe(0.9):
            if y.dims == x.dims and self.maybe(0.7):
                return y
            free = self.shuffled(range(y.rank))
            return self.turned(y, [free.pop([y.dims[axis] for axis in free].index(dim)) for dim in x.dims])
        need(times(y.dims) == times(x.dims))
        is_literal = all(map(is_static, x.dims))
        target = self.constant([dim[0] for dim in x.dims]) if is_literal else self.raw("Shape", x)
        return self.op("Reshape", y, target, dims=x.dims, allowzero=1 if self.opset >= 14 and self.maybe() else None)

    def partner(self, x):
        """Another tensor with the dims and type of `x`."""
        alike = [y for y in self.pool if y.dtype == x.dtype and times(y.dims) == times(x.dims)]
        if x.dtype == Type.FLOAT and self.maybe(0.25):
            return self.shaped_like(self.input(self.shuffled(x.dims)), x)
        return self.shaped_like(self.pick([y for y in alike if y != x] or [x]), x)

    def grow(self, steps):
        """Add steps, mostly each to the result of the last. One that does not apply leaves no node behind."""
        for _ in range(steps):
            for _ in range(10):
                x = self.pool[-1] if self.maybe(0.7) else self.pick(self.pool)
                nodes, pool = len(self.nodes), len(self.pool)
                try:
                    self.step(x)
                    break
                except UnfitError:
                    del self.nodes[nodes:], self.pool[pool:]

    def step(self, x):
        step = self.pick(self.steps)
        if self.maybe(0.55) or x.rank < 2:
            return step(self, x)
        perm = self.shuffled(range(x.rank))
        y = step(self, self.turned(x, perm))
        return self.turned(y, np.argsort(perm).tolist()) if y.rank == x.rank and self.maybe(0.8) else y

    @contextmanager
    def subgraph(self, inputs):
        """Yields a function that makes a graph of what has been added since."""
        need(self.depth < 2)
        outer = self.nodes, self.pool
        self.nodes, self.pool, self.depth = [], [*self.pool, *inputs], self.depth + 1

        def finish(outputs, extra_inputs=()):
            made = {name for node in self.nodes for name in node.output}
            names = []
            for y in outputs:
                names.append(y.name if y.name in made and y.name not in names else self.raw("Identity", y))
            outputs = [y._replace(name=name) for y, name in zip(outputs, names, strict=True)]
            described = [[self.describe(x) for x in side] for side in ([*extra_inputs, *inputs], outputs)]
            return helper.make_graph(self.nodes, self.name(), *described)

        try:
            yield finish
        finally:
            (self.nodes, self.pool), self.depth = outer, self.depth - 1

    def describe(self, x):
        return helper.make_tensor_value_info(x.name, x.dtype, [None] * x.rank)

    def first_input(self, empty_chance):
        sizes = self.pick([[2, 3, 4, 5, 6], [2, 2, 4], [3, 3], [1, 2, 3, 4, 6], [1, 1, 2, 4], [4, 6, 8, 12, 16, 32]])
        dims = [static(self.pick(sizes)) for _ in range(self.pick([2, 3, 3, 4, 4, 4, 4, 5, 6]))]
        while not times(dims)[0] < _MAX_ELEMENTS / 3:
            dims.pop()
        for index in range(self.pick([0, 0, 1, 1, 2, 3])):
            symbol = (2 + index, 5 - index, 1, 3)
            self.symbols[symbol] = self.pick(["batch", "h", "w"][index : index + 1] * 4 + [None])
            for _ in range(self.pick([1, 1, 1, 2])):
                dims[self.random.randrange(len(dims))] = symbol
        if self.maybe(empty_chance):
            dims[self.random.randrange(len(dims))] = static(0)
        return self.input(dims)

    def build(self, steps):
        first = self.first_input(empty_chance=0.02)
        self.grow(steps)
        read = {name for node in _walk(self.nodes) for name in node.input}
        outputs = [x for x in self.pool if self.maybe(0.04 if x.name in read else 0.95)] or [first]
        return self.case(outputs + outputs[-1:] * self.maybe(0.04))

    def case(self, outputs):
        weights = [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in self.initializers]
        inputs = self.inputs + [info for info in weights if self.ir_version < 4 or self.maybe(0.02)]
        graph = helper.make_graph(self.nodes, "g", inputs, list(map(self.describe, outputs)), self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self.ir_version)
        return Case(onnx.shape_inference.infer_shapes(model) if self.maybe(0.4) else model, self.feeds, self.rank)


def _walk(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _walk(attribute.g.node)


# Each step takes the builder and a tensor, adds nodes and returns their result.


def transpose(b, x):
    return b.turned(x, b.shuffled(range(x.rank)))


def reshape(b, x):
    """Split the axes into factors and group them anew, at times in another order, which shares no refinement."""
    factors = []  # each a dim, the axis that it is read from, and what that is divided by
    for axis, dim in enumerate(x.dims):
        divisors = [k for k in (2, 3, 4) if not any(size % k for size in dim)]
        k = b.pick(divisors) if divisors and b.maybe() else 1
        factors += b.shuffled([(each(lambda size, k=k: size // k, dim), axis, k), *[(static(k), 0, 1)] * (k > 1)])
    groups = []
    for factor in b.shuffled(factors) if b.maybe(0.15) else factors:
        if not groups or b.maybe(0.65):
            groups += [[]] * b.maybe(0.08) + [[]]
        groups[-1].append(factor)
    dims = [times([dim for dim, _, _ in group]) for group in groups]
    entries = []
    for place, (dim, group) in enumerate(zip(dims, groups, strict=True)):
        if place < x.rank and x.dims[place] == dim and b.maybe():
            entries.append(0)
        elif -1 not in entries and b.maybe(0.1 if is_static(dim) else 0.6):
            entries.append(-1)
        elif is_static(dim):
            entries.append(dim[0])
        else:
            entries.append(_product(b, x, group))
    if all(isinstance(entry, int) for entry in entries):
        return b.op("Reshape", x, b.constant(entries), dims=dims)
    parts = [b.constant([entry]) if isinstance(entry, int) else entry for entry in entries]
    return b.op("Reshape", x, b.raw("Concat", *parts, axis=0), dims=dims)


def _product(b, x, factors):
    total = None
    for dim, axis, k in factors:
        size = b.constant([dim[0]]) if is_static(dim) else b.measure(x, axis)
        size = b.raw("Div", size, b.constant([k])) if k > 1 and not is_static(dim) else size
        total = size if total is None else b.raw("Mul", total, size)
    return total


def reshape_back(b, x):
    earlier = [y for y in b.pool if times(y.dims) == times(x.dims) and y.dims != x.dims]
    need(earlier)
    return b.shaped_like(x, b.pick(earlier))


def unit_axes(b, x):
    units = [axis for axis, dim in enumerate(x.dims) if dim == ONE]
    if units and b.maybe(0.6):
        axis = b.pick(units)
        return b.with_ints("Squeeze", x, 13, replaced(x.dims, axis), {"axes": [b.signed(axis, x.rank)]})
    axis = b.random.randrange(x.rank + 1)
    if b.maybe(0.3):
        return b.op("Flatten", x, dims=[times(x.dims[:axis]), times(x.dims[axis:])], axis=axis)
    dims = (*x.dims[:axis], ONE, *x.dims[axis:])
    return b.with_ints("Unsqueeze", x, 13, dims, {"axes": [b.signed(axis, x.rank + 1)]})


def unary(b, x):
    return b.op(b.pick(["Relu", "Neg", "Abs", "Tanh", "Identity", "LeakyRelu", "Dropout"]), b.floats(x))


def cast(b, x):
    dtype = b.pick([Type.DOUBLE, Type.FLOAT16, Type.INT32, Type.INT64, Type.BOOL])
    return b.op("Cast", b.floats(x), to=dtype, dtype=dtype)


def join(b, x):
    x = b.floats(x)
    if b.maybe(0.15):
        return b.op("Sum", x, b.partner(x), b.partner(x))
    if b.maybe(0.15):
        condition = b.op("Greater", b.partner(x), b.constant(0.1, np.float32), dtype=Type.BOOL)
        return b.op("Where", condition, x, b.partner(x), dtype=Type.FLOAT)
    return b.op(b.pick(["Add", "Sub", "Mul", "Max"]), *b.shuffled([x, b.partner(x)]))


def broadcast(b, x):
    x = b.floats(x)
    dims = [dim if b.maybe() else ONE for dim in x.dims[b.random.randrange(x.rank + 1) * b.maybe() :]]
    if b.maybe(0.6):
        other = b.weights(*(dim[0] if is_static(dim) else 1 for dim in dims))
    else:
        dims = [b.pick([static(2), *b.symbols]) if dim == ONE == own and b.maybe() else dim
                for dim, own in zip(dims, x.dims[x.rank - len(dims) :], strict=True)]  # fmt: skip
        other = b.shaped_like(b.input(b.shuffled(dims) if b.maybe() else dims), Tensor(x.name, tuple(dims)))
        need(other.name == b.pool[-1].name and b.nodes[-1:] and b.nodes[-1].op_type != "Reshape")
        padded = [ONE] * (x.rank - len(dims)) + dims
        x = x._replace(dims=tuple(dim if own == ONE else own for dim, own in zip(padded, x.dims, strict=True)))
    return b.keep(b.raw(b.pick(["Add", "Sub", "Mul"]), *b.shuffled([x, other])), x.dims)


def stored(b, x):
    """A constant that later steps may read in several layouts."""
    need(all(map(is_static, x.dims)))
    x, dims = b.floats(x), b.shuffled(x.dims)
    weights = b.keep(b.weights(*(dim[0] for dim in dims)), dims)
    return b.op("Add", x, b.shaped_like(weights, x))


def reduce(b, x):
    x, axes, keep = b.floats(x), b.axes(x), b.maybe(0.7)
    op = b.pick(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"])
    dims = [ONE if axis in axes else dim for axis, dim in enumerate(x.dims) if keep or axis not in axes]
    lists = {"axes": [b.signed(axis, x.rank) for axis in axes]}
    y = b.with_ints(op, x, 13 if op == "ReduceSum" else 18, dims, lists, keepdims=int(keep))
    return b.op("Sub", x, y) if keep and b.maybe() else y


def along_axis(b, x):
    x, axis = b.floats(x), b.axis(x)
    op, signed = b.pick(["Softmax", "Softmax", "LogSoftmax", "ArgMax", "CumSum", "TopK"]), b.signed(axis, x.rank)
    if op == "ArgMax":
        keep = b.maybe()
        return b.op(
            op, x, dims=replaced(x.dims, axis, *[ONE] * keep), dtype=Type.INT64, axis=signed, keepdims=int(keep)
        )
    if op == "CumSum":
        need(b.opset >= 11)
        return b.op(op, x, b.constant(signed))
    if op == "TopK":
        need(b.opset >= 10 and min(x.dims[axis]))
        k = min(*x.dims[axis], 2)
        values, indices = b.raw(op, x, b.constant([k]), outputs=2, axis=signed)
        b.keep(indices, replaced(x.dims, axis, static(k)), Type.INT64)
        return b.keep(values, replaced(x.dims, axis, static(k)))
    return b.op(op, x, axis=signed)


def concat(b, x):
    axis, parts = b.axis(x), [x]
    for _ in range(b.pick([0, 1, 1, 1, 1, 2, 3])):
        parts.append(_sliced(b, b.partner(x), [axis]) if b.maybe(0.3) else b.partner(x))
    dims = replaced(x.dims, axis, each(lambda *sizes: sum(sizes), *(part.dims[axis] for part in parts)))
    return b.op("Concat", *b.shuffled(parts), dims=dims, axis=b.signed(axis, x.rank))


def split(b, x):
    axis = b.axis(x)
    dim, attributes = x.dims[axis], {"axis": b.signed(axis, x.rank), "outputs": 2}
    if not any(size % 2 for size in dim) and b.maybe():
        parts = [each(lambda size: size // 2, dim)] * 2
        names = b.raw("Split", x, num_outputs=2 if b.opset >= 18 else None, **attributes)
    else:
        need(is_static(dim) and dim[0] > 1)
        first = b.random.randrange(1, dim[0])
        parts, lengths = [static(first), static(dim[0] - first)], [first, dim[0] - first]
        inputs = [b.constant(lengths)] if b.opset >= 13 else []
        names = b.raw("Split", x, *inputs, split=None if inputs else lengths, **attributes)
    return [b.keep(name, replaced(x.dims, axis, part), x.dtype) for name, part in zip(names, parts, strict=True)][-1]


def _sliced(b, x, axes):
    ranges = [(1, 99, 1), (0, -1, 1), (0, 2, 1), (0, 99, 1), (0, 1, 1)] + [(0, 99, 2), (-1, -99, -1)] * (b.opset >= 10)
    cuts, dims = [b.pick(ranges) for _ in axes], list(x.dims)
    for axis, cut in zip(axes, cuts, strict=True):
        dims[axis] = each(lambda size, cut=cut: len(range(size)[slice(*cut)]), dims[axis])
    need(max(times(dims)) or b.maybe(0.2))
    starts, ends, steps = map(list, zip(*cuts, strict=True))
    lists = {"starts": starts, "ends": ends, "axes": [b.signed(axis, x.rank) for axis in axes]}
    return b.with_ints("Slice", x, 10, dims, lists | ({"steps": steps} if set(steps) != {1} else {}))


def slice_(b, x):
    return _sliced(b, x, b.axes(x))


def pad(b, x):
    x, axes = b.floats(x), b.axes(x)
    pads = [b.pick([0, 1, 2]) * (axis in axes) for _ in range(2) for axis in range(x.rank)]
    dims = [each(sum, zip(dim, static(sum(pads[axis :: x.rank])), strict=True)) for axis, dim in enumerate(x.dims)]
    mode = b.pick(["constant", "edge"])
    if b.opset >= 18 and b.maybe():
        listed = [pads[side + axis] for side in (0, x.rank) for axis in axes]
        return b.op("Pad", x, b.constant(listed), "", b.constant(axes), dims=dims, mode=mode)
    return b.with_ints("Pad", x, 11, dims, {"pads": pads}, mode=mode)


def repeat(b, x):
    axes = b.axes(x)
    if b.maybe():
        counts = [2 if axis in axes else 1 for axis in range(x.rank)]
        op = "Tile"
    else:
        counts = [3 if dim == ONE else 1 for dim in x.dims]
        op = "Expand"
    dims = [times([dim, static(count)]) for dim, count in zip(x.dims, counts, strict=True)]
    return b.op(op, x, b.constant(counts), dims=dims)


def upsample(b, x):
    """Nearest upsampling of two axes, spelled with Tile."""
    need(x.rank == 4)
    for axis in b.pick([(1, 2), (2, 3), (2, 1)]):
        dims = replaced(x.dims, axis, x.dims[axis], ONE)
        y = b.with_ints("Unsqueeze", x, 13, dims, {"axes": [axis + 1]})
        repeats = b.constant([1 + (place == axis + 1) for place in range(5)])
        y = b.op("Tile", y, repeats, dims=replaced(dims, axis + 1, static(2)))
        sizes = [b.measure(x, place) if place != axis else b.constant([-1]) for place in range(4)]
        doubled = replaced(x.dims, axis, times([x.dims[axis], static(2)]))
        x = b.op("Reshape", y, b.raw("Concat", *sizes, axis=0), dims=doubled)
    return x


def gather(b, x):
    axis, shape = b.axis(x), b.pick([(), (1,), (3,), (2, 3)])
    need(min(x.dims[axis]))
    indices = b.constant(b.rng.integers(0, min(x.dims[axis]), shape))
    return b.op("Gather", x, indices, dims=replaced(x.dims, axis, *map(static, shape)), axis=b.signed(axis, x.rank))


def select(b, x):
    """Keep a number of slices that only the data tells."""
    axis = b.axis(x)
    need(min(x.dims[axis]))
    masks = [(b.rng.random(size) < 0.7) & (run < RUNS - 1) for run, size in enumerate(x.dims[axis])]
    mask, count = b.given(masks, [None]), tuple(int(mask.sum()) for mask in masks)
    need(not is_static(count))
    if b.maybe():
        return b.op("Compress", x, mask, dims=replaced(x.dims, axis, count), axis=axis)
    indices = b.raw("Reshape", b.raw("NonZero", mask), b.constant([-1]))
    return b.op("Gather", x, indices, dims=replaced(x.dims, axis, count), axis=axis)


def shape_as_data(b, x):
    x = b.floats(x)
    size = b.raw("Size", x) if b.maybe(0.2) else b.measure(x, b.axis(x))
    need(x.rank)
    return b.op("Add", x, b.raw("Cast", size, to=Type.FLOAT))


def matmul(b, x):
    x = b.floats(x)
    need(x.rank >= 2)
    *batch, rows, depth = x.dims
    columns = static(b.pick([1, 3, 4, 8]))
    if b.maybe(0.35):
        other = b.turned(b.partner(x), [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return b.op("MatMul", x, other, dims=[*batch, rows, rows])
    if b.maybe(0.2):
        need(is_static(rows))
        return b.keep(b.raw("MatMul", b.weights(columns[0], rows[0]), x), [*batch, columns, depth])
    need(is_static(depth))
    if x.rank == 2 and b.maybe(0.7):
        flip = b.maybe()
        inputs = b.weights(*[depth[0], columns[0]][:: 1 - 2 * flip]), b.weights(columns[0])
        return b.op("Gemm", x, *inputs, dims=[rows, columns], transB=int(flip), alpha=b.pick([None, 0.5]))
    return b.op("MatMul", x, b.weights(depth[0], columns[0]), dims=[*batch, rows, columns])


def window(b, x):
    x = b.floats(x)
    need(3 <= x.rank <= 5 and is_static(x.dims[1]) and x.dims[1][0])
    channels, is_pointwise = x.dims[1][0], b.maybe(0.3)
    kernel, strides = ([1 if is_pointwise else b.pick(sizes) for _ in x.dims[2:]] for sizes in ([1, 2, 3], [1, 1, 2]))
    pads = [(size - side) // 2 for side in (1, 0) for size in kernel]
    space = [each(lambda size, by=by: -(-size // by), dim) for dim, by in zip(x.dims[2:], strides, strict=True)]
    attributes = {"kernel_shape": kernel, "strides": strides, "pads": pads}
    if b.maybe(0.25):
        return b.op(b.pick(["MaxPool", "AveragePool"]), x, dims=[*x.dims[:2], *space], **attributes)
    groups = b.pick([1, 1, 1, channels, 2 - channels % 2])
    filters = b.pick([channels, 2 * groups, 3 * groups])
    inputs = [b.weights(filters, channels // groups, *kernel), *[b.weights(filters)] * b.maybe()]
    return b.op("Conv", x, *inputs, dims=[x.dims[0], static(filters), *space], group=groups, **attributes)


def normalize(b, x):
    x = b.floats(x)
    op = b.pick(["LayerNormalization", "BatchNormalization", "InstanceNormalization", "GlobalAveragePool"])
    if op == "LayerNormalization":
        axis = max(x.rank - b.pick([1, 1, 2]), 0)
        need(b.opset >= 17 and x.rank and all(map(is_static, x.dims[axis:])))
        return b.op(op, x, *[b.weights(*(dim[0] for dim in x.dims[axis:]))] * b.pick([1, 2]), axis=axis, epsilon=0.1)
    need(x.rank >= 3 and is_static(x.dims[1]) and min(times(x.dims)))  # onnxruntime dies on empty ones
    if op == "GlobalAveragePool":
        y = b.op(op, x, dims=[*x.dims[:2], *[ONE] * (x.rank - 2)])
        return b.op("Mul", x, y) if b.maybe() else y
    inputs = [b.weights(x.dims[1][0]) for _ in range(2)]
    if op == "BatchNormalization":
        inputs += [b.weights(x.dims[1][0]), b.constant(1 + np.arange(x.dims[1][0]), np.float32)]
    return b.op(op, x, *inputs, epsilon=0.1)


def resize(b, x):
    need(b.opset >= 13 and x.rank == 4)
    scaled = b.pick([(2, 3), (1, 2)])
    scales = [1 + (axis in scaled) for axis in range(4)]
    dims = [times([dim, static(scale)]) for dim, scale in zip(x.dims, scales, strict=True)]
    return b.op(
        "Resize", b.floats(x), "", b.constant(scales, np.float32), dims=dims, mode=b.pick(["nearest", "linear"])
    )


def quantize(b, x):
    need(b.opset >= 10)
    x, axis = b.floats(x), b.axis(x)
    if b.opset < 13 or not is_static(x.dims[axis]) or x.dims[axis] == ONE or b.maybe():
        return b.op("QuantizeLinear", x, *b.quantization(()), dtype=Type.UINT8)
    parameters = b.quantization(x.dims[axis][:1])
    y = b.op("QuantizeLinear", x, *parameters, dtype=Type.UINT8, axis=axis)
    return b.op("DequantizeLinear", y, *parameters, dtype=Type.FLOAT, axis=axis)


def depth_and_space(b, x):
    x = b.floats(x)
    need(x.rank == 4)
    batch, depth, *space = x.dims
    if not any(size % 4 for size in depth):
        dims = [batch, each(lambda size: size // 4, depth), *(times([dim, static(2)]) for dim in space)]
        return b.op("DepthToSpace", x, dims=dims, blocksize=2, mode=b.pick(["DCR", "CRD"]) if b.opset >= 11 else None)
    need(not any(size % 2 for dim in space for size in dim))
    dims = [batch, times([depth, static(4)]), *(each(lambda size: size // 2, dim) for dim in space)]
    return b.op("SpaceToDepth", x, dims=dims, blocksize=2)


def _same_again(b, x):
    """A few steps from `x` that end with its dims and type."""
    b.pool.append(x)
    b.grow(b.pick([0, 1, 2, 3]))
    alike = [y for y in b.pool if times(y.dims) == times(x.dims) and y.dtype == x.dtype]
    return b.shaped_like(alike[-1], x)


def branch(b, x):
    taken = [run % 2 == 0 for run in range(RUNS)] if b.maybe() else [run in (1, 2) for run in range(RUNS)]
    perm, count = b.shuffled(range(x.rank)), b.pick([1, 1, 2])
    graphs, results = {}, []
    for name in ("then_branch", "else_branch"):
        with b.subgraph([]) as finish:
            ys = [_same_again(b, x) for _ in range(count)]
            results.append([b.turned(y, perm) if b.maybe(0.8) else y for y in ys])
            graphs[name] = finish(results[-1])
    names = b.raw("If", b.given([np.array(flag) for flag in taken], []), outputs=count, **graphs)
    for name, first, second in zip([names] if count == 1 else names, *results, strict=True):
        need(b.opset >= 11 or first.dims == second.dims)
        dims = [
            each(lambda flag, p, q: p if flag else q, taken, *pair)
            for pair in zip(first.dims, second.dims, strict=True)
        ]
        y = b.keep(name, dims, x.dtype)
    return y


def loop(b, x):
    state, trips = x._replace(name=b.name()), b.pick([static(1), static(3), (2, 3, 1, 0)])
    counter, condition = Tensor(b.name(), (), Type.INT64), Tensor(b.name(), (), Type.BOOL)
    with b.subgraph([state]) as finish:
        carried = _same_again(b, state)
        stacked = b.pick(b.pool[-3:])
        body = finish([condition, carried, stacked], [counter, condition])
    count = b.constant(trips[0]) if is_static(trips) else b.given(list(map(np.array, trips)), [])
    last, stack = b.raw("Loop", count, b.constant(True, bool), x, outputs=2, body=body)
    if b.maybe() and min(trips):  # after no trip at all, its shape is the runtime's guess
        b.keep(stack, [trips, *stacked.dims], stacked.dtype)
    return b.keep(last, x.dims, x.dtype)


def growing_loop(b, x):
    """What is carried gets longer with each trip, as a cache does."""
    axis, perm = b.axis(x), b.shuffled(range(x.rank))
    state, condition = x._replace(name=b.name()), Tensor(b.name(), (), Type.BOOL)
    with b.subgraph([state]) as finish:
        parts = [b.turned(y, perm) for y in (state, b.partner(x) if b.maybe() else x)]
        need(state.name not in {name for node in b.nodes[:-2] for name in node.input})
        longer = b.turned(b.op("Concat", *parts, axis=perm.index(axis)), np.argsort(perm).tolist())
        body = finish([condition, longer], [Tensor(b.name(), (), Type.INT64), condition])
    last = b.raw("Loop", b.constant(2), b.constant(True, bool), x, body=body)
    return b.keep(last, replaced(x.dims, axis, times([x.dims[axis], static(3)])), x.dtype)


def scan(b, x):
    need(x.rank >= 2 and max(x.dims[0]) <= 6)
    row = Tensor(b.name(), x.dims[1:], x.dtype)
    with b.subgraph([row]) as finish:
        b.grow(b.pick([1, 2, 3]))
        y = b.pool[-1]
        body = finish([y])
    return b.op("Scan", x, dims=[x.dims[0], *y.dims], dtype=y.dtype, body=body, num_scan_inputs=1)


VIEWS = [transpose] * 3 + [reshape] * 3 + [reshape_back, unit_axes]
PLAIN = [*VIEWS, unary, join, join, broadcast, stored, reduce, concat, split]
LAYERS = [*VIEWS, unary, join, broadcast, reduce, matmul, matmul, window, window, normalize, depth_and_space, quantize]
DYNAMIC = [*PLAIN, select, select, slice_, slice_, shape_as_data, window, pad]
NESTED = [*PLAIN, branch, branch, loop, growing_loop, scan, matmul, window, select]
ALL = [*LAYERS, *DYNAMIC, cast, along_axis, along_axis, repeat, upsample, gather, resize, branch, loop, scan]


def random_case(seed, steps=None, kinds=None):
    """A model that onnxruntime accepts, all but always, and `RUNS` sets of inputs, which it mostly does."""
    chooser = random.Random(-seed)
    builder = Builder(seed, kinds or chooser.choice([PLAIN, LAYERS, DYNAMIC, NESTED, ALL, ALL]))
    return builder.build(steps or chooser.choice([2, 3, 4, 6, 8, 12]))


def sandwich(seed):
    """Operators that take any layout, between a Transpose and its inverse."""
    b = Builder(seed, [])
    first = b.first_input(empty_chance=0)
    perm = b.shuffled(range(first.rank))
    x = b.turned(first, perm)
    b.partner = lambda x: b.op("Neg", x)
    for _ in range(b.pick([1, 2, 3, 5])):
        nodes = len(b.nodes)
        try:
            y = b.pick([unary, join, reduce, concat, split, slice_, pad, repeat, shape_as_data])(b, x)
            need(y.rank == x.rank and min(times(y.dims)))
            x = y
        except UnfitError:
            del b.nodes[nodes:]
    return b.case([b.turned(x, np.argsort(perm).tolist())])
