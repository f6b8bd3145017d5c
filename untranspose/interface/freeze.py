"""Turns overridable initializers into constants, as `--freeze-initializers` asks."""

from __future__ import annotations

from untranspose.ir import Model
from untranspose.passes.overridable import overridable_weights


def freeze_initializers(model: Model) -> int:
    """Make constants of the overridable weights, which leave the inputs, and return their number."""
    graph, weights = model.graph, dict.fromkeys(overridable_weights(model))
    graph.inputs = [value for value in graph.inputs if value not in weights]
    for value in weights:
        tensor = graph.initializers[value]
        value.tensor, value.dtype, value.shape = tensor, tensor.dtype, tensor.shape
        if not value.is_output:
            value.declared = None
        for reader in value.readers:
            reader.touch()
    return len(weights)
