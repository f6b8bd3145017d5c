"""What all rules that spell an operator out share."""

from __future__ import annotations

from onnx import TensorProto

from untranspose.ir import Value
from untranspose.ir.sizes import Size
from untranspose.rewrite import Builder, Match, require


def require_lacking(m: Match, build: Builder) -> None:
    require(m.root.op in build.target.lacks, f"the target has {m.root.op}")


def cast(x: Value, dtype: int, build: Builder) -> Value:
    return x if x.dtype == dtype else build.Cast(x, to=dtype)


def widened(x: Value, build: Builder) -> Value:
    """A float16 value as float32, since kernels compute in float32 and round only their result."""
    return cast(x, TensorProto.FLOAT, build) if x.dtype == TensorProto.FLOAT16 else x


def magnitude(x: Value, build: Builder) -> Value:
    """The absolute value, with +0 for both zeros, which Max(x, -x) does not promise."""
    return build.Abs(x) if build.has("Abs") else build.Where(build.Greater(x, 0), x, build.Sub(0, x))


def measured(size: Size, source: Value, build: Builder) -> Value:
    """A size of `source` as a scalar."""
    return build.Squeeze(build.vector([size], source), axes=[0])


def positions(size: Size, source: Value, build: Builder) -> Value:
    return build.Range(0, measured(size, source, build), 1)
