"""What a file declares of a value, held against what inference knows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnx import TensorShapeProto, ValueInfoProto

from untranspose.ir.graph import Model, Value
from untranspose.ir.sizes import symbols

if TYPE_CHECKING:
    from untranspose.ir.sizes import Size


def declare(value: Value, out: ValueInfoProto) -> None:
    """Give `out` the inferred type and shape, with symbolic sizes unnamed."""
    if not value.dtype and not out.type.HasField("tensor_type"):
        return
    tensor = out.type.tensor_type
    tensor.elem_type = value.dtype or tensor.elem_type
    tensor.ClearField("shape")
    if value.shape is not None:
        tensor.shape.SetInParent()
        for size in value.shape:
            tensor.shape.dim.add(dim_value=size if isinstance(size, int) else None)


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
        # A size that follows the inputs is no fixed number; one that follows only the data may be.
        return dim.dim_value == size if isinstance(size, int) else not symbols(size)
