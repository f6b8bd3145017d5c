"""Pins sizes of a model's inputs, as `--input-shape` and `--dim` ask."""

from __future__ import annotations

import ast
import copy
import math
import operator
from collections.abc import Collection, Mapping, Sequence

from onnx import TensorShapeProto

from untranspose.errors import BadInputError
from untranspose.interface.lookup import declared_tensor, fed_inputs, find_input, find_name, shape_text
from untranspose.ir import Model, Node, Value
from untranspose.ir.sizes import Shape, Size, symbols
from untranspose.ops.traits import BROADCASTING
from untranspose.shapes import contents_of, infer_shapes

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def pin_sizes(model: Model, input_shapes: Mapping[str, Sequence[int]], dims: Mapping[str, int]) -> None:
    """Fix the given sizes wherever an input has them, and declare the sizes of the outputs that follow."""
    if not input_shapes and not dims:
        return
    infer_shapes(model)
    inputs = fed_inputs(model)
    pinned = _Bindings()
    named = dict.fromkeys(name for value in inputs for size in value.shape or () for name in symbols(size))
    for typed, size in dims.items():
        flag = f"--dim {typed}={size}"
        pinned.bind(find_name(typed, named, "input size", flag), size, flag)
    shapes: dict[Value, Shape] = {}
    for typed, shape in input_shapes.items():
        flag = f"--input-shape {typed}:{','.join(map(str, shape))}"
        value = find_input(typed, model, flag)
        pinned.bind_shape(value, shape, flag)
        shapes[value] = tuple(shape)
    for name in named:
        if name not in pinned.sizes and (total := _formula(name, pinned.sizes, named)) is not None:
            pinned.bind(name, total, f"the size {name!r}")

    model.pinned_scalars |= {value.name for value, shape in shapes.items() if not shape}
    known_misfits = {node for node in model.graph if _is_misfit(node)}
    for value in inputs:
        _declare(value, shapes.get(value, value.shape and tuple(map(pinned.apply, value.shape))), {})
    model.graph.sink.touch()  # or inference would not notice the new declarations
    try:
        infer_shapes(model)
    except BadInputError as error:
        raise _contradiction(str(error).rpartition(";")[0]) from None
    for node in model.graph:  # not its subgraphs: a branch that these sizes do not fit may never be taken
        if _is_misfit(node) and node not in known_misfits:
            operands = " and ".join(
                shape_text(value.shape) for value in node.inputs if value and value.shape is not None
            )
            raise _contradiction(f"{node.op} {node.label!r} cannot take {operands}")
    for value in model.graph.outputs:
        _declare(value, value.shape, pinned.sizes)
    # An input that is also an output is declared a second time, in a message that clones share.
    handed_on = {value.name: value.declared for value in inputs if value.is_output and value.declared}
    if handed_on:
        model.graph.proto = copy.deepcopy(model.graph.proto)
        for output in model.graph.proto.output:
            if output.name in handed_on:
                output.type.CopyFrom(handed_on[output.name].type)


class _Bindings:
    """The size of each pinned symbol, and the flag that gave it."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self._flags: dict[str, str] = {}

    def bind(self, name: str, size: int, flag: str) -> None:
        _require_size(size, flag)
        if self.sizes.setdefault(name, size) != size:
            raise BadInputError(
                f"{flag} makes the size {name!r} {size}, but {self._flags[name]} makes it {self.sizes[name]}; "
                "sizes of one name are equal"
            )
        self._flags.setdefault(name, flag)

    def bind_shape(self, value: Value, shape: Sequence[int], flag: str) -> None:
        for size in shape:
            _require_size(size, flag)
        if value.shape is None:
            return
        pairs = list(zip(value.shape, shape, strict=False))
        if len(shape) != len(value.shape) or any(isinstance(old, int) and old != new for old, new in pairs):
            raise BadInputError(
                f"{flag} contradicts the model, whose input {value.name!r} is {shape_text(value.shape)}; "
                "give a size for each of those axes, in that order even where --input-layout changes it"
            )
        for old, new in pairs:
            for name in symbols(old):
                self.bind(name, new, flag)

    def apply(self, size: Size) -> Size:
        return next((self.sizes[name] for name in symbols(size) if name in self.sizes), size)


def _formula(name: str, sizes: Mapping[str, int], named: Collection[str]) -> int | None:
    """The value of a size that is named by a formula, such as `past + sequence`, if all its terms are pinned."""

    def value(term: ast.expr) -> int:
        if isinstance(term, ast.BinOp):
            return int(_OPERATORS[type(term.op)](value(term.left), value(term.right)))
        return term.value if isinstance(term, ast.Constant) and type(term.value) is int else sizes[ast.unparse(term)]

    # optimum declares a mask as `past_sequence_length + 1` however many new tokens the model takes.
    new = name.removeprefix("past_").removesuffix(" + 1")
    if name == f"past_{new} + 1" and new in named and sizes.get(new) != 1:
        return None
    try:
        formula = ast.parse(name.strip(), mode="eval").body
        return value(formula) if isinstance(formula, ast.BinOp) else None
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
        return None


def _contradiction(cause: str) -> BadInputError:
    return BadInputError(f"the pinned sizes contradict the model: {cause}; give sizes that it runs at")


def _require_size(size: int, flag: str) -> None:
    if not 0 <= size < 2**63:
        raise BadInputError(f"{flag}: {size} is no size; to pin only some sizes of an input, use --dim NAME=SIZE")


def _declare(value: Value, shape: Shape | None, named: Mapping[str, int]) -> None:
    """Write the static sizes of `shape` into the declaration. Other dims take their size from `named`, by name."""
    if (tensor := declared_tensor(value)) is None:
        return
    if shape is not None and (not tensor.HasField("shape") or len(tensor.shape.dim) != len(shape)):
        tensor.shape.CopyFrom(TensorShapeProto(dim=[TensorShapeProto.Dimension() for _ in shape]))
    for axis, dim in enumerate(tensor.shape.dim):
        size = shape[axis] if shape else None
        if isinstance(size, int):
            dim.dim_value = size
        elif dim.dim_param in named and (size is None or not symbols(size)):
            dim.dim_value = named[dim.dim_param]


def _is_misfit(node: Node) -> bool:
    """Whether the static sizes of the operands show that `node` cannot run. Concat is checked by inference."""
    shapes = [value.shape for value in node.inputs if value and value.shape is not None]
    if len(shapes) < 2 or len(shapes) != len(list(filter(None, node.inputs))):
        return False
    first, second, attributes = shapes[0], shapes[1], node.attributes
    if node.op in BROADCASTING and node.graph.model.opset >= 7:
        return _cannot_broadcast(shapes)
    if node.op == "Reshape":
        return _cannot_reshape(first, contents_of(node.operand(1)), attributes.get("allowzero"))
    if node.op == "MatMul" and first and second:
        return _differ(first[-1], second[-min(len(second), 2)]) or _cannot_broadcast([first[:-2], second[:-2]])
    if node.op == "Gemm" and len(first) == len(second) == 2:
        return _differ(first[0 if attributes.get("transA") else 1], second[1 if attributes.get("transB") else 0])
    if node.op == "Conv" and len(second) > 2:
        is_too_small = 0 in (node.output.shape or ())[2:]
        return len(first) != len(second) or _differ(first[1], second[1] * attributes.get("group", 1)) or is_too_small
    return False


def _differ(a: Size, b: Size) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


def _cannot_broadcast(shapes: Sequence[Shape]) -> bool:
    return any(
        len({shape[-back] for shape in shapes if len(shape) >= back and isinstance(shape[-back], int)} - {1}) > 1
        for back in range(1, max(map(len, shapes)) + 1)
    )


def _cannot_reshape(shape: Shape, target: Sequence[Size] | None, allows_zero: int | None) -> bool:
    if target is None:
        return False
    sizes = [
        shape[axis] if size == 0 and not allows_zero and axis < len(shape) else size for axis, size in enumerate(target)
    ]
    had, wanted = ([size for size in each if isinstance(size, int)] for each in (shape, sizes))
    if len(had) < len(shape) or len(wanted) < len(sizes):
        return False
    count, asked = math.prod(had), math.prod(wanted)
    return count % -asked != 0 if asked < 0 else count != asked
