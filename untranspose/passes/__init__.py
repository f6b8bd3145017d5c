"""The pass manager and the passes."""

from untranspose.passes.base import PHASES, Context, Pass, RulePass
from untranspose.passes.dumps import Dumper, Printer
from untranspose.passes.manager import Observer, PassError, Pipeline, Step
from untranspose.passes.plugins import Plugin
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
    "options_of",
    "summary_of",
]
