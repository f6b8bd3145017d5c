"""Fitting the user's test shapes and data to a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from untranspose.errors import BadInputError
from untranspose.interface.lookup import find_input_name
from untranspose.ir.tensor import Array
from untranspose.verify.inputs.recipes import is_float
from untranspose.verify.interface import Edge, Port
from untranspose.verify.options import VerifyOptions


def apply_given(ports: Mapping[str, Port], options: VerifyOptions) -> tuple[dict[str, Port], dict[str, Any]]:
    """The inputs with the sizes that the user chose filled in, also where others share them, and the user's data."""
    data = {}
    for key, given in options.test_data.items():
        port = _find_port(ports, key, "--test-data")
        is_tensor = given is not None and port.containers in ((), ("optional",))
        data[port.name] = _convert(np.asarray(given), port) if is_tensor else given
    shapes = {name: array.shape for name, array in data.items() if isinstance(array, np.ndarray)}
    for key, shape in options.test_input_shapes.items():
        name = _find_port(ports, key, "--test-input-shape").name
        if shapes.setdefault(name, tuple(shape)) != tuple(shape):
            raise BadInputError(f"the test data of {name!r} is {list(shapes[name])}, not {list(shape)}; give only one")

    sizes: dict[int | str, int] = {}
    for name, shape in shapes.items():
        dims = ports[name].dims or ()
        if dims and not ports[name].admits(shape):  # onnxruntime takes any rank for a declared scalar
            declared = ", ".join(str(dim) or "?" for dim in dims)
            raise BadInputError(
                f"input {name!r} is [{declared}], which the test {'data' if name in data else 'shape'} {list(shape)} "
                "does not fit; give it with those axes, in the original's layout"
            )
        sizes.update((dim, size) for dim, size in zip(dims, shape, strict=False) if dim != "")
    return {name: _resize(port, shapes.get(name), sizes) for name, port in ports.items()}, data


def after_edges(options: VerifyOptions, ports: Mapping[str, Port], edges: Sequence[Edge]) -> VerifyOptions:
    """The options for a model whose inputs already have their new layouts."""
    to_new = {edge.name: edge.to_new for edge in edges if edge.side == "input"}
    data = {_find_port(ports, key, "--test-data").name: given for key, given in options.test_data.items()}
    shapes = {_find_port(ports, key, "--test-input-shape").name: one for key, one in options.test_input_shapes.items()}
    try:
        data |= {name: to_new[name](np.asarray(data[name])) for name in to_new if name in data}
        shapes |= {name: to_new[name](np.broadcast_to(False, shapes[name])).shape for name in to_new if name in shapes}
    except ValueError as error:
        raise BadInputError(f"the test inputs do not fit the original's layout ({error}); give them in that") from None
    return replace(options, test_data=data, test_input_shapes=shapes)


def _resize(port: Port, shape: Sequence[int] | None, sizes: Mapping[int | str, int]) -> Port:
    if shape is not None:
        return replace(port, dims=tuple(shape))
    return replace(port, dims=port.dims and tuple(sizes.get(dim, dim) for dim in port.dims))


def _find_port(ports: Mapping[str, Port], key: str, flag: str) -> Port:
    return ports[find_input_name(key, ports, [name for name, port in ports.items() if not port.has_default], flag)]


def _convert(array: Array, port: Port) -> Array:
    """The data in the input's type. Floats may be rounded, since numpy's default is float64; integers may not."""
    dtype = port.numpy_dtype
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "V" and array.dtype.itemsize == dtype.itemsize:  # how numpy saves a bfloat16
        return array.view(dtype)
    if port.dtype == TensorProto.STRING and array.dtype.kind in "SU":
        return array.astype(str).astype(object)
    if port.dtype != TensorProto.STRING and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if is_float(port.dtype) or np.array_equal(converted, array):
            return converted
    raise BadInputError(f"input {port.name!r} is {port.type_name}, which cannot hold the {array.dtype} test data given")
