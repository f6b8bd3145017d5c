"""An ONNX optimizer: makes models faster and smaller, and proves the result with onnxruntime."""

from importlib import import_module
from typing import TYPE_CHECKING

from untranspose.errors import BadInputError, CannotVerifyError, ResultsDifferError, UntransposeError

if TYPE_CHECKING:
    from untranspose.api import Result, compare, explain, optimize
    from untranspose.report import Explanation, Report
    from untranspose.verify import Verification
else:
    _HOMES = {
        **dict.fromkeys(["Result", "compare", "explain", "optimize"], "api"),
        **dict.fromkeys(["Explanation", "Report"], "report"),
        "Verification": "verify",
    }

    def __getattr__(name):
        """Import on first use, so that `untranspose --help` does not wait for onnx."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *_HOMES})


__all__ = [
    "BadInputError",
    "CannotVerifyError",
    "Explanation",
    "Report",
    "Result",
    "ResultsDifferError",
    "UntransposeError",
    "Verification",
    "compare",
    "explain",
    "optimize",
]
