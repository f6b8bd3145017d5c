"""What all rules that spell an operator out share."""

from __future__ import annotations

from untranspose.ir import Value
from untranspose.rewrite import Builder, Match, require


def require_lacking(m: Match, build: Builder) -> None:
    require(m.root.op in build.target.lacks, f"the target has {m.root.op}")


def magnitude(x: Value, build: Builder) -> Value:
    return build.Abs(x) if build.has("Abs") else build.Max(x, build.Mul(x, -1))
