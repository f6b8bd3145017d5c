"""The pass manager and the passes."""

from importlib import import_module
from typing import Any

from untranspose.passes.base import PHASES, Context, Pass, RulePass
from untranspose.passes.diff import unified_diff
from untranspose.passes.dumps import Dumper, Printer
from untranspose.passes.manager import Observer, PassError, Pipeline, Step
from untranspose.passes.plugins import Plugin, load_plugins
from untranspose.passes.registry import available_passes, build_pipeline, summary_of
from untranspose.passes.spec import options_of

__all__ = [
    "PHASES",
    "Context",
    "Dumper",
    "Observer",
    "Pass",
    "PassError",
    "Pipeline",
    "Plugin",
    "Printer",
    "RulePass",
    "Step",
    "available_passes",
    "build_pipeline",
    "load_plugins",
    "options_of",
    "summary_of",
    "unified_diff",
]


def __getattr__(name: str) -> Any:
    """Keep the import path of the names that moved to `untranspose.interface`, which itself imports this package."""
    if name not in ("EdgeChange", "change_edges", "freeze_initializers", "pin_sizes"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("untranspose.interface"), name)
