"""The pass manager and the passes."""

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
