"""Looks up the inputs, outputs and sizes that flags name."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence

from onnx import TypeProto

from untranspose.errors import BadInputError
from untranspose.ir import Graph, Model, Value


def fed_inputs(model: Model) -> list[Value]:
    """The inputs that a caller must feed."""
    graph = model.graph
    return [
        value for value in graph.inputs if value not in graph.initializers and value not in graph.sparse_initializers
    ]


def find_name(typed: str, names: Collection[str], kind: str, flag: str) -> str:
    """Find `typed` in `names`, ignoring surrounding spaces but not case. The error suggests a close name."""
    for name in (typed, typed.strip()):
        if name in names:
            return name
    folded = {name.lower(): name for name in names}
    if close := difflib.get_close_matches(typed.strip().lower(), folded, 1):
        advice = f"did you mean {folded[close[0]]!r}?"
    else:
        advice = f"it has {_some(names)}"
    raise BadInputError(f"{flag}: the model has no {kind} named {typed!r}; {advice}")


def find_input_name(typed: str, names: Collection[str], required: Sequence[str], flag: str) -> str:
    """As `find_name`, but "" means the only `required` input, and numpy.savez's `arr_N` counts those."""
    if not typed and len(required) != 1:
        raise BadInputError(f"{flag} needs a name in front, as in NAME:...; the inputs are {_some(required)}")
    numbered = {f"arr_{position}": name for position, name in enumerate(required) if typed not in names}
    return numbered.get(typed or "arr_0") or find_name(typed, names, "input", flag)


def _some(names: Collection[str]) -> str:
    return ", ".join(map(repr, list(names)[:12])) or "none"


def shape_text(shape: Sequence[object] | None) -> str:
    return f"[{','.join(map(str, shape or ()))}]"


def find_value(typed: str, values: Sequence[Value], kind: str, flag: str) -> Value:
    by_name = {value.name: value for value in values}
    value = by_name[find_name(typed, by_name, kind, flag)]
    if value.declared is not None and value.declared.type.WhichOneof("value") not in ("tensor_type", None):
        raise BadInputError(f"{flag}: the {kind} {value.name!r} is no tensor, so it has no shape or layout")
    return value


def find_input(typed: str, model: Model, flag: str) -> Value:
    fed = fed_inputs(model)
    if any(value.name == typed and value not in fed for value in model.graph.inputs):
        raise BadInputError(f"{flag}: {typed!r} is a stored weight, whose shape cannot change; name another input")
    return find_value(typed, fed, "input", flag)


def declared_tensor(value: Value) -> TypeProto.Tensor | None:
    """The declared type of an input or output, if it is a tensor type."""
    if value.declared is None or not value.declared.type.HasField("tensor_type"):
        return None
    return value.declared.type.tensor_type


def size_names(values: Iterable[Value]) -> list[str]:
    tensors = filter(None, map(declared_tensor, values))
    return list(dict.fromkeys(dim.dim_param for tensor in tensors for dim in tensor.shape.dim if dim.dim_param))


def redeclare(value: Value, sizes: Mapping[int, int | str]) -> None:
    """Change the declared sizes of some axes. An empty name makes a size unknown."""
    graph, value.declared = value.graph, copy.deepcopy(value.declared)  # clones share it
    if value.is_output and value in graph.inputs:  # it is declared a second time
        graph.proto = copy.deepcopy(graph.proto)
        del graph.proto.output[:]
    tensor = declared_tensor(value)
    for axis, dim in enumerate(tensor.shape.dim if tensor else ()):
        if isinstance(size := sizes.get(axis), int):
            dim.dim_value = size
        elif size:
            dim.dim_param = size
        elif size is not None:
            dim.ClearField("value")


def forget_declarations(graph: Graph) -> None:
    """Drop the `value_info` of computed values, which is stale after sizes change. The model's outputs keep theirs."""
    for value in (value for node in graph for value in node.outputs):
        if graph.owner is not None or not value.is_output:
            value.declared = None
