"""Evening out the channels of a layer's input, by exact algebra, so that one scale fits them all.

A few channels are often far larger than the rest, or far from 0, and take up the whole range of uint8. Dividing them by
a factor and taking out their mean moves that difficulty into the weights, which have a scale for each output.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from untranspose.analysis.layers import Layer, plain_layer, stores_outputs_first
from untranspose.errors import BadInputError
from untranspose.ir import Model, Node, Tensor, Value, substitute
from untranspose.ir.tensor import Array
from untranspose.passes.canonicalize.constants import release
from untranspose.passes.fuse.weights.arithmetic import Rescaled, Rounded, exact
from untranspose.passes.fuse.weights.folding import scale_into_layer_before
from untranspose.precision.sites import Site
from untranspose.precision.statistics import Channels
from untranspose.precision.weights import matrices_of
from untranspose.rewrite import Builder, Match, Replacement, apply_rules
from untranspose.shapes import infer_node, infer_shapes
from untranspose.targets import Target

_STRENGTHS = (0.35, 0.6, 0.8, 1.0)  # powers of a channel's spread by which it may be divided
_QUIET = 0.5  # the share of the channels that stay as they are
_WORTHWHILE = 0.8  # the share of the squared error that a step may leave at most
_MOST_OUTPUTS = 512  # of each layer, by which the error of its weights is judged


class Balance(NamedTuple):
    """A layer reads `x / factors - offsets` in place of `x`. Each has one number for each channel, or is None."""

    factors: Array | None = None
    offsets: Array | None = None

    def of_input(self, x: Array) -> Array:
        """For channels that are last. In a patch they repeat for each tap."""
        x = x if self.factors is None else x / np.resize(self.factors, x.shape[-1])
        return x if self.offsets is None else x - self.offsets

    def of_layer(self, weights: Array, bias: Array | None) -> tuple[Array, Array | None]:
        """The weights, as [1, input, output], and the bias that give the same results from the balanced input."""
        weights = weights if self.factors is None else weights * np.resize(self.factors, weights.shape[1])[:, None]
        if self.offsets is not None:
            bias = self.offsets.astype(np.float64) @ weights[0] + (0 if bias is None else bias)
        return weights, bias


def best_balance(channels: Channels, sites: Sequence[Site]) -> Balance:
    """For an input that these layers read, by the squared error that rounding both it and their weights would cause."""
    if not channels.low.ndim or not np.isfinite(channels.high - channels.low).all():
        return Balance()
    weights = [_by_channel(site) for site in sites]
    peaks = [np.abs(each).max(1) for each in weights]
    energy: Array = np.sum([np.square(each).sum((1, 3)).ravel() for each in weights], axis=0)

    def error(centre: Array, factors: Array) -> float:
        low, high = (channels.low - centre) / factors, (channels.high - centre) / factors
        of_input = (max(high.max(), 0) - min(low.min(), 0)) ** 2 * float(energy @ factors**2)
        squares = ((high - low) / 6) ** 2 + ((channels.mean - centre) / factors) ** 2
        of_weights = sum(
            np.square(2.5 * (each * factors.reshape(len(each), -1, 1)).max(1)).sum(1)
            @ squares.reshape(len(each), -1).sum(1)
            * taps
            for each, taps in zip(peaks, (each.shape[1] for each in weights), strict=True)
        )
        return float(of_input + of_weights)

    def best_for(centre: Array) -> tuple[float, Array | None]:
        spread = channels.usual_spread(centre)
        # Quiet channels are not raised: other inputs may well make them loud.
        excess = np.maximum(spread / max(np.quantile(spread, _QUIET), 1e-3 * spread.max(), 1e-20), 1)
        plain, (least, power) = (
            error(centre, excess**0),
            min((error(centre, excess**each), each) for each in _STRENGTHS),
        )
        return (least, (excess**power).astype(np.float32)) if least < _WORTHWHILE * plain else (plain, None)

    least, factors = best_for(np.zeros_like(channels.mean))
    if all(site.is_pointwise for site in sites):  # padding would not be shifted
        centred, others = best_for(channels.mean)
        if centred < _WORTHWHILE * least:
            return Balance(others, Balance(others).of_input(channels.mean).astype(np.float32))
    return Balance(factors)


def _by_channel(site: Site) -> Array:
    """[group, tap, channel, some of the outputs]"""
    assert site.layer is not None
    weights = matrices_of(site.layer)
    some = weights[:, :, :: (stride := -(-weights.shape[2] // _MOST_OUTPUTS))] * np.sqrt(stride, dtype=np.float32)
    return np.asarray(some.reshape(len(some), -1, site.layer.weights.shape[1], some.shape[2]))


def fold_balances(model: Model, wanted: Iterable[tuple[Sequence[Site], Balance]], target: Target) -> dict[str, Balance]:
    """Have earlier layers and normalizations compute the balanced inputs of these sites, where they can.

    Returns what is left to do for each input, by its name, should a layer that reads it be narrowed.
    """
    steps: dict[Node, Balance] = {}
    for sites, (factors, offsets) in wanted:
        readers, layer = [site.nodes[0] for site in sites], sites[0].layer
        if layer is None or any(numbers is not None and len(numbers) != layer.inputs for numbers in (factors, offsets)):
            raise BadInputError(
                f"--choices: the balance of {sites[0].name!r} has no number for each channel; save it again"
            )
        for name, numbers, step in (("Div", factors, Balance(factors)), ("Sub", offsets, Balance(None, offsets))):
            if numbers is not None:
                steps[_insert(name, numbers, readers)] = step

    def fold_step(m: Match, build: Builder) -> Replacement:
        is_first = m.root in steps and m.root.operand().producer not in steps
        return scale_into_layer_before.function(m, build) if is_first and _can_edit(m.root) else None

    for node, step in steps.items():
        _rewrite_layers(node, step)
    apply_rules(model, [replace(scale_into_layer_before, function=fold_step)], target)
    left: dict[Value, Balance] = {}
    for node, (factors, offsets) in reversed([(node, step) for node, step in steps.items() if node in node.graph]):
        _rewrite_layers(node, Balance(None if factors is None else 1 / factors, None if offsets is None else -offsets))
        later = left.pop(node.output, Balance(None, offsets))
        left[node.operand()] = later._replace(factors=factors)
        substitute(node.output, node.operand())
    infer_shapes(model)
    return {value.name: balance for value, balance in left.items()}


def _insert(op: str, numbers: Array, readers: Sequence[Node]) -> Node:
    x, layer = readers[0].operand(), Layer.of(readers[0])
    assert layer is not None
    constant = x.graph.constant(numbers.reshape(-1, *[1] * (-layer.axis - 1)))
    infer_node(node := x.graph.add_node(op, [x, constant], [f"{x.name}_balanced"]))
    for reader in readers:
        reader.set_input(0, node.output)
    return node


def _layers_after(step: Node) -> list[Node]:
    readers = step.output.readers
    return _layers_after(readers[0]) if readers[0].op == "Sub" else readers


def _bias_place(node: Node) -> tuple[Node, int] | None:
    """The node that reads the bias of a dense layer, and at which position."""
    if node.input(2):
        return node, 2
    reader = node.output.readers[0]
    biased = plain_layer(reader.output) if reader.op == "Add" and node.op == "MatMul" else None
    return (reader, int(reader.operand() is node.output)) if biased else None


def _can_edit(step: Node) -> bool:
    return step.op == "Div" or all(map(_bias_place, _layers_after(step)))


def _rewrite_layers(step: Node, balance: Balance) -> None:
    """Make up for `balance` in the weights or the biases of the layers behind it."""
    for node in _layers_after(step) if _can_edit(step) else ():
        layer, weights = Layer.of(node), node.operand(1)
        assert layer is not None and weights.tensor is not None
        if balance.factors is not None:
            rows, columns = weights.tensor.shape[:2]
            factors = balance.factors.reshape(layer.group, *((1, -1) if stores_outputs_first(node) else (-1, 1)), 1)
            scaled = Rescaled(weights.tensor, (layer.group, rows // layer.group, columns, -1), factors)
            _set_constant(node, 1, scaled)
        elif balance.offsets is not None and (place := _bias_place(node)):
            bias = exact(place[0].operand(place[1])) + layer.weights.numpy() @ balance.offsets.astype(np.float64)
            _set_constant(*place, Rounded(bias, weights.dtype))


def _set_constant(node: Node, position: int, tensor: Tensor) -> None:
    old = node.operand(position)
    node.set_input(position, node.graph.constant(tensor, old.name))
    release([old])
