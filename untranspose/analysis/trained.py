"""Which values come from trained weights.

Inputs hold zeros, whole numbers and the model's own constants all the time. The sums of a trained layer do not: they
are scattered, so they meet a threshold or a pole only by chance. That takes a bias or some depth, since a first layer
without one, such as a Fourier basis or a projection, turns zeros into zeros.
"""

from __future__ import annotations

from collections.abc import Collection
from weakref import WeakKeyDictionary

import numpy as np

from untranspose.ir import Node, Tensor, Value
from untranspose.ir.walks import chain_before
from untranspose.ops.traits import (
    CASTS,
    COPIES,
    DEQUANTIZERS,
    ELEMENTWISE,
    LAYERS,
    MOVERS,
    NORMALIZATIONS,
    VIEWS,
    WEIGHTED,
)
from untranspose.ops.types import may_round
from untranspose.ops.values import MIXING

_FEWEST_DISTINCT = 12  # numbers in a trained tensor
_SAMPLE = 4096  # elements that are looked at
_LARGEST_READ = 1 << 22  # elements; a larger tensor counts as trained without being read
_FURTHEST = 48  # nodes from a value back to its layer
_DEEP = 3  # layers in a row, which are a trained network even if none has a bias

_KEEPING = COPIES | MOVERS | NORMALIZATIONS | MIXING | {"Neg"}

_STORING = VIEWS | CASTS | DEQUANTIZERS
_VERDICTS: WeakKeyDictionary[Tensor, bool] = WeakKeyDictionary()


def is_trained_layer(node: Node) -> bool:
    return node.op in WEIGHTED and any(value and _is_trained(value) for value in node.inputs[:2])


def is_raw(value: Value, depth: int = _DEEP) -> bool:
    """Whether no trained layer has scattered what it is computed from, so that it may be flat or all zeros.

    `depth` layers are taken to do so even without a bias.
    """
    reached, layers = [value], 0
    for each in reached:
        if (node := each.producer) is None or len(reached) > _FURTHEST:
            continue
        if is_trained_layer(node):
            layers += depth if _has_bias(node) else 1
        operands = [operand for operand in node.inputs if operand and operand.tensor is None]
        is_of_weights = not operands and any(operand and _is_trained(operand) for operand in node.inputs)
        if layers >= depth or is_of_weights or _reads_trained_table(node):
            return False
        reached += [operand for operand in operands if may_round(operand.dtype) and operand not in reached]
    return True


def is_flat_along(value: Value, axes: Collection[int]) -> bool:
    """Whether `axes` are positions of a layer's result, and not its channels. A flat input makes all of them equal."""
    rank = len(value.shape or ())
    for _ in range(_FURTHEST):
        if (node := value.producer) is None or len(value.shape or ()) != rank:
            break
        if node.op in LAYERS:
            return bool(axes) and (rank - 1 if node.op == "MatMul" else 1) not in axes
        computed = [each for each in node.inputs if each and each.tensor is None]
        if len(computed) != 1 or node.op not in ELEMENTWISE | {"Transpose"}:
            break
        if node.op == "Transpose":
            axes = [(node.attributes.get("perm") or range(rank)[::-1])[axis] for axis in axes]
        value = computed[0]
    return False


def _has_bias(layer: Node) -> bool:
    """Whether the layer, or its only reader, adds a trained bias. Round numbers do not count as trained."""
    biases, reader = [layer.input(2 if layer.op in LAYERS else 3)], layer.output.only_reader
    if reader and (reader.op in NORMALIZATIONS or reader.op == "Add"):
        biases += reader.inputs[-2 if reader.op == "Add" else 2 :]
    tensors = (value.tensor or value.graph.initializers.get(value) for value in biases if value)
    samples = (each.numpy().ravel()[:_SAMPLE] for each in tensors if each and each.size <= _LARGEST_READ)
    return any((each.astype(np.float64).round(3).astype(each.dtype) != each).any() for each in samples)


def _reads_trained_table(node: Node) -> bool:
    """Whether it looks up or reduces trained weights, as an embedding or the norm of a weight does."""
    return node.op in MIXING | {"Gather"} and _is_trained(node.operand())


def is_scattered(value: Value) -> bool:
    """Whether it comes from trained weights, with nothing on the way that clips, saturates, masks or cancels."""
    return _is_scattered(value, _FURTHEST, {})


def _is_scattered(value: Value, reach: int, known: dict[Value, bool]) -> bool:
    if value not in known:
        node = value.producer
        is_first = node is not None and value is node.output and value.tensor is None
        known[value] = bool(node and is_first and reach and _scatters(node, reach - 1, known))
    return known[value]


def _scatters(node: Node, reach: int, known: dict[Value, bool]) -> bool:
    if is_trained_layer(node) or _reads_trained_table(node):
        return not is_raw(node.output)
    computed = [value for value in node.inputs if value and value.tensor is None]
    verdicts = (_is_scattered(value, reach, known) for value in computed)
    match node.op:
        case "Add" | "Sum":
            return any(verdicts) and not any(value.producer and value.producer.op == "Neg" for value in computed)
        case "Concat" | "Mul":
            return len(computed) == len(node.inputs) - _count_plain_factors(node) > 0 and all(verdicts)
        case "Sub":  # two values may cancel, as in x - max(x)
            return len(computed) == 1 and all(verdicts)
        case "Div":
            return computed == [node.operand()] and all(verdicts)
    return node.op in _KEEPING and _is_scattered(node.operand(), reach, known)


def _count_plain_factors(node: Node) -> int:
    """How many constant operands of a Mul are not masks, that is, hold no zero."""
    tensors = [value.tensor for value in node.inputs if value and value.tensor] if node.op == "Mul" else []
    return sum(tensor.size > _LARGEST_READ or bool(tensor.numpy().all()) for tensor in tensors)


def _is_trained(value: Value) -> bool:
    """Weights may be stored in a narrower type or another shape, and callers may be able to override them."""
    *steps, value = chain_before(value, _STORING)
    tensor = value.tensor or value.graph.initializers.get(value)
    if tensor is None or tensor.size < _FEWEST_DISTINCT:
        return False
    if tensor.size > _LARGEST_READ or any(step.producer and step.producer.op in DEQUANTIZERS for step in steps):
        return True
    if tensor not in _VERDICTS:
        _VERDICTS[tensor] = _looks_trained(tensor)
    return _VERDICTS[tensor]


def _looks_trained(tensor: Tensor) -> bool:
    """Whether it has both signs and many distinct fractions, unlike a filter bank, a selection or a stencil."""
    elements = tensor.numpy().ravel()
    if elements.dtype.kind in "biuOU":
        return False
    sample = elements[:: -(-elements.size // _SAMPLE) | 1].astype(np.float64)
    is_varied = len(np.unique(sample)) >= _FEWEST_DISTINCT and (sample != np.rint(sample)).any()
    return bool(is_varied and np.isfinite(sample).all() and sample.min() < 0 < sample.max())
