"""Pools and strides move toward the inputs, so that the nodes they pass work on fewer pixels."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from untranspose.analysis.layers import Window, plain_layer, private_producer
from untranspose.ir import Node, Value
from untranspose.ir.sizes import lowest
from untranspose.ops.traits import ELEMENTWISE, LAYERS, MEANS, REDUCTIONS
from untranspose.passes.padding import averages_zeros
from untranspose.passes.propagation import Place, place_after
from untranspose.passes.restructure.linear.maps import applied
from untranspose.rewrite import Builder, DeclinedError, Match, Replacement, op, parameter, require, rule
from untranspose.rewrite.guards import require_free_order
from untranspose.rewrite.idioms.activations import GELU, SWISH
from untranspose.rewrite.work import require_less_work

_FURTHEST = 8  # nodes that a stride passes in one rewrite


@rule(
    op(MEANS)(op(LAYERS, "Add")(...).named("x"), ...),
    "float[N,16,8,9] x, weight[12,16,1,1] w, weight[12] b: c = Conv(x, w, b)"
    "  y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(c)",
    "float[N,9,4] x, weight[4,6] w, weight[6] b: p = MatMul(x, w)  a = Add(p, b)  y = ReduceMean<keepdims=0>(a, [1])",
)
def average_before_map(m: Match, build: Builder) -> Replacement:
    """An average pool or ReduceMean moves ahead of a 1×1 Conv or a MatMul."""
    f, mean = plain_layer(m["x"]), m.root
    if f is None or f.window:
        return None
    require_free_order(mean)
    place, sizes = place_after(mean, Place(f.axis, f.outputs), build), [m.shape("x")[at] for at in _reduced_axes(m)]
    if place is None:
        raise DeclinedError("it averages the channels")
    if f.bias:
        require(mean.op != "AveragePool" or not averages_zeros(mean), "it averages padding, which has no bias")
        require(min(map(lowest, sizes)) >= 1, "it may average nothing")
    small = build.like(mean, f.source, *mean.inputs[1:])
    return require_less_work(build, (mean, *f.nodes), applied(replace(f, axis=place.axis), small, build))


def _reduced_axes(m: Match) -> Collection[int]:
    rank = len(m.shape("x"))
    axes = range(2, rank) if m.root.op not in REDUCTIONS else {axis % rank for axis in parameter(m.root, "axes", ())}
    require(axes and parameter(m.root, "keepdims", 1) in (0, 1), "it reduces everything or nothing")
    return axes


@rule(
    op("GlobalMaxPool", "ReduceMax")((GELU | SWISH | op("Gelu", "HardSwish", "Mish")("x")).named("active"), ...),
    "float[N,2,500] i, weight[300,2,1] w: x = Conv(i, w)  s = Sigmoid(x)  a = Mul(x, s)  y = GlobalMaxPool(a)",
    """opset 20; float[N,900,2] i, weight[2,300] w: x = MatMul(i, w)  a = Gelu(x)
    y = ReduceMax<keepdims=0>(a, [1])""",
    finite="x",
    keeps_spelling=True,
)
def extremes_before_activation(m: Match, build: Builder) -> Replacement:
    """Where only its maximum is read, Gelu, Swish or Mish is applied to just the least and greatest input."""
    require_free_order(m.root)
    require(
        all(m.number(name) > 0 for name in ("gain", "slope") if name in m.bound), "a negative factor flips the curve"
    )
    axes = sorted(_reduced_axes(m))
    require(
        m.shape("x") == m.shape("active") and all(lowest(m.shape("x")[axis]) >= 1 for axis in axes), "it may be empty"
    )
    ends = build.Concat(build.ReduceMin(m["x"], axes=axes), build.ReduceMax(m["x"], axes=axes), axis=axes[-1])
    copies = {m["x"]: ends}

    def copy(value: Value | None) -> Value | None:
        if value and value not in copies and (node := value.producer) and node in m.nodes:
            copies[value] = build.like(node, *map(copy, node.inputs))
        return value and copies.get(value, value)

    return require_less_work(build, m.nodes, build.like(m.root, *map(copy, m.root.inputs)))


@rule(
    op("Conv", "MaxPool", "AveragePool")(op(ELEMENTWISE, "Clip", "Conv")(...).shared().named("x"), ...),
    "float[N,8,19,20] x, weight[8,8,3,3] u, weight[4,8,1,1] w: c = Conv<pads=[1,1,1,1]>(x, u)  a = Add(c, x)"
    "  r = Relu(a)  p = Conv<strides=[2,2]>(r, w)  q = MaxPool<kernel_shape=[1,1], strides=[2,2]>(r)"
    "  y = Concat<axis=1>(p, q)",
)
def stride_early(m: Match, build: Builder) -> Replacement:
    """The stride of 1×1 Convs moves up into the Conv that computes their input, if all its readers share it."""
    x, strides = m["x"], _skipping(m.root)
    if strides is None:
        return None
    readers = x.readers
    require(readers[0] is m.root, "the rule runs at the first reader only")
    is_alike = all(at == 0 and node.graph is x.graph and _skipping(node) == strides for node, at in x.uses)
    require(is_alike, "another reader needs other pixels")
    for reader in readers:
        require_free_order(reader)
    replaced = list(readers)
    small = _strided(m.node("x"), strides, replaced, build)
    require(any(node.op == "Conv" for node in replaced[len(readers) :]), "no Conv takes the stride")
    results = [
        build.like(node, small, *node.inputs[1:], strides=None) if node.op == "Conv" else small for node in readers
    ]
    require_less_work(build, replaced, *results)
    return {node.output: result for node, result in zip(readers, results, strict=True)}


def _skipping(node: Node) -> tuple[int, ...] | None:
    """The strides of a Conv or pool that looks at one pixel at a time and skips others."""
    if node.op not in ("Conv", "MaxPool", "AveragePool") or len(node.outputs) > 1 or node.attributes.get("ceil_mode"):
        return None
    kernel = (node.operand(1).shape or ())[2:] if node.op == "Conv" else node.attributes["kernel_shape"]
    window = Window.of(node, (1,) * len(kernel)) if set(kernel) == {1} else None
    return window.strides if window and not any(window.pads) and max(window.strides) > 1 else None


def _strided(node: Node, strides: tuple[int, ...], replaced: list[Node], build: Builder) -> Value:
    """The result of `node` at the pixels that the strides select. Adds the nodes that then go to `replaced`."""
    replaced.append(node)
    if node.op == "Conv":
        weights = node.operand(1).tensor
        if not weights or not (window := Window.of(node, weights.shape[2:])):
            raise DeclinedError("a Conv has computed weights, or pads by the size of its input")
        longer = [own * more for own, more in zip(window.strides, strides, strict=True)]
        return build.like(node, *node.inputs, strides=longer, pads=window.pads, auto_pad=None)

    def operand(value: Value | None) -> Value | None:
        if value is None or (value.shape is not None and set(value.shape[-len(strides) :]) <= {1}):
            return value
        require(value.shape == node.output.shape, "an operand is broadcast along some pixels")
        producer = private_producer(value, node)
        if producer and producer.op in ELEMENTWISE | {"Clip", "Conv"} and len(replaced) < _FURTHEST:
            return _strided(producer, strides, replaced, build)
        # A MaxPool would drop NaN and turn -inf into the lowest finite number.
        return build.AveragePool(value, kernel_shape=(1,) * len(strides), strides=strides)

    require("broadcast" not in node.attributes and node.output.shape, "it broadcasts in an unknown way")
    return build.like(node, *map(operand, node.inputs))
