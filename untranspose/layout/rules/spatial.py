"""Operators on images: convolutions, pools, resizing, and moves between space and depth."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx import TensorProto

from untranspose import quirks
from untranspose.layout.forms.axes import Axes, Operand, labels, zoned
from untranspose.layout.forms.editor import NodeEditor
from untranspose.layout.forms.form import Form, Op, operand, pick, require
from untranspose.layout.memory.orders import Dims
from untranspose.layout.memory.views import perm_of
from untranspose.ops.operands import PER_FILTER_OPERANDS, weights_position
from untranspose.ops.traits import LAYERS

_PER_SPATIAL_AXIS = ("kernel_shape", "strides", "dilations", "output_padding", "output_shape", "pads")


def _turn_window(new: NodeEditor) -> None:
    space = labels(new.rank("s"))
    order = [space.index(slot[0].label) for slot in new.frame.slots["s"]]
    for name in _PER_SPATIAL_AXIS:
        if old := new.node.attributes.get(name):
            turned = (old[start + axis] for start in range(0, len(old), len(space)) for axis in order)
            new.node.set_attributes(**{name: tuple(turned)})


def _windowed(op: Op, inputs: Sequence[Operand | None], output: Operand, rule: Axes) -> list[Form]:
    """An operator with a window, as it is or with its spatial axes in another order."""
    space = output.labels[2:]
    lengths = [len(op.node.attributes[name]) for name in _PER_SPATIAL_AXIS if name in op.attributes]
    require(space and set(lengths) <= {0, len(space), 2 * len(space)}, "has a window of another rank")
    require(len(op.node.attributes.get("output_shape", ())) <= len(space), "has a window of another rank")
    rule = rule._replace(whole=rule.whole + space)
    turned = op.alternative("turned-window", Form(inputs, [output], rule, _turn_window))
    return [Form(inputs, [output], rule._replace(fixed=space)), *turned]


def pool(op: Op) -> Sequence[Form]:
    require(not op.has_output(1), "returns flat indices")
    axes = "nc" + labels(len(op.dims()) - 2)
    rule = Axes(zoned(n="n", c="c"), single="nc")
    forms = _windowed(op, [operand(axes, op.dims(), "ncs")], operand(axes, op.output_dims(), "ncs"), rule)
    # A turned window sums in another order.
    return forms[:1] if op.shows_rounding and op.node.op != "MaxPool" else forms


def conv(op: Op) -> Sequence[Form]:
    """Any convolution. Its weights absorb any order of the channels, unless it is grouped and not depthwise."""
    weights, per_channel = weights_position(op.node.op), PER_FILTER_OPERANDS.get(op.node.op, (2,))
    dims, kernel, result, groups = op.dims(), op.dims(weights), op.output_dims(), op.integer("group", 1)
    require(len(dims) == len(result) >= 3, "has no spatial axis")
    space = labels(len(dims) - 2)
    if groups == 1:
        written, filters = "m", "cm" if op.node.op == "ConvTranspose" else "mc"
    else:
        written, filters = ("c", "cg") if groups == dims[1] == result[1] else ("m", "fg")
    channels = "".join(dict.fromkeys("nc" + written + filters))
    rule = Axes(tuple(zip(channels, channels, strict=True)), single=channels, whole="cmfg" * (filters == "fg"))
    data, output = Operand("nc" + space, dims, "ncs"), Operand("n" + written + space, result, f"n{written}s")
    inputs: list[Operand | None] = [data, *[None] * (len(op.node.inputs) - 1)]
    inputs[weights] = operand(filters + space, kernel, filters + "s")
    for position in filter(op.has, per_channel):
        if op.dims(position) not in ((), (1,)):
            inputs[position] = operand(written, op.dims(position), written)
    # Keep the order of summation. Integer kernels depend on it too: they saturate the sums of neighbouring pairs.
    if op.shows_rounding or op.node.op not in LAYERS:
        return _windowed(op, inputs, output, rule._replace(whole=rule.whole + "c" * (groups == 1)))[:1]
    forms = _windowed(op, inputs, output, rule)

    def as_matmul(new: NodeEditor) -> None:
        x, weights, addend = new.node.operand(), new.node.operand(1), new.node.input(2)
        new.become(*(("MatMul", x, weights) if addend is None else ("Add", new.add("MatMul", x, weights), addend)))

    is_plain = set(op.node.attributes.get("strides", ())) <= {1} and not any(op.node.attributes.get("pads", ()))
    if op.node.op == "Conv" and groups == 1 and math.prod(kernel[2:]) == 1 and is_plain and dims[2:] == result[2:]:
        inputs = [data._replace(zones="bc"), Operand("mc", kernel[:2], "cm"), *inputs[2:]]
        rule = Axes(zoned(c="c", m="m"), single="cm", loop="broadcast" if op.has(2) else "")  # the Add of the bias
        form = Form(inputs, [output._replace(zones="bm")], rule, as_matmul)
        forms += op.alternative("conv-as-matmul", form, writes=["MatMul", "Add"][: 1 + op.has(2)])
    # onnxruntime's 2-D kernels work on blocks of 8 channels. A kernel of size 1 gains less than the reordering costs.
    fills_blocks = result[1] % 8 == dims[1] % 8 == 0 and groups in (1, dims[1])
    is_float_conv = op.node.op == "Conv" and op.is_constant(1) and op.node.output.dtype == TensorProto.FLOAT
    if is_float_conv and len(dims) == 3 and kernel[2] != 1 and fills_blocks:
        forms += op.alternative("planar-conv", _planar(op))
    return forms


def _planar(op: Op) -> Form:
    """A 1-D Conv as a 2-D one of height 1."""

    def lifted(channels: str, sizes: Dims) -> Operand:
        return Operand(channels + "hw", (*sizes[:2], 1, sizes[2]), channels + "s")

    def rewrite(new: NodeEditor) -> None:
        old = new.node.attributes
        new.node.set_attributes(
            **{name: (1, *old[name]) for name in ("kernel_shape", "strides", "dilations") if old.get(name)}
        )
        if pads := old.get("pads"):
            new.node.set_attributes(pads=(0, pads[0], 0, pads[1]))

    inputs = [lifted("nc", op.dims()), lifted("mg", op.dims(1)), operand("m", op.dims(2), "m") if op.has(2) else None]
    rule = Axes(zoned(n="n", c="c", m="m", g="g"), single="ncmg", fixed="hw", rigid=True)
    return Form(inputs, [lifted("nm", op.output_dims())], rule, rewrite)


def resize(op: Op) -> Sequence[Form]:
    """Resize and Upsample, in the layouts that onnxruntime has a kernel for."""
    dims, result, mode = op.dims(), op.output_dims(), op.attributes.get("mode", "nearest")
    require(op.attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize", "crops as it resizes")
    require(not quirks.ignores_axes(op.node), "has axes that runtimes read in different ways")
    axes = labels(len(dims))
    listed = pick(axes, op.node.attributes.get("axes") or range(len(axes)))
    given = (at for at in ((1,) if op.opset < 11 else (3, 2)) if op.has(at) and op.node.operand(at).shape != (0,))
    position = next(given, 0)
    scales = op.node.attributes.get("scales")  # before opset 9
    lengths = (len(scales),) if scales else position and op.dims(position)
    require(lengths == (len(listed),), "has scales of unknown length")

    def rewrite(new: NodeEditor) -> None:
        if "axes" in op.attributes:
            new.node.set_attributes(axes=new.axes(listed))
        elif scales:
            new.node.set_attributes(scales=new.arrange(scales, axes, 1.0))
        else:
            new.arrange_input(position, axes, 1)

    data, output = Operand(axes, dims), operand(axes, result)
    scaled = _scaled(op, position, listed, dict(zip(axes, zip(dims, result, strict=True), strict=True)))
    if mode != "nearest":  # integers are rounded by another rule in each layout
        is_linear = mode == "linear" and not op.integer("antialias", 0) and op.node.output.dtype == TensorProto.FLOAT
        require(is_linear, "interpolates, which needs this layout")
        op.pin_if_rounding_shows()
    if (mode == "nearest" or len(axes) < 4) and not op.target.channels_last:
        return [Form([data], [output], Axes(along=scaled, rigid=True), rewrite)]
    require(len(axes) == 4 and axes[0] not in scaled, "interpolates, which needs this layout")
    forms = []
    for channels in (axis for axis in (axes[1], axes[3]) if axis not in scaled):
        rule = Axes(zoned(n=axes[0], c=channels), single="nc", rigid=True)
        first, last = (
            Form([data._replace(zones=zones)], [output._replace(zones=zones)], rule, rewrite)
            for zones in ("ncs", "nsc")
        )
        forms.append(first)
        if not op.target.channels_last:  # such a compiler wants channels first, as for a Conv
            is_present = channels == axes[3] and axes[1] in scaled
            forms += [last] if is_present else op.alternative("channels-last-resize", last)
    require(forms, "interpolates, which needs this layout")
    return forms


def _scaled(op: Op, position: int, listed: str, sizes: dict[str, tuple[int, int]]) -> str:
    """The labels that a Resize may interpolate along."""
    if position == 3 and op.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        return "".join(label for label in listed if sizes[label][0] != sizes[label][1])
    scales = op.node.attributes.get("scales")
    if not scales and position != 3 and (constant := op.node.operand(position).tensor) is not None:
        scales = constant.numpy().tolist()
    return "".join(label for label, scale in zip(listed, scales, strict=True) if scale != 1) if scales else listed


def _only_moves(source: str, result: str, sizes: Dims) -> Sequence[Form]:
    """An operator that only moves data becomes an Identity, and the solver places the move where it is cheapest."""
    moved = Operand(result, tuple(sizes[source.index(label)] for label in result))
    return [Form([Operand(source, sizes)], [moved], rewrite=lambda new: new.become("Identity", new.node.operand()))]


def transpose(op: Op) -> Sequence[Form]:
    """For a Transpose that cannot be composed with the views before it. Other Transposes are views, not sites."""
    axes = labels(len(op.dims()))
    return _only_moves(axes, pick(axes, perm_of(op.node, len(axes))), op.dims())


def depth_and_space(op: Op) -> Sequence[Form]:
    """DepthToSpace and SpaceToDepth."""
    to_space, block = op.node.op == "DepthToSpace", op.integer("blocksize", 1)
    deep, wide = (op.dims(), op.output_dims()) if to_space else (op.output_dims(), op.dims())
    require(len(deep) == 4, "has an operand of an unexpected rank")
    sizes = {"n": deep[0], "c": wide[1], "h": deep[2], "w": deep[3], "y": block, "x": block}
    require(math.prod(sizes.values()) == math.prod(deep) == math.prod(wide), "has sizes that may not divide")
    depth = "ncyxhw" if op.attributes.get("mode") == "CRD" else "nyxchw"
    source, result = (depth, "nchywx") if to_space else ("nchywx", depth)
    return _only_moves(source, result, tuple(sizes[label] for label in source))
