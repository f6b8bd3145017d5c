"""Turns inputs into constants, as `--freeze-initializers` and `--constant` ask."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from untranspose.errors import BadInputError
from untranspose.interface.lookup import declared_tensor, find_value, shape_text
from untranspose.ir import Model, Tensor, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.tensor import Array
from untranspose.passes import Context, build_pipeline
from untranspose.passes.overridable import overridable_weights
from untranspose.shapes import declared_shape, infer_shapes, prove_sizes


def freeze_initializers(model: Model) -> int:
    """Make constants of the overridable weights, which leave the inputs, and return their number."""
    _freeze(model, weights := dict.fromkeys(overridable_weights(model)))
    return len(weights)


def fix_inputs(model: Model, constants: Mapping[str, Any]) -> dict[str, Array]:
    """Make constants of these inputs, and return the arrays that they hold."""
    values = {find_value(name, model.graph.inputs, "input", "--constant"): given for name, given in constants.items()}
    arrays = {value: _fitted(np.asarray(given), value) for value, given in values.items()}
    for value, array in arrays.items():
        model.graph.initializers[value] = Tensor.of(array)
    _freeze(model, arrays)
    return {value.name: array for value, array in arrays.items()}


def fold(model: Model) -> None:
    """Compute what follows from constants and fixed sizes, and drop the branches that are never taken."""
    prove_sizes(model)
    build_pipeline(["fold-shapes", "fold-constants", "remove-dead"], [], []).run(model, Context(), [])
    infer_shapes(model)


def _fitted(given: Array, value: Value) -> Array:
    """`given`, converted to the input's type and shape. A single number fills a fixed shape."""
    tensor, shape, flag = declared_tensor(value), declared_shape(value), f"--constant {value.name}"
    dtype = numpy_dtype(tensor.elem_type) if tensor and tensor.elem_type else given.dtype
    with np.errstate(all="ignore"):
        array = given.astype(dtype) if (given.dtype.kind in "OSU") == (dtype.kind == "O") else None
    if array is None or (dtype.kind in "biu" and (array != given).any()):
        raise BadInputError(f"{flag}: the input holds {dtype}, and this value is none; give one of that type")
    if shape is None:
        return array
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) == len(shape) and (array.ndim == 0 or array.size == math.prod(sizes) == 1):
        return np.full(sizes, array.reshape(()), dtype)
    pairs = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or any(isinstance(size, int) and size != had for size, had in pairs):
        raise BadInputError(
            f"{flag}: the input is {shape_text(shape)}, not {list(array.shape)}; give an array of that shape"
        )
    return array


def _freeze(model: Model, weights: Collection[Value]) -> None:
    graph = model.graph
    graph.inputs = [value for value in graph.inputs if value not in weights]
    for value in weights:
        tensor = graph.initializers[value]
        value.tensor, value.dtype, value.shape = tensor, tensor.dtype, tensor.shape
        if not value.is_output:
            value.declared = None
        for reader in value.readers:
            reader.touch()
