"""`--verify-each`: a check after every pass."""

from __future__ import annotations

from collections.abc import Sequence

from untranspose import ir
from untranspose.errors import ResultsDifferError
from untranspose.ir.check import InvariantError
from untranspose.passes import PassError, Step
from untranspose.verify.inputs.given import after_edges
from untranspose.verify.interface import Edge, Interface
from untranspose.verify.options import VerifyOptions
from untranspose.verify.reference import Reference


class VerifyEach:
    """An observer of a pipeline that checks the IR's invariants and, unless `options` is None, the results."""

    def __init__(self, options: VerifyOptions | None, edges: Sequence[Edge] = (), optimized_too: bool = False) -> None:
        """`edges` were changed before the pipeline starts; `options` are in the old layouts."""
        self._options = options
        self._edges = edges
        self._optimized_too = optimized_too
        self._reference: Reference | None = None

    def __call__(self, step: Step, model: ir.Model) -> None:
        if step.index == 0:
            if self._options is not None:
                ports = Interface.of_graph(model).inputs
                self._reference = Reference(model, after_edges(self._options, ports, self._edges))
            return
        try:
            ir.check(model)
        except InvariantError as error:
            raise PassError(step.name, step.spec, f"a broken graph: {error}") from error
        try:
            if self._reference is not None and step.changed:
                self._reference.check(model, self._optimized_too)
        except ResultsDifferError as error:
            error.args = (f"after the pass {step.name}, {error}",)
            raise
