"""Writes a site in a narrower form, with standard operators that runtimes fuse into one kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from onnx import TensorProto as Type

from untranspose.analysis.layers import Layer
from untranspose.ir import Graph, Model, Node, Tensor, Value, clone, substitute
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.tensor import Array
from untranspose.ir.write import defined_values
from untranspose.ops.traits import RESIZES
from untranspose.passes import Context
from untranspose.passes.canonicalize.algebra.parts import TO_THE_END
from untranspose.passes.lower.opsets import change_opset
from untranspose.precision.alternatives import Alternative
from untranspose.precision.balancing import Balance
from untranspose.precision.calibration import Calibration
from untranspose.precision.forms import Form
from untranspose.precision.sites import Kind, Site
from untranspose.precision.statistics import Scale
from untranspose.precision.weights import as_kernel
from untranspose.shapes import infer_shapes

_LARGEST_BIAS = 2**30  # in steps, which leaves room in int32 for the products
_SMALLEST_STEP = 1e-30  # for a row of zeros


def copy_for(model: Model, alternatives: Sequence[Alternative], context: Context) -> tuple[Model, dict[Site, Site]]:
    """A copy with the opset that these forms need, and their sites in it."""
    copy = clone(model)
    if (opset := max((each.form.least_opset for each in alternatives), default=0)) > copy.opset:
        change_opset(copy, context, opset)
    values = {value.name: value for value in defined_values(copy.graph)}
    return copy, {each.site: each.site.within(values) for each in alternatives}


def narrowed(model: Model, plan: Sequence[Alternative], calibration: Calibration, context: Context) -> Model:
    """A copy with each site of the plan in its form. The plan is in running order."""
    copy, sites = copy_for(model, plan, context)
    writer = Writer(copy.graph, calibration)
    for alternative in plan:
        substitute((site := sites[alternative.site]).result, writer.write(site, alternative), is_new=True)
    infer_shapes(copy)
    return copy


def repeat(graph: Graph, nodes: Iterable[Node], first: Value | None = None) -> Value:
    """Add a copy of a chain of nodes. With `first`, the chain starts from that value."""
    for node in nodes:
        first = graph.add(node.op, *_following(node, first), name=node.output.name, **node.attributes)
    assert first is not None
    return first


def _following(node: Node, previous: Value | None) -> list[Value | None]:
    return [previous if previous and value and value.tensor is None else value for value in node.inputs]


class Writer:
    """Adds to one graph. Sites that read the same value share its conversion, and read a narrow result as it is."""

    def __init__(self, graph: Graph, calibration: Calibration) -> None:
        self._graph, self._calibration = graph, calibration
        self._converted: dict[tuple[Value, object], tuple[Value, ...]] = {}
        self._stored: dict[tuple[int, object], tuple[object, Value]] = {}  # shared weights stay shared
        self._stem = ""

    def write(self, site: Site, alternative: Alternative) -> Value:
        """What takes the place of the site's result."""
        self._stem = site.name
        match alternative.form:
            case Form.FLOAT16:
                return self._in_float16(site)
            case Form.FLOAT16_WEIGHTS:
                return self._with_float16_weights(site)
            case Form.INT8_ROWS:
                return self._from_int8_rows(site, alternative)
            case Form.INT8_DYNAMIC | Form.INT8_PER_TOKEN:
                return self._with_dynamic_scale(site, alternative)
            case Form.INT8_FIXED:
                return self._with_fixed_scales(site, alternative)
        return self._with_integer_weights(site, alternative)

    def _add(self, op: str, *inputs: Value | Array | None, **attributes: object) -> Value:
        values = (self._constant(each) if isinstance(each, np.ndarray | np.generic) else each for each in inputs)
        return self._graph.add(op, *values, name=f"{self._stem}_{op.lower()}", **attributes)

    def _constant(self, data: Array | Tensor, shared: object = None, kind: object = None) -> Value:
        """Calls with the same `shared` object and the same `kind` get the same constant."""
        if (key := (id(shared), kind)) not in self._stored or shared is None:
            self._stored[key] = shared, self._graph.constant(data, f"{self._stem}_const")
        return self._stored[key][1]

    # float16

    def _half(self, value: Value) -> Value:
        if (wide := value.tensor) is not None:
            return self._constant(Tensor(Type.FLOAT16, wide.shape, lambda: wide.numpy().astype(np.float16)), wide)
        if (key := (value, Form.FLOAT16)) not in self._converted:
            self._converted[key] = (self._add("Cast", value, to=Type.FLOAT16),)
        return self._converted[key][0]

    def _in_float16(self, site: Site) -> Value:
        for node in site.nodes:
            count = 1 if node.op in RESIZES else len(node.inputs)  # their scales stay float32
            inputs = [
                self._half(value) if value and value.dtype == Type.FLOAT and at < count else value
                for at, value in enumerate(node.inputs)
            ]
            self._converted[node.output, Form.FLOAT16] = (half := self._add(node.op, *inputs, **node.attributes),)
        self._converted[wide := self._add("Cast", half, to=Type.FLOAT), Form.FLOAT16] = (half,)
        return wide

    def _with_float16_weights(self, site: Site) -> Value:
        node = site.nodes[0]
        if site.kind is Kind.TABLE:
            return self._add("Cast", self._add("Gather", self._half(node.operand()), node.operand(1)), to=Type.FLOAT)
        weights = self._add("Cast", self._half(node.operand(1)), to=Type.FLOAT)
        result = self._add(node.op, node.operand(), weights, *node.inputs[2:], **node.attributes)
        return repeat(self._graph, site.nodes[1:], result)

    # Integer weights

    def _weights(self, site: Site, alternative: Alternative) -> tuple[Value, Array, Array | None]:
        """The integers as a Conv or a MatMul takes them, their scales as [block, output], and the bias."""
        assert alternative.integers is not None
        integers, scales, bias = alternative.integers
        stored = site.nodes[0].operand(1).tensor
        if site.kind is Kind.CONV and not alternative.form.is_dynamic and site.layer and stored:
            data = Tensor(Type.INT8, stored.shape, partial(as_kernel, integers, site.layer, stored.shape))
        else:
            dtype = alternative.form.dtype
            data = Tensor(dtype, integers.shape[1:], lambda: integers[0].astype(numpy_dtype(dtype), copy=False))
        scales = scales.swapaxes(0, 1).reshape(scales.shape[1], -1)
        return self._constant(data, integers, data.shape), scales, None if bias is None else bias.astype(np.float32)

    def _from_int8_rows(self, site: Site, alternative: Alternative) -> Value:
        """Only the rows that are picked are widened."""
        table, scales, _ = self._weights(site, alternative)
        indices = site.nodes[0].operand(1)
        rows = self._add("DequantizeLinear", self._add("Gather", table, indices), np.ones((), np.float32))
        return self._add("Mul", rows, self._add("Gather", self._constant(scales, alternative.integers), indices))

    def _with_integer_weights(self, site: Site, alternative: Alternative) -> Value:
        integers, scales, bias = self._weights(site, alternative)
        if alternative.block:
            weights = self._add("DequantizeLinear", integers, scales, axis=0, block_size=alternative.block)
        else:  # runtimes fold these two when they load the model, which they do not do for a DequantizeLinear
            shape = (-1, *[1] * (len(integers.shape or ()) - 1)) if site.kind is Kind.CONV else (-1,)
            weights = self._add("Mul", self._add("Cast", integers, to=Type.FLOAT), scales.reshape(shape))
        return self._layer(site, site.nodes[0].operand(), weights, bias)

    def _layer(self, site: Site, x: Value, weights: Value, bias: Value | Array | None) -> Value:
        biases = [] if bias is None else [bias]
        if site.kind is Kind.CONV:
            result = self._add("Conv", x, weights, *biases, **site.nodes[0].attributes)
            return repeat(self._graph, site.activation, result)
        return self._dense(site, x, weights, *biases)

    def _dense(self, site: Site, x: Value, weights: Value, *biases: Value | Array) -> Value:
        if len(site.nodes[0].operand().shape or ()) == 2 and (biases or self._graph.model.opset >= 11):
            return self._add("Gemm", x, weights, *biases)
        product = self._add("MatMul", x, weights)
        return self._add("Add", product, *biases) if biases else product

    # Integer arithmetic

    def _balanced(self, alternative: Alternative, x: Value, perm: Sequence[int] = ()) -> tuple[Value, str]:
        """A layer's input in the order `perm` with its channels evened out, and the name of that among the scales."""
        name = self._calibration.input_name(alternative, x)
        factors, offsets = self._calibration.balance_for(alternative, x) or Balance()
        if (key := (x, (name, *perm))) not in self._converted:
            if perm:  # the Reshape changes nothing, but keeps runtimes from moving the Transpose past what follows
                x = self._add("Reshape", self._add("Transpose", x, perm=perm), np.zeros(len(perm), np.int64))
            x = x if factors is None else self._add("Mul", x, 1 / factors)
            self._converted[key] = (x if offsets is None else self._add("Sub", x, offsets),)
        return self._converted[key][0], name

    def _with_dynamic_scale(self, site: Site, alternative: Alternative) -> Value:
        """A Conv becomes a MatMul of channels-last patches, as no runtime has a fast kernel for a ConvInteger."""
        rank = len(site.nodes[0].operand().shape or ())
        perm = (0, *range(2, rank), 1) if site.kind is Kind.CONV else ()
        x, _ = self._balanced(alternative, site.nodes[0].operand(), perm)
        x = self._patches(x, site.layer) if site.layer else x
        multiply = self._product_per_token if alternative.form is Form.INT8_PER_TOKEN else self._product_per_tensor
        integers, scales, bias = self._weights(site, alternative)
        product = multiply(site, x, integers, scales[0])
        result = product if bias is None else self._add("Add", product, bias)
        result = self._add("Transpose", result, perm=(0, rank - 1, *range(1, rank - 1))) if perm else result
        return repeat(self._graph, site.activation, result)

    def _patches(self, x: Value, layer: Layer) -> Value:
        """For each position of the result, the channels of all pixels under the kernel, side by side."""
        if layer.window is None:
            return x
        (strides, dilations, pads), count = layer.window, len(layer.kernel)
        x = self._add("Pad", x, np.array([0, *pads[:count], 0, 0, *pads[count:], 0])) if any(pads) else x
        for axis, taps in reversed(list(enumerate(layer.kernel))):
            starts = [tap * dilations[axis] for tap in range(taps)]
            bounds = [(start, start - starts[-1] or TO_THE_END, axis + 1, strides[axis]) for start in starts]
            if taps > 1 or strides[axis] > 1:
                parts = [self._add("Slice", x, *np.array(each)[:, None]) for each in bounds]
                x = self._add("Concat", *parts, axis=count + 1) if taps > 1 else parts[0]
        return x

    def _product_per_tensor(self, site: Site, x: Value, integers: Value, scales: Array) -> Value:
        if (key := (x, Form.INT8_DYNAMIC)) not in self._converted:
            names = [f"{x.name}_{part}" for part in ("uint8", "scale", "zero")]
            self._converted[key] = self._graph.add_node("DynamicQuantizeLinear", [x], names).outputs
        narrow, step, zero = self._converted[key]
        sums = self._add("Cast", self._add("MatMulInteger", narrow, integers, zero), to=Type.FLOAT)
        return self._add("Mul", sums, self._add("Mul", step, scales))

    def _product_per_token(self, site: Site, x: Value, integers: Value, scales: Array) -> Value:
        """Each row is divided by the step that makes it fill uint8, and its result is multiplied by that again."""
        zero = self._calibration.zeros[site.name]
        if (key := (x, Form.INT8_PER_TOKEN)) not in self._converted:
            ends = (("ReduceMax", 255 - zero), ("ReduceMin", -zero))
            needed = [self._add("Div", self._over_rows(op, x, site), np.array(room, "f")) for op, room in ends]
            steps = self._add("Max", *needed, np.array(_SMALLEST_STEP, "f"))
            self._converted[key] = self._rounded(self._add("Div", x, steps), Scale(1, zero)), steps
        rows, steps = self._converted[key]
        return self._add("Mul", self._dense(site, rows, self._dequantized(integers, scales, axis=1)), steps)

    def _over_rows(self, op: str, x: Value, site: Site) -> Value:
        # onnxruntime 1.20 ignores a negative axis of an empty input. But a vector needs one, since OpenVINO gives it a
        # second axis after an int8 product.
        axes = [len(site.nodes[0].operand().shape or ()) - 1 or -1]
        return self._add(op, x, np.array(axes)) if self._graph.model.opset >= 18 else self._add(op, x, axes=axes)

    def _dequantized(self, integers: Value, scales: Array, axis: int) -> Value:
        return self._add("DequantizeLinear", integers, scales, np.zeros(scales.size, np.int8), axis=axis)

    def _rounded(self, value: Value, scale: Scale) -> Value:
        if (key := (value, scale)) not in self._converted:
            step, zero = (
                self._constant(np.array(scale.step, np.float32)),
                self._constant(np.array(scale.zero, np.uint8)),
            )
            real = self._add("DequantizeLinear", self._add("QuantizeLinear", value, step, zero), step, zero)
            self._converted[key] = self._converted[real, scale] = (real,)
        return self._converted[key][0]

    def _with_fixed_scales(self, site: Site, alternative: Alternative) -> Value:
        node, scales_of = site.nodes[0], self._calibration.scales
        if site.layer is None:
            inputs = [self._rounded(value, scales_of[value.name]) for value in site.operands]
            result = repeat(self._graph, site.activation, self._add(node.op, *inputs, **node.attributes))
        else:
            x, name = self._balanced(alternative, node.operand())
            integers, scales, bias = self._weights(site, alternative)
            weights = self._dequantized(integers, scales[0], axis=int(site.kind is Kind.DENSE))
            steps = scales[0] * np.float32(scales_of[name].step)
            # Without a bias in int32, onnxruntime makes a Gemm of a MatMul and its Add, and then runs that in float32.
            whole = None if bias is None else np.rint(bias / steps).clip(-_LARGEST_BIAS, _LARGEST_BIAS).astype(np.int32)
            offsets = None if whole is None else self._add("DequantizeLinear", whole, steps, axis=0)
            result = self._layer(site, self._rounded(x, scales_of[name]), weights, offsets)
        return self._rounded(result, scales_of[site.name]) if alternative.narrows_result else result
