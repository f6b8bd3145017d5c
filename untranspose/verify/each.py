"""`--verify-each`: a check after every pass."""

from __future__ import annotations

from untranspose import ir
from untranspose.errors import ResultsDifferError
from untranspose.ir.check import InvariantError
from untranspose.passes import PassError, Step
from untranspose.passes.registry import BUILT_IN
from untranspose.verify.options import VerifyOptions
from untranspose.verify.reference import Reference


class VerifyEach:
    """An observer of a pipeline that checks the IR's invariants and, unless `options` is None, the results."""

    def __init__(self, options: VerifyOptions | None, optimized_too: bool = False) -> None:
        self._options = options
        self._optimized_too = optimized_too
        self._reference: Reference | None = None

    def __call__(self, step: Step, model: ir.Model) -> None:
        if step.index == 0:
            self._reference = Reference(model, self._options) if self._options else None
            return
        if not may_have_changed(step):
            return
        try:
            ir.check(model)
        except InvariantError as error:
            raise PassError(step.name, step.spec, f"a broken graph: {error}") from error
        try:
            if self._reference is not None:
                self._reference.check(model, self._optimized_too)
        except ResultsDifferError as error:
            error.args = (f"after the pass {step.name}, {error}",)
            raise


def may_have_changed(step: Step) -> bool:
    """A plugin may assign to a field directly, which the manager does not see."""
    return step.changed or all(step.name != kind.name for kind in BUILT_IN)
