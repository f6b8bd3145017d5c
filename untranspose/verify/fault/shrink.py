"""Cutting a failing case down to the nodes that matter."""

from __future__ import annotations

import time
from collections.abc import Callable

from untranspose.errors import UntransposeError
from untranspose.ir import Node
from untranspose.runtime import RunError
from untranspose.shapes import infer_shapes
from untranspose.verify.cases import Case, is_scaffolding, key_of

_MOST_SECONDS = 60  # after which the smallest failing case so far is taken
_FIRST_NEIGHBOURS = 4


def shrink(case: Case, fails: Callable[[Case], bool], near: list[str]) -> Case:
    """A smaller case that `fails` too. `near` names values at which the fault probably lies."""
    return _Shrinker(case, fails).run(near)


class _Shrinker:
    def __init__(self, case: Case, fails: Callable[[Case], bool]) -> None:
        self.case = case
        self.fails = fails
        self.needs_subgraph = False
        self.deadline = time.monotonic() + _MOST_SECONDS

    def run(self, near: list[str]) -> Case:
        while True:
            self._close_in(near)
            self._remove_chunks()
            if not any(self._open(node) for node in self.case.model.graph if node.subgraphs):
                return self.case.nested() if self.needs_subgraph else self.case

    def _attempt(self, cut: Callable[[], Case]) -> bool:
        """Go on from the result of `cut` if it still fails."""
        if time.monotonic() > self.deadline:
            return False
        try:
            case = cut()
            infer_shapes(case.model)
            if not case.model.graph.outputs or not self.fails(case.nested() if self.needs_subgraph else case):
                return False
        except (RunError, UntransposeError):  # the cut made a model that does not work
            return False
        self.case = case
        return True

    def _keep(self, nodes: list[Node]) -> bool:
        return self._attempt(lambda: self.case.keeping(set(map(key_of, nodes))))

    def _nodes(self) -> list[Node]:
        return [node for node in self.case.model.graph if not is_scaffolding(node)]

    def _close_in(self, near: list[str]) -> None:
        """Try ever larger neighbourhoods of the suspect values."""
        nodes = self._nodes()
        around = [node for node in self.case.model.graph if any(value.name in near for value in node.outputs)]
        seen = set(around)
        for node in around:
            producers = [value.producer for value in node.needs() if value.tensor is None]
            for other in (*producers, *(reader for value in node.outputs for reader in value.readers)):
                if other is not None and other not in seen and other in node.graph:
                    seen.add(other)
                    around.append(other)
        around = [node for node in around if not is_scaffolding(node)]
        count = _FIRST_NEIGHBOURS
        while around and 2 * count < len(nodes) and not self._keep(around[:count]):
            count *= 4

    def _remove_chunks(self) -> None:
        """Take out halves, quarters and so on, down to single nodes."""
        size = len(self._nodes()) // 2
        while size:
            nodes, start = self._nodes(), 0
            while start < len(nodes) and size < len(nodes):
                count = len(nodes)
                if self._keep(nodes[:start] + nodes[start + size :]):
                    nodes = self._nodes()
                start += size * (len(nodes) >= count)
            size = min((size + 1) // 2, len(nodes) // 2) if size > 1 else 0

    def _open(self, node: Node) -> bool:
        """Go on inside the node's subgraph: as a main graph, or failing that as a branch of a plain If."""
        branch, before = self.case.branch_of(node), self.needs_subgraph
        if branch is None:
            return False
        for needs_subgraph in dict.fromkeys([before, True]):
            self.needs_subgraph = needs_subgraph
            if self._attempt(lambda: self.case.opened(key_of(node), branch)):
                return True
        self.needs_subgraph = before
        return False
