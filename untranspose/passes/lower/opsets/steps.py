"""What upgrades and downgrades share.

A step takes a node across one version of its operator. It edits the node, returns the value that replaces it, or
declines with the reason. The model already has the final opset, so new nodes need no further steps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from onnx import TensorProto

from untranspose import quirks
from untranspose.ir import Model, Node, Value
from untranspose.ir.sizes import Shape, lowest, may_be_zero
from untranspose.ops.schemas import Schema
from untranspose.ops.types import may_round
from untranspose.rewrite import Builder, DeclinedError, require, shape_of
from untranspose.shapes.neural import windows_of
from untranspose.shapes.rules import MalformedError
from untranspose.targets import PORTABLE

Conversion: TypeAlias = Callable[[Node, Builder], Value | None]


class Steps(defaultdict[tuple[str, int], list[Conversion]]):
    """By operator and version."""

    def register(self, version: int, ops: str | Iterable[str]) -> Callable[[Conversion], Conversion]:
        def add(step: Conversion) -> Conversion:
            for op in ops.split() if isinstance(ops, str) else ops:
                self[op, version].append(step)
            return step

        return add


class StepBuilder(Builder):
    """A builder that does not decline on unknown or rare types, since every node must be converted."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, PORTABLE, {})

    def _require_runnable(self, op: str, schema: Schema | None, inputs: Sequence[Value | None], dtype: int) -> None:
        pass


def rank_of(value: Value) -> int:
    return len(shape_of(value))


def size_of(build: Builder, value: Value, axis: int) -> Value:
    """A vector that holds one size of `value`."""
    return build.Gather(build.Shape(value), [axis])


def reshape_with_zeros(build: Builder, value: Value, shape: Shape | None, target: Value) -> Value:
    """`value` in the shape `target`, where a 0 stands for itself. `shape` is what inference knows of the result."""
    if build.opset >= 14:
        return build.Reshape(value, target, allowzero=1)
    if shape is not None:
        if not any(map(may_be_zero, shape)):
            return build.Reshape(value, target)
        with suppress(DeclinedError):
            return build.reshape(value, shape)
    # A 0 in a target copies a size, so the source first gets a 0 wherever the target has one.
    ones_or_zeros = build.Cast(build.Cast(target, to=TensorProto.BOOL), to=TensorProto.INT64)
    return build.Reshape(build.Expand(build.Reshape(value, [-1]), ones_or_zeros), target)


def _windows(pool: Node) -> list[tuple[int, int, int, int]]:
    kernel: tuple[int, ...] = pool.attributes["kernel_shape"]
    try:
        return windows_of(pool, kernel)
    except MalformedError:
        raise DeclinedError("its attributes do not fit its input") from None


def may_start_in_padding(pool: Node) -> bool:
    """Whether `ceil_mode` may start a last window past the input. Opset 22 drops it, as onnxruntime always has."""
    windows, shape = _windows(pool), pool.operand().shape
    sides = shape[2:] if shape else [None] * len(windows)
    for side, (span, stride, before, after) in zip(sides, windows, strict=True):
        overhang = (span - side - before - after) % stride if isinstance(side, int) else stride - 1
        if pool.attributes.get("ceil_mode") and overhang + after >= span:
            return True
    return False


def covered_share(pool: Node, build: Builder) -> Value | None:
    """How much of an AveragePool's kernel lies on its padded input, or None where that makes no difference.

    onnxruntime takes a kernel that is larger than that. With `count_include_pad`, it divides by the whole kernel before
    opset 19, and by this share of it since then.
    """
    if not pool.attributes.get("count_include_pad") or pool.attributes.get("ceil_mode") or quirks.pads_itself(pool):
        return None
    data, windows = pool.operand(), _windows(pool)
    sides = zip(data.shape[2:] if data.shape else [1] * len(windows), windows, strict=False)
    if all(stride == 1 or max(lowest(side), 1) + sum(pads) >= span for side, (span, stride, *pads) in sides):
        return None
    spans, _, befores, afters = np.array(windows, np.float32).T
    sizes = build.Cast(build.Gather(build.Shape(data), list(range(2, 2 + len(windows)))), to=TensorProto.FLOAT)
    share = build.ReduceProd(build.Div(build.Min(build.Add(sizes, befores + afters), spans), spans))
    return typed_like(build, share, data)


def typed_like(build: Builder, floats: Value, data: Value) -> Value:
    if data.dtype:
        return floats if floats.dtype == data.dtype else build.Cast(floats, to=data.dtype)
    require(build.opset >= 15, f"the type of {data.name!r} is unknown, and CastLike needs opset 15")
    return build.CastLike(floats, data)


def require_same_saturation(cast: Node, build: Builder) -> None:
    """An infinity used to become NaN in the float8 types that lack one, and saturates since opset 24."""
    lacks_infinity = cast.output.dtype in (TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2FNUZ)
    saturates = cast.attributes.get("saturate", 1)
    require(not (lacks_infinity and saturates), "opset 24 changed what an infinity becomes in its type")


def require_same_attention(attention: Node, build: Builder) -> None:
    """onnxruntime has a kernel before opset 25 and runs the standard's definition since. They mask differently."""
    is_masked = attention.attributes.get("is_causal") and attention.attributes.get("qk_matmul_output_mode") == 2
    is_read = any(value.uses for value in attention.outputs[3:])
    require(not (is_masked and is_read), "onnxruntime masks the scores that it returns differently from opset 25 on")
    require(not meets_kernel_quirk(attention), "onnxruntime masks its keys differently from opset 25 on")


def meets_kernel_quirk(node: Node) -> bool:
    """Whether it is an Attention that may meet the quirk attention-lowest-mask or attention-one-query."""
    if node.op != "Attention":
        return False
    if (mask := node.input(3)) and may_round(mask.dtype):
        dtype = np.float16 if mask.dtype == TensorProto.FLOAT16 else np.float32
        if mask.tensor is None or (mask.tensor.numpy() == np.finfo(dtype).min).any():
            return True
    if not node.attributes.get("is_causal") or node.input(4) is None:
        return False
    queries, keys = (shape[-2] if (shape := node.operand(at).shape) else None for at in (0, 1))
    return queries is None or (lowest(queries) <= 1 and keys not in (1, queries))


def count_keys(attention: Node, build: Builder) -> Value | None:
    """The number of an Attention's keys, past and new, unless its mask is absent or surely as long."""
    mask, caches = attention.input(3), list(filter(None, (attention.operand(1), attention.input(4))))
    lengths = [value.shape[-2] for value in caches if value.shape]
    if mask is None or (mask.shape and len(lengths) == len(caches) and mask.shape[-1] == sum(lengths)):
        return None
    counts = [size_of(build, value, -2) for value in caches]
    return build.Add(*counts) if len(counts) > 1 else counts[0]
