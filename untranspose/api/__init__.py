"""The library's calls. Each flag of the command line is a keyword here."""

from untranspose.api.comparing import compare
from untranspose.api.explaining import explain
from untranspose.api.optimizing import optimize
from untranspose.api.result import Result

__all__ = ["Result", "compare", "explain", "optimize"]
