"""Products, masks and windows in terms of simpler ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx import TensorProto

from untranspose.ir import Node, Value
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.sizes import Size, product
from untranspose.layout.rules.einsum import terms_of
from untranspose.passes.lower.spell_out.shared import positions, require_lacking
from untranspose.rewrite import Builder, Match, Replacement, op, optional, parameter, require, rule, shape_of

_SPARE_LABELS = "0123456789"  # for the axes of an ellipsis


def _transposed(x: Value, labels: str, wanted: str, build: Builder) -> Value:
    return x if labels == wanted else build.Transpose(x, perm=[labels.index(label) for label in wanted])


def _common(labels: str, among: str, without: str = "") -> str:
    return "".join(label for label in labels if label in among and label not in without)


@rule(
    op.Einsum("a", optional("b")),
    'float[N,5,2,3] q, float[N,4,2,3] k: y = Einsum<equation="bqhd,bkhd->bhqk">(q, k)',
    'float[N,5,2,3] x, weight[2,3,4,6] w: y = Einsum<equation="...hd,hdoz->...o">(x, w)',
    'float[N,5,2] x: y = Einsum<equation="abc->ba">(x)',
)
def spell_einsum(m: Match, build: Builder) -> Replacement:
    """An Einsum of one or two operands is a sum or a MatMul between Transposes."""
    require_lacking(m, build)
    values, terms = [m[name] for name in "ab" if m.get(name)], terms_of(m.root)
    require(len(terms) == len(values) + 1, "its equation is ambiguous")
    shapes = [*(m.shape(name) for name in "ab"[: len(values)]), m.shape()]
    terms = [
        term.replace(".", _SPARE_LABELS[: len(shape) - len(term) + 1][::-1])
        for term, shape in zip(terms, shapes, strict=True)
    ]
    is_plain = all(len(set(term)) == len(term) == len(shape) for term, shape in zip(terms, shapes, strict=True))
    require(is_plain, "it takes a diagonal")
    sizes = [dict(zip(term, shape, strict=True)) for term, shape in zip(terms, shapes, strict=True)]

    result = terms.pop()
    for at, term in enumerate(terms):
        needed = _common(term, result + "".join(terms[:at] + terms[at + 1 :]))
        if axes := [axis for axis, label in enumerate(term) if label not in needed]:
            values[at], terms[at] = build.ReduceSum(values[at], axes=axes, keepdims=0), needed
    if len(values) == 1:
        return _transposed(values[0], terms[0], result, build)

    left, right = terms
    batch, summed = _common(_common(result, left), right), _common(left, right, result)
    rows, columns = _common(result, left, right), _common(result, right, left)
    require(all(sizes[0][label] == sizes[1][label] for label in summed), "it may broadcast an axis that it sums")

    def as_matrices(at: int, *sides: str) -> Value:
        shape = [product([sizes[at][label] for label in labels]) for labels in (*batch, *sides)]
        return build.reshape(_transposed(values[at], terms[at], batch + "".join(sides), build), shape)

    # An outer product sums nothing. As a MatMul, a table in it would look like a weight to a quantizer.
    total = build.op("MatMul" if summed else "Mul", as_matrices(0, rows, summed), as_matrices(1, summed, columns))
    labels = batch + rows + columns
    if len(rows) != 1 or len(columns) != 1:
        total = build.reshape(total, [sizes[-1][label] for label in labels])
    return _transposed(total, labels, result, build)


@rule(
    op.Gemm("a", "b", optional("c")),
    "float[3,N] x, weight[4,3] w, weight[4] b: y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(x, w, b)",
)
def spell_gemm(m: Match, build: Builder) -> Replacement:
    """A Gemm is a MatMul and an Add."""
    require_lacking(m, build)
    require(build.opset >= 7 and m["a"].dtype == TensorProto.FLOAT, "it is not float32, or from an opset before 7")
    return gemm_as_matmul(m.root, build, is_matrix=build.opset < 29)


def gemm_as_matmul(gemm: Node, build: Builder, *, is_matrix: bool) -> Value:
    """From opset 29 the first operand need not be a matrix. With a `beta` of 0, even a NaN in the third is ignored."""
    a, b, c, get = gemm.operand(), gemm.operand(1), gemm.input(2), gemm.attributes.get

    def scaled(value: Value, name: str) -> Value:
        is_float = value.dtype and numpy_dtype(value.dtype).kind not in "iu"
        require(get(name, 1) == 1 or is_float, f"its operands are no matrices, and its {name} scales no floats")
        return value if get(name, 1) == 1 else build.Mul(value, get(name))

    if get("transA") and (rank := 2 if is_matrix else len(shape_of(a))) > 1:
        a = build.Transpose(a, perm=[*range(rank - 2), rank - 1, rank - 2])
    result = scaled(build.MatMul(a, build.Transpose(b, perm=[1, 0]) if get("transB") else b), "alpha")
    return build.Add(result, scaled(c, "beta")) if c and get("beta", 1) else result


@rule(
    op.Trilu("x", optional("k")),
    "float[N,H,5] x: y = Trilu(x, 1)",
    "float[N,4,3] x: b = Less(x, 0.5)  y = Trilu<upper=0>(b)",
    exact=True,
)
def spell_trilu(m: Match, build: Builder) -> Replacement:
    """A Trilu becomes a Where on a comparison of row and column indices."""
    require_lacking(m, build)
    x, shape = m["x"], m.shape("x")
    rows, columns = (positions(size, x, build) for size in shape[-2:])
    diagonals = build.Sub(columns, build.Unsqueeze(rows, axes=[1]))  # adding k to a row's index might overflow
    k = build.reshape(m["k"], ()) if m.get("k") else 0
    is_dropped = build.op("Less" if parameter(m.root, "upper") else "Greater", diagonals, k)
    if x.dtype == TensorProto.BOOL:
        return build.And(x, build.Not(is_dropped))
    return build.Where(is_dropped, 0, x)


@rule(
    op.MaxPool("x"),
    "float[N,3,5,6,7] x: y = MaxPool<kernel_shape=[2,3,2], strides=[2,1,2], pads=[1,1,0,0,1,1]>(x)",
    "float[N,3,5,6,7] x: y = MaxPool<kernel_shape=[1,2,2], strides=[1,2,2], ceil_mode=1>(x)",
)
def pool_volume_by_planes(m: Match, build: Builder) -> Replacement:
    """A 3-D MaxPool above the target's rank pools each plane, and then across the planes."""
    shape, result = m.shape("x"), m.shape()
    require(len(shape) == 5 and (build.target.rank_of("MaxPool") or math.inf) == 4, "the target takes its rank")
    require(len(m.root.outputs) == 1 and parameter(m.root, "auto_pad") in ("NOTSET", "VALID"), "it is no plain pool")
    kernel, pads = parameter(m.root, "kernel_shape"), parameter(m.root, "pads") or (0,) * 6
    strides, dilations = (parameter(m.root, name) or (1, 1, 1) for name in ("strides", "dilations"))

    def pooled(x: Value, sizes: Sequence[Size], axes: Sequence[int]) -> Value:
        """A 2-D pool over these `axes` of the 3-D window. Axis 3 is an extra one, along which nothing is pooled."""

        def picked(items: Sequence[int], neutral: int) -> list[int]:
            return [(*items, neutral)[axis] for axis in axes]

        window = {"kernel_shape": picked(kernel, 1), "strides": picked(strides, 1)}
        window["pads"] = picked(pads[:3], 0) + picked(pads[3:], 0)
        if "dilations" in m.root.attributes:
            window["dilations"] = picked(dilations, 1)
        return build.like(m.root, build.reshape(x, sizes), **window)

    x = pooled(m["x"], (shape[0], shape[1] * shape[2], *shape[3:]), (1, 2))
    if (kernel[0], strides[0], pads[0], pads[3]) != (1, 1, 0, 0):
        x = pooled(x, (*shape[:3], result[3] * result[4]), (0, 3))
    return build.reshape(x, result)
