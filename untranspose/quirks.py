"""Where onnxruntime departs from the standard, or fails on a valid graph: the list, and what the code asks about it.

Each entry has a test in `tests/test_quirks.py` that shows it. When that fails on a new onnxruntime, the quirk is gone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from onnx import TensorProto

from untranspose.ir import Node, Value
from untranspose.ir.sizes import may_be_zero
from untranspose.ir.walks import reachable
from untranspose.ops.runtimes import STOP_TRANSPOSES, VANISH_INTO_MATMUL
from untranspose.ops.traits import CASTS, POOLS

QUIRKS = {
    # Kernels
    "attention-empty": "Attention refuses an empty batch, and queries or new keys of length 0.",
    "attention-lowest-mask": "Attention takes the lowest float in a mask for -inf, so a row of it gives zeros.",
    "attention-mask-rows": "Attention broadcasts its mask along the batch and the heads alone.",
    "attention-one-query": "Behind a cache that is not empty, causal Attention shows a lone query all the new keys.",
    "concat-skips-empty": "Concat skips an empty input, whatever its other sizes are.",
    "einsum-empty": "Einsum divides by zero on an empty operand, in some orders of its axes and not in others.",
    "float16-chain": "A chain of float16 operators, with the Cast that starts it, runs in float32 and is rounded once.",
    "keepdims-not-one": "A reduction keeps its axes only if `keepdims` is 1. The optimizer takes any but 0 for that.",
    "loop-counter-rank": "A Loop hands its body the counter and the first condition in the rank declared there.",
    "loop-no-trips": "After no iteration, a Loop makes up the other sizes of a stacked output.",
    "mvn-no-epsilon": "MeanVarianceNormalization adds nothing to the deviation, so a flat image gives NaN.",
    "max-skips-nan": "A maximum over a window or an axis skips NaN in some positions.",
    "no-newer-kernel": "Some operators have no kernel from some opset on, though they do before it.",
    "no-older-kernel": "Some operators get a kernel for a type in a later opset than the standard allows it in.",
    "pool-large-kernel": (
        "A pool takes a kernel that is larger than its input, and then rounds its size toward zero. With "
        "`count_include_pad`, an AveragePool counts the part that sticks out, but only before opset 19."
    ),
    "range-accumulates": "Range adds its step again and again, and so gathers rounding errors.",
    "resize-float32": "Resize multiplies each size by its scale in float32, which rounds from 2^24 on.",
    "resize-layouts": "Resize interpolates in few layouts.",
    "where-clears-sign": "Where turns -0 into 0 in its first branch, and not in its second.",
    # Kernels that differ from onnx's inference, by which onnxruntime checks and optimizes a model as it loads it
    "pool-ceil-mode": "With `ceil_mode`, a pool drops a last window that starts in the padding. Inference may keep it.",
    "pool-same-dilated": "A pool with SAME padding pads as if it had no dilation.",
    "resize-negative-axes": "Under `keep_aspect_ratio_policy`, Resize ignores an axis that counts from the end.",
    "slice-backwards-to-max": "A backward Slice that ends at the largest integer takes everything, not nothing.",
    # Loading and optimizing
    "duplicate-initializer": "Of two initializers with one name, the later counts.",
    "matmul-cast-transpose": (
        "The optimizer crashes on a Transpose of the first axis into the matrices, then a Cast, then a MatMul whose "
        "operands differ in rank. A float16 MatMul gets such a Cast from onnxruntime itself."
    ),
    "pad-axes-overlooked": "The optimizer pushes a Transpose through a Pad as if that had no `axes`.",
    "pad-int32-axes": "A Pad with constant int32 `axes` does not load once the rank of its input is known.",
    "reshape-lone-size": "The optimizer turns the only computed size of a Reshape into -1, which fails beside a 0.",
    "resize-axes-overlooked": (
        "The optimizer pushes a Transpose between channels first and last through a Resize as if that had no `axes`."
    ),
    "skip-layer-norm": (
        "The optimizer fuses an Add and a LayerNormalization once it knows that the Add's operands have one shape. "
        "On a CPU that kernel is several times slower than the two."
    ),
    "unread-initializer": "An initializer that nothing reads may lack its data.",
}

LARGEST_INTEGERS = (2**31 - 1, 2**63 - 1)  # as the end of a Slice, both mean "to the end" in either direction

_REACH = 64  # nodes; how far a search for the readers of a value goes
_BETWEEN_CHANNELS = ((0, 2, 3, 1), (0, 3, 1, 2))


def reached(value: Value, passes: Callable[[Node], bool]) -> Iterator[tuple[Value, Node]]:
    """The nearest nodes that read `value`, directly or through nodes that it `passes`, each with what it reads."""
    values = reachable([value], lambda read: (node.output for node in read.readers if node.outputs and passes(node)))
    return ((read, reader) for read in islice(values, _REACH) for reader in read.readers)


def keeps_dims(node: Node) -> bool:
    """keepdims-not-one: whether a reduction keeps its axes when it runs."""
    return bool(node.attributes.get("keepdims", 1) == 1)


def may_divide_by_zero(einsum: Node) -> bool:
    """einsum-empty: whether an operand may be empty."""
    return any(value.shape is None or any(map(may_be_zero, value.shape)) for value in filter(None, einsum.inputs))


def ignores_axes(resize: Node) -> bool:
    """resize-negative-axes: whether it applies to this Resize."""
    keeps_ratio = resize.attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    return keeps_ratio and min(resize.attributes.get("axes") or [0]) < 0


def pads_itself(node: Node) -> bool:
    return node.attributes.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def backwards_to_max(node: Node) -> list[int]:
    """slice-backwards-to-max: the places in a Slice's lists where it applies."""
    ends, steps = ((value := node.input(position)) and value.ints() for position in (2, 4))
    pairs = zip(ends or (), steps or (), strict=False)
    return [place for place, (end, step) in enumerate(pairs) if step < 0 and end in LARGEST_INTEGERS]


def may_differ_from_inference(node: Node) -> bool:
    """pool-ceil-mode, pool-same-dilated, resize-negative-axes and slice-backwards-to-max, at some size of the input."""
    if node.op in POOLS:
        return bool(node.attributes.get("ceil_mode")) or pads_itself(node)
    return (node.op == "Resize" and ignores_axes(node)) or (node.op == "Slice" and bool(backwards_to_max(node)))


def crashes_matmul(value: Value, perm: Sequence[int] | None = None) -> bool:
    """matmul-cast-transpose: whether a Transpose by `perm` (None: by any) must not produce `value`."""
    rank = len(value.shape or ())
    moves_batch = perm is None or (0 in perm[-2:] and [axis for axis in perm if axis] == list(range(1, rank)))
    if rank < 3 or not moves_batch:
        return False
    is_cast = False
    for read, reader in reached(value, lambda node: node.op in VANISH_INTO_MATMUL or _gathers_transposes(node)):
        is_cast = is_cast or reader.op in CASTS or read.dtype == TensorProto.FLOAT16
        is_product = reader.op in ("MatMul", "com.microsoft::FusedMatMul")
        if is_cast and is_product and any(len(each.shape or ()) != rank for each in filter(None, reader.inputs)):
            return True
    return False


def misleads_resize(value: Value, perm: Sequence[int] | None = None) -> bool:
    """resize-axes-overlooked: whether a Transpose by `perm` (None: by any) must not produce `value`."""
    if len(value.shape or ()) != 4 or (perm is not None and tuple(perm) not in _BETWEEN_CHANNELS):
        return False
    resizes = (reader for _, reader in reached(value, _lets_transposes_pass) if reader.op == "Resize")
    return any(resize.attributes.get("axes") for resize in resizes)


def misleads_pad(value: Value) -> list[Node]:
    """pad-axes-overlooked: the Pads that go wrong if `value` comes from a Transpose."""
    readers = (reader for _, reader in reached(value, _lets_transposes_pass))
    return [reader for reader in readers if reader.op == "Pad" and reader.input(3)]


def may_join_normalization(node: Node) -> bool:
    """skip-layer-norm: a residual Add that only a layer normalization reads, as an operator or spelled out."""
    is_residual = node.op == "Add" and all(value and len(value.shape or ()) == 3 for value in node.inputs)
    readers = {reader.op for reader in node.output.readers} if is_residual else set()
    return readers in ({"LayerNormalization"}, {"ReduceMean", "Sub"})


def _lets_transposes_pass(node: Node) -> bool:
    return node.op not in STOP_TRANSPOSES and node.op != "Reshape"


def _gathers_transposes(node: Node) -> bool:
    """The optimizer moves Transposes from several operands to the result, even if the operands are one Transpose."""
    return _lets_transposes_pass(node) and sum(each.tensor is None for each in filter(None, node.inputs)) > 1
