"""The versions at which a standard operator changed its spelling or meaning, and how a node follows.

Every other new version only adds types, or attributes whose defaults keep the old meaning. Nodes that an upgrade adds
are written in the final opset, which the model already has.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from onnx import TensorProto

from untranspose.ir import Node, Value, remove_unused, substitute
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.sizes import may_be_zero, product
from untranspose.rewrite import parameter
from untranspose.shapes import SizeWriter, UnwritableError

Upgrade = Callable[[Node], None]

UPGRADES: dict[str, dict[int, list[Upgrade]]] = {}  # by operator and by the version that needs them

_REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"
_BROADCASTING = "Add And Div Equal Greater Less Mul Or Pow Sub Xor"
_IGNORED_BEFORE_7 = ("broadcast", "consumed_inputs", "is_test", "output_sequence")


class UnconvertibleError(Exception):
    """The new opset cannot say what a node does. The message says why."""


def needs_upgrade(op: str, old: int, new: int) -> bool:
    return any(old < version <= new for version in UPGRADES.get(op, ())) or old < 7


def upgrade(node: Node, old: int, new: int) -> None:
    for version, steps in sorted(UPGRADES.get(node.op, {}).items()):
        for step in steps if old < version <= new else ():
            step(node)
    if old < 7 <= new:
        node.set_attributes(**dict.fromkeys(_IGNORED_BEFORE_7))


def at(version: int, ops: str) -> Callable[[Upgrade], Upgrade]:
    def register(step: Upgrade) -> Upgrade:
        for op in ops.split():
            UPGRADES.setdefault(op, {}).setdefault(version, []).append(step)
        return step

    return register


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise UnconvertibleError(reason)


def _constant(node: Node, data: object, dtype: type[np.generic] | np.dtype[np.generic] = np.int64) -> Value:
    return node.graph.constant(np.array(data, dtype), f"{node.output.name}_const")


def _add(node: Node, op: str, *inputs: Value | None, **attributes: object) -> Value:
    return node.graph.add(op, *inputs, name=f"{node.output.name}_{op.lower()}", **attributes)


def _as_inputs(*names: str, dtype: type[np.generic] = np.int64) -> Upgrade:
    """These attributes become the vectors that follow the first input."""

    def step(node: Node) -> None:
        for position, name in enumerate(names, 1):
            given = node.attributes.get(name)
            if given is not None and (given != () or node.op in ("Reshape", "Unsqueeze")):
                node.set_input(position, _constant(node, np.ravel(given), dtype))
        node.set_attributes(**dict.fromkeys(names))

    return step


at(5, "Reshape")(_as_inputs("shape"))
at(9, "Upsample")(_as_inputs("scales", dtype=np.float32))
at(10, "Slice")(_as_inputs("starts", "ends", "axes"))
at(10, "TopK")(_as_inputs("k"))
at(11, "Pad")(_as_inputs("pads"))
at(13, "ReduceSum Squeeze Unsqueeze")(_as_inputs("axes"))
at(13, "Split")(_as_inputs("split"))
at(18, _REDUCTIONS)(_as_inputs("axes"))


def _as_scalar_input(node: Node, name: str, position: int) -> None:
    """A float attribute becomes a scalar of the first input's type."""
    number, data = node.attributes.get(name), node.operand()
    if number is None:
        return
    if data.dtype:
        with np.errstate(over="ignore"):  # the largest float32 is infinite in float16, and bounds nothing
            scalar = _constant(node, number, numpy_dtype(data.dtype))
    else:
        _require(node.graph.model.opset >= 15, f"the type of {data.name!r} is unknown, and CastLike needs opset 15")
        scalar = _add(node, "CastLike", _constant(node, number, np.float32), data)
    node.set_input(position, scalar)
    node.set_attributes(**{name: None})


@at(11, "Clip")
def _clip_bounds(node: Node) -> None:
    _as_scalar_input(node, "min", 1)
    _as_scalar_input(node, "max", 2)


@at(11, "Pad")
def _pad_value(node: Node) -> None:
    if not node.attributes.get("value"):
        node.set_attributes(value=None)
    _as_scalar_input(node, "value", 2)


@at(4, "Concat")
def _concat_axis(node: Node) -> None:
    node.set_attributes(axis=node.attributes.get("axis", 1))


@at(6, "Cast Tile")
@at(9, "Scan")
def _other_signature(node: Node) -> None:
    raise UnconvertibleError("its operands have changed their meaning")


@at(7, _BROADCASTING)
def _broadcast_from_axis(node: Node) -> None:
    """The second operand was aligned at `axis`, not at the end."""
    if "axis" in node.attributes and node.attributes.get("broadcast"):
        _align(node, node.attributes["axis"])
    node.set_attributes(axis=None)


@at(7, "PRelu")
def _slope_per_channel(node: Node) -> None:
    if len(node.operand(1).shape or ()) == 1:
        _align(node, 1)


def _align(node: Node, axis: int) -> None:
    first, second = node.operand().shape, node.operand(1).shape
    if first is None or second is None:
        raise UnconvertibleError("the rank of an operand is unknown")
    if second and (missing := len(first[axis:]) - len(second)) > 0:
        shape = _constant(node, [0] * len(second) + [1] * missing)
        node.set_input(1, _add(node, "Reshape", node.operand(1), shape))


@at(9, "BatchNormalization")
def _spatial(node: Node) -> None:
    _require(node.attributes.get("spatial", 1), "it has statistics for each position")
    node.set_attributes(spatial=None)


@at(14, "BatchNormalization")
def _inference_mode(node: Node) -> None:
    _require(not any(value.name for value in node.outputs[1:]), "it is in training mode")
    node.outputs = node.outputs[:1]


@at(10, "Dropout")
@at(12, "Dropout")
def _dropout_without_mask(node: Node) -> None:
    """Outside training the ratio has no effect, and the old mask had no defined content."""
    _require(not any(value.uses for value in node.outputs[1:]), "its mask is read")
    node.outputs = node.outputs[:1]
    node.set_attributes(ratio=None)


@at(10, "Upsample")
@at(11, "Scatter")
def _renamed(node: Node) -> None:
    node.op = {"Upsample": "Resize", "Scatter": "ScatterElements"}[node.op]


@at(11, "Upsample")
def _upsample(node: Node) -> None:
    _resize_as_before(node, node.operand(), node.operand(1), "floor")


@at(11, "Resize")
def _resize(node: Node) -> None:
    """onnxruntime rounded up along the axes that shrink, and down along the others."""
    data, scales = node.operand(), node.operand(1)
    known = None if scales.tensor is None else scales.tensor.numpy()
    if node.attributes.get("mode", "nearest") != "nearest" or (known is not None and (known >= 1).all()):
        _resize_as_before(node, data, scales, "floor")
    elif known is not None and (known <= 1).all():
        _resize_as_before(node, data, scales, "ceil")
    else:
        one, shrunk = _constant(node, 1, np.float32), _add(node, "Resize")
        assert shrunk.producer is not None
        _resize_as_before(shrunk.producer, data, _add(node, "Min", scales, one), "ceil")
        _resize_as_before(node, shrunk, _add(node, "Max", scales, one), "floor")


def _resize_as_before(node: Node, data: Value, scales: Value, rounding: str) -> None:
    region = None if node.graph.model.opset >= 13 else _constant(node, [], np.float32)
    node.set_inputs([data, region, scales])
    node.set_attributes(coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


@at(13, "Resize")
def _resize_optional_inputs(node: Node) -> None:
    """Empty tensors stood for inputs that are left out, and one way to map coordinates is gone."""
    mapping = node.attributes.get("coordinate_transformation_mode")
    for position, is_ignored in ((1, mapping != "tf_crop_and_resize"), (2, node.input(3) is not None)):
        if is_ignored and (old := node.input(position)) is not None:
            node.set_input(position, None)
            remove_unused(old.producer)
    if mapping == "tf_half_pixel_for_nn":
        is_floor = (parameter(node, "mode"), parameter(node, "nearest_mode")) == ("nearest", "floor")
        _require(is_floor, "tf_half_pixel_for_nn is gone, and has an equal only with nearest_mode floor")
        node.set_attributes(coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")


@at(13, "Hardmax LogSoftmax Softmax")
def _softmax_over_one_axis(node: Node) -> None:
    """It worked on all axes from `axis` on as one."""
    data, axis = node.operand(), node.attributes.get("axis", 1)
    if axis == -1:
        return
    if data.shape:
        axes = range(len(data.shape))[axis:]
        if len(long := [each for each in axes if data.shape[each] != 1]) <= 1:
            node.set_attributes(axis=(long or [-1])[0])
            return
    rows = _add(node, node.op, _add(node, "Flatten", data, axis=axis), axis=-1)
    substitute(node.output, _unflattened(node, rows, axis), is_new=True)


def _unflattened(node: Node, rows: Value, axis: int) -> Value:
    """`rows` in the shape of the node's input. Before opset 14, a 0 in a Reshape's target cannot stand for itself."""
    data, model = node.operand(), node.graph.model
    if model.opset < 14 and data.shape and any(map(may_be_zero, data.shape)):
        rows.dtype, rows.shape = data.dtype, (product(data.shape[:axis]), product(data.shape[axis:]))
        writer = SizeWriter(model)
        writer.offer(data)
        with suppress(UnwritableError):
            return writer.reshape(node.graph, rows, data.shape)
    return _add(node, "Reshape", rows, _add(node, "Shape", data), allowzero=model.opset >= 14 or None)


@at(16, "RoiAlign")
def _roi_align(node: Node) -> None:
    node.set_attributes(coordinate_transformation_mode="output_half_pixel")


@at(18, "Split")
def _equal_parts(node: Node) -> None:
    if node.input(1) is None:
        node.set_inputs(node.inputs[:1])
        node.set_attributes(num_outputs=len(node.outputs))


@at(20, "DFT")
def _dft_axis(node: Node) -> None:
    node.set_input(2, _constant(node, node.attributes.get("axis", 1)))
    node.set_attributes(axis=None)


@at(20, "GridSample")
def _grid_sample_mode(node: Node) -> None:
    if "mode" in node.attributes:
        node.set_attributes(mode=node.attributes["mode"].removeprefix("bi"))


@at(21, "GroupNormalization")
def _scale_per_channel(node: Node) -> None:
    """It had one scale and one bias for each group."""
    channels = _add(node, "Shape", node.operand(), start=1, end=2)
    per_group = _add(node, "Div", channels, _constant(node, [node.attributes["num_groups"]]))
    for position in (1, 2):
        column = _add(node, "Unsqueeze", node.operand(position), _constant(node, [1]))
        node.set_input(position, _add(node, "Reshape", _add(node, "Expand", column, per_group), channels))
    if node.operand().dtype == TensorProto.DOUBLE:
        node.set_attributes(stash_type=TensorProto.DOUBLE)
