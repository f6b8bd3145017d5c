"""Moves a scale and a shift up or down the graph, into constants that can absorb them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from untranspose.analysis import is_raw
from untranspose.analysis.layers import weights_position
from untranspose.ir import Node, Value
from untranspose.ir.tensor import Array
from untranspose.ops.traits import IMAGE_NORMALIZATIONS, LAST_AXES_NORMALIZATIONS, LAYERS, NORMALIZATIONS, SCALINGS
from untranspose.passes.fuse.weights.affine import LARGEST, LONGEST_NEW_VECTOR, Affine, across, as_arithmetic
from untranspose.passes.fuse.weights.arithmetic import Rescaled, Rounded, exact
from untranspose.passes.fuse.weights.kept import is_part_of_normalization, movable_step, require_editable
from untranspose.passes.fuse.weights.layers import followed_by, reading
from untranspose.passes.growth import replaceable
from untranspose.passes.propagation import spans_of
from untranspose.rewrite import Builder, DeclinedError, parameter, require

_REACH = 8  # nodes between a scale and the layer that takes it
_SMALLEST_DIVISOR = 1e-6


def absorbed_above(value: Value, affine: Affine, build: Builder, reach: int = _REACH) -> Value:
    """Fold `affine` into the constants of the nodes that compute `value`, and return the new value."""
    if not affine.scales and not affine.shifts:
        return value
    if value.tensor is not None:
        return _changed_constant(value, affine, build)
    node = value.producer
    if node is None or node.graph is not build.graph or not reach:
        raise DeclinedError("no layer comes before it")
    require(value.only_reader and len(node.outputs) == 1, f"{value.name!r} is read elsewhere too")
    require(affine.fits(value), "the constant broadcasts its operand")
    require_editable(node, build)

    def changed(position: int, by: Affine) -> Value:
        return absorbed_above(node.operand(position), by, build, reach - 1)

    if node.op in LAYERS:
        becomes_gemm = reach < _REACH and len(value.shape or ()) == 2
        require(node.op != "MatMul" or affine.scales or becomes_gemm, "a MatMul has no bias")
        return followed_by(node, affine, build)
    if node.op in NORMALIZATIONS:
        return _changed_normalization(node, affine, build)
    if node.op == "Concat":
        return build.like(node, *(changed(at, part) for at, part in enumerate(_parts(node, affine))))
    if node.op in ("Clip", "HardSigmoid"):
        line, low, high = _clipped_line(node, affine)
        return build.Clip(changed(0, line), min=low, max=high)
    if node.op not in SCALINGS:
        return build.like(node, changed(0, across(node, affine, build, upwards=True)), *node.inputs[1:])
    with suppress(DeclinedError):
        return _changed_operands(node, affine, changed, build)
    x, step = movable_step(node, build)
    return _changed_step(x, step.then(affine), build, reach - 1)


def _changed_operands(node: Node, affine: Affine, changed: Callable[[int, Affine], Value], build: Builder) -> Value:
    """Push `affine` into operands: a scale into one factor of a Mul or both terms of an Add, a shift into one."""
    require(node.op == "Add" or (node.op == "Mul" and not affine.shifts), "its operands cannot take it")
    require(affine.axis in (None, -1) or not is_part_of_normalization(node, build), "runtimes fuse the normalization")
    taker = int(node.operand().tensor is None)  # a constant if there is one
    try:
        taken = changed(taker, affine)
    except DeclinedError:
        taken = changed(taker := 1 - taker, affine)
    other = changed(1 - taker, affine.without_shift() if node.op == "Add" else Affine())
    return build.like(node, *((other, taken) if taker else (taken, other)))


def _changed_step(x: Value, affine: Affine, build: Builder, reach: int) -> Value:
    """`affine` of `x` in one node. If it both scales and shifts, one of the two is folded into the nodes before `x`."""
    if not (affine.scales and affine.shifts):
        return as_arithmetic(x, affine, build)
    with suppress(DeclinedError):
        return as_arithmetic(absorbed_above(x, affine.without_shift(), build, reach), affine.without_scale(), build)
    require(abs(affine.scale).min() > _SMALLEST_DIVISOR, "the scale is too small to divide the shift by")
    shifted = absorbed_above(x, Affine(shift=affine.shift / affine.scale, axis=affine.axis), build, reach)
    return as_arithmetic(shifted, affine.without_shift(), build)


def absorbed_below(old: Value, new: Value, affine: Affine, build: Builder, reach: int = _REACH) -> dict[Value, Value]:
    """Given `old = affine(new)`, rebuild the layers that read `old` to read `new`, and return their results."""
    require(reach and affine.fits(new), "no layer comes after it")
    changes: dict[Value, Value] = {}
    for node, position in list(old.uses):
        require(node.graph is build.graph and not old.is_output, f"{old.name!r} is read outside the graph")
        require_editable(node, build)
        if node.op in LAYERS:
            require(position == 1 - weights_position(node), f"{old.name!r} is no input of the layer")
            if node.op == "MatMul" and affine.shifts:
                require(_has_bias(node), "a MatMul has no bias")
            found = {node.output: reading(node, new, affine, build)}
        else:
            if node.op == "Mul":
                require(not affine.shifts, "no shift crosses a Mul")
            else:
                require(position == 0, f"no scale crosses {node.op} {node.label!r}")
            moved = affine if node.op == "Mul" else across(node, affine, build, upwards=False)
            inputs = [new if at == position else each for at, each in enumerate(node.inputs)]
            found = absorbed_below(node.output, build.like(node, *inputs), moved, build, reach - 1)
        require(changes.keys().isdisjoint(found), "it reaches one layer in two ways")
        changes |= found
    return changes


def _has_bias(matmul: Node) -> bool:
    reader = matmul.output.only_reader
    return reader is not None and reader.op == "Add" and any(each and each.tensor for each in reader.inputs)


def _changed_constant(value: Value, affine: Affine, build: Builder) -> Value:
    assert value.tensor is not None
    old, scale, shift = value.tensor, affine.placed(affine.scale), affine.placed(affine.shift)
    shape = np.broadcast_shapes(old.shape, scale.shape, shift.shape)
    if sum(size != 1 for size in shape) <= 1:
        require(np.prod(shape) <= max(old.size, LONGEST_NEW_VECTOR), "the file would grow")
        numbers = replace(affine, scale=scale, shift=shift).of_term(_vector(value, build))
        return build.constant(Rounded(numbers, old.dtype), value.name)
    require(shape == old.shape and not affine.shifts, f"{value.name!r} is no vector")
    table = replaceable(value, build)
    affine.of_term(abs(table.numpy()).max(initial=0))  # declines a mask or a large offset, as it does for a vector
    return build.constant(Rescaled(table, shape, scale), value.name)


def _vector(constant: Value | None, build: Builder) -> Array:
    """The numbers of a vector that is about to be replaced. Declines if it is large and must stay as well."""
    if constant is not None and constant.tensor is not None:
        replaceable(constant, build, 4 * LONGEST_NEW_VECTOR)
    return exact(constant)


def _changed_normalization(node: Node, affine: Affine, build: Builder) -> Value:
    x, gain, bias = node.operand(), node.operand(1), node.input(2)
    require(gain.tensor is not None and len(gain.tensor.shape) == 1, "its scale is no constant vector")
    require(parameter(node, "spatial", 1) and x.shape, "it has no scale for each channel")
    require(node.op != "RMSNormalization" or not affine.shifts, "RMSNormalization has no bias")
    is_exposed = node.op in IMAGE_NORMALIZATIONS and is_raw(x)
    require(not (is_exposed and affine.shifts), "on a flat image, its kernel would round the shift away")
    axis = -1 if node.op in LAST_AXES_NORMALIZATIONS else 1 - len(x.shape or ())
    scale, shift = affine.along(axis, exact(gain).size)
    inputs = [x, build.constant(Rounded(_vector(gain, build) * scale, gain.dtype), gain.name)]
    if bias is not None or affine.shifts:
        require(bias or shift.size <= LONGEST_NEW_VECTOR, "the file would grow")
        offsets = Rounded(_vector(bias, build) * scale + shift, gain.dtype)
        inputs.append(build.constant(offsets, bias.name if bias else ""))
    return build.like(node, *inputs, *node.inputs[3:])


def _clipped_line(node: Node, affine: Affine) -> tuple[Affine, float, float]:
    """`affine` of a Clip or a HardSigmoid, as a scale and shift of its input and the bounds of a Clip."""
    require(affine.axis is None and affine.scale > 0, "only one positive scale can go into a Clip")
    require(node.output.dtype == TensorProto.FLOAT, "the bounds would be rounded")
    line, bounds = Affine(), [0.0, 1.0]
    if node.op == "Clip":
        bounds = [np.sum(parameter(node, name, np.inf)) for name in ("min", "max")]
    else:
        line = Affine(np.array(parameter(node, "alpha")), np.array(parameter(node, "beta")))
    require(np.abs(bounds).max() < LARGEST, "the Clip is open at one end")
    low, high = (float(bound * affine.scale + affine.shift) for bound in bounds)
    return line.then(affine), low, high


def _parts(concat: Node, affine: Affine) -> list[Affine]:
    """What `affine` of a Concat does to each of its inputs."""
    if affine.axis is None or not (spans := spans_of(concat, affine.axis)):
        return [affine] * len(concat.inputs)
    scale, shift = affine.along(affine.axis, affine.length)
    return [Affine(scale[span], shift[span], affine.axis) for span in spans]
