"""The edits that folding makes: a node becomes its results, an If becomes one of its branches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from untranspose.ir import Graph, Model, Node, Tensor, Value, remove_unused, replace
from untranspose.ir.write import defined_values


def store(node: Node, results: Sequence[Tensor | None]) -> None:
    """Remove `node`, and make constants of those outputs that have a result. They keep their names and readers."""
    graph = node.graph
    graph.remove(node)
    for value, tensor in zip(node.outputs, results, strict=True):
        if tensor is None or not value.uses:
            continue
        if value.tensor is None:
            for reader in value.readers:
                reader.touch()
        value.tensor, value.dtype, value.shape = tensor, tensor.dtype, tensor.shape
        if graph.takes_weights and not value.is_output:
            value.producer = value.declared = None
            graph.initializers[value] = tensor
        else:
            value.producer = Node(graph, "Constant", node.name if value is node.output else "")
            value.producer.outputs = (value,)
            value.producer.set_attributes(value=tensor)
            graph.append(value.producer)


def release(values: Iterable[Value | None]) -> None:
    """Remove those of `values` that are constants with no reader left."""
    for value in filter(None, values):
        if value.tensor is not None and not value.uses:
            value.graph.initializers.pop(value, None)
            remove_unused(value.producer)


class BranchInliner:
    """Moves branches into the graph around them. Sibling graphs may use one name twice, which one graph may not."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def inline(self, node: Node) -> list[Node]:
        """Replace an If whose condition is a constant, and return the nodes that took its place."""
        condition = node.operand().tensor
        if condition is None or condition.size != 1:
            return []
        branch: Graph = node.attributes["then_branch" if condition.numpy().all() else "else_branch"]
        if branch.inputs or branch.sparse_initializers or len(branch.outputs) != len(node.outputs):
            return []
        for other in node.subgraphs:
            if other is not branch:
                self._uses_of_name.subtract(_names(other))
        for value, tensor in branch.initializers.items():
            self._adopt(value, node.graph)
            node.graph.initializers[value] = tensor
        moved = [self._move(inner, node.graph) for inner in branch]
        for old, new in zip(node.outputs, branch.outputs, strict=True):
            replace(old, new)
        remove_unused(node)
        return moved

    @cached_property
    def _uses_of_name(self) -> Counter[tuple[str, str]]:
        return Counter(_names(self.model.graph))

    def _move(self, old: Node, graph: Graph) -> Node:
        new = Node(graph, old.op, old.name and self._unique("node", old.name))
        new.proto, new.outputs = old.proto, old.outputs
        new.set_inputs(old.inputs)
        new.set_attributes(**old.attributes)
        old.subgraphs = ()  # so that they outlive the branch
        for value in new.outputs:
            value.producer = new
            self._adopt(value, graph)
        graph.append(new)
        return new

    def _adopt(self, value: Value, graph: Graph) -> None:
        value.name, value.graph, value.declared = value.name and self._unique("value", value.name), graph, None

    def _unique(self, kind: str, name: str) -> str:
        uses, unique = self._uses_of_name, name
        uses[kind, name] -= 1
        while uses[kind, unique] > 0:
            unique = self.model.fresh_name(name)
        uses[kind, unique] = 1
        return unique


def _names(graph: Graph) -> Iterator[tuple[str, str]]:
    yield from (("value", value.name) for value in defined_values(graph))
    for node in graph:
        yield "node", node.name
        for inner in node.subgraphs:
            yield from _names(inner)
