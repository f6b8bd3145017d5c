"""Declares the inferred type and shape of each value, for converters and viewers to read."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import GraphProto, TensorProto, ValueInfoProto

from untranspose.choose.growth import allowance
from untranspose.ir import Graph, Model, Value
from untranspose.ir.declarations import SizeNames, declare, unsized_scan_outputs
from untranspose.ir.protos import subgraphs_of
from untranspose.ir.write import skeleton
from untranspose.passes import Context
from untranspose.quirks import may_join_normalization
from untranspose.shapes import infer_shapes
from untranspose.shapes.disputes import after_disputes, is_disputed

_FIELD_BYTES = 2  # the tag and length of a protobuf message, at least


def declare_values(model: Model, context: Context, original_size: int) -> None:
    """Replace the `value_info` of every value whose shape is known. The file stays within a tenth over the original."""
    infer_shapes(model)
    # Told which dims are equal, onnxruntime would use its slow SkipLayerNormalization in every block of a transformer.
    is_post_norm = sum(map(may_join_normalization, model.graph.walk())) > 1
    names, disputed = SizeNames(model, withheld=is_post_norm), after_disputes(model)
    values = [
        value
        for node in model.graph.walk()
        for value in node.outputs
        if value.name and value.dtype and value.shape is not None and not value.is_output and node not in disputed
    ]
    if not values:
        return
    old = {value: value.declared for value in values}
    for value in values:
        value.declared = _declaration(value, names)
    model.note_edit()

    proto, weight_bytes = skeleton(model)
    excess = proto.ByteSize() + weight_bytes - original_size - allowance(original_size)
    if not _agrees_with_onnx(proto):
        context.note("no value_info was added, as onnx's own inference would then reject the model")
        for value in values:
            value.declared = old[value]
        return
    if excess > 0:
        context.note("value_info was left out for the last values, as the file would grow by over a tenth")
    for value in reversed(values):
        if excess > 0 and (info := value.declared) and not (info.doc_string or info.metadata_props):
            excess -= info.ByteSize() + _FIELD_BYTES
            value.declared = None


def hide_disputed_sizes(model: Model) -> None:
    """onnx infers some sizes wrongly once their inputs are folded. Then add a Reshape that it cannot see through."""
    infer_shapes(model)
    disputed = list(filter(is_disputed, model.graph.walk()))
    if disputed and model.opset >= 6 and not _agrees_with_onnx(skeleton(model)[0]):
        for node in disputed:
            graph, value = node.graph, node.operand()
            sizes = graph.add("Abs", graph.add("Shape", value))  # onnx follows no sizes through an Abs
            node.set_input(0, graph.add("Reshape", value, sizes))


def declare_scan_outputs(model: Model) -> None:
    """Declare the shapes that onnx infers for scan outputs that have none, since it may infer less after rewriting."""
    bodies = {body: outputs for body in model.graphs() if (outputs := unsized_scan_outputs(body))}
    if not bodies:
        return
    proto = skeleton(model)[0]
    _share_constants(proto.graph, {})
    pending = [(model.graph, onnx.shape_inference.infer_shapes(proto).graph)]
    for graph, inferred in pending:
        for position, value in bodies.get(graph, {}).items():
            if value.graph is graph and inferred.output[position].type.tensor_type.HasField("shape"):
                value.declared = _with_numbers(value.declared, inferred.output[position])
        owners = {node.output[0]: node for node in inferred.node if node.output}
        for node in (node for node in graph if node.subgraphs and node.outputs and node.output.name in owners):
            named = {each.name: each.g for each in owners[node.output.name].attribute}
            pending += [(inner, named[name]) for name, inner in node.attributes.items() if isinstance(inner, Graph)]


def _with_numbers(declared: ValueInfoProto | None, inferred: ValueInfoProto) -> ValueInfoProto:
    info = ValueInfoProto()
    info.CopyFrom(declared or inferred)
    info.type.CopyFrom(inferred.type)
    for dim in info.type.tensor_type.shape.dim:
        dim.ClearField("dim_param")  # onnx makes up names, and onnxruntime shares buffers by them
    return info


def _declaration(value: Value, names: SizeNames) -> ValueInfoProto:
    info = ValueInfoProto()
    if value.declared is not None:  # for its doc string and metadata
        info.CopyFrom(value.declared)
    info.name = value.name
    operands = filter(None, value.producer.inputs if value.producer else ())
    reads_input = any(each.producer is None and each.tensor is None for each in operands)
    declare(value, info, names.beside_input if reads_input else names.of)
    return info


def _agrees_with_onnx(proto: onnx.ModelProto) -> bool:
    """Whether onnx's inference accepts it, as runtimes demand. More shapes can fail it, even in a dead branch."""
    for output in proto.graph.output:  # we never change their declarations, so a wrong one must not count
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    _share_constants(proto.graph, {})
    try:
        onnx.shape_inference.infer_shapes(proto, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return False
    return True


def _share_constants(graph: GraphProto, outer: Mapping[str, TensorProto]) -> None:
    """Copy integers into the subgraphs that read them: onnxruntime's inference sees outer constants, and onnx's not."""
    for name in dict.fromkeys(name for node in graph.node for name in node.input if name in outer) if outer else ():
        graph.initializer.append(outer[name])
        graph.initializer[-1].name = name
    if subgraphs := [inner for node in graph.node for inner in subgraphs_of(node)]:
        own = {tensor.name: tensor for tensor in graph.initializer}
        own |= {node.output[0]: each.t for node in graph.node if node.op_type == "Constant" for each in node.attribute}
        visible = {**outer, **{name: tensor for name, tensor in own.items() if tensor.data_type == TensorProto.INT64}}
        for inner in subgraphs:
            _share_constants(inner, visible)
