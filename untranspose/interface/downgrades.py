"""How a node of a newer opset is written in an older one, from 11 up. It is the reverse of `upgrades`.

Most follows from the two schemas: an input turns back into the attribute of its name, and a newer attribute goes if it
has its default. The steps here are for versions that changed more. The model already has the final opset.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from untranspose import ir
from untranspose.interface.upgrades import UnconvertibleError
from untranspose.ir import Node, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.sizes import may_be_zero
from untranspose.ir.tensor import Array
from untranspose.ops.schemas import Schema
from untranspose.shapes import SizeWriter, UnwritableError

LOWEST_OPSET = 11

Downgrade = Callable[[Node], None]

_DOWNGRADES: dict[str, list[tuple[int, Downgrade]]] = {}  # by operator, with the version below which each is needed


def downgrade(node: Node, old: int, new: int, before: Schema, after: Schema) -> None:
    for version, step in sorted(_DOWNGRADES.get(node.op, ()), key=lambda entry: -entry[0]):
        if new < version <= old and node in node.graph:
            step(node)
    if node not in node.graph:
        return
    for position, name in list(enumerate(before.inputs))[len(after.inputs) :]:
        if node.input(position) is not None:
            _require(name in after.defaults, f"opset {new} does not have its input {name!r}")
            content = _content(node, position, name)
            node.set_attributes(**{name: tuple(content.tolist()) or None if content.ndim else content.item()})
    if len(before.inputs) > len(after.inputs):
        node.set_inputs(node.inputs[: len(after.inputs)])
    if "axes" in node.attributes:
        node.set_attributes(noop_with_empty_axes=None)
    for name in [name for name in node.attributes if name not in after.defaults]:
        if node.attributes[name] == before.defaults.get(name):
            node.set_attributes(**{name: None})


def below(version: int, ops: str) -> Callable[[Downgrade], Downgrade]:
    def register(step: Downgrade) -> Downgrade:
        for op in ops.split():
            _DOWNGRADES.setdefault(op, []).append((version, step))
        return step

    return register


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise UnconvertibleError(reason)


def _content(node: Node, position: int, name: str) -> Array:
    tensor = node.operand(position).tensor
    if tensor is None:
        raise UnconvertibleError(f"its {name} input is computed at run time")
    return tensor.numpy()


def _rank(node: Node) -> int:
    if (shape := node.operand().shape) is None:
        raise UnconvertibleError("the rank of its input is unknown")
    return len(shape)


def _constant(node: Node, data: object, dtype: type[np.generic] = np.int64) -> Value:
    return node.graph.constant(np.array(data, dtype), f"{node.output.name}_const")


def _add(node: Node, op: str, *inputs: Value | None, **attributes: object) -> Value:
    return node.graph.add(op, *inputs, name=f"{node.output.name}_{op.lower()}", **attributes)


def _for_each_axis(node: Node, position: int, axes: list[int], neutral: list[float], parts: int = 1) -> None:
    """A list that has entries for `axes` alone gets the `neutral` ones for all others, in each of its `parts`."""
    if node.input(position) is not None and (given := _content(node, position, "list")).size:
        full = np.tile(np.array(neutral, given.dtype), (parts, 1))
        full[:, axes] = given.reshape(parts, -1)
        node.set_input(position, node.graph.constant(full.ravel(), f"{node.output.name}_const"))


@below(12, "Constant")
def _constant_as_tensor(node: Node) -> None:
    if node.output.tensor is not None:
        node.set_attributes(**dict.fromkeys(node.attributes) | {"value": node.output.tensor})


@below(12, "Dropout")
def _dropout_outside_training(node: Node) -> None:
    _require(node.input(2) is None or not _content(node, 2, "training_mode").any(), "it is in training mode")
    _require(not any(value.uses for value in node.outputs[1:]), "its mask is read")
    node.set_inputs(node.inputs[:1])
    node.set_attributes(seed=None)


@below(12, "Clip Max Min")
def _select_integers(node: Node) -> None:
    """They took only floats, and sizes are integers."""
    result = node.operand()
    if result.dtype in (TensorProto.INT32, TensorProto.INT64):
        for position, other in enumerate(node.inputs[1:], 1):
            if other is not None:
                is_floor = node.op == "Max" or (node.op, position) == ("Clip", 1)
                result = _add(
                    node, "Where", _add(node, "Less" if is_floor else "Greater", result, other), other, result
                )
        ir.substitute(node.output, result, is_new=result is not node.operand())


@below(12, "Pow")
def _exponent_like_base(node: Node) -> None:
    base, exponent = node.operand(), node.operand(1)
    if base.dtype != exponent.dtype:
        given = _content(node, 1, "exponent")
        _require(base.dtype, "the type of its base is unknown")
        converted = given.astype(numpy_dtype(base.dtype))
        _require((converted == given).all(), "the type of its base does not hold its exponent")
        node.set_input(1, node.graph.constant(converted, exponent.name))


@below(13, "DequantizeLinear QuantizeLinear")
def _one_scale(node: Node) -> None:
    _require(node.operand(1).shape in ((), (1,)), "it has a scale for each channel")
    node.set_attributes(axis=None)


@below(13, "Hardmax LogSoftmax Softmax")
def _softmax_over_last_axis(node: Node) -> None:
    """It worked on all axes from `axis` on as one."""
    axis = node.attributes.get("axis", -1)
    if axis == -1 or axis % _rank(node) == _rank(node) - 1:
        node.set_attributes(axis=axis)
        return
    swap = list(range(_rank(node)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    inner = _add(node, node.op, _add(node, "Transpose", node.operand(), perm=tuple(swap)), axis=-1)
    ir.substitute(node.output, _add(node, "Transpose", inner, perm=tuple(swap)), is_new=True)


@below(13, "Resize")
def _resize_required_inputs(node: Node) -> None:
    for position in (1, 2):
        if node.input(position) is None:
            node.set_input(position, _constant(node, [], np.float32))


@below(13, "If Loop")
@below(14, "Identity")
def _tensors_only(node: Node) -> None:
    _require(all(value.dtype for value in node.outputs if value.name), "a result may be no tensor")


@below(14, "Reshape")
def _reshape_without_allowzero(node: Node) -> None:
    """Without it a 0 in the target copies a size, which is the same as long as there is none."""
    shape, sizes = node.output.shape, node.operand(1).ints()
    if node.attributes.get("allowzero") and (0 in sizes if sizes else shape is None or any(map(may_be_zero, shape))):
        _require(shape is not None, "the rank of its result is unknown")
        try:
            result = SizeWriter(node.graph.model).reshape(node.graph, node.operand(), shape or ())
        except UnwritableError:
            raise UnconvertibleError("its result may be empty, which needs allowzero") from None
        ir.substitute(node.output, result, is_new=result is not node.operand())
    else:
        node.set_attributes(allowzero=None)


@below(15, "Shape")
def _whole_shape(node: Node) -> None:
    start, end = node.attributes.get("start", 0), node.attributes.get("end")
    if start or end is not None:
        bounds = _constant(node, [start]), _constant(node, [np.iinfo(np.int64).max if end is None else end])
        ir.substitute(node.output, _add(node, "Slice", _add(node, "Shape", node.operand()), *bounds), is_new=True)


@below(16, "RoiAlign")
def _roi_align(node: Node) -> None:
    _require(node.attributes.get("coordinate_transformation_mode") == "output_half_pixel", "it shifts by half a pixel")
    node.set_attributes(coordinate_transformation_mode=None)


@below(18, "Pad")
def _pads_for_all_axes(node: Node) -> None:
    if node.input(3) is not None:
        _for_each_axis(node, 1, _content(node, 3, "axes").tolist(), [0] * _rank(node), parts=2)
        node.set_inputs(node.inputs[:3])


@below(18, "Resize")
def _resize_all_axes(node: Node) -> None:
    if "axes" in node.attributes:
        axes, rank, shape = list(node.attributes["axes"]), _rank(node), node.operand().shape or ()
        _require(node.attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it crops some axes")
        others = (size for axis, size in enumerate(shape) if axis not in axes and axis - rank not in axes)
        _require(node.input(3) is None or all(isinstance(size, int) for size in others), "its other sizes are unknown")
        node.set_input(1, None)
        _for_each_axis(node, 2, axes, [1] * rank)
        _for_each_axis(node, 3, axes, [size if isinstance(size, int) else 0 for size in shape])
        node.set_attributes(axes=None)


@below(18, "ScatterElements ScatterND")
def _older_reductions(node: Node) -> None:
    _require(node.attributes.get("reduction") not in ("max", "min"), "it takes a maximum or a minimum")


@below(18, "Split")
def _explicit_parts(node: Node) -> None:
    """The last part may be smaller, where an older Split wants equal ones."""
    if node.input(1) is None:
        sizes = [value.shape[node.attributes.get("axis", 0)] if value.shape else None for value in node.outputs]
        if all(isinstance(size, int) for size in sizes):
            node.set_input(1, _constant(node, sizes))
        else:
            _require(None not in sizes and len(set(sizes)) == 1, "its parts may be unequal")
    node.set_attributes(num_outputs=None)


@below(18, "LpPool")
@below(19, "AveragePool")
def _undilated(node: Node) -> None:
    if set(node.attributes.get("dilations", ())) <= {1}:
        node.set_attributes(dilations=None)


@below(19, "Pad Resize")
def _older_modes(node: Node) -> None:
    for mode in {"wrap", "half_pixel_symmetric"}.intersection(node.attributes.values()):
        raise UnconvertibleError(f"the mode {mode} is newer")


@below(20, "DFT")
def _dft_axis(node: Node) -> None:
    if node.input(2) is None:
        node.set_attributes(axis=-2)


@below(20, "GridSample")
def _grid_sample_mode(node: Node) -> None:
    _require(_rank(node) == 4, "it does not sample an image")
    if node.attributes.get("mode") in ("linear", "cubic"):
        node.set_attributes(mode=f"bi{node.attributes['mode']}")


@below(22, "AveragePool LpPool MaxPool")
def _no_window_in_padding(node: Node) -> None:
    """A last window that starts in the padding used to count."""
    if node.attributes.get("ceil_mode"):
        kernel = node.attributes["kernel_shape"]
        strides, pads = (
            node.attributes.get("strides", [1] * len(kernel)),
            node.attributes.get("pads", [0] * len(kernel)),
        )
        reaches = zip(kernel, strides, pads[-len(kernel) :], strict=True)
        _require(all(stride + pad <= taps for taps, stride, pad in reaches), "its last window may start in the padding")


@below(28, "Mod")
def _floor_of_integers(node: Node) -> None:
    is_integer = node.operand().dtype and numpy_dtype(node.operand().dtype).kind in "iu"
    _require(is_integer or node.attributes.get("fmod"), "it rounds a quotient of floats down")
