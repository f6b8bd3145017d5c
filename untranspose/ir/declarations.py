"""A file's declarations of values, compared with what inference knows."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from onnx import TensorShapeProto, ValueInfoProto

from untranspose.ir.graph import Graph, Model, Value
from untranspose.ir.sizes import evaluate, symbols

if TYPE_CHECKING:
    from untranspose.ir.sizes import Size


_LONGEST_NAME = 80
_SAMPLE_SIZES = (1, 2, 7, 1_000_003)


def declare(value: Value, out: ValueInfoProto, name_of: Callable[[Size], str | None] = lambda size: None) -> None:
    """Give `out` the inferred type and shape. `name_of` names the symbolic sizes."""
    if not value.dtype and not out.type.HasField("tensor_type"):
        return
    tensor = out.type.tensor_type
    tensor.elem_type = value.dtype or tensor.elem_type
    tensor.ClearField("shape")
    if value.shape is not None:
        tensor.shape.SetInParent()
        for size in value.shape:
            if isinstance(size, int):
                tensor.shape.dim.add(dim_value=size)
            else:
                tensor.shape.dim.add(dim_param=name_of(size))


def unsized_scan_outputs(body: Graph) -> dict[int, Value]:
    """By position, the scan outputs of a Loop's body whose stacked shape is unknown, as when it may run no rounds.

    Quirk loop-no-trips: their declarations then give that shape, so they are part of what the model computes.
    """
    if (loop := body.owner) is None or loop.op != "Loop":
        return {}
    pairs = list(enumerate(zip(body.outputs[1:], loop.outputs, strict=False), 1))[max(len(loop.inputs) - 2, 0) :]
    return {position: value for position, (value, stacked) in pairs if stacked.shape is None}


def is_namesake(size: Size, name: str) -> bool:
    """Whether `size` equals the input dims called `name` wherever those are all equal."""
    is_plain = symbols(size) == (name,) and "?" not in str(size)
    return is_plain and all(evaluate(size, {name: n}, n) == n for n in _SAMPLE_SIZES)


class SizeNames:
    """Names for the sizes that follow from the inputs, such as `batch` or `2*height`.

    onnxruntime lets values share a buffer if their dims have the same names. So a name stands for one size, and one
    that the model's own declarations give to different sizes is not used.
    """

    def __init__(self, model: Model, withheld: bool = False) -> None:
        """With `withheld`, `of` gives no names. `beside_input` still names the dims that must be told apart."""
        self._withheld = withheld
        self._sizes: dict[str, Size] = {}
        self._names: dict[Size, str | None] = {}
        self._ambiguous: set[str] = set()
        inputs = [value for graph in model.graphs() for value in graph.inputs]
        for value in (*inputs, *(value for value in model.graph.outputs if len(value.uses) > 1)):
            dims = value.declared.type.tensor_type.shape.dim if value.declared else ()
            for dim, size in zip(dims, value.shape or (), strict=False):
                if dim.dim_param and self._sizes.setdefault(dim.dim_param, size) != size:
                    self._ambiguous.add(dim.dim_param)

    def of(self, size: Size) -> str | None:
        if size not in self._names:
            name = str(size)  # with a ? for each part that depends on data
            is_clear = "?" not in name and len(name) <= _LONGEST_NAME and self._ambiguous.isdisjoint(symbols(size))
            self._names[size] = name if is_clear and self._sizes.setdefault(name, size) == size else None
        return None if self._withheld else self._names[size]

    def beside_input(self, size: Size) -> str | None:
        """The name of a size in the result of a node that reads an input.

        onnxruntime would take all input dims of one name as equal, but they may differ, as when one row of positions
        serves a whole batch. So all but the first get a name of their own here, such as `batch@positions[0]`.
        """
        is_apart = any(is_namesake(size, name) and str(size) != name for name in symbols(size))
        return str(size) if is_apart else self.of(size)


class DeclarationJudge:
    """Finds stale declarations. Runtimes take two sizes of one name as equal, so each name must stand for one size."""

    def __init__(self, model: Model) -> None:
        self._sizes: dict[str, Size] = {}
        for value in model.graph.inputs:
            if value.declared is not None:
                self.holds(value.declared, value)

    def holds(self, declared: ValueInfoProto, value: Value) -> bool:
        """Whether nothing that is known of `value` contradicts `declared`."""
        if not declared.type.HasField("tensor_type"):
            return True
        tensor = declared.type.tensor_type
        if value.dtype and tensor.elem_type != value.dtype:
            return False
        if value.shape is None or not tensor.HasField("shape"):
            return True
        dims = tensor.shape.dim[:]
        return len(dims) == len(value.shape) and all(map(self._fits, dims, value.shape))

    def _fits(self, dim: TensorShapeProto.Dimension, size: Size) -> bool:
        if name := dim.dim_param:
            return self._sizes.setdefault(name, size) == size
        if not dim.HasField("dim_value") or dim.dim_value < 0:
            return True
        # A size that depends on input dims cannot be a fixed number. One that depends only on data can.
        return dim.dim_value == size if isinstance(size, int) else not symbols(size)
