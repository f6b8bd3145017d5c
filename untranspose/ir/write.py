"""From the IR to ONNX."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from untranspose.ir.declarations import DeclarationJudge, declare, unsized_scan_outputs
from untranspose.ir.graph import Attribute, Graph, Model, Node, Value
from untranspose.ir.protos import as_text, bulk_allocation, function_key, op_name, opsets_of
from untranspose.ir.stored import write_header, write_inline
from untranspose.ir.tensor import Tensor

WriteWeight = Callable[[Tensor, TensorProto], None]
_SKELETON_ELEMENTS = 1024
_REAL = (float, np.floating)


def to_proto(model: Model, write_weight: WriteWeight = write_inline) -> onnx.ModelProto:
    """The model as one message, with its weights inside unless `write_weight` puts them elsewhere."""
    out = onnx.ModelProto()
    out.CopyFrom(model.proto)
    out.ir_version = model.ir_version
    imported = opsets_of(model.proto)
    out.opset_import.extend(helper.make_opsetid(*pair) for pair in model.opsets.items() if pair[0] not in imported)
    with bulk_allocation():
        _Writer(model, write_weight).write_graph(model.graph, out.graph, [])
    return out


def skeleton(model: Model) -> tuple[onnx.ModelProto, int]:
    """The model without the data of its large weights, which onnx's inference does not need, and their bytes."""
    left_out = 0

    def write_small(tensor: Tensor, out: TensorProto) -> None:
        nonlocal left_out
        if tensor.size <= _SKELETON_ELEMENTS:
            write_inline(tensor, out)
        else:
            write_header(tensor, out)
            left_out += tensor.nbytes

    return to_proto(model, write_small), left_out


def defined_values(graph: Graph) -> Iterator[Value]:
    """The named values that a graph itself defines, each once."""
    yield from dict.fromkeys([*graph.inputs, *graph.initializers, *graph.sparse_initializers])
    yield from (value for node in graph for value in node.outputs if value.name)


class _Writer:
    def __init__(self, model: Model, write_weight: WriteWeight) -> None:
        self.model = model
        self.write_weight = write_weight
        self.is_edited = model.revision != model.loaded_revision
        self.functions = {function_key(function) for function in model.proto.functions}
        self.judge = DeclarationJudge(model)
        self.renamed: dict[Value, str] = {}
        self.suffixes = itertools.count(1)

    def name(self, value: Value) -> str:
        return self.renamed.get(value, value.name)

    def write_graph(self, graph: Graph, out: GraphProto, outer: list[Mapping[str, Value]]) -> None:
        out.CopyFrom(graph.proto)
        scope = {value.name: value for value in defined_values(graph)} if self.is_edited else {}
        if outer:
            self._rename_shadows(scope, outer)
        for value in self._listed_inputs(graph):
            self._write_declaration(value, value.declared, out.input.add())
        for value, tensor in graph.initializers.items():
            initializer = out.initializer.add()
            self.write_weight(tensor, initializer)
            initializer.name = self.name(value)
        del out.sparse_initializer[:]
        for value, sparse in graph.sparse_initializers.items():
            out.sparse_initializer.append(sparse)
            out.sparse_initializer[-1].values.name = self.name(value)
        add_node, scopes = out.node.add, [*outer, scope]
        for node in graph:
            self._write_node(node, add_node(), scopes)
        self._write_outputs(graph, out)
        if self.is_edited:
            if not out.name:
                out.name = "graph"
            self._write_value_info(graph, scope, out)
            self._write_annotations(graph, scope, out)

    def _listed_inputs(self, graph: Graph) -> list[Value]:
        """Before IR version 4, the main graph must list its weights too."""
        lists_weights = self.model.ir_version < 4 and graph.owner is None
        return list(dict.fromkeys([*graph.inputs, *graph.initializers])) if lists_weights else graph.inputs

    def _rename_shadows(self, scope: Mapping[str, Value], outer: list[Mapping[str, Value]]) -> None:
        """Rename subgraph values that shadow an outer name: after edits, a node here may read the outer value."""
        for name, value in scope.items():
            if any(name in names for names in outer):
                fresh = (f"{name}_{suffix}" for suffix in self.suffixes)
                self.renamed[value] = next(name for name in fresh if name not in self.model.names)

    def _write_declaration(self, value: Value, declared: ValueInfoProto | None, out: ValueInfoProto) -> None:
        if declared is None:
            declare(value, out)
        else:
            out.CopyFrom(declared)
        out.name = self.name(value)

    def _write_outputs(self, graph: Graph, out: GraphProto) -> None:
        del out.output[:]
        originals = {info.name: info for info in graph.proto.output}
        inputs, as_declared = set(graph.inputs), unsized_scan_outputs(graph).values()
        for value in graph.outputs:
            declared = value.declared
            # An outer value or an input is declared elsewhere, and perhaps otherwise than as this output.
            if value.graph is not graph or (value in inputs and declared is not None):
                declared = originals.get(value.name, declared)
            info = out.output.add()
            self._write_declaration(value, declared, info)
            # Keep the model's declared outputs. Correct a subgraph's, as runtimes allocate buffers by them.
            if self.is_edited and graph.owner is not None and value not in as_declared:
                lacks_rank = graph.owner.op == "Scan" and not info.type.tensor_type.HasField("shape")
                if lacks_rank or not self.judge.holds(info, value):
                    declare(value, info)

    def _write_value_info(self, graph: Graph, scope: Mapping[str, Value], out: GraphProto) -> None:
        del out.value_info[:]
        interface = {*self._listed_inputs(graph), *graph.outputs}
        for value in scope.values():
            declared = value.declared
            if declared is None or value in interface:
                continue
            holds = self.judge.holds(declared, value)
            if holds or declared.doc_string or declared.metadata_props:
                info = out.value_info.add()
                self._write_declaration(value, declared, info)
                if not holds:
                    declare(value, info)

    def _write_annotations(self, graph: Graph, scope: Mapping[str, Value], out: GraphProto) -> None:
        """Keep the quantization annotations whose tensors are all still there."""
        del out.quantization_annotation[:]
        for note in graph.proto.quantization_annotation:
            names = [note.tensor_name, *(entry.value for entry in note.quant_parameter_tensor_names)]
            if all(name in scope and scope[name] not in self.renamed for name in names):
                out.quantization_annotation.append(note)

    def _write_node(self, node: Node, out: NodeProto, scopes: list[Mapping[str, Value]]) -> None:
        proto, renamed = node.proto, self.renamed
        inputs = ["" if value is None else renamed.get(value, value.name) for value in node.inputs]
        if proto is None:
            while inputs and not inputs[-1]:
                inputs.pop()
        else:
            out.CopyFrom(proto)
            out.ClearField("input")
            out.ClearField("output")
        out.input.extend(inputs)
        out.output.extend([renamed.get(value, value.name) for value in node.outputs])
        if node.name or out.name:
            out.name = node.name
        if node.op != out.op_type or out.domain:
            self._write_op(node.op, out)
        if not node.in_proto:
            originals = _attributes_as_read(node)
            out.ClearField("attribute")
            for name, content in node.attributes.items():
                attribute, original = out.attribute.add(), originals.get(name)
                if not (node.subgraphs and self._write_subgraphs(content, attribute, scopes)):
                    # Runtimes read external data for a Constant, but not for the attributes of other operators.
                    write_tensor = self.write_weight if node.op == "Constant" else write_inline
                    _write_attribute(content, original, attribute, write_tensor)
                attribute.name = name
                if original is not None and original.HasField("doc_string"):
                    attribute.doc_string = as_text(original.doc_string)

    def _write_op(self, op: str, out: NodeProto) -> None:
        if not out.op_type or op != op_name(out, self.functions):
            domain, _, out.op_type = op.rpartition("::")
            out.ClearField("overload")
            out.ClearField("domain")
            if domain:
                out.domain = domain

    def _write_subgraphs(self, content: Attribute, out: AttributeProto, scopes: list[Mapping[str, Value]]) -> bool:
        """Write an attribute if it holds graphs, and say whether it did."""
        if isinstance(content, Graph):
            out.type = AttributeProto.GRAPH
            self.write_graph(content, out.g, scopes)
        elif isinstance(content, tuple) and content and isinstance(content[0], Graph):
            out.type = AttributeProto.GRAPHS
            for graph in content:
                self.write_graph(graph, out.graphs.add(), scopes)
        return out.HasField("type")


def lone_node(node: Node, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> NodeProto:
    """A node without subgraphs as a message of its own, with these names for its inputs and outputs."""
    domain, _, op = node.op.rpartition("::")
    out = helper.make_node(op, inputs, outputs, domain=domain)
    originals = _attributes_as_read(node)
    for name, content in node.attributes.items():
        _write_attribute(content, originals.get(name), attribute := out.attribute.add(), write_inline)
        attribute.name = name
    return out


def _attributes_as_read(node: Node) -> dict[str, AttributeProto]:
    return {} if node.proto is None else {attribute.name: attribute for attribute in node.proto.attribute}


def _write_attribute(
    content: Attribute, original: AttributeProto | None, out: AttributeProto, write_tensor: WriteWeight
) -> None:
    """Write the type and content of an attribute that holds no graph."""
    if isinstance(content, Tensor):
        out.type = AttributeProto.TENSOR
        write_tensor(content, out.t)
    elif isinstance(content, AttributeProto):
        out.CopyFrom(content)
    else:
        _write_plain(tuple(content) if isinstance(content, list | np.ndarray) else content, original, out)


def _write_plain(content: Attribute, original: AttributeProto | None, out: AttributeProto) -> None:
    """Write numbers or strings. An empty list, or a whole number for a float, keeps the type that it had."""
    is_list = isinstance(content, tuple)
    items = content if is_list else (content,)
    was = AttributeProto.UNDEFINED if original is None else original.type
    plain: list[Any]
    if isinstance(items[0], str | bytes) if items else was == AttributeProto.STRINGS:
        kind = AttributeProto.STRINGS
        plain = [item.encode(errors="surrogateescape") if isinstance(item, str) else item for item in items]
    elif was in (AttributeProto.FLOAT, AttributeProto.FLOATS) or any(isinstance(item, _REAL) for item in items):
        kind, plain = AttributeProto.FLOATS, list(map(float, items))
    else:
        kind, plain = AttributeProto.INTS, list(map(int, items))
    out.CopyFrom(helper.make_attribute("", plain, attr_type=kind) if is_list else helper.make_attribute("", plain[0]))
