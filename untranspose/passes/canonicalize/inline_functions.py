"""The pass `inline-functions`."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnx import FunctionProto, NodeProto, defs

from untranspose.ir import Model, Node, Value, clone, replace
from untranspose.ir.graph import OUTPUTS
from untranspose.ir.limits import expanded_sizes
from untranspose.ir.protos import (
    FunctionKey,
    function_key,
    nested_nodes,
    nested_tensors,
    op_name,
    opsets_of,
)
from untranspose.ir.read import Reader
from untranspose.ir.stored import TensorReader
from untranspose.ir.walks import reachable
from untranspose.ir.write import lone_node
from untranspose.layout.rules import is_pinned
from untranspose.passes.base import Context, Pass
from untranspose.shapes import infer_shapes

_MAX_COPIED_BYTES = 1 << 16  # of constants, in all further copies of a body that is called more than once


@dataclass
class InlineFunctions(Pass):
    """Put a local function's body in place of its call, where that leaves fewer nodes or a Transpose is near."""

    name = "inline-functions"
    phase = "canonicalize"
    sharpens_shapes = True

    def run(self, model: Model, context: Context) -> None:
        if model.proto.functions:
            _Inliner(model).run()


def inline_calls(model: Model, functions: Collection[FunctionKey]) -> None:
    """Inline these functions wherever that can be done, with the functions that call them."""
    _Inliner(model).inline_all(set(functions))


class _Inliner:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.reader = Reader(model, TensorReader(None))
        self.functions = self.reader.functions
        self.keys = {op_name(_call_of(function), self.functions): key for key, function in self.functions.items()}
        self.callees = {key: self._calls_in(function.node) for key, function in self.functions.items()}
        self.transposing: set[FunctionKey] = set()
        self.calls = Counter(self._calls_in_model())
        bottom_up = list(expanded_sizes(self.functions))
        for key in bottom_up:
            ops = (op_name(node, self.functions) for node in nested_nodes(self.functions[key].node))
            if "Transpose" in ops or not self.transposing.isdisjoint(self.callees[key]):
                self.transposing.add(key)
        for key in reversed(bottom_up):
            for callee in self.callees[key]:
                self.calls[callee] += self.calls[key]
        self.inlinable = {key for key in self.functions if self._can_inline(key)}
        self.node_names = {node.name for node in model.graph.walk()}

    def run(self) -> None:
        revision = self.model.revision
        pending = [node for node in self.model.graph.walk() if self._transposes(node)]
        seen: set[Node] = set()
        crossed: set[Value] = set()
        for node in pending:  # spreads from the Transposes as far as a layout could
            if node in seen:
                continue
            seen.add(node)
            if node.op == OUTPUTS:
                pending += filter(None, [node.graph.owner])
            elif self._fits(node):
                body, results = self._inline(node)
                crossed.update([new for old, new in zip(node.outputs, results, strict=True) if old in crossed])
                pending += [new for new in body if self._transposes(new) or not crossed.isdisjoint(_ends(new))]
            elif node.op == "Transpose" or node.subgraphs or not is_pinned(node):
                for value in _ends(node):
                    if value not in crossed and value.tensor is None:
                        crossed.add(value)
                        pending += filter(None, (value.producer or value.graph.owner, *value.readers))
        self._inline_each(set(filter(self._adds_no_nodes, self.functions)))
        if self.model.revision != revision:
            self._drop_unused()

    def _adds_no_nodes(self, key: FunctionKey) -> bool:
        """Whether inlining every call leaves no more nodes in the file than it has now."""
        size = sum(1 for _ in nested_nodes(self.functions[key].node))
        return self.calls[key] * size <= self.calls[key] + size

    def inline_all(self, wanted: set[FunctionKey]) -> None:
        for key in expanded_sizes(self.functions):
            if not wanted.isdisjoint(self.callees[key]):
                wanted.add(key)
        self._inline_each(wanted)
        self._drop_unused()

    def _inline_each(self, wanted: Collection[FunctionKey]) -> None:
        pending = list(self.model.graph.walk())
        for node in pending:
            if self.keys.get(node.op) in wanted and self._fits(node):
                pending += self._inline(node)[0]

    def _transposes(self, node: Node) -> bool:
        return node.op == "Transpose" or self.keys.get(node.op) in self.transposing

    def _fits(self, call: Node) -> bool:
        key = self.keys.get(call.op)
        if key is None or key not in self.inlinable or call.subgraphs:
            return False
        function = self.functions[key]
        return len(call.inputs) <= len(function.input) and len(call.outputs) <= len(function.output)

    def _can_inline(self, key: FunctionKey) -> bool:
        domain, name, _ = key
        if domain == "com.microsoft" or defs.has(name, domain):  # a runtime prefers its own operator of that name
            return False
        function = self.functions[key]
        if (self.calls[key] - 1) * sum(tensor.ByteSize() for tensor in nested_tensors(function)) > _MAX_COPIED_BYTES:
            return False
        if not set(function.output) <= {name for node in function.node for name in node.output}:
            return False
        opsets = opsets_of(function)
        return all(_means_the_same(node, opsets, self.model.opsets) for node in nested_nodes(function.node))

    def _inline(self, call: Node) -> tuple[list[Node], list[Value]]:
        """Replace `call`. Returns the new nodes, those in subgraphs too, and the values in place of its outputs."""
        function, graph = copy.deepcopy(self.functions[self.keys[call.op]]), call.graph
        scope = bind(function, call, call.inputs)
        self.reader.prefix = prefix = f"{call.label}/"
        for proto in nested_nodes(function.node):
            if proto.name:
                proto.name = self._fresh_node_name(prefix + proto.name)
        body = self.reader.read_nodes(graph, function.node, scope, {}, depth=0)
        for node in body:
            node.touch()
        results = [scope[name] for name in function.output[: len(call.outputs)]]
        unnamed = {value for node in body for value in node.outputs}
        for old, new in zip(call.outputs, results, strict=True):
            if old.name and new in unnamed and not old.is_output:
                new.name, new.declared = old.name, old.declared
                old.name = self.model.fresh_name(old.name)
            unnamed.discard(new)
            if old.uses:
                replace(old, new)
        graph.remove(call)
        return [*body, *(node for holder in body for inner in holder.subgraphs for node in inner.walk())], results

    def _fresh_node_name(self, hint: str) -> str:
        name = hint
        while name in self.node_names:
            name = self.model.fresh_name(hint)
        self.node_names.add(name)
        return name

    def _calls_in(self, nodes: Iterable[NodeProto]) -> list[FunctionKey]:
        return [key for key in map(function_key, nested_nodes(nodes)) if key in self.functions]

    def _calls_in_model(self) -> list[FunctionKey]:
        calls = [self.keys[node.op] for node in self.model.graph.walk() if node.op in self.keys]
        for training in self.model.proto.training_info:
            calls += self._calls_in([*training.initialization.node, *training.algorithm.node])
        return calls

    def _drop_unused(self) -> None:
        """Drop the functions that were called and no longer are. One that was never called stays, as it came."""
        needed = [*self._calls_in_model(), *(key for key in self.functions if not self.calls[key])]
        kept = set(reachable(needed, self.callees.__getitem__))
        functions = self.model.proto.functions
        for position in reversed(range(len(functions))):
            if function_key(functions[position]) not in kept:
                del functions[position]


def _call_of(function: FunctionProto) -> NodeProto:
    return NodeProto(domain=function.domain, op_type=function.name, overload=function.overload)


def _ends(node: Node) -> Iterator[Value]:
    """The values that a layout could enter or leave `node` by."""
    yield from filter(None, (*node.inputs, *node.outputs))
    for graph in node.subgraphs:
        yield from (*graph.inputs, *graph.outputs)


def _means_the_same(node: NodeProto, own: Mapping[str, int], model: Mapping[str, int]) -> bool:
    """Whether the operator of `node` is the same under its function's opsets and under the model's."""
    domain, name, _ = function_key(node)
    if domain not in own or domain not in model:
        return False
    versions = {own[domain], model[domain]}
    if len(versions) == 1:
        return True
    if not all(defs.has(name, version, domain) for version in versions) or max(versions) > defs.onnx_opset_version():
        return False
    return len({defs.get_schema(name, version, domain).since_version for version in versions}) == 1


def bind(function: FunctionProto, call: Node, inputs: Sequence[Value | None]) -> dict[str, Value]:
    """Write the attributes of `call` into the body and blank the inputs that are left out. Returns the rest by name."""
    given = {each.name: each for each in (*function.attribute_proto, *lone_node(call).attribute)}
    scope = {name: value for name, value in zip(function.input, inputs, strict=False) if value is not None}
    absent = set(function.input) - set(scope)
    for node in list(nested_nodes(function.node)):
        node.input[:] = ["" if name in absent else name for name in node.input]
        for position, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[position]
    return scope


def inlined(model: Model) -> Model:
    """The model, or a copy with the bodies of its local functions where inference sees them."""
    if model.proto.functions:
        model = clone(model)
        infer_shapes(model)
        InlineFunctions().run(model, Context())
        infer_shapes(model)
    return model
