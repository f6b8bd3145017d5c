"""How a node follows each version at which its operator changed its spelling or meaning."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from untranspose.ir import Node, Value, remove_unused
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.sizes import Size, exact_div, lowest
from untranspose.ops.traits import POOLS, REDUCTIONS, SOFTMAXES
from untranspose.passes.lower.opsets import steps
from untranspose.passes.lower.opsets.steps import Conversion, Steps, rank_of
from untranspose.rewrite import Builder, DeclinedError, parameter, require

UPGRADES = Steps(list)
at = UPGRADES.register

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def _as_inputs(*names: str, dtype: type[np.generic] = np.int64) -> Conversion:
    """These attributes become the vectors that follow the first input."""

    def step(node: Node, build: Builder) -> None:
        for position, name in enumerate(names, 1):
            given = node.attributes.get(name)
            if given is not None and (given != () or node.op in ("Reshape", "Unsqueeze")):
                node.set_input(position, build.constant(np.array(given, dtype).ravel()))
        node.set_attributes(**dict.fromkeys(names))

    return step


def _old_defaults(**defaults: object) -> Conversion:
    def step(node: Node, build: Builder) -> None:
        node.set_attributes(**{**defaults, **node.attributes})

    return step


at(5, "Reshape")(_as_inputs("shape"))
at(9, "Upsample")(_as_inputs("scales", dtype=np.float32))
at(10, "Slice")(_as_inputs("starts", "ends", "axes"))
at(10, "TopK")(_as_inputs("k"))
at(11, "Pad")(_as_inputs("pads"))
at(13, "ReduceSum Squeeze Unsqueeze")(_as_inputs("axes"))
at(13, "Split")(_as_inputs("split"))
at(18, REDUCTIONS - {"ReduceSum"})(_as_inputs("axes"))

at(4, "Concat")(_old_defaults(axis=1))
at(6, "Selu")(_old_defaults(alpha=1.6732, gamma=1.0507))
at(13, "MeanVarianceNormalization")(_old_defaults(axes=(0, 2, 3)))  # still the default, but onnx's checker wants it
at(16, "RoiAlign")(_old_defaults(coordinate_transformation_mode="output_half_pixel"))
at(29, "HammingWindow")(_old_defaults(alpha=25 / 46, beta=21 / 46))

at(24, "Cast CastLike")(steps.require_same_saturation)
at(25, "Attention")(steps.require_same_attention)


@at(2, "Pad")
@at(6, "Cast Tile")
@at(9, "Scan")
def _other_signature(node: Node, build: Builder) -> None:
    raise DeclinedError("its operands have changed their meaning")


@at(2, "GlobalLpPool LpPool")
def _whole_exponent(node: Node, build: Builder) -> None:
    exponent = node.attributes.get("p", 2)
    require(exponent == int(exponent), "its p is no whole number")
    node.proto = None  # or the writer would keep the attribute a float
    node.set_attributes(p=int(exponent))


@at(7, "Add And Div Equal Greater Less Mul Or Pow Sub Xor")
def _broadcast_from_axis(node: Node, build: Builder) -> None:
    """The second operand was aligned at `axis`, not at the end."""
    if "axis" in node.attributes and node.attributes.get("broadcast"):
        _align(node, build, node.attributes["axis"])
    node.set_attributes(axis=None)


@at(7, "PRelu")
def _slope_per_channel(node: Node, build: Builder) -> None:
    """A vector of slopes lay along the channels. One of another length can only be meant for the last axis."""
    sizes = [*(node.operand().shape or ())[1:2], *(node.operand(1).shape or ())]
    if rank_of(node.operand(1)) == 1 and len({size for size in sizes if isinstance(size, int)}) < 2:
        _align(node, build, 1)


def _align(node: Node, build: Builder, axis: int) -> None:
    rank = rank_of(node.operand(1))
    if rank and (missing := len(range(rank_of(node.operand()))[axis:]) - rank) > 0:
        node.set_input(1, build.Unsqueeze(node.operand(1), axes=range(rank, rank + missing)))


@at(7, "BatchNormalization Dropout")
def _test_mode(node: Node, build: Builder) -> None:
    require(node.attributes.get("is_test"), "it is in training mode")
    node.set_attributes(is_test=None)


@at(7, "BatchNormalization")
@at(9, "BatchNormalization")
def _spatial(node: Node, build: Builder) -> None:
    require(node.attributes.get("spatial", 1), "it has statistics for each position")
    node.set_attributes(spatial=None)


@at(14, "BatchNormalization")
def _inference_mode(node: Node, build: Builder) -> None:
    require(not any(value.name for value in node.outputs[1:]), "it is in training mode")
    node.outputs = node.outputs[:1]


@at(10, "Dropout")
@at(12, "Dropout")
def _dropout_without_mask(node: Node, build: Builder) -> None:
    """Outside training the ratio has no effect, and the old mask had no defined content."""
    require(not any(value.uses for value in node.outputs[1:]), "its mask is read")
    node.outputs = node.outputs[:1]
    node.set_attributes(ratio=None)


def _scalar_like(build: Builder, number: float, data: Value) -> Value:
    with np.errstate(over="ignore"):  # the largest float32 is infinite in float16, and bounds nothing
        scalar = np.array(number, numpy_dtype(data.dtype or TensorProto.FLOAT))
    return steps.typed_like(build, build.constant(scalar), data)


@at(11, "Clip")
def _clip_bounds(node: Node, build: Builder) -> None:
    """A bound that is left out was the limit of float32, and is now that of the input's type."""
    data, get = node.operand(), node.attributes.get
    bounds = get("min", -_LARGEST_FLOAT), get("max", _LARGEST_FLOAT)
    node.set_inputs([data, *(_scalar_like(build, bound, data) for bound in bounds)])
    node.set_attributes(min=None, max=None)


@at(11, "Pad")
def _pad_value(node: Node, build: Builder) -> None:
    number = node.attributes.get("value", 0.0)
    if number or np.signbit(number):
        node.set_input(2, _scalar_like(build, number, node.operand()))
    node.set_attributes(value=None)


@at(11, "Scatter")
def _scatter_elements(node: Node, build: Builder) -> None:
    node.op = "ScatterElements"


@at(7, "Upsample")
def _scales_for_all_axes(node: Node, build: Builder) -> None:
    scales = (1.0, 1.0, node.attributes["height_scale"], node.attributes["width_scale"])
    mode = node.attributes.get("mode", "nearest").removeprefix("bi")
    node.set_attributes(scales=scales, mode=mode, height_scale=None, width_scale=None)


@at(10, "Upsample")
def _upsample(node: Node, build: Builder) -> None:
    node.op = "Resize"
    if build.opset >= 11:  # an Upsample never shrinks, but the next step cannot see that in computed scales
        node.set_attributes(nearest_mode="floor")


@at(11, "Resize")
def _resize(node: Node, build: Builder) -> None:
    """onnxruntime rounded up along the axes that shrink, and down along the others."""
    data, scales, rounding = node.operand(), node.operand(1), "floor"
    region = None if build.opset >= 13 else build.constant(np.zeros(0, np.float32))
    known = None if scales.tensor is None else scales.tensor.numpy()

    def resized(value: Value, by: Value, rounding: str) -> Value:
        return build.Resize(value, region, by, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)

    if node.attributes.get("mode", "nearest") == "nearest" and "nearest_mode" not in node.attributes:
        if known is not None and (known <= 1).all():
            rounding = "ceil"
        elif known is None or (known < 1).any():
            one = build.constant(np.array(1, np.float32))
            data, growth = resized(data, build.Min(scales, one), "ceil"), build.Max(scales, one)
            if known is None or known.max() < 2:
                # A Resize that changes no size copies its input. Halving the shrunk axes again makes it change one.
                twos = build.Add(build.Cast(build.Less(scales, one), to=TensorProto.FLOAT), one)
                data, growth = resized(data, twos, "floor"), build.Div(growth, twos)
            scales = growth
    node.set_inputs([data, region, scales])
    node.set_attributes(coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


@at(13, "Resize")
def _resize_optional_inputs(node: Node, build: Builder) -> None:
    """Empty tensors stood for inputs that are left out."""
    has_sizes = (sizes := node.input(3)) is not None and sizes.shape != (0,)
    crops = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    for position, is_read in enumerate((crops, not has_sizes, has_sizes), 1):
        if not is_read and (old := node.input(position)) is not None:
            node.set_input(position, None)
            remove_unused(old.producer)


@at(13, "Resize")
def _half_pixel_for_nearest(node: Node, build: Builder) -> None:
    """floor(c) equals round(c - 0.5) with ties going up, unless float32 rounds a c just below a whole number."""
    if node.attributes.get("coordinate_transformation_mode") != "tf_half_pixel_for_nn":
        return
    is_floor = (parameter(node, "mode"), parameter(node, "nearest_mode")) == ("nearest", "floor")
    require(is_floor, "tf_half_pixel_for_nn is gone, and has an equal only with nearest_mode floor")
    scales = parameter(node, "scales") or [None] * rank_of(node.operand())
    unknown = [None] * len(scales)
    axes = zip(scales, node.operand().shape or unknown, node.output.shape or unknown, strict=False)
    require(all(_has_no_near_tie(*axis) for axis in axes), "tf_half_pixel_for_nn is gone, and may pick other pixels")
    node.set_attributes(coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")


def _has_no_near_tie(scale: float | None, side: Size | None, count: Size | None) -> bool:
    """Along an axis that goes from `side` to `count` pixels, in float32 as onnxruntime computes."""
    if scale is None and side is not None and count is not None:
        if isinstance(side, int) and isinstance(count, int):
            scale = count / side if side else 1
        elif isinstance(sixty_fourths := exact_div(count * 64, side), int):
            scale = sixty_fourths / 64
    if scale is None or not isinstance(count, int):
        return scale is not None and scale * 64 % 1 == 0  # a division by such a scale keeps ties exact
    coordinates = (np.arange(count, dtype=np.float32) + np.float32(0.5)) / np.float32(scale)
    gaps = np.ceil(coordinates) - coordinates
    return not ((gaps > 0) & (gaps < 1e-5)).any()


@at(13, SOFTMAXES)
def _softmax_over_one_axis(node: Node, build: Builder) -> Value | None:
    """Older versions flatten all axes from `axis` on into one."""
    data, axis = node.operand(), node.attributes.get("axis", 1)
    long = [each for each in range(len(data.shape))[axis:] if data.shape[each] != 1] if data.shape else None
    if axis == -1 or (long is not None and len(long) <= 1):
        node.set_attributes(axis=(long or [-1])[0])
        return None
    rows = build.op(node.op, build.Flatten(data, axis=axis), axis=-1)
    return steps.reshape_with_zeros(build, rows, data.shape, build.Shape(data))


@at(18, "Split")
def _equal_parts(node: Node, build: Builder) -> None:
    if (sizes := node.input(1)) is None or sizes.shape == (0,):
        node.set_inputs(node.inputs[:1])
        node.set_attributes(num_outputs=len(node.outputs))


@at(19, "AveragePool")
def _divide_by_whole_kernel(node: Node, build: Builder) -> Value | None:
    share = steps.covered_share(node, build)
    return share and build.Mul(build.like(node, node.operand()), share)


@at(20, "DFT")
def _dft_axis(node: Node, build: Builder) -> None:
    node.set_input(2, build.constant(np.array(node.attributes.get("axis", 1), np.int64)))
    node.set_attributes(axis=None)


@at(20, "GridSample")
def _grid_sample_mode(node: Node, build: Builder) -> None:
    if "mode" in node.attributes:
        node.set_attributes(mode=node.attributes["mode"].removeprefix("bi"))


@at(21, "GroupNormalization")
def _scale_per_channel(node: Node, build: Builder) -> None:
    """The older version has one scale and one bias for each group."""
    channels = steps.size_of(build, node.operand(), 1)
    per_group = build.Div(channels, [node.attributes["num_groups"]])
    for position in (1, 2):
        column = build.Unsqueeze(node.operand(position), axes=[1])
        node.set_input(position, build.Reshape(build.Expand(column, per_group), channels))
    if node.operand().dtype == TensorProto.DOUBLE:
        node.set_attributes(stash_type=TensorProto.DOUBLE)


@at(22, POOLS)
def _no_window_in_padding(node: Node, build: Builder) -> None:
    """Declines a window that starts in the padding: the old standard keeps it, and onnxruntime does not."""
    require(not steps.may_start_in_padding(node), "its last window may start in the padding, which opset 22 drops")


@at(24, "Attention")
def _broadcast_mask(node: Node, build: Builder) -> None:
    """A mask of one column was broadcast along the keys, and is now padded."""
    shape = (mask := node.input(3)) and mask.shape
    if not (shape and lowest(shape[-1]) > 1) and (keys := steps.count_keys(node, build)):
        node.set_input(3, build.Expand(mask, keys))
