"""Verifying around the operators that onnxruntime lacks: what they read is compared, and what they write is fed."""

from __future__ import annotations

from collections.abc import Collection

import onnx

from untranspose import ir
from untranspose.errors import CannotVerifyError, ResultsDifferError
from untranspose.ir import Model, Node, Value
from untranspose.layout.rules import RULES
from untranspose.runtime import RunError
from untranspose.verify.options import VerifyOptions
from untranspose.verify.runner import Runner
from untranspose.verify.staging import StagedModel


class Gaps:
    """The nodes of the original's main graph that onnxruntime has no operator for."""

    def __init__(self, graph: Model, options: VerifyOptions) -> None:
        """`graph` has its functions inlined. A failed load names one missing operator, so load repeatedly."""
        self.nodes: list[Node] = []
        nodes = [node for node in graph.graph if _is_foreign(node.op)]
        while suspects := {node.op for node in nodes if node not in self.nodes}:
            try:
                with Runner(StagedModel(self.opened(graph)), options):
                    break
            except RunError as error:
                lacking = {op for op in suspects if op.rpartition("::")[2] in str(error)}
            self.nodes = [node for node in nodes if node.op in lacking or node in self.nodes]
            if not lacking or len(self.nodes) == len(graph.graph) or not all(map(_can_be_opened, self.nodes)):
                self.nodes = []
                break

    @property
    def ops(self) -> Collection[str]:
        return dict.fromkeys(node.op for node in self.nodes)

    def opened(self, model: Model) -> Model:
        """A copy in which the inputs of those nodes are outputs too, and their outputs are inputs."""
        model = ir.clone(model)
        graph = model.graph
        outputs, left = graph.outputs, [node for node in graph if node.op in self.ops]
        if sorted(node.op for node in left) != sorted(node.op for node in self.nodes):
            raise CannotVerifyError(
                f"nothing was proved: onnxruntime lacks {', '.join(self.ops)}, and the models have different nodes of "
                "that kind\nGive their library with --custom-ops LIBRARY, or do without the proof with --no-verify."
            )
        for old in self.nodes:
            alike = [node for node in left if node.op == old.op]
            node = max(alike, key=lambda node: (node.label == old.label, node.output.name == old.output.name))
            left.remove(node)
            if _settings(node) != _settings(old):
                raise ResultsDifferError(f"{old.op} {old.label!r} has other attributes or operands in the new model")
            for position, value in enumerate(node.inputs):
                if value:
                    outputs.append(read := graph.add("Identity", value, name=f"input {position} of {old.label}"))
                    read.declared = onnx.ValueInfoProto(name=read.name)
                    if dtype := old.operand(position).dtype:
                        read.declared.type.tensor_type.elem_type = dtype
            for position, (value, own) in enumerate(zip(node.outputs, old.outputs, strict=True)):
                if own.uses:
                    fed = Value(graph, model.fresh_name(f"output {position} of {old.label}"))
                    fed.declared = own.declared
                    graph.inputs.append(fed)
                    value.producer = graph.add_node("Identity", [fed], [])
                    value.producer.outputs = (value,)
            graph.remove(node)
        graph.output_count = None
        graph.sink.set_inputs(outputs)
        return model


def _is_foreign(op: str) -> bool:
    """An operator with an axis rule is left out, since passes may give it another layout."""
    domain, _, name = op.rpartition("::")
    return domain != "com.microsoft" and op not in RULES and not onnx.defs.has(name, domain)


def _can_be_opened(node: Node) -> bool:
    written = (value.declared for value in node.outputs if value.uses)
    return not node.subgraphs and all(info and info.type.tensor_type.HasField("shape") for info in written)


def _settings(node: Node) -> object:
    attributes = {
        name: (given.dtype, given.shape, given.numpy().tobytes()) if isinstance(given, ir.Tensor) else given
        for name, given in node.attributes.items()
    }
    return attributes, [value is None for value in node.inputs], len(node.outputs)
