"""How a node is written before each version that changed or extended its operator, down to opset 11."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from onnx import TensorProto

from untranspose import ir, quirks
from untranspose.ir import Node, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.tensor import Array
from untranspose.ops.traits import CLAMPS, POOLS, REDUCTIONS, SOFTMAXES
from untranspose.ops.types import INDEX_TYPES, WIDE_FLOATS
from untranspose.ops.values import KEEPING_LONE_ELEMENTS
from untranspose.passes.lower.opsets import steps
from untranspose.passes.lower.opsets.steps import Conversion, Steps, rank_of
from untranspose.passes.lower.spell_out.structured import gemm_as_matmul
from untranspose.rewrite import Builder, DeclinedError, require
from untranspose.shapes.neural import explicit_pads

LOWEST_OPSET = 11

DOWNGRADES = Steps(list)
below = DOWNGRADES.register


def _content(node: Node, position: int, name: str) -> Array:
    tensor = node.operand(position).tensor
    if tensor is None:
        raise DeclinedError(f"its {name} input is computed at run time")
    return tensor.numpy()


def _without(name: str) -> Conversion:
    """A step that drops an attribute. It only affects types that the older opset lacks anyway."""
    return lambda node, build: node.set_attributes(**{name: None})


def _lacking(name: str, *contents: str) -> Conversion:
    def step(node: Node, build: Builder) -> None:
        require(node.attributes.get(name) not in contents, f"the {name} {node.attributes.get(name)} is newer")

    return step


below(19, "Cast CastLike QuantizeLinear")(_without("saturate"))
below(24, "Cast CastLike")(_without("round_mode"))
below(27, "Range")(_without("stash_type"))

below(18, "ScatterElements ScatterND")(_lacking("reduction", "max", "min"))
below(19, "Pad")(_lacking("mode", "wrap"))
below(19, "Resize")(_lacking("coordinate_transformation_mode", "half_pixel_symmetric"))
below(29, "ScatterElements ScatterND")(_lacking("reduction", "mean"))

below(24, "Cast CastLike")(steps.require_same_saturation)
below(25, "Attention")(steps.require_same_attention)


@below(12, "Constant")
def _constant_as_tensor(node: Node, build: Builder) -> None:
    if node.output.tensor is not None:
        node.attributes = {"value": node.output.tensor}


@below(12, "Dropout")
def _dropout_outside_training(node: Node, build: Builder) -> None:
    require(node.input(2) is None or not _content(node, 2, "training_mode").any(), "it is in training mode")
    require(not any(value.uses for value in node.outputs[1:]), "its mask is read")
    node.set_inputs(node.inputs[:1])
    node.set_attributes(seed=None)


@below(12, CLAMPS)
def _select_integers(node: Node, build: Builder) -> Value | None:
    """Older versions take only floats, so integer operands are handled by a selection."""
    result = node.operand()
    if result.dtype not in INDEX_TYPES:
        return None
    for position, other in enumerate(node.inputs[1:], 1):
        if other is not None:
            is_floor = node.op == "Max" or (node.op, position) == ("Clip", 1)
            result = build.Where(build.op("Less" if is_floor else "Greater", result, other), other, result)
    return result


@below(12, "Pow")
def _exponent_like_base(node: Node, build: Builder) -> None:
    base, exponent = node.operand(), node.operand(1)
    if base.dtype != exponent.dtype:
        given = _content(node, 1, "exponent")
        require(base.dtype, "the type of its base is unknown")
        with np.errstate(over="ignore", invalid="ignore"):
            converted = given.astype(numpy_dtype(base.dtype))
        require((converted == given).all(), "the type of its base does not hold its exponent")
        node.set_input(1, build.constant(converted, exponent.name))


@below(13, "ReduceSum Squeeze Unsqueeze")
@below(18, REDUCTIONS - {"ReduceSum"})
def _axes_as_attribute(node: Node, build: Builder) -> Value | None:
    axes = None if node.input(1) is None else tuple(sorted(_content(node, 1, "axes").ravel().tolist()))
    require(axes != () or node.op != "Squeeze", "with empty axes the standard squeezes none, and onnxruntime all")
    if not axes and node.attributes.get("noop_with_empty_axes"):
        require(node.op in KEEPING_LONE_ELEMENTS, "it reduces over no axis")
        return node.operand()
    node.set_attributes(axes=axes if axes or node.op == "Unsqueeze" else None, noop_with_empty_axes=None)
    node.set_inputs(node.inputs[:1])
    return None


@below(13, "DequantizeLinear QuantizeLinear")
def _one_scale(node: Node, build: Builder) -> None:
    require(node.operand(1).shape in ((), (1,)), "it has a scale for each channel")
    for position, value in enumerate(node.inputs[1:], 1):
        if value is not None and value.shape == (1,):
            node.set_input(position, build.Squeeze(value, axes=[0]))
    node.set_attributes(axis=None)


@below(13, SOFTMAXES)
def _softmax_over_last_axis(node: Node, build: Builder) -> Value | None:
    """Older versions flatten all axes from `axis` on into one."""
    axis = node.attributes.get("axis", -1)
    if axis == -1 or axis == rank_of(node.operand()) - 1:
        node.set_attributes(axis=axis)
        return None
    swap = list(range(rank_of(node.operand())))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    return build.Transpose(build.op(node.op, build.Transpose(node.operand(), perm=swap), axis=-1), perm=swap)


@below(13, "Resize")
def _resize_required_inputs(node: Node, build: Builder) -> None:
    for position in (1, 2):
        if node.input(position) is None:
            node.set_input(position, build.constant(np.zeros(0, np.float32)))


@below(13, "Split")
def _parts_as_attribute(node: Node, build: Builder) -> None:
    """Parts whose sizes are computed become Slices."""
    data, sizes, axes = node.operand(), node.input(1), [node.attributes.get("axis", 0)]
    if sizes is None or sizes.tensor is not None:
        node.set_attributes(split=tuple((sizes and sizes.ints()) or ()) or None)
        node.set_inputs([data])
        return
    ends = build.CumSum(sizes, np.array(0, np.int64))
    borders = [build.constant([0]), *(build.Gather(ends, [part]) for part in range(len(node.outputs)))]
    for part, (start, end) in zip(node.outputs, pairwise(borders), strict=True):
        if part.uses:
            ir.substitute(part, build.Slice(data, start, end, axes), is_new=True)


@below(13, "If Loop")
@below(14, "Identity")
def _tensors_only(node: Node, build: Builder) -> None:
    require(all(value.dtype for value in node.outputs if value.name), "a result may be no tensor")


@below(14, "BatchNormalization")
def _inference_mode(node: Node, build: Builder) -> None:
    require(not node.attributes.get("training_mode"), "it is in training mode")
    node.outputs = node.outputs[:1]


@below(14, "Reshape")
def _reshape_without_allowzero(node: Node, build: Builder) -> Value | None:
    """Without `allowzero`, a 0 in the target copies a size, so only targets that may hold a 0 must change."""
    sizes = node.operand(1).ints()
    if node.attributes.get("allowzero") and (sizes is None or 0 in sizes):
        return steps.reshape_with_zeros(build, node.operand(), node.output.shape, node.operand(1))
    node.set_attributes(allowzero=None)
    return None


@below(15, "Shape")
def _whole_shape(node: Node, build: Builder) -> Value | None:
    start, end = node.attributes.get("start", 0), node.attributes.get("end")
    if not start and end is None:
        return None
    return build.Slice(build.Shape(node.operand()), [start], [np.iinfo(np.int64).max if end is None else end])


@below(16, "RoiAlign")
def _roi_align(node: Node, build: Builder) -> None:
    require(node.attributes.get("coordinate_transformation_mode") == "output_half_pixel", "it shifts by half a pixel")
    node.set_attributes(coordinate_transformation_mode=None)


def _for_all_axes(node: Node, build: Builder, position: int, axes: list[int], neutral: Value | list[int]) -> None:
    """Extend an input that has one or two entries for each of `axes` to all axes, filling in `neutral`."""
    if (given := node.input(position)) is None or (axes and given.shape == (0,)):
        return
    rank = rank_of(node.operand())
    order = np.arange(len(neutral) if isinstance(neutral, list) else rank).reshape(-1, rank)
    order[:, axes] = np.arange(len(order) * len(axes)).reshape(len(order), -1) + order.size
    node.set_input(position, build.Gather(build.Concat(neutral, given, axis=0), order.ravel().tolist()))


@below(18, "Pad")
def _pad_all_axes(node: Node, build: Builder) -> None:
    if node.input(3) is not None:
        _for_all_axes(node, build, 1, _content(node, 3, "axes").tolist(), [0, 0] * rank_of(node.operand()))
    node.set_inputs(node.inputs[:3])


@below(18, "Resize")
def _resize_all_axes(node: Node, build: Builder) -> None:
    if axes := list(node.attributes.get("axes", ())):
        rank = rank_of(node.operand())
        if node.attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize":
            node.set_input(1, None)
        _for_all_axes(node, build, 1, axes, [0] * rank + [1] * rank)
        _for_all_axes(node, build, 2, axes, [1] * rank)
        _for_all_axes(node, build, 3, axes, build.Shape(node.operand()))
    node.set_attributes(axes=None)


@below(18, "Split")
def _explicit_parts(node: Node, build: Builder) -> None:
    """The last part may be smaller, where an older Split wants equal ones."""
    axis, count = node.attributes.get("axis", 0), len(node.outputs)
    sizes = [value.shape[axis] if value.shape else None for value in node.outputs]
    if node.input(1) is None and (None in sizes or len(set(sizes)) > 1):
        if all(isinstance(size, int) for size in sizes):
            node.set_input(1, build.constant(np.array(sizes, np.int64)))
        else:
            total = steps.size_of(build, node.operand(), axis)
            part = build.Div(build.Add(total, [count - 1]), [count])
            last = build.Sub(total, build.Mul(part, [count - 1]))
            node.set_input(1, build.Concat(*[part] * (count - 1), last, axis=0))
    node.set_attributes(num_outputs=None)


@below(18, "LpPool")
@below(19, "AveragePool")
def _undilated(node: Node, build: Builder) -> None:
    require(set(node.attributes.get("dilations", ())) <= {1}, "it has dilations")
    node.set_attributes(dilations=None)


@below(19, "AveragePool")
def _divide_by_covered_kernel(node: Node, build: Builder) -> Value | None:
    if (share := steps.covered_share(node, build)) and not any(node.attributes.get("pads", ())):
        node.set_attributes(count_include_pad=None)
        return None
    return share and build.Div(build.like(node, node.operand()), share)


@below(20, "DFT")
def _dft_axis(node: Node, build: Builder) -> None:
    node.set_attributes(axis=-2 if node.input(2) is None else _content(node, 2, "axis").item())
    node.set_inputs(node.inputs[:2])


@below(20, "GridSample")
def _grid_sample_mode(node: Node, build: Builder) -> None:
    require(rank_of(node.operand()) == 4, "it does not sample an image")
    if node.attributes.get("mode") in ("linear", "cubic"):
        node.set_attributes(mode=f"bi{node.attributes['mode']}")


@below(21, "GroupNormalization")
def _scale_per_group(node: Node, build: Builder) -> None:
    raise DeclinedError("it has a scale for each channel, and was not spelled out")


@below(21, "QuantizeLinear")
def _type_by_zero_point(node: Node, build: Builder) -> None:
    if node.input(2) is None and (dtype := node.attributes.get("output_dtype")):
        shape = node.operand(1).shape
        require(shape is not None and all(isinstance(size, int) for size in shape), "its scale has unknown sizes")
        node.set_input(2, build.constant(np.zeros(np.array(shape, int), numpy_dtype(dtype))))
    node.set_attributes(output_dtype=None)


@below(22, POOLS)
def _no_window_in_padding(node: Node, build: Builder) -> None:
    """Older versions keep a last window that starts in the padding."""
    if steps.may_start_in_padding(node):
        pads = node.operand().shape and not quirks.pads_itself(node) and explicit_pads(node)
        require(pads, "its last window may start in the padding")
        node.set_attributes(pads=pads, auto_pad=None, ceil_mode=None)


@below(23, "DequantizeLinear QuantizeLinear")
def _in_type_of_scale(node: Node, build: Builder) -> None:
    name = "precision" if node.op == "QuantizeLinear" else "output_dtype"
    if node.attributes.get(name) == node.operand(1).dtype:
        node.set_attributes(**{name: None})


@below(24, "Attention")
@below(25, "Attention")
def _pad_mask(node: Node, build: Builder) -> None:
    """A mask that is shorter than the keys hides the rest: in the standard since opset 24, in onnxruntime since 25."""
    if keys := steps.count_keys(node, build):
        mask = node.operand(3)
        require(mask.dtype, "the type of its mask is unknown")
        kind = numpy_dtype(mask.dtype).kind
        require(kind not in "iu", "its mask holds integers, and may be shorter than its keys")
        pads = build.Concat([0], build.Sub(keys, steps.size_of(build, mask, -1)), axis=0)
        node.set_input(3, build.Pad(mask, pads, False if kind == "b" else -np.inf, [-1]))


@below(28, "BitShift")
def _shift_within_width(node: Node, build: Builder) -> None:
    shifts = _content(node, 1, "shift")
    require((shifts < 8 * shifts.itemsize).all(), "it shifts all bits out, which had no defined result")


@below(28, "Mod")
def _floor_of_integers(node: Node, build: Builder) -> None:
    is_integer = node.operand().dtype and numpy_dtype(node.operand().dtype).kind in "iu"
    require(is_integer or node.attributes.get("fmod"), "it rounds a quotient of floats down")


@below(29, "GatherND ScatterND")
def _long_indices(node: Node, build: Builder) -> None:
    if node.operand(1).dtype != TensorProto.INT64:
        node.set_input(1, build.Cast(node.operand(1), to=TensorProto.INT64))


@below(29, "Gemm")
def _two_matrices(node: Node, build: Builder) -> Value | None:
    """The newer version takes a first operand of any rank, and with `beta` 0 ignores even a NaN in the third."""
    if node.attributes.get("beta") == 0:
        node.set_inputs(node.inputs[:2])
    return None if len(node.operand().shape or ()) == 2 else gemm_as_matmul(node, build, is_matrix=False)


@below(29, "HammingWindow")
def _fixed_coefficients(node: Node, build: Builder) -> Value | None:
    """Older versions fix the coefficients at 25/46 and 21/46. Any others give a scaled, shifted Hann window."""
    alpha, beta = node.attributes.get("alpha", 0.54), node.attributes.get("beta", 0.46)
    node.set_attributes(alpha=None, beta=None)
    if np.array_equal(np.array([alpha, beta], np.float32), np.array([25 / 46, 21 / 46], np.float32)):
        return None
    hann = build.HannWindow(node.operand(), periodic=node.attributes.get("periodic"))
    window = build.Add(build.Mul(hann, np.array(2 * beta, np.float32)), np.array(alpha - beta, np.float32))
    return build.Cast(window, to=node.attributes.get("output_datatype", TensorProto.FLOAT))


@below(29, "MeanVarianceNormalization")
def _centered_variance(node: Node, build: Builder) -> Value:
    """Older versions compute E[x²] - E[x]², which cancels, and overflows in float16."""
    data, axes = node.operand(), node.attributes.get("axes", (0, 2, 3)) or None
    require(data.dtype, "the type of its input is unknown")
    wide = data if data.dtype in WIDE_FLOATS else build.Cast(data, to=TensorProto.FLOAT)
    centered = build.Sub(wide, build.ReduceMean(wide, axes=axes))
    deviation = build.Sqrt(build.ReduceMean(build.Mul(centered, centered), axes=axes))
    normalized = build.Div(centered, build.Add(deviation, node.attributes.get("epsilon", 1e-9)))
    return steps.typed_like(build, normalized, data)
