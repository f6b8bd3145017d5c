"""Changes a model's opset, as `--opset` asks. It edits the graph in place, so names and metadata stay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import FunctionProto, TensorProto, defs, helper

from untranspose import ir
from untranspose.errors import BadInputError
from untranspose.ir import Model, Node, substitute
from untranspose.ir.elements import UnknownTypeError
from untranspose.ir.protos import DEFAULT_DOMAINS, function_key, nested_nodes, op_name, opsets_of
from untranspose.ir.write import defined_values, skeleton
from untranspose.ops import runtimes
from untranspose.ops.history import changes_at, keeps_meaning
from untranspose.ops.schemas import AT_ANY_OPSET, schema_of
from untranspose.passes.base import Context
from untranspose.passes.canonicalize.fold_constants import FoldConstants
from untranspose.passes.canonicalize.fold_shapes import FoldShapes
from untranspose.passes.canonicalize.inline_functions import inline_calls
from untranspose.passes.canonicalize.remove_dead import RemoveDead
from untranspose.passes.canonicalize.remove_no_ops import RemoveNoOps
from untranspose.passes.lower.leftovers import why_not_spelled
from untranspose.passes.lower.opsets.downgrades import DOWNGRADES, LOWEST_OPSET
from untranspose.passes.lower.opsets.steps import Conversion, StepBuilder, meets_kernel_quirk
from untranspose.passes.lower.opsets.upgrades import UPGRADES
from untranspose.passes.lower.opsets.validity import require_as_valid, require_fit
from untranspose.passes.lower.spell_out import SpellOut
from untranspose.passes.manager import Pipeline
from untranspose.rewrite import Builder, DeclinedError, Match, require
from untranspose.shapes import infer_shapes

_HINTS = ("broadcast", "consumed_inputs", "output_sequence")  # attributes before opset 7 that change no valid result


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
    is_raised, (original, _) = opset > model.opset, skeleton(model)
    least = helper.find_min_ir_version_for([helper.make_opsetid("", opset)], ignore_unknown=True)
    try:
        require(not model.proto.training_info, "its training graphs cannot be converted")
        if is_raised:
            _raise_functions(model, opset)
            _raise_graph(model, opset)
        else:
            _lower_graph(model, context, opset)
        (_raise_ir_version if is_raised else _lower_ir_version)(model, least)
        require_as_valid(model, original)
    except DeclinedError as error:
        other = "lower" if is_raised else "higher"
        raise BadInputError(f"--opset {opset}: {error}; choose a {other} opset, or leave the flag out") from None


def _highest_that_runs(model: Model, context: Context, opset: int) -> int:
    ops = {node.op for node in model.graph.walk()}
    ops |= {op_name(node, ()) for function in model.proto.functions for node in nested_nodes(function.node)}
    lasts = runtimes.LAST_OPSET.items()
    limits = [(last, f"cannot run {op}") for op, last in lasts if op in ops and model.opset <= last < opset]
    if _changes_attention(model, opset) and model.opset < opset:
        limits.append((runtimes.LAST_ATTENTION_KERNEL, "masks the keys of Attention differently"))
    if not limits:
        return opset
    last, reason = min(limits)
    context.note(f"the result has opset {last}, not {opset}: onnxruntime {reason} in a higher one")
    return last


def _changes_attention(model: Model, opset: int) -> bool:
    """Whether onnxruntime may give other answers for an Attention in that opset."""
    if runtimes.LAST_ATTENTION_KERNEL + 1 not in _borders(model.opset, opset):
        return False
    infer_shapes(model)
    return any(map(meets_kernel_quirk, model.graph.walk()))


def _convert_nodes(model: Model, opset: int, reasons: Mapping[Node, str]) -> None:
    """Set the model's opset and convert each standard node. Raises for a node that cannot be converted."""
    old, model.opsets[""] = model.opset, opset
    _set_import(model.proto, opset)
    model.note_edit()
    build = StepBuilder(model)
    for node in [node for node in model.graph.walk() if "::" not in node.op]:
        name = f"{node.op} {node.label!r}"
        try:
            require(node not in reasons, f"opset {opset} does not have it, and {reasons.get(node)}")
            if node in node.graph:
                _convert_node(node, build, old)
        except (DeclinedError, UnknownTypeError) as error:
            raise DeclinedError(f"{name} cannot be converted from opset {old}: {error}") from None


def _convert_node(node: Node, build: Builder, old: int) -> None:
    new = build.opset
    require(defs.has(node.op, old) or node.op in AT_ANY_OPSET, "it is no standard operator there")
    node.touch()
    if defs.has(node.op, old) == defs.has(node.op, new) and not any(changes_at(node.op, v) for v in _borders(old, new)):
        return
    build.start(Match(node))
    for version in _borders(old, new):
        if node in node.graph:
            for step in _steps(node.op, version, is_raised=new > old):
                if node in node.graph and (result := step(node, build)):
                    substitute(node.output, result, is_new=result in build.made)
    if node in node.graph:
        _drop_idle_parts(node, old)
        require_fit(node, old)
    for added in build.finish(is_taken=True):
        try:
            require_fit(added, old)
        except DeclinedError as error:
            raise DeclinedError(f"that needs a {added.op}, and {error}") from None


def _steps(op: str, version: int, *, is_raised: bool) -> Sequence[Conversion]:
    steps = (UPGRADES if is_raised else DOWNGRADES).get((op, version), ())
    is_judged = steps or keeps_meaning(op, version, is_raised=is_raised)
    require(is_judged, f"opset {version} changed {op} in a way that this version of untranspose does not know")
    return steps


def _borders(old: int, new: int) -> range:
    """The version steps from `old` to `new`, in order. Version v stands for the step between v - 1 and v."""
    return range(old + 1, new + 1) if old < new else range(old, new, -1)


def _drop_idle_parts(node: Node, old: int) -> None:
    """Remove defaults, hints and omitted operands, which have no effect and may not fit the new signature."""
    before, after = schema_of(node.op, old), schema_of(node.op, node.graph.model.opset)
    if before is None or after is None:
        return
    for name, content in list(node.attributes.items()):
        if name not in after.defaults and (name in _HINTS or content == before.defaults.get(name)):
            node.set_attributes(**{name: None})
    while len(node.inputs) > len(after.inputs) and node.inputs[-1] is None:
        node.set_inputs(node.inputs[:-1])
    while len(node.outputs) > defs.get_schema(node.op, node.graph.model.opset).max_output and not node.outputs[-1].uses:
        node.outputs = node.outputs[:-1]


def _raise_graph(model: Model, opset: int) -> None:
    infer_shapes(model)
    _convert_nodes(model, opset, {})


def _lower_graph(model: Model, context: Context, opset: int) -> None:
    """Operators that are too new are spelled out first, and constants folded, since attributes must be known."""
    require(model.opset <= defs.onnx_opset_version(), f"onnx {onnx.__version__} does not know opset {model.opset}")
    inline_calls(model, [function_key(function) for function in model.proto.functions])
    if model.proto.functions:
        raise DeclinedError(f"the function {model.proto.functions[0].name!r} cannot be inlined")
    too_new = {each.name for each in defs.get_all_schemas() if not each.domain and not schema_of(each.name, opset)}
    too_new |= {"GroupNormalization"} if opset < 21 else set()  # an older onnx has not yet deprecated its first form
    too_new |= {"Attention"} if _changes_attention(model, opset) else set()
    inner = Context(replace(context.target, lacks=frozenset(too_new)), context.sizes)
    Pipeline((FoldShapes(), RemoveDead(), RemoveNoOps(), FoldConstants(), SpellOut())).run(model, inner)
    _convert_nodes(model, opset, why_not_spelled(model, inner))
    RemoveDead().run(model, inner)
    infer_shapes(model)


def _raise_functions(model: Model, opset: int) -> None:
    """A body that cannot be converted apart from its callers is inlined, and converted with the graph."""
    raised, refusals = {}, {}
    for function in model.proto.functions:
        try:
            raised[function_key(function)] = _raised_function(function, opset)
        except (DeclinedError, BadInputError) as error:
            refusals[function_key(function)] = f"in the function {function.name!r}, {error}"
    if refusals:
        inline_calls(model, refusals)
    for function in model.proto.functions:
        if (key := function_key(function)) in refusals:
            raise DeclinedError(refusals[key])
        function.CopyFrom(raised[key])


def _raised_function(function: FunctionProto, opset: int) -> FunctionProto:
    old = opsets_of(function).get("", opset)
    raised = FunctionProto()
    raised.CopyFrom(function)
    if old >= opset:
        return raised
    _set_import(raised, opset)
    nodes = list(nested_nodes(function.node))
    if changed := [node for node in nodes if _needs_upgrade(op_name(node, ()), old, opset)]:
        if any(attribute.ref_attr_name for node in nodes for attribute in node.attribute):
            raise DeclinedError(f"{changed[0].op_type} cannot be converted without the caller's attributes")
        ends = ([onnx.ValueInfoProto(name=name) for name in names] for names in (function.input, function.output))
        graph = helper.make_graph(function.node, "body", *ends)  # type: ignore[arg-type]
        # In IR version 3 new constants are nodes, as a function needs them.
        body = ir.load(helper.make_model(graph, ir_version=3, opset_imports=function.opset_import))
        _raise_graph(body, opset)
        require(not body.graph.initializers, f"a function of opset {opset} cannot hold integer constants")
        del raised.node[:]
        raised.node.extend(ir.to_proto(body).graph.node)
    return raised


def _needs_upgrade(op: str, old: int, new: int) -> bool:
    return old < 7 or any(_steps(op, version, is_raised=True) for version in _borders(old, new))


def _set_import(holder: onnx.ModelProto | FunctionProto, opset: int) -> None:
    for entry in holder.opset_import:
        if entry.domain in DEFAULT_DOMAINS:
            entry.version = opset


def _raise_ir_version(model: Model, least: int) -> None:
    model.ir_version = max(model.ir_version, least)


def _lower_ir_version(model: Model, least: int) -> None:
    """Tools for an old opset also refuse newer IR versions. The version stays if a newer type or a domain needs it."""
    values = [value for graph in model.graphs() for value in defined_values(graph) if value.name]
    domains = {node.op.rpartition("::")[0] for node in model.graph.walk()}
    if domains <= {""} and all(0 < value.dtype <= TensorProto.BFLOAT16 for value in values):
        model.ir_version = min(model.ir_version, least)
