"""A model with inputs to run it on, and the ways to cut it down. Every cut makes a new case."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from untranspose import ir
from untranspose.ir import Graph, Model, Node, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ops.traits import SEQUENCE_MAKERS
from untranspose.runtime import Feed
from untranspose.verify.options import VerifyOptions
from untranspose.verify.runner import Runner
from untranspose.verify.staging import FOREIGN_TYPES, StagedModel


@dataclass(frozen=True)
class Case:
    """Nodes and values are referred to by name, which a clone keeps. `feed` is None if the model cannot be run."""

    model: Model
    feed: Feed | None
    options: VerifyOptions

    def fitted_options(self) -> VerifyOptions:
        """The options under which verification runs on this case's inputs."""
        names = {value.name for value in self.model.graph.inputs}
        data = {name: data for name, data in (self.feed or {}).items() if name in names}
        return replace(self.options, test_input_shapes={}, test_data=data, tries_edges=False)

    def evaluate(self, names: Sequence[str], seeded_like: StagedModel | None = None) -> dict[str, Any]:
        """The data of these values of the main graph. Raises RunError."""
        if not names or self.feed is None:
            return {}
        case = self.showing(names)
        with Runner(StagedModel(case.model, self.options.seed, seeded_like), self.options) as runner:
            return dict(zip(names, runner.run(case.fitted_options().test_data), strict=True))

    def showing(self, names: Sequence[str]) -> Case:
        """The part of the model that computes these values, with them as its outputs. The inputs stay."""
        model = ir.clone(self.model)
        values = values_by_name(model.graph)
        for value in map(values.__getitem__, names):
            if value.producer is not None:  # no type, for inference may be what is wrong
                is_foreign = value.dtype in FOREIGN_TYPES
                value.declared = helper.make_tensor_value_info(value.name, value.dtype, None) if is_foreign else None
                value.declared = value.declared or onnx.ValueInfoProto(name=value.name)
        _set_outputs(model.graph, [values[name] for name in names])
        return replace(self, model=model)

    def keeping(self, labels: Collection[str]) -> Case:
        """Only the nodes with these keys. What they need from others becomes an input; what others need, an output."""
        model = ir.clone(self.model)
        graph = model.graph
        nodes = [node for node in graph if key_of(node) in labels]
        kept = dict.fromkeys(nodes)
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if any(_outermost(reader) not in kept for reader in value.readers)
        ]
        for node in nodes:
            for value in node.needs():
                if value.producer is not None and value.producer not in kept and not _can_be_fed(value):
                    kept[value.producer] = None
                    nodes.append(value.producer)
        needed = dict.fromkeys(value for node in nodes for value in node.needs())
        cut = [value for value in needed if value.producer is not None and value.producer not in kept]
        data = self.evaluate([value.name for value in cut])
        for value in cut:
            _make_input(value)
        for value in outputs:
            value.declared = value.declared if value.is_output else _declaration(value)
        _set_outputs(graph, outputs)
        _drop_unused_inputs(graph)
        return replace(self, model=model, feed=None if self.feed is None else {**self.feed, **data})

    def opened(self, key: str, branch: str) -> Case:
        """The model with a node replaced by one branch, or a loop's first round, whose results are the outputs."""
        model = ir.clone(self.model)
        graph = model.graph
        node = next(node for node in graph if key_of(node) == key)
        _set_outputs(graph, [value for value in node.outputs if value.name])
        inner: Graph = node.attributes[branch]
        outputs = inner.outputs
        inner.sink.set_inputs(())
        for value, source in zip(inner.inputs, _first_round(node), strict=True):
            value.graph, value.producer = graph, graph.add_node("Identity", [source], [])
            value.producer.outputs, value.declared = (value,), None
        inner.inputs = []
        _move_nodes(inner, graph)
        for value, tensor in inner.initializers.items():
            value.graph, graph.initializers[value] = graph, tensor
        node.set_attributes(**{branch: None})
        _set_outputs(graph, outputs)
        return replace(self, model=model)

    def branch_of(self, node: Node) -> str | None:
        """The attribute that holds the subgraph which `node` runs on these inputs, if it can be opened."""
        if node.op == "If":
            condition = self.evaluate([node.operand(0).name])
            return "then_branch" if all(data.all() for data in condition.values()) else "else_branch"
        return "body" if node.op == "Loop" or (node.op == "Scan" and self.model.opset > 8) else None

    def nested(self) -> Case:
        """The same computation inside an If, for a fault that shows in subgraphs alone."""
        model = ir.clone(self.model)
        graph, taken, other = model.graph, Graph(model), Graph(model)
        outputs = [value for value in graph.outputs if value.producer is not None]
        graph.sink.set_inputs(())
        _move_nodes(graph, taken)
        taken.sink.set_inputs(outputs)
        empty = (np.zeros(0, numpy_dtype(value.dtype or TensorProto.FLOAT)) for value in outputs)
        other.sink.set_inputs([other.add("Constant", value=ir.Tensor.of(array)) for array in empty])
        condition = Value(graph, model.fresh_name("condition"))
        condition.declared = helper.make_tensor_value_info(condition.name, TensorProto.BOOL, [])
        graph.inputs.append(condition)
        choice = graph.add_node("If", [condition], ["result"] * len(outputs), then_branch=taken, else_branch=other)
        for result, value in zip(choice.outputs, outputs, strict=True):
            result.dtype = value.dtype
        graph.sink.set_inputs(choice.outputs)
        return replace(self, model=model, feed=self.feed and {**self.feed, condition.name: np.array(True)})


def key_of(node: Node) -> str:
    return next((value.name for value in node.outputs if value.name), "")


def values_by_name(graph: Graph) -> dict[str, Value]:
    """Inputs and weights first, then in the order in which they are computed."""
    computed = (value for node in graph for value in node.outputs)
    return {value.name: value for value in (*graph.inputs, *graph.initializers, *computed) if value.name}


def is_scaffolding(node: Node) -> bool:
    """Whether it is a constant or shape arithmetic. Such nodes stay with their readers, as rules need their values."""
    return all(value.tensor is not None or value.contents is not None for value in node.outputs)


def _can_be_fed(value: Value) -> bool:
    is_tensor = value.shape is not None or (value.producer is not None and value.producer.op not in SEQUENCE_MAKERS)
    return bool(value.dtype) and is_tensor and value.tensor is None and value.contents is None


def _outermost(node: Node) -> Node:
    while node.graph.owner is not None:
        node = node.graph.owner
    return node


def _declaration(value: Value) -> onnx.ValueInfoProto:
    """What inference knows of a value, with a symbol for each size that varies."""
    if not value.dtype or value.shape is None:
        untyped = not value.dtype or not _can_be_fed(value)
        return (
            onnx.ValueInfoProto(name=value.name)
            if untyped
            else helper.make_tensor_value_info(value.name, value.dtype, None)
        )
    dims = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_value_info(value.name, value.dtype, dims)


def _make_input(value: Value) -> None:
    graph, producer = value.graph, value.producer
    assert producer is not None
    value.declared, value.producer = _declaration(value), None
    producer.outputs = tuple(Value(graph, "", producer) if own is value else own for own in producer.outputs)
    graph.inputs.append(value)


def _set_outputs(graph: Graph, outputs: Sequence[Value]) -> None:
    graph.output_count = None
    graph.sink.set_inputs(outputs)
    for node in reversed(list(graph)):
        ir.remove_unused(node)
    inputs = set(graph.inputs)
    graph.initializers.load(
        {value: data for value, data in graph.initializers.items() if value.uses or value in inputs}
    )


def _drop_unused_inputs(graph: Graph) -> None:
    graph.inputs = [value for value in graph.inputs if value.uses]
    graph.initializers.load({value: tensor for value, tensor in graph.initializers.items() if value.uses})


def _move_nodes(source: Graph, target: Graph) -> None:
    for node in source:
        inputs, subgraphs = node.inputs, node.subgraphs
        node.subgraphs = ()  # or removing it would empty them
        source.remove(node)
        node.graph, node.subgraphs = target, subgraphs
        for value in node.outputs:
            value.graph = target
        node.set_inputs(inputs)
        target.append(node)


def _first_round(node: Node) -> list[Value]:
    """What the inputs of the node's subgraph hold when it first runs."""
    graph, operands = node.graph, [value for value in node.inputs if value is not None]
    if node.op == "If":
        return []
    zero = graph.constant(np.array(0, np.int64))
    if node.op == "Loop":
        return [zero, node.input(1) or graph.constant(np.array(True)), *filter(None, node.inputs[2:])]
    scanned = node.attributes["num_scan_inputs"]
    axes = node.attributes.get("scan_input_axes", (0,) * scanned)
    slices = (
        graph.add("Gather", value, zero, axis=axis) for value, axis in zip(operands[-scanned:], axes, strict=True)
    )
    return [*operands[:-scanned], *slices]
