"""Edits that span several nodes."""

from __future__ import annotations

from untranspose.ir.graph import OUTPUTS, Node, Value


def replace(old: Value, new: Value) -> None:
    """Make everything that reads `old` read `new`, which holds the same data and does not depend on `old`."""
    for node, position in list(old.uses):
        if node.op != OUTPUTS:
            node.set_input(position, new)
    replace_output(old, new)


def substitute(old: Value, new: Value, *, is_new: bool = False) -> list[Node]:
    """`replace`, then remove and return the nodes that only `old` needed. With `is_new`, `new` takes the old name."""
    name, producer = old.name, old.producer
    replace(old, new)
    removed = remove_unused(producer)
    if is_new and producer is not None and new.producer is not None:
        if old.name == name:
            old.name = old.graph.model.fresh_name(name) if producer in old.graph else name
            new.name, new.declared = (new.name, new.declared) if new.is_output else (name, old.declared)
        if producer not in old.graph and old is producer.output:
            new.producer.name = producer.name
        if old.shape is not None:  # its readers were inferred from this, and may be matched before the next inference
            new.dtype, new.shape, new.contents, new.producer.stale = old.dtype, old.shape, old.contents, True
    return removed


def replace_output(old: Value, new: Value) -> None:
    """Put `new` wherever `old` is a graph output. It takes over the name, or gets an Identity that does."""
    for sink, position in list(old.uses):
        if sink.op != OUTPUTS:
            continue
        if new.name != old.name or old.graph is not sink.graph:  # equal when an output is listed twice
            if new.producer is None or new.graph is not sink.graph or new.is_output:
                new = sink.graph.add("Identity", new)
                new.dtype, new.shape = old.dtype, old.shape
            new.declared = old.declared
            if old.graph is sink.graph:
                new.name = old.name
        sink.set_input(position, new)
    if new.name == old.name and new is not old:
        old.name, old.declared = old.graph.model.fresh_name(old.name), None


def remove_unused(node: Node | None) -> list[Node]:
    """Remove `node` if nothing reads it, and then whatever only it kept alive. Returns those, in running order."""
    pending, removed = [node], []
    while pending:
        node = pending.pop()
        if node is None or node not in node.graph or any(value.uses for value in node.outputs):
            continue
        needed = list(node.needs())
        node.graph.remove(node)
        removed.append(node)
        for value in needed:
            if value.producer is not None:
                pending.append(value.producer)
            elif value.tensor is not None and not value.uses:
                value.graph.initializers.pop(value, None)
    return removed[::-1]
