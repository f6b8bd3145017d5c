"""The pass manager and the passes."""

from untranspose.passes.base import Context, Pass
from untranspose.passes.diff import unified_diff
from untranspose.passes.dumps import Dumper, Printer
from untranspose.passes.edges import EdgeChange, change_edges
from untranspose.passes.manager import Observer, PassError, Pipeline, Step
from untranspose.passes.overridable import freeze_initializers
from untranspose.passes.pin import pin_sizes
from untranspose.passes.plugins import Plugin, load_plugins
from untranspose.passes.registry import available_passes, build_pipeline, summary_of
from untranspose.passes.spec import options_of

__all__ = [
    "Context",
    "Dumper",
    "EdgeChange",
    "Observer",
    "Pass",
    "PassError",
    "Pipeline",
    "Plugin",
    "Printer",
    "Step",
    "available_passes",
    "build_pipeline",
    "change_edges",
    "freeze_initializers",
    "load_plugins",
    "options_of",
    "pin_sizes",
    "summary_of",
    "unified_diff",
]
