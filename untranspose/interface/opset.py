"""Changes a model's opset, as `--opset` asks. It edits the graph in place, and so keeps all else."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import onnx
from onnx import FunctionProto, TensorProto, defs, helper

from untranspose import ir, quirks
from untranspose.errors import BadInputError
from untranspose.interface.downgrades import LOWEST_OPSET, downgrade
from untranspose.interface.upgrades import UnconvertibleError, needs_upgrade, upgrade
from untranspose.ir import Model, Node
from untranspose.ir.protos import DEFAULT_DOMAINS, function_key, nested_nodes, op_name
from untranspose.ir.write import defined_values
from untranspose.ops.schemas import schema_of
from untranspose.passes import Context, Pipeline
from untranspose.passes.canonicalize.fold_constants import FoldConstants
from untranspose.passes.canonicalize.fold_shapes import FoldShapes
from untranspose.passes.canonicalize.inline_functions import inline_calls
from untranspose.passes.canonicalize.remove_dead import RemoveDead
from untranspose.passes.canonicalize.remove_no_ops import RemoveNoOps
from untranspose.passes.lower.leftovers import why_not_spelled
from untranspose.passes.lower.spell_out import SpellOut
from untranspose.shapes import infer_shapes

# onnxruntime has these in the default domain at every opset, and its tools write them.
_RUNTIME_EXTRAS = ("LayerNormalization", "SimplifiedLayerNormalization")


def require_opset(opset: int | None) -> None:
    if opset is not None and not 1 <= opset <= defs.onnx_opset_version():
        raise BadInputError(
            f"--opset {opset}: onnx {onnx.__version__} has no such opset; the highest is {defs.onnx_opset_version()}, "
            "so choose that, or upgrade onnx"
        )


def change_opset(model: Model, context: Context, opset: int) -> None:
    """Make `model` compute the same under another version of the default domain."""
    opset = _highest_that_runs(model, context, opset)
    if opset == model.opset:
        return
    if opset < min(model.opset, LOWEST_OPSET):
        raise BadInputError(f"--opset {opset}: the model has opset {model.opset}; none is lowered below {LOWEST_OPSET}")
    is_raised = opset > model.opset
    try:
        if model.proto.training_info:
            raise UnconvertibleError("its training graphs cannot be converted")
        if is_raised:
            _raise_functions(model, opset)
            _raise_graph(model, opset)
        else:
            _lower_graph(model, context, opset)
    except UnconvertibleError as error:
        other = "lower" if is_raised else "higher"
        raise BadInputError(f"--opset {opset}: {error}; choose a {other} opset, or leave the flag out") from None
    least = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    (_raise_ir_version if is_raised else _lower_ir_version)(model, least)


def _highest_that_runs(model: Model, context: Context, opset: int) -> int:
    ops = {node.op for node in model.graph.walk()}
    ops |= {op_name(node, ()) for function in model.proto.functions for node in nested_nodes(function.node)}
    limits = [(last, op) for op, last in quirks.LAST_OPSET.items() if op in ops and model.opset <= last < opset]
    if not limits:
        return opset
    last, op = min(limits)
    context.note(f"the result has opset {last}, not {opset}: onnxruntime cannot run {op} in a higher one")
    return last


def _convert_nodes(model: Model, opset: int, convert: Callable[[Node, int], None]) -> None:
    """Give the model `opset`, and call `convert` with each standard node and the opset that it had."""
    old, model.opsets[""] = model.opset, opset
    _set_import(model.proto, opset)
    model.note_edit()
    for node in [node for node in model.graph.walk() if "::" not in node.op]:
        name = f"{node.op} {node.label!r}"
        try:
            convert(node, old)
        except UnconvertibleError as error:
            raise UnconvertibleError(f"{name} cannot be converted from opset {old}: {error}") from None


def _raise_graph(model: Model, opset: int) -> None:
    def convert(node: Node, old: int) -> None:
        if node.op not in _RUNTIME_EXTRAS:
            if not defs.has(node.op, old):
                raise UnconvertibleError("it is no standard operator there")
            upgrade(node, old, opset)
            if node not in node.graph:
                return
            _require_valid(node, old, opset)
        node.touch()

    infer_shapes(model)
    _convert_nodes(model, opset, convert)


def _lower_graph(model: Model, context: Context, opset: int) -> None:
    """Operators that are too new are spelled out first, and constants folded, since attributes must be known."""
    inline_calls(model, [function_key(function) for function in model.proto.functions])
    if model.proto.functions:
        raise UnconvertibleError(f"the function {model.proto.functions[0].name!r} cannot be inlined")
    too_new = {each.name for each in defs.get_all_schemas() if not each.domain and not schema_of(each.name, opset)}
    inner = Context(replace(context.target, lacks=frozenset(too_new)), context.sizes)
    Pipeline((FoldShapes(), RemoveDead(), RemoveNoOps(), FoldConstants(), SpellOut())).run(model, inner)
    reasons = why_not_spelled(model, inner)

    def convert(node: Node, old: int) -> None:
        if node in reasons:
            raise UnconvertibleError(f"opset {opset} does not have it, and {reasons[node]}")
        if (before := schema_of(node.op, old)) and (after := schema_of(node.op, opset)) and node in node.graph:
            downgrade(node, old, opset, before, after)
            if node in node.graph:
                _require_valid(node, old, opset)
                node.touch()

    _convert_nodes(model, opset, convert)
    RemoveDead().run(model, inner)
    infer_shapes(model)


def _require_valid(node: Node, old: int, opset: int) -> None:
    """Catches what the standard has withdrawn and no upgrade replaces."""
    if (schema := schema_of(node.op, opset)) is None:
        if defs.has(node.op, opset) and defs.get_schema(node.op, opset).since_version <= old:
            return  # deprecated already, and no more so now
        raise UnconvertibleError(f"opset {opset} does not have it")
    if withdrawn := [name for name in node.attributes if name not in schema.defaults and name[:2] != "__"]:
        raise UnconvertibleError(f"opset {opset} does not have its attribute {withdrawn[0]!r}")
    for value, allowed in zip(node.inputs, schema.types, strict=False):
        kind = TensorProto.DataType.Name(value.dtype).lower() if value and value.dtype else ""
        if kind and not any(f"tensor({kind})" in each for each in allowed):
            raise UnconvertibleError(f"it takes no {kind} in opset {opset}")


def _raise_functions(model: Model, opset: int) -> None:
    """A body that cannot be converted apart from its callers is inlined, and converted with the graph."""
    raised, refusals = {}, {}
    for function in model.proto.functions:
        try:
            raised[function_key(function)] = _raised_function(function, opset)
        except (UnconvertibleError, BadInputError) as error:
            refusals[function_key(function)] = f"in the function {function.name!r}, {error}"
    if refusals:
        inline_calls(model, refusals)
    for function in model.proto.functions:
        if (key := function_key(function)) in refusals:
            raise UnconvertibleError(refusals[key])
        function.CopyFrom(raised[key])


def _raised_function(function: FunctionProto, opset: int) -> FunctionProto:
    old = next((entry.version for entry in function.opset_import if entry.domain in DEFAULT_DOMAINS), opset)
    raised = FunctionProto()
    raised.CopyFrom(function)
    if old >= opset:
        return raised
    _set_import(raised, opset)
    nodes = list(nested_nodes(function.node))
    if changed := [node for node in nodes if needs_upgrade(op_name(node, ()), old, opset)]:
        if any(attribute.ref_attr_name for node in nodes for attribute in node.attribute):
            raise UnconvertibleError(f"{changed[0].op_type} cannot be converted without the caller's attributes")
        ends = ([onnx.ValueInfoProto(name=name) for name in names] for names in (function.input, function.output))
        graph = helper.make_graph(function.node, "body", *ends)  # type: ignore[arg-type]
        # In IR version 3 new constants are nodes, as a function needs them.
        body = ir.load(helper.make_model(graph, ir_version=3, opset_imports=function.opset_import))
        _raise_graph(body, opset)
        del raised.node[:]
        raised.node.extend(ir.to_proto(body).graph.node)
    return raised


def _set_import(holder: onnx.ModelProto | FunctionProto, opset: int) -> None:
    for entry in holder.opset_import:
        if entry.domain in DEFAULT_DOMAINS:
            entry.version = opset


def _raise_ir_version(model: Model, least: int) -> None:
    if model.ir_version < 4 <= least:  # from there on, a weight that is listed as an input could be overridden
        model.graph.inputs = [value for value in model.graph.inputs if value not in model.graph.initializers]
    model.ir_version = max(model.ir_version, least)


def _lower_ir_version(model: Model, least: int) -> None:
    """A toolchain that stops at an opset refuses the IR versions after it too. Newer types and domains need theirs."""
    values = [value for graph in model.graphs() for value in defined_values(graph) if value.name]
    domains = {node.op.rpartition("::")[0] for node in model.graph.walk()}
    if domains <= {""} and all(0 < value.dtype <= TensorProto.BFLOAT16 for value in values):
        model.ir_version = min(model.ir_version, least)
