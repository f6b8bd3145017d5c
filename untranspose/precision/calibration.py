"""Runs the samples through the exact model, for the scales of its values and the integers of its weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import numpy as np

from untranspose.analysis.layers import stores_outputs_first
from untranspose.ir import Model, Value, clone, remove_unused
from untranspose.ir.tensor import Array
from untranspose.ir.write import defined_values
from untranspose.ops.traits import SHARING_ONE_SCALE
from untranspose.precision.alternatives import Alternative, Alternatives
from untranspose.precision.balancing import Balance, best_balance
from untranspose.precision.forms import Form
from untranspose.precision.lab import Lab
from untranspose.precision.sites import Kind, Site
from untranspose.precision.statistics import Channels, Rows, Scale, Spread, zero_for_rows
from untranspose.precision.weights import Integers, matrices_of, round_weights
from untranspose.shapes import infer_shapes

_MOST_ROWS = 4096  # for each layer
_ROWS_BYTES = 1 << 30  # for all layers
_HEADROOM = 4  # by which other inputs may make a value larger than the samples do, and still not overflow float16

Watchers: TypeAlias = Mapping[str, list[Callable[[Array], None]]]


@dataclass
class Calibration:
    balances: Mapping[str, Balance] = field(default_factory=dict)  # that dense layers still apply to these inputs
    scales: dict[str, Scale] = field(default_factory=dict)
    zeros: dict[str, int] = field(default_factory=dict)  # for the sites whose input has a scale for each token

    def balance_for(self, alternative: Alternative, x: Value) -> Balance | None:
        """An int8 Conv has none, as it may read the result of the one before as it is."""
        form = alternative.form
        is_dense = form.is_dynamic or (form is Form.INT8_FIXED and alternative.site.kind is Kind.DENSE)
        return self.balances.get(x.name) if is_dense else None

    def input_name(self, alternative: Alternative, x: Value) -> str:
        """What it quantizes: its input, or a balanced copy of that."""
        return f"{x.name} balanced" if self.balance_for(alternative, x) else x.name


def watch(model: Model, watchers: Watchers, lab: Lab, summary: Callable[[Value], Value] = lambda value: value) -> None:
    """Show each watcher its value, or a `summary` of that, in every sample."""
    if not watchers:
        return
    shown = clone(model)
    values, old = {value.name: value for value in defined_values(shown.graph)}, shown.graph.outputs
    shown.graph.sink.set_inputs(shown.graph.add("Identity", summary(values[name])) for name in watchers)
    for value in old:
        remove_unused(value.producer)
    infer_shapes(shown)
    with lab.load(shown) as run, np.errstate(all="ignore"):
        for sample in lab.choosing:
            for listeners, data in zip(watchers.values(), run(sample.read()), strict=True):
                for listener in listeners:
                    listener(data)


def readers_by_input(found: Alternatives) -> dict[Value, list[Site]]:
    """The layers that may be computed in integers."""
    readers = defaultdict[Value, list[Site]](list)
    for site, alternatives in found.items():
        if site.layer and any(each.form.precision != "float16" and each.form.changes_kernel for each in alternatives):
            readers[site.layer.source].append(site)
    return readers


def wanted_balances(model: Model, readers: Mapping[Value, Sequence[Site]], lab: Lab) -> dict[str, Balance]:
    """For the inputs that gain by one, by the name of the first site that reads each."""
    channels = {
        value: Channels(axes.pop())
        for value, sites in readers.items()
        if len(axes := {site.layer.axis for site in sites if site.layer}) == 1 and not any(map(_shares_weights, sites))
    }
    watch(model, {value.name: [each.add] for value, each in channels.items()}, lab)
    balances = {readers[value][0].name: best_balance(each, readers[value]) for value, each in channels.items()}
    return {name: balance for name, balance in balances.items() if any(part is not None for part in balance)}


def _shares_weights(site: Site) -> bool:
    return len(site.nodes[0].operand(site.layer is not None).uses) > 1


def calibrate(model: Model, found: Alternatives, calibration: Calibration, lab: Lab) -> list[Alternative]:
    """Add the scales that `calibration` lacks, and give each alternative its integers.

    Returns the alternatives whose types cannot hold what the samples gave.
    """
    unfit = _overflowing(model, [each for some in found.values() for each in some if each.form is Form.FLOAT16], lab)
    rounded = [each for alternatives in found.values() for each in alternatives if each.form.precision != "float16"]
    watchers = defaultdict[str, list[Callable[[Array], None]]](list)
    spreads = _spreads([each for each in rounded if each.form is Form.INT8_FIXED], calibration, watchers)
    rows = _rows([*dict.fromkeys(each.site for each in rounded)], len(lab.choosing), watchers)
    watch(model, watchers, lab)
    for site in found:
        _skip_what_relu_drops(site, spreads)
    calibration.scales = {name: each.scale() for name, each in spreads.items() if each.is_finite} | calibration.scales
    shared: dict[object, Integers] = {}  # by weights, and by how they are read and rounded
    for count, each in enumerate(rounded):
        lab.tell(f"rounding the weights of layer {count + 1} of {len(rounded)}")
        site, seen = each.site, rows[each.site].array() if each.site in rows else None
        is_finite = seen is None or bool(np.isfinite(seen).all())
        if is_finite and site.kind is not Kind.BETWEEN:
            balance = calibration.balance_for(each, site.layer.source) if site.layer else None
            seen = balance.of_input(seen) if balance and seen is not None else seen
            if each.form is Form.INT8_PER_TOKEN:
                calibration.zeros[site.name] = zero_for_rows(seen)
            how = (each.form.dtype, each.form.narrows_input, each.block, balance is None)
            reading = site.layer and (site.layer.group, stores_outputs_first(site.nodes[0]))
            key = (site.nodes[0].operand(site.layer is not None), reading, how)
            each.integers = shared[key] = _integers(each, seen, balance, shared.get(key))
            is_finite = bool(np.isfinite(each.integers.scales).all())
        if not is_finite or (
            each.form is Form.INT8_FIXED and not calibration.scales.keys() >= {*scaled_values(each, calibration)}
        ):
            unfit.append(each)
    return unfit


def scaled_values(alternative: Alternative, calibration: Calibration) -> dict[str, Value]:
    """The values that it holds in uint8, by their names among the scales."""
    site = alternative.site
    names = {calibration.input_name(alternative, value): value for value in site.operands}
    return names | {site.name: site.result} if alternative.narrows_result else names


def _spreads(fixed: Iterable[Alternative], calibration: Calibration, watchers: Watchers) -> dict[str, Spread]:
    """A Concat and a MaxPool only copy, so their inputs and their result have one scale."""
    values: dict[str, Value] = {}
    groups: dict[str, list[str]] = {}
    for each in fixed:
        values |= (scaled := scaled_values(each, calibration))
        groups |= {name: [name] for name in scaled if name not in groups}
        if each.site.nodes[0].op in SHARING_ONE_SCALE:
            merged = [*dict.fromkeys(other for name in scaled for other in groups[name])]
            groups |= dict.fromkeys(merged, merged)
    by_leader = defaultdict[str, Spread](Spread)
    for name, value in values.items():
        balance = calibration.balances[value.name] if name != value.name else Balance()
        watchers[value.name].append(partial(_add_balanced, by_leader[groups[name][0]], balance))
    return {name: by_leader[groups[name][0]] for name in values}


def _skip_what_relu_drops(site: Site, spreads: Mapping[str, Spread]) -> None:
    """Ahead of a residual Add and a Relu, a term needs no range below what the other term can make up for."""
    terms = site.operands
    if [node.op for node in site.nodes] == ["Add", "Relu"] and sum(term.name in spreads for term in terms) == 2:
        for term, other in (terms, terms[::-1]):
            if len(term.uses) == 1:
                spreads[term.name].low = max(spreads[term.name].low, -spreads[other.name].high)


def _add_balanced(spread: Spread, balance: Balance, data: Array) -> None:
    spread.add(balance.of_input(data))


def _rows(sites: Sequence[Site], samples: int, watchers: Watchers) -> dict[Site, Rows]:
    """Dense layers that read the same value share them."""
    layers = {site: site.layer for site in sites if site.layer and not _shares_weights(site)}
    keys = {site: layer.source if site.kind is Kind.DENSE else site for site, layer in layers.items()}
    widths = {keys[site]: layer.inputs * math.prod(layer.kernel) for site, layer in layers.items()}
    count, rows = min(_MOST_ROWS, _ROWS_BYTES // max(4 * sum(widths.values()), 1)), dict[object, Rows]()
    for site, layer in layers.items():
        if keys[site] not in rows:
            rows[keys[site]] = Rows(site, count, samples)
            watchers[layer.source.name].append(rows[keys[site]].add)
    return {site: rows[key] for site, key in keys.items()}


def _integers(each: Alternative, rows: Array | None, balance: Balance | None, shared: Integers | None) -> Integers:
    """`shared` are those that an earlier form or site made of the same weights."""
    layer = each.site.layer
    if layer is None:
        table = each.site.nodes[0].operand().tensor
        assert table is not None
        if shared:
            return shared
        integers, scales, _ = round_weights(table.numpy().T[None], None, None)
        return Integers(integers.transpose(0, 2, 1), scales.transpose(0, 2, 1), None)
    weights, bias = matrices_of(layer), layer.bias.numpy().astype(np.float64) if layer.bias else None
    if shared:
        return shared._replace(bias=bias) if _shares_weights(each.site) else shared
    if balance:
        weights, bias = balance.of_layer(weights, bias)
    is_depthwise = layer.group == layer.inputs == layer.outputs > 1  # only that kernel adds no two products in 16 bits
    in_pairs = each.form.narrows_input and not is_depthwise
    bits = 4 if each.form is Form.INT4_BLOCKS else 8
    return round_weights(weights, bias, rows, bits=bits, block=each.block, in_pairs=in_pairs)


def _overflowing(model: Model, halves: Sequence[Alternative], lab: Lab) -> list[Alternative]:
    def values(site: Site) -> list[str]:
        return [value.name for value in (*site.operands, *(node.output for node in site.nodes))]

    def peak(value: Value) -> Value:
        return value.graph.add("ReduceMax", value.graph.add("Abs", value), keepdims=0)

    peaks = {name: Spread() for each in halves for name in values(each.site)}
    watch(model, {name: [each.add] for name, each in peaks.items()}, lab, peak)
    safe = {name for name, each in peaks.items() if each.high * _HEADROOM <= float(np.finfo(np.float16).max)}
    return [each for each in halves if not safe.issuperset(values(each.site))]
