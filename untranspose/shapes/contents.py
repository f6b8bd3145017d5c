"""The elements of small tensors, and arithmetic on them that gives what the element type would give.

An element of a float tensor is a whole number or a `ratio` atom, which stands for the quotient as the type rounds it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from untranspose.ir.elements import numpy_dtype
from untranspose.ir.graph import Node, Value
from untranspose.ir.polynomial import as_atom, atoms_of, terms_of
from untranspose.ir.sizes import (
    Size,
    apply,
    at_least,
    ceil_div,
    evaluate,
    exact_div,
    floor_div,
    highest,
    lowest,
    maximum,
    may_be_zero,
    minimum,
    trunc_div,
)
from untranspose.ir.tensor import Array
from untranspose.ops.traits import COMPARISONS
from untranspose.ops.types import INDEX_TYPES, WIDE_FLOATS
from untranspose.shapes.rules import Dims, unknown_of

MAX_ELEMENTS = 64
FOLLOWED_TYPES = INDEX_TYPES | WIDE_FLOATS | {TensorProto.BOOL}
# Up to these, a type holds every whole number.
EXACT_BELOW: dict[int, int] = {
    TensorProto.INT64: 2**63,
    TensorProto.INT32: 2**31,
    TensorProto.FLOAT: 2**24,
    TensorProto.DOUBLE: 2**53,
}
# A symbolic result is followed only if its type has room for it to grow by this much from its value at sizes of 1.
_HEADROOM = 256
# Dividing by these loses nothing.
EXACT_DENOMINATORS = (1, 2, 4, 8, 16, 32)


def small_shape(shape: Dims | None) -> tuple[int, ...] | None:
    """The shape, if it is constant and small enough for the elements to be followed."""
    if shape is None:
        return None
    dims = tuple(dim for dim in shape if isinstance(dim, int) and 0 <= dim <= MAX_ELEMENTS)
    return dims if len(dims) == len(shape) and math.prod(dims) <= MAX_ELEMENTS else None


def contents_of(value: Value | None) -> tuple[Size, ...] | None:
    """The elements, flattened, of a small constant or of a tensor that inference has followed."""
    if value is None:
        return None
    tensor = value.tensor
    if (
        value.contents is None
        and tensor is not None
        and tensor.dtype in FOLLOWED_TYPES
        and small_shape(tensor.shape) is not None
    ):
        elements = [_element(number) for number in tensor.numpy().ravel().tolist()]
        if None not in elements:
            value.contents = tuple(element for element in elements if element is not None)
    return value.contents


def elements_of(value: Value | None) -> tuple[Size, ...] | None:
    """Like `contents_of`, but a small integer tensor that depends on data gets an atom for each element."""
    known = contents_of(value)
    if (
        known is None
        and value is not None
        and value.dtype in INDEX_TYPES
        and (shape := small_shape(value.shape)) is not None
    ):
        return tuple(unknown_of(value, position, is_element=True) for position in range(math.prod(shape)))
    return known


def integers_of(value: Value | None) -> list[int] | None:
    """The elements, if all are known numbers."""
    known = contents_of(value)
    if known is None:
        return None
    numbers = [element for element in known if isinstance(element, int)]
    return numbers if len(numbers) == len(known) else None


def integer_option(node: Node, name: str, position: int, absent: Sequence[int] = ()) -> Sequence[int] | None:
    """A list of integers that is an attribute in older opsets and an input in newer ones. None if it is not known."""
    if name in node.attributes:
        return tuple(node.attributes[name])
    return absent if node.input(position) is None else integers_of(node.input(position))


def grid(value: Value) -> Array | None:
    """The elements in their shape, for numpy to move around."""
    known = contents_of(value)
    return None if known is None else np.array(known, object).reshape(small_shape(value.shape) or ())


def flat(array: Any) -> list[Size | None]:
    return list(np.asarray(array, object).flat)


def fraction(element: Size) -> tuple[Size, Size]:
    atom = as_atom(element)
    return (atom.args[0], atom.args[1]) if atom is not None and atom.kind == "ratio" else (element, 1)


def number(element: Size) -> float | None:
    top, bottom = fraction(element)
    if isinstance(top, int) and isinstance(bottom, int):
        return top if bottom == 1 else top / bottom
    return None


def _ratio(top: Size, bottom: Size) -> Size | None:
    whole = exact_div(top, bottom)
    if whole is not None:
        return whole
    ratio = apply("ratio", (top, bottom))
    return ratio if fraction(ratio)[1] != 1 else None  # an opaque atom would be taken for a whole number


def _element(value: float) -> Size | None:
    if not isinstance(value, float):
        return int(value)
    if not abs(value) < 2**53 or (value == 0 and math.copysign(1, value) < 0):
        return None
    return _ratio(*value.as_integer_ratio())


def _fitting(size: Size | None, dtype: int) -> Size | None:
    """`size`, unless it is likely to overflow the type."""
    if size is None or dtype == TensorProto.BOOL:
        return size
    room = EXACT_BELOW[dtype] // (1 if isinstance(size, int) else _HEADROOM)
    for part in fraction(size):
        if max(abs(evaluate(part, {}, 1)), sum(abs(factor) for _, factor in terms_of(part))) >= room:
            return None
    return size


def _is_data(element: Size) -> bool:
    """Whether it holds an integer from the data, which unlike a size may be large enough to wrap around."""
    return lowest(element) < 0 and any(atom.kind == "unknown" and atom.low < 0 for atom in atoms_of(element))


def _truncated(top: Size, bottom: Size) -> Size | None:
    """The quotient rounded toward zero."""
    if highest(bottom) < 0:
        top, bottom = -top, -bottom
    if lowest(bottom) < 0 or bottom == 0:
        return None
    if isinstance(bottom, int):
        return trunc_div(top, bottom)
    if lowest(top) >= 0:
        return floor_div(top, bottom)
    return -floor_div(-top, bottom) if highest(top) <= 0 else exact_div(top, bottom)


def _modulo(a: Size, b: Size) -> Size | None:
    if b == 0:
        return None
    rest = a - b * floor_div(a, b)
    return at_least(rest, 0) if lowest(b) >= 0 else rest


def _remainder(a: Size, b: Size) -> Size | None:
    quotient = _truncated(a, b)
    return None if quotient is None else a - b * quotient


def _exact_power(base: Size, exponent: Size | None = None) -> Size | None:
    """A square, or the root of a square, which is how a model finds the side of its grid of patches."""
    power = 0.5 if exponent is None else number(exponent)
    if power == 2 and fraction(base)[1] == 1:
        return base * base
    if power == 0.5 and isinstance(base, int) and 0 <= base < 2**24 and math.isqrt(base) ** 2 == base:
        return math.isqrt(base)
    return None


def _less(a: Size, b: Size) -> Size | None:
    if lowest(b - a) >= 1 or lowest(b) > highest(a):
        return 1
    return 0 if lowest(a - b) >= 0 or lowest(a) >= highest(b) else None


def _equal(a: Size, b: Size) -> Size | None:
    return 1 if a == b else 0 if 1 in (_less(a, b), _less(b, a)) else None


_ON_WHOLE_NUMBERS: dict[str, Callable[..., Size | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _truncated,
    "Mod": _modulo,
    "FMod": _remainder,
    "Neg": operator.neg,
    "Abs": lambda a: maximum(a, -a),
    "Min": minimum,
    "Max": maximum,
    "Floor": lambda a: a,
    "Ceil": lambda a: a,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Floor": np.floor,
    "Ceil": np.ceil,
}
_ON_BOOLEANS: dict[str, Callable[..., Size | None]] = {
    "Not": lambda a: 1 - a if isinstance(a, int) else None,
    "And": lambda a, b: 0 if 0 in (a, b) else 1 if a == b == 1 else None,
    "Or": lambda a, b: 1 if 1 in (a, b) else 0 if a == b == 0 else None,
}
CALCULABLE = frozenset((*_ON_WHOLE_NUMBERS, *_ON_BOOLEANS, "Pow", "Sqrt"))


def calculate(op: str, dtype: int, *operands: Size | None) -> Size | None:
    """One element of an operator's result, from those of its operands, whose type is `dtype`."""
    known = [operand for operand in operands if operand is not None and not _is_data(operand)]
    if len(known) < len(operands):
        return None
    if op in _ON_BOOLEANS or dtype == TensorProto.BOOL:
        return _ON_BOOLEANS[op](*known) if op in _ON_BOOLEANS else None
    if op in ("Pow", "Sqrt"):
        return _fitting(_exact_power(*known), dtype)
    if op in (*COMPARISONS, "Min", "Max"):
        if any(fraction(each)[1] != 1 or (dtype in WIDE_FLOATS and _fitting(each, dtype) is None) for each in known):
            return None
        return _fitting(_ON_WHOLE_NUMBERS[op](*known), dtype)
    if dtype in WIDE_FLOATS:
        return _calculate_float(op, dtype, known)
    return _fitting(_ON_WHOLE_NUMBERS[op](*known), dtype)


def _calculate_float(op: str, dtype: int, operands: list[Size]) -> Size | None:
    numbers = [number(operand) for operand in operands]
    if op in _ON_FLOATS and None not in numbers:
        with np.errstate(all="ignore"):
            return _element(float(_ON_FLOATS[op](*np.array(numbers, numpy_dtype(dtype)))))
    if any(_fitting(operand, dtype) is None for operand in operands):
        return None
    (a, a_bottom), (b, b_bottom) = fraction(operands[0]), fraction(operands[-1])
    if op == "Floor":
        return floor_div(a, a_bottom)
    if op == "Ceil":
        return ceil_div(a, a_bottom) if a_bottom == 1 or lowest(a) >= 0 else None
    if a_bottom not in EXACT_DENOMINATORS or b_bottom not in EXACT_DENOMINATORS:
        return None  # it has been rounded, and errors would add up
    if op in ("Add", "Sub"):
        return _fitting(_ratio(a * b_bottom + b * a_bottom * (1 if op == "Add" else -1), a_bottom * b_bottom), dtype)
    if min(lowest(a), lowest(b)) < 0:
        return None  # the result may be a negative zero
    if op == "Mul":
        return _fitting(_ratio(a * b, a_bottom * b_bottom), dtype)
    return _fitting(_ratio(a * b_bottom, b * a_bottom), dtype) if op == "Div" and lowest(b) >= 1 else None


def cast(element: Size, source: int, target: int) -> Size | None:
    if source == target or (source, target) == (TensorProto.INT32, TensorProto.INT64):
        return element
    if _is_data(element):
        return None
    value, (top, bottom) = number(element), fraction(element)
    if target == TensorProto.BOOL:
        return 0 if top == 0 else None if may_be_zero(top) else 1
    if target in INDEX_TYPES:
        return _fitting(_truncated(top, bottom), target)
    if value is not None:
        return _element(float(np.array(value).astype(numpy_dtype(target))))
    return _fitting(element, target) if bottom in EXACT_DENOMINATORS else None
