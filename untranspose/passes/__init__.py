"""The pass manager and the passes."""

from untranspose.passes.base import Context, Pass
from untranspose.passes.manager import Observer, PassError, Pipeline, Step
from untranspose.passes.overridable import freeze_initializers
from untranspose.passes.plugins import Plugin, load_plugins
from untranspose.passes.registry import available_passes, build_pipeline, summary_of
from untranspose.passes.spec import options_of

__all__ = [
    "Context",
    "Observer",
    "Pass",
    "PassError",
    "Pipeline",
    "Plugin",
    "Step",
    "available_passes",
    "build_pipeline",
    "freeze_initializers",
    "load_plugins",
    "options_of",
    "summary_of",
]
