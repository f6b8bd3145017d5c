"""What all rules that write a standard operator for its spelled-out form share."""

from __future__ import annotations

from untranspose.ops.types import KERNEL_FLOATS
from untranspose.rewrite import Builder, Match, require


def require_operator(m: Match, build: Builder, op: str) -> None:
    """Decline unless `op` may take the place of the match."""
    require(build.has(op), f"opset {build.opset} or the target has no {op}")
    require(op not in build.target.slow_operators, f"the target runs {op} slower than this")
    require(m.root.output.dtype in KERNEL_FLOATS, "it is neither float32 nor float16")
