"""Small tools for the parts of a model that stay protobuf messages."""

from __future__ import annotations

import gc
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager

from google.protobuf.message import Message
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

FunctionKey = tuple[str, str, str]  # domain, name, overload

DEFAULT_DOMAINS = ("", "ai.onnx")
RUNTIME_DOMAINS = (*DEFAULT_DOMAINS, "ai.onnx.ml", "com.microsoft")
_TENSOR_HOLDERS = {
    f"{kind}Proto" for kind in ("Attribute", "Function", "Graph", "Node", "SparseTensor", "Tensor", "TrainingInfo")
}


def function_key(proto: FunctionProto | NodeProto) -> FunctionKey:
    """What identifies a local function, or the one that a node would call."""
    name = proto.op_type if isinstance(proto, NodeProto) else proto.name
    return "" if proto.domain in DEFAULT_DOMAINS else proto.domain, as_text(name), proto.overload


def opsets_of(holder: ModelProto | FunctionProto) -> dict[str, int]:
    """The version of each domain that it imports. The default domain has the empty name."""
    return {"" if entry.domain in DEFAULT_DOMAINS else entry.domain: entry.version for entry in holder.opset_import}


def op_name(node: NodeProto, functions: Container[FunctionKey]) -> str:
    """The `op` of a node. A call whose name could clash with an operator's is spelt `domain::Name(overload)`."""
    domain, name, overload = key = function_key(node)
    if overload or (domain in RUNTIME_DOMAINS and key in functions):
        return f"{domain}::{name}({overload})"
    return f"{domain}::{name}" if domain or "::" in name else name


def subgraphs_of(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes and those of their subgraphs."""
    pending = list(nodes)
    for node in pending:
        yield node
        for graph in subgraphs_of(node):
            pending.extend(graph.node)


def nested_tensors(message: Message) -> Iterator[TensorProto]:
    """Every tensor anywhere inside a message."""
    pending = [message]
    for part in pending:
        if isinstance(part, TensorProto):
            yield part
            continue
        for field, content in part.ListFields():
            if field.message_type is not None and field.message_type.name in _TENSOR_HOLDERS:
                pending.extend([content] if isinstance(content, Message) else content)


def as_text(field: str | bytes) -> str:
    """Decode a string field. Protobuf returns bytes for one that is not valid UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def printable(text: str) -> str:
    """`text` with control characters, line breaks and the like escaped."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@contextmanager
def bulk_allocation() -> Iterator[None]:
    """Pause the cycle collector, which would scan a growing graph again and again and free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
