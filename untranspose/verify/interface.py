"""A model's inputs and outputs, and whether another model offers the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from untranspose import ir
from untranspose.errors import ResultsDifferError
from untranspose.interface import EdgeChange
from untranspose.ir.elements import numpy_dtype
from untranspose.runtime import Feed

Edge = EdgeChange  # an input or output whose layout was changed on purpose
Dims = tuple[int | str, ...]  # a size, a symbol, or "" for an unnamed one
_NO_NAMES = ("", "?", "none", "-1")


def feed_after(edges: Sequence[Edge], feed: Feed) -> Feed:
    """The same inputs in their new layouts."""
    moved = [edge for edge in edges if edge.side == "input" and feed.get(edge.name) is not None]
    return {**feed, **{edge.name: np.asarray(edge.to_new(feed[edge.name]), order="C") for edge in moved}}


@dataclass(frozen=True)
class Port:
    """An input or output. `dtype` and `dims` are those of the tensors that its containers hold."""

    name: str
    containers: tuple[str, ...]  # "optional", "sequence" or "map", outermost first
    key_dtype: int
    dtype: int
    dims: Dims | None
    has_default: bool = False

    @staticmethod
    def of(info: onnx.ValueInfoProto, has_default: bool = False) -> Port:
        kind, containers, key_dtype = info.type, [], 0
        while (which := kind.WhichOneof("value")) in ("optional_type", "sequence_type", "map_type"):
            containers.append(which.removesuffix("_type"))
            key_dtype = kind.map_type.key_type or key_dtype
            kind = kind.map_type.value_type if which == "map_type" else getattr(kind, which).elem_type
        tensor = kind.sparse_tensor_type if which == "sparse_tensor_type" else kind.tensor_type
        dims = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
        return Port(info.name, tuple(containers), key_dtype, tensor.elem_type, dims, has_default)

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype)

    @property
    def type_name(self) -> str:
        return " of ".join([*self.containers, onnx.TensorProto.DataType.Name(self.dtype).lower()])

    def admits(self, dims: Sequence[int | str] | None) -> bool:
        """Whether `dims` are compatible with the port's own."""
        if self.dims is None or dims is None:
            return True
        return len(dims) == len(self.dims) and all(
            isinstance(ours, str) or isinstance(theirs, str) or ours == theirs
            for ours, theirs in zip(self.dims, dims, strict=True)
        )


def _dim(dim: onnx.TensorShapeProto.Dimension) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return "" if str(dim.dim_param).strip().lower() in _NO_NAMES else str(dim.dim_param)


@dataclass(frozen=True)
class Interface:
    inputs: Mapping[str, Port]
    outputs: tuple[Port, ...]

    @staticmethod
    def of(model: onnx.ModelProto) -> Interface:
        graph = model.graph
        weights = {tensor.name for tensor in graph.initializer} | {one.values.name for one in graph.sparse_initializer}
        # Below IR version 4 every weight is listed as an input, and none can be overridden.
        inputs = [info for info in graph.input if model.ir_version >= 4 or info.name not in weights]
        return Interface(
            {info.name: Port.of(info, info.name in weights) for info in inputs}, tuple(map(Port.of, graph.output))
        )

    @staticmethod
    def of_graph(model: ir.Model) -> Interface:
        graph = model.graph
        inputs = (Port.of(_declaration(value), value in graph.initializers) for value in graph.inputs)
        return Interface(
            {port.name: port for port in inputs}, tuple(Port.of(_declaration(one)) for one in graph.outputs)
        )

    def before(self, edges: Sequence[Edge]) -> Interface:
        """What this interface was before the layout of `edges` changed."""
        changed = {(edge.side, edge.name): edge for edge in edges}
        return Interface(
            {name: _before(port, changed.get(("input", name))) for name, port in self.inputs.items()},
            tuple(_before(port, changed.get(("output", port.name))) for port in self.outputs),
        )

    def narrowed_to(self, other: Interface) -> Interface:
        """The inputs that both accept: sizes that `other` pins are pinned, and weights that it froze are gone."""
        inputs = {}
        for name, port in self.inputs.items():
            if name not in other.inputs:
                continue
            dims = other.inputs[name].dims
            if port.dims is not None and dims is not None:
                dims = tuple(new if isinstance(new, int) else old for old, new in zip(port.dims, dims, strict=True))
            inputs[name] = port if dims is None else replace(port, dims=dims)
        return Interface(inputs, self.outputs)


def _declaration(value: ir.Value) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=value.name, type=value.declared.type if value.declared else None)


def _before(port: Port, edge: Edge | None) -> Port:
    if edge is None or port.dims is None:
        return port
    # An edge converts only arrays. So convert two with different free sizes, and see which sizes stay the same.
    shapes = ([dim if isinstance(dim, int) else free for dim in port.dims] for free in (1, 2))
    one, two = (edge.to_old(np.broadcast_to(False, shape)).shape for shape in shapes)
    return replace(port, dims=tuple(first if first == second else "" for first, second in zip(one, two, strict=True)))


def check_interfaces(original: Interface, candidate: Interface) -> list[str]:
    """Raise unless `candidate` can stand in for `original`; return warnings where it accepts less."""
    frozen = {name for name, port in original.inputs.items() if port.has_default and name not in candidate.inputs}
    inputs = [port for port in original.inputs.values() if port.name not in frozen]
    _check_ports("input", inputs, list(candidate.inputs.values()), shapes=True)
    narrowed = original.narrowed_to(candidate)
    pinned = [port.name for port in inputs if narrowed.inputs[port.name] != port]
    # Pinning rewrites the declared outputs, which may have been stale; their real shapes are compared anyway.
    _check_ports("output", original.outputs, candidate.outputs, shapes=not pinned)
    others = f" and {len(pinned) - 1} more have" if len(pinned) > 1 else " has"  # a decoder has dozens
    warnings = [
        f"input {name!r}{others} pinned sizes in the new model, so only those were tried" for name in pinned[:1]
    ]
    if frozen:
        warnings.append(f"{len(frozen)} of the original's weights can no longer be overridden in the new model")
    return warnings


def _check_ports(side: str, old_ports: Sequence[Port], new_ports: Sequence[Port], shapes: bool) -> None:
    old_names, new_names = [port.name for port in old_ports], [port.name for port in new_ports]
    if old_names != new_names:
        raise ResultsDifferError(
            f"the interfaces differ: the original's {side}s are {old_names}, the new model's {new_names}"
        )
    for old, new in zip(old_ports, new_ports, strict=True):
        if old.dtype and (old.type_name, old.key_dtype) != (new.type_name, new.key_dtype):
            was, now = old.type_name, new.type_name
        elif shapes and not old.admits(new.dims):
            was, now = str(list(old.dims or ())), str(list(new.dims or ()))
        elif old.has_default and not new.has_default:
            was, now = "optional", "required"
        else:
            continue
        raise ResultsDifferError(
            f"the interfaces differ: {side} {old.name!r} is {was} in the original and {now} in the new model"
        )
