"""What a verification that passed has to say."""

from __future__ import annotations

from dataclasses import dataclass

from untranspose.verify.agreement import Agreement


@dataclass(frozen=True)
class OutputCheck:
    """The worst error of one output over all runs."""

    name: str
    max_error: float
    relative_error: float  # as a share of the output's largest finite magnitude
    edge_case: str = ""  # the run that gave this error, if it was no ordinary one


@dataclass(frozen=True)
class Verification:
    """Evidence that two models compute the same."""

    outputs: tuple[OutputCheck, ...]
    input_shapes: tuple[dict[str, tuple[int, ...]], ...]  # of each run, in the original's layout
    warnings: tuple[str, ...] = ()
    untried: tuple[str, ...] = ()  # the runs that were left out, for the budget or because the original hung
    is_complete: bool = True  # false if a difference was excused and is not counted in the errors
    agreement: Agreement | None = None  # in place of `outputs`, where a lossy model was judged against a budget

    @property
    def max_error(self) -> float:
        return max((output.max_error for output in self.outputs), default=0.0)

    @property
    def relative_error(self) -> float:
        return max((output.relative_error for output in self.outputs), default=0.0)

    @property
    def edge_case(self) -> str:
        """The run that gave the worst relative error, if it was no ordinary one."""
        return next((output.edge_case for output in self.outputs if output.relative_error == self.relative_error), "")
