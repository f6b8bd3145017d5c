"""A model as text to read and to diff: one node a line, with inferred shapes and without weight data."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
from onnx import AttributeProto, TensorProto

from untranspose.ir.graph import Attribute, Graph, Model, Node, Value
from untranspose.ir.protos import printable
from untranspose.ir.tensor import Tensor

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_./:;@#$+-]+")
_TYPES = {number: name.lower() for name, number in TensorProto.DataType.items() if number}
_SHOWN_ELEMENTS = 8  # axes, shapes and scalars are part of an operator's meaning; more than this is weight data
_SHOWN_ITEMS = 32


def to_text(model: Model) -> str:
    """Print a model for diffs: lines are not numbered or aligned and constants are sorted, so edits stay local."""
    opsets = ", ".join(f"{_name(domain or 'ai.onnx')} {version}" for domain, version in model.opsets.items())
    lines = [f"ir_version {model.ir_version}, opsets {opsets}", *_graph_lines(model.graph, "graph", "")]
    for function in model.proto.functions:
        title = _name(f"{function.domain}::{function.name}" + (f":{function.overload}" if function.overload else ""))
        inputs, outputs = (", ".join(map(_name, names)) for names in (function.input, function.output))
        lines.append(f"function {title}({inputs}) -> ({outputs})  # {len(function.node)} nodes")
    return "\n".join(lines) + "\n"


def _graph_lines(graph: Graph, title: str, outer_indent: str) -> Iterator[str]:
    indent = outer_indent + "  "
    yield f"{outer_indent}{title} {_name(graph.proto.name)} {{"
    for value in graph.inputs:
        yield f"{indent}input {_typed(value)}"
    inputs = set(graph.inputs)
    for value, tensor in sorted(graph.initializers.items(), key=lambda pair: pair[0].name):
        kind = "default" if value in inputs and value.tensor is None else "const"
        yield f"{indent}{kind} {_name(value.name)}: {_tensor(tensor)}"
    for value in graph.sparse_initializers:
        yield f"{indent}sparse {_typed(value)}"
    for node in graph:
        yield indent + node_line(node)
        if node.subgraphs:
            for name, content in node.attributes.items():
                for inner in content if isinstance(content, tuple) else (content,):
                    if isinstance(inner, Graph):
                        yield from _graph_lines(inner, _name(name), indent + "  ")
    for value in graph.outputs:
        yield f"{indent}output {_typed(value)}"
    yield f"{outer_indent}}}"


def node_line(node: Node) -> str:
    arguments = ["_" if value is None else _name(value.name) for value in node.inputs]
    for name, content in sorted(node.attributes.items()):
        if not isinstance(content[0] if isinstance(content, tuple) and content else content, Graph):
            arguments.append(f"{_name(name)}={_attribute(content)}")
    outputs = ", ".join(_typed(value) if value.name else "_" for value in node.outputs)
    return f"{outputs} = {printable(node.op)}({', '.join(arguments)})" + (
        f"  # {_name(node.name)}" if node.name else ""
    )


def _name(name: str) -> str:
    return name if isinstance(name, str) and name != "_" and _PLAIN_NAME.fullmatch(name) else repr(name)


def _typed(value: Value) -> str:
    """A name with its type and shape, as far as they are known."""
    if not value.dtype and value.shape is None:
        return _name(value.name)
    shape = "" if value.shape is None else f"[{printable(','.join(map(str, value.shape)))}]"
    return f"{_name(value.name)}: {_TYPES.get(value.dtype, '?')}{shape}"


def _tensor(tensor: Tensor) -> str:
    text = f"{_TYPES.get(tensor.dtype, '?')}[{','.join(map(str, tensor.shape))}]"
    is_index = tensor.dtype in (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL) and len(tensor.shape) <= 1
    if tensor.dtype != TensorProto.STRING and tensor.size <= (_SHOWN_ELEMENTS if is_index else 1):
        text += f" {{{', '.join(map(str, tensor.numpy().flat))}}}"
    return text


def _attribute(content: Attribute) -> str:
    if isinstance(content, tuple | list):
        more = f",... {len(content)} in all" if len(content) > _SHOWN_ITEMS else ""
        return f"[{','.join(map(_attribute, content[:_SHOWN_ITEMS]))}{more}]"
    if isinstance(content, Tensor):
        return _tensor(content)
    if isinstance(content, AttributeProto):
        return f"<{AttributeProto.AttributeType.Name(content.type).lower()}>"
    if isinstance(content, str):
        return repr(content) if len(content) <= 80 else f"{content[:80]!r}..."
    return str(np.float32(content) if isinstance(content, float) else content)
