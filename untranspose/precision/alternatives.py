"""The forms that each site may take, with the time and the bytes that the target estimates for them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

from untranspose.choose.cost import Cost, Sizes, bytes_of, time_of, work
from untranspose.ir import Model, Value
from untranspose.ops.traits import RUN_IN_FLOAT16, RUN_IN_INT8
from untranspose.precision.forms import Form
from untranspose.precision.sites import (
    Kind,
    Site,
    find_between,
    find_layers,
    never_narrowed,
    rounded_on_cpu,
    too_wide_for_float16,
)
from untranspose.precision.weights import Integers
from untranspose.targets import Target

_FEWEST_CHANNELS = 16  # in a group, for an int8 Conv to fill its vectors
_BLOCKS = {Form.INT8_BLOCKS: (128, 64, 32), Form.INT4_BLOCKS: (32,)}
_SCALING = {Form.INT8_DYNAMIC: (1, 0), Form.INT8_PER_TOKEN: (3, 6)}  # the passes and nodes that find and apply a scale
_PASSES_OVER_PATCHES = 7  # to pad, slice, join and round them
_WEIGHTS_ALONE = (Form.FLOAT16_WEIGHTS, Form.INT8_WEIGHTS)


@dataclass(eq=False)
class Alternative:
    """A site in one form. Its cost is what it adds to that of the site as it is, conversions aside."""

    site: Site
    form: Form
    cost: Cost
    narrows_result: bool = False  # so that the next site can read that as it is
    integers: Integers | None = None

    @property
    def has_int8_layout(self) -> bool:
        """Runtimes hold an image channels-last for an int8 Conv, and in blocks of channels for a float32 one."""
        return self.form is Form.INT8_FIXED and self.narrows_result

    @property
    def needs_narrow_input(self) -> bool:
        """onnxruntime's MaxPool of uint8 is ten times as slow unless an int8 Conv has left the image channels-last."""
        return self.form is Form.INT8_FIXED and self.site.nodes[0].op == "MaxPool"

    @property
    def block(self) -> int:
        """How many inputs share a scale, or 0 for all."""
        inputs = self.site.layer.inputs if self.site.layer else 0
        return next((size for size in _BLOCKS.get(self.form, ()) if inputs % size == 0), 0)


Alternatives = Mapping[Site, list[Alternative]]


def propose(model: Model, forms: Set[Form], target: Target, sizes: Sizes) -> Alternatives:
    """For each site, the forms that may save time, and one that saves bytes alone."""
    spared = never_narrowed(model)
    too_wide = too_wide_for_float16(model) if forms & {Form.FLOAT16, Form.FLOAT16_WEIGHTS} else set()
    if Form.INT8_FIXED in forms and target.compiler:
        spared |= rounded_on_cpu(model)
    layers = find_layers(model, spared | too_wide)
    found = {site: list(_for_layer(site, forms, target, sizes)) for site in layers}
    for form, ops in ((Form.FLOAT16, RUN_IN_FLOAT16), (Form.INT8_FIXED, RUN_IN_INT8)):
        narrow = [site for site in layers if any(each.form is form and each.narrows_result for each in found[site])]
        for site in find_between(model, spared | too_wide, narrow, ops):
            if form is Form.FLOAT16:
                found[site] = [Alternative(site, form, _change(site, form, target, sizes), narrows_result=True)]
            elif len(site.operands) == len(site.nodes[0].inputs):  # runtimes fuse it in float32, so it gains no time
                found[site] = [Alternative(site, form, Cost(), narrows_result=True)]
    order = {node: place for place, node in enumerate(model.graph)}
    return {site: found[site] for site in sorted(found, key=lambda site: order[site.nodes[0]])}


def _for_layer(site: Site, forms: Set[Form], target: Target, sizes: Sizes) -> Iterator[Alternative]:
    def alternative(form: Form) -> Alternative:
        has_narrow_result = site.kind is Kind.CONV or "quantized-results" in target.precisions
        narrows_result = form is Form.FLOAT16 or (form is Form.INT8_FIXED and has_narrow_result)
        return Alternative(site, form, _change(site, form, target, sizes), narrows_result)

    fastest_dense = Form.INT8_DYNAMIC if Form.INT8_DYNAMIC in forms else Form.INT8_FIXED
    candidates = {
        Kind.TABLE: [Form.FLOAT16_WEIGHTS, Form.INT8_ROWS],
        Kind.CONV: [Form.FLOAT16, Form.INT8_FIXED, *[Form.INT8_DYNAMIC, Form.INT8_PER_TOKEN] * site.is_product],
        Kind.DENSE: [Form.FLOAT16, fastest_dense, Form.INT8_PER_TOKEN],
    }[site.kind]
    offered = [alternative(form) for form in candidates if form in forms]
    if site.kind is Kind.TABLE:
        yield from offered
        return
    # A dense layer shares no conversion with the next one, so one that loses time by itself is not worth measuring.
    offered = [each for each in offered if each.narrows_result or each.cost.time < 0]
    blocked = [alternative(form) for form in _BLOCKS if form in forms and site.kind is Kind.DENSE]
    blocked = [each for each in blocked if each.block and (each.cost.time < 0 or each.form is Form.INT4_BLOCKS)]
    if faster := [each for each in blocked if each.form is Form.INT8_BLOCKS]:
        # With few rows they are as fast as any, and their error is the least.
        yield from (
            each
            for each in offered
            if each.cost.time + conversion(site.operands[0], each.form, target, sizes) < faster[0].cost.time
        )
    else:
        yield from offered
        yield from (alternative(form) for form in _WEIGHTS_ALONE if form in forms)
    yield from blocked


def _change(site: Site, form: Form, target: Target, sizes: Sizes) -> Cost:
    node = site.nodes[0]
    constants = [value for value in node.inputs if value and value.tensor is not None]
    saved = sum((bytes_of(value, sizes) - bytes_of(value, sizes, form.dtype)) // len(value.uses) for value in constants)
    if site.kind is Kind.TABLE or form in _WEIGHTS_ALONE:
        return Cost(bytes=-saved)
    return Cost(_narrow_time(site, form, target, sizes) - work(node, sizes, target).time, -saved)


def _narrow_time(site: Site, form: Form, target: Target, sizes: Sizes) -> float:
    node, layer = site.nodes[0], site.layer
    plain, narrow = work(node, sizes, target), work(node, sizes, target, form.dtype)
    if form is Form.FLOAT16 or layer is None:
        return narrow.time
    if form in _BLOCKS:  # the weights are widened while the next ones arrive from memory
        touched = plain.bytes - bytes_of(node.operand(1), sizes) + bytes_of(node.operand(1), sizes, form.dtype)
        return max(plain.multiply_adds * target.work["blocks"], time_of(target, bytes=touched)) + time_of(
            target, nodes=1
        )
    if site.kind is Kind.DENSE or form.is_dynamic:
        written, read = bytes_of(node.output, sizes), bytes_of(node.operand(), sizes)
        turning = time_of(target, bytes=4 * (read + written), nodes=2) * (site.kind is Kind.CONV)  # to and from blocks
        rescaling = time_of(target, bytes=2 * written, nodes=2) * (form is Form.INT8_PER_TOKEN)
        patches = written // layer.outputs * layer.inputs * math.prod(layer.kernel) if layer.window else 0
        passes = _PASSES_OVER_PATCHES + _SCALING.get(form, (0, 0))[0]
        gathering = time_of(target, bytes=patches * passes, nodes=sum(layer.kernel))
        return narrow.time + time_of(target, bytes=written * 3 / 4) + turning + rescaling + gathering
    return narrow.time if layer.weights.shape[1] >= _FEWEST_CHANNELS else plain.time * target.work["thin_int8_conv"]


def conversion(value: Value, form: Form, target: Target, sizes: Sizes, is_image: bool = False) -> float:
    """The time to bring `value` into the type of `form`, or back. An int8 image also changes its layout."""
    wide, narrow = bytes_of(value, sizes), bytes_of(value, sizes, form.dtype)
    passes, nodes = _SCALING.get(form, (0, 0))
    moved = wide * passes + narrow * target.work["int8_layout"] * is_image
    return time_of(target, bytes=wide + narrow + moved, nodes=1 + nodes)
