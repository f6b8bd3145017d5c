"""Cuts a model at named values, as `--inputs` and `--outputs` ask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import onnx
from onnx import ValueInfoProto

from untranspose.errors import BadInputError
from untranspose.interface.lookup import fed_inputs, find_name
from untranspose.ir import Model, Value
from untranspose.ir.declarations import SizeNames, declare, is_namesake
from untranspose.ir.sizes import Size, symbols
from untranspose.ir.write import defined_values, skeleton
from untranspose.passes import Context
from untranspose.passes.canonicalize.fold_shapes import fold_to_constant
from untranspose.passes.canonicalize.remove_dead import RemoveDead
from untranspose.shapes import infer_shapes


def cut(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Keep only what computes `outputs` from `inputs`. If either is empty, the model's own are used."""
    graph = model.graph
    infer_shapes(model)
    values = {value.name: value for value in defined_values(graph)}
    starts = _find_all(inputs, values, model, "--inputs")
    ends = _find_all(outputs, values, model, "--outputs") or graph.outputs
    types, fed = _Types(model), fed_inputs(model)
    declarations = {
        value: types.declaration(value, "--inputs" if value in starts else "--outputs")
        for value in (*starts, *ends)
        if value not in graph.inputs and (value in starts or value not in graph.outputs)
    }
    for value, declaration in declarations.items():
        value.declared = declaration
    side_references = graph.sink.inputs[len(graph.outputs) :]
    graph.sink.set_inputs([*ends, *(value for value in side_references if value and value.producer is None)])
    graph.output_count = graph.output_count and len(ends)
    for value in starts:
        _detach(value)
    own, graph.inputs = [value for value in graph.inputs if value not in starts], starts
    RemoveDead().run(model, Context())
    if starts and any(value.uses for value in fed if value not in starts):  # it may only be read for its fixed shape
        infer_shapes(model)
        for value in (value for node in reversed(list(graph.walk())) for value in node.outputs):
            fold_to_constant(value)
    graph.inputs = [*starts, *(value for value in own if value.uses)]
    if starts and (missing := [repr(value.name) for value in fed if value.uses and value not in starts]):
        raise BadInputError(
            f"--inputs: the outputs also need {', '.join(missing)}; name each with --inputs too, "
            "or a value between it and the outputs"
        )
    model.proto.ClearField("training_info")  # it trains the whole model


def _find_all(typed: Sequence[str], values: Mapping[str, Value], model: Model, flag: str) -> list[Value]:
    for name in (name for name in typed if name not in values):
        if name in model.names and name:
            raise BadInputError(f"{flag}: {name!r} lies inside a subgraph; name a value of the main graph")
        if "," in name and all(part.strip() in values for part in name.split(",")):
            raise BadInputError(f"{flag} {name!r} holds several names; repeat the flag for each")
    return list(dict.fromkeys(values[find_name(name, values, "value", flag)] for name in typed))


def _detach(value: Value) -> None:
    """Make it a value that callers feed. Its producer may have to stay, for its other outputs."""
    graph, producer = value.graph, value.producer
    if producer is not None:
        spare = Value(graph, graph.model.fresh_name(value.name), producer)
        producer.outputs = tuple(spare if output is value else output for output in producer.outputs)
        producer.touch()
    graph.initializers.pop(value, None)
    graph.sparse_initializers.pop(value, None)
    value.producer = value.tensor = value.contents = None
    for reader in value.readers:
        reader.touch()


class _Types:
    """Types for the new edges. Our inference comes first; onnx's also knows sequences, functions and `value_info`."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.names = SizeNames(model)

    def declaration(self, value: Value, flag: str) -> ValueInfoProto:
        info = ValueInfoProto(name=value.name)
        declare(value, info, self._name_of)
        if (not value.dtype or value.shape is None) and value.name in self._by_onnx:
            info.type.CopyFrom(self._by_onnx[value.name].type)
        if not info.type.WhichOneof("value"):
            raise BadInputError(f"{flag}: the type of {value.name!r} is unknown; cut at another value")
        return info

    def _name_of(self, size: Size) -> str | None:
        """A size's name. It takes an input dim's name if it equals that dim whenever all dims of that name agree."""
        return next((name for name in symbols(size) if is_namesake(size, name)), None) or self.names.of(size)

    @cached_property
    def _by_onnx(self) -> dict[str, ValueInfoProto]:
        graph = onnx.shape_inference.infer_shapes(skeleton(self.model)[0]).graph
        return {info.name: info for info in (*graph.value_info, *graph.output)}
