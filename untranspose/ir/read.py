"""From ONNX to the IR. The reader clears the fields that the IR models, and keeps the rest to write it back."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from untranspose.errors import BadInputError
from untranspose.ir import formats, limits, validate
from untranspose.ir.graph import Attribute, Graph, Model, Node, Value
from untranspose.ir.protos import (
    DEFAULT_DOMAINS,
    as_text,
    bulk_allocation,
    function_key,
    nested_nodes,
    op_name,
    printable,
)
from untranspose.ir.stored import StoredTensor, TensorReader, file_version
from untranspose.ir.tensor import Tensor
from untranspose.ir.validate import AGAIN

_PLAIN: dict[int, Callable[[AttributeProto], Attribute]] = {
    AttributeProto.INT: lambda proto: proto.i,
    AttributeProto.INTS: lambda proto: tuple(proto.ints[:]),
    AttributeProto.FLOAT: lambda proto: proto.f,
    AttributeProto.FLOATS: lambda proto: tuple(proto.floats[:]),
    AttributeProto.STRING: lambda proto: proto.s.decode(errors="surrogateescape"),
    AttributeProto.STRINGS: lambda proto: tuple(text.decode(errors="surrogateescape") for text in proto.strings),
}
_LITERALS = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}


def load(source: str | os.PathLike[str] | onnx.ModelProto, *, checks_sums: bool = True) -> Model:
    """Read a model from a file or a proto, which is left as it is. External weights stay on disk."""
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        return _read_model(proto, None)
    path = Path(source)
    try:
        version = _version_of(path)
        model = _read_model(formats.decode(formats.read_bytes(path), path), path.absolute(), checks_sums)
        # `save` replaces a model before its data file, so an unchanged model was paired with its own data.
        if model.has_external_data and _version_of(path) != version:
            raise BadInputError("another process replaced it while it was being read; try again")
        return model
    except BadInputError as error:
        raise BadInputError(printable(f"{path}: {error}")) from None


def _version_of(path: Path) -> object:
    return file_version(path.stat()) if os.path.isfile(path) else None  # noqa: PTH113 (it never raises)


def _read_model(proto: onnx.ModelProto, path: Path | None, checks_sums: bool = True) -> Model:
    if not proto.HasField("graph") or not proto.ir_version or (proto.ir_version >= 3 and not proto.opset_import):
        lacking = "graph" if not proto.HasField("graph") else "opset" if proto.ir_version else "IR version"
        raise BadInputError(f"it has no {lacking}, so it is cut off or no ONNX model; download or {AGAIN}")
    main = proto.graph
    proto.ClearField("graph")
    model = Model(proto)
    reader = Reader(model, TensorReader(path, checks_sums))
    reader.tensors.embed(proto)
    validate.require_function_perms(reader.functions)
    with bulk_allocation():
        scope = reader.read_graph(model.graph, main, {}, 0)
    _keep_side_references(model, scope)
    model.source = path
    model.has_external_data = bool(reader.tensors.files)
    model.loaded_revision = model.revision
    return model


class Reader:
    """Builds graphs and nodes of `model` from protos, which it consumes."""

    def __init__(self, model: Model, tensors: TensorReader) -> None:
        self.model = model
        self.tensors = tensors
        self.functions = {function_key(function): function for function in model.proto.functions}
        self.prefix = ""  # once set, values are added to a finished model and get fresh names that start with it
        self._call_sizes = limits.expanded_sizes(self.functions)
        self._node_count = 0
        self._opset = model.opset

    def read_graph(self, graph: Graph, proto: GraphProto, outer: Mapping[str, Value], depth: int) -> dict[str, Value]:
        """Fill `graph`, and return the values that it defines by name."""
        limits.require_nesting(depth)
        self._count(len(proto.node))
        scope: dict[str, Value] = {}
        for info in proto.input:
            graph.inputs.append(self._define(scope, graph, info.name))
            graph.inputs[-1].declared = info
        self._read_initializers(graph, proto, scope)
        self.read_nodes(graph, proto.node[:], scope, outer, depth)
        outputs = [scope.get(info.name) or _find(outer, info.name, "the graph returns") for info in proto.output]
        was_sorted = graph.is_sorted
        graph.sink.set_inputs(outputs)
        graph.is_sorted = was_sorted
        _require_weights(graph, scope)
        for info in (*proto.output, *proto.value_info):
            if (value := scope.get(info.name)) is not None and value.declared is None:
                value.declared = info
        for field in ("node", "input", "initializer"):
            proto.ClearField(field)
        graph.proto = proto
        iter(graph)  # sorts, and so finds cycles
        return scope

    def _read_initializers(self, graph: Graph, proto: GraphProto, scope: dict[str, Value]) -> None:
        may_override = self.model.ir_version >= 4 or graph.owner is not None
        variables = set(scope) if may_override else set()
        for stored in proto.initializer:  # if two share a name, the later one wins, as in onnxruntime
            name = stored.name
            value = scope.get(name) or self._define(scope, graph, name)
            graph.initializers[value] = tensor = self.tensors.read(stored)
            if name not in variables:
                value.tensor, value.dtype, value.shape = tensor, tensor.dtype, tensor.shape
        if not may_override:  # IR version 3 lists all weights as inputs, and the writer will do so again
            graph.inputs = [value for value in graph.inputs if value.tensor is None]
        for sparse in proto.sparse_initializer:
            self.tensors.embed(sparse)
            name = sparse.values.name
            value = scope.get(name) or self._define(scope, graph, name)
            graph.sparse_initializers[value] = sparse
            graph.initializers.pop(value, None)
            value.tensor = None
            if name not in variables:
                value.dtype, value.shape = sparse.values.data_type, tuple(sparse.dims)

    def read_nodes(
        self, graph: Graph, protos: Iterable[NodeProto], scope: dict[str, Value], outer: Mapping[str, Value], depth: int
    ) -> list[Node]:
        """Add nodes to `graph`. Inputs are looked up in `scope`, then in `outer`. Outputs are added to `scope`."""
        was_sorted = graph.is_sorted
        nodes = []
        unlinked: list[tuple[Node, list[str]]] = []
        holders: list[tuple[Node, NodeProto]] = []
        for proto in protos:
            node = Node(graph, self._op(proto), as_text(proto.name))
            node.proto = proto
            names = proto.input[:]
            try:
                node.inputs = tuple([scope[name] if name else None for name in names])
            except KeyError:
                unlinked.append((node, names))
            for position, value in enumerate(node.inputs):
                if value is not None:
                    value.uses[node, position] = None
            node.outputs = tuple([self._define(scope, graph, name, node) for name in proto.output[:]])
            if self._read_attributes(node, proto, len(names)):
                holders.append((node, proto))
            graph.append_sorted(node)
            nodes.append(node)
        visible = ChainMap(scope, outer)  # type: ignore[arg-type]
        for node, names in unlinked:
            reader = f"{node.op} {node.label!r} reads"
            node.set_inputs([_find(visible, name, reader) if name else None for name in names])
        for node, proto in holders:
            self._read_subgraphs(node, proto, visible, depth + 1)
        graph.is_sorted = was_sorted and not unlinked and not holders
        return nodes

    def _op(self, proto: NodeProto) -> str:
        op = proto.op_type
        if self.functions:
            self._count(self._call_sizes.get(function_key(proto), 0))
        elif proto.domain in DEFAULT_DOMAINS and not proto.overload and isinstance(op, str) and op.isalnum():
            return op
        if not op or not isinstance(op, str):
            raise BadInputError(f"node {proto.name!r} names no operator; {AGAIN}")
        return op_name(proto, self.functions)

    def _read_attributes(self, node: Node, proto: NodeProto, input_count: int) -> bool:
        """Read the attributes other than subgraphs, and return whether the node has any subgraphs."""
        attributes: dict[str, Attribute] = {}
        node.in_proto = True
        has_subgraphs = False
        kinds = []
        for attribute in proto.attribute[:]:
            name, kind = as_text(attribute.name), attribute.type
            kinds.append((name, kind))
            if kind in _PLAIN:
                attributes[name] = _PLAIN[kind](attribute)
            elif kind == AttributeProto.TENSOR:
                attributes[name] = tensor = self.tensors.read(attribute.t)
                if not tensor.is_whole:
                    raise validate.lacks_data(f"attribute {name!r} of {node.op} {node.label!r}", tensor)
                attribute.ClearField("t")
                node.in_proto = False
            else:
                attributes[name] = attribute
                if kind == AttributeProto.GRAPH or attribute.graphs:
                    has_subgraphs, node.in_proto = True, False
                else:
                    self.tensors.embed(attribute)
        node.attributes.load(attributes)
        if fault := validate.signature_fault(node.op, self._opset, input_count, len(node.outputs), tuple(kinds)):
            raise BadInputError(f"{node.op} {node.label!r} {fault}; {AGAIN}")
        if node.op == "Transpose" and "perm" in attributes:
            validate.require_permutation(attributes["perm"], repr(node.label))
        elif node.op == "Constant" and len(attributes) == 1:
            [(name, data)] = attributes.items()
            if name in _LITERALS and not isinstance(data, Tensor | AttributeProto):
                data = Tensor.of(np.array(data, _LITERALS[name]))
            if isinstance(data, Tensor):
                node.output.tensor, node.output.dtype, node.output.shape = data, data.dtype, data.shape
        return has_subgraphs

    def _read_subgraphs(self, node: Node, proto: NodeProto, outer: Mapping[str, Value], depth: int) -> None:
        for attribute in proto.attribute:
            is_single = attribute.type == AttributeProto.GRAPH
            protos = [attribute.g] if is_single else attribute.graphs[:]
            graphs = tuple(Graph(self.model, node) for _ in protos)
            if graphs:
                attribute.ClearField("g" if is_single else "graphs")
                for graph, body in zip(graphs, protos, strict=True):
                    self.read_graph(graph, body, outer, depth)
                node.set_attributes(**{as_text(attribute.name): graphs[0] if is_single else graphs})

    def _define(self, scope: dict[str, Value], graph: Graph, name: str, producer: Node | None = None) -> Value:
        value = Value(graph, as_text(name), producer)
        if name:
            if name in scope:
                raise BadInputError(f"the value {name!r} is defined twice; give each value a name of its own")
            scope[name] = value
            if self.prefix:
                value.name = self.model.fresh_name(self.prefix + value.name)
            self.model.names.setdefault(value.name, 0)
        return value

    def _count(self, nodes: int) -> None:
        if not self.prefix:  # an inlined body was counted with its call
            self._node_count += nodes
            limits.require_node_count(self._node_count)


def _find(scope: Mapping[str, Value], name: str, reader: str) -> Value:
    if name not in scope:
        raise BadInputError(f"{reader} {name!r}, which no node, input or initializer defines; {AGAIN}")
    return scope[name]


def _require_weights(graph: Graph, scope: dict[str, Value]) -> None:
    """Refuse an initializer that lacks data, unless nothing reads it: onnxruntime drops that one, and so do we."""
    for value, tensor in list(graph.initializers.items()):
        if isinstance(tensor, StoredTensor) and not tensor.is_whole:
            if value.uses or value in graph.inputs:
                raise validate.lacks_data(f"initializer {value.name!r}", tensor)
            del graph.initializers[value]
            scope.pop(value.name, None)


def _keep_side_references(model: Model, scope: Mapping[str, Value]) -> None:
    """Keep alive the values that training info and quantization annotations name, as extra inputs of the sink."""
    graph = model.graph
    names = [entry.value for note in graph.proto.quantization_annotation for entry in note.quant_parameter_tensor_names]
    for training in model.proto.training_info:
        names += [name for node in nested_nodes(training.algorithm.node) for name in node.input]
        names += [info.name for info in training.algorithm.output]
        for binding in (*training.initialization_binding, *training.update_binding):
            names += [binding.key, binding.value]
            if binding.key in scope:  # training changes it, so it is no constant
                scope[binding.key].tensor = None
        taken = [value.name for value in training.algorithm.input]
        taken += [tensor.name for tensor in training.algorithm.initializer]
        taken += [name for node in nested_nodes(training.algorithm.node) for name in node.output]
        model.names.update(dict.fromkeys(taken, 0))
    if kept := [scope[name] for name in dict.fromkeys(names) if name in scope]:
        graph.output_count = len(graph.sink.inputs)
        graph.sink.set_inputs([*graph.sink.inputs, *kept])
