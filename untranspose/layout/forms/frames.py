"""Fitting a form to the layout of one operand. The result is a *frame*, which gives the layouts of all operands."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from untranspose.layout.forms.axes import Axes, Operand
from untranspose.layout.memory import orders
from untranspose.layout.memory.orders import Dims, Order, memoized

REST = 0  # as the size of a factor: the rest of its label above its stride, which may differ between operands


class Layout(NamedTuple):
    """The order of a tensor's elements in memory, and its shape."""

    order: Order
    dims: Dims


class Factor(NamedTuple):
    """A part of a label: 8 channels in steps of 1 are the inner part of NCHW8c."""

    label: str
    size: int
    stride: int


Slot = list[Factor]  # one axis of the rewritten operator; an empty one has size 1


@dataclass(eq=False)
class Frame:
    """The axes of a rewritten operator, zone by zone, and the resulting layout of each operand."""

    fitter: Fitter
    slots: dict[str, list[Slot]]
    layouts: tuple[Layout, ...] = ()

    def slots_of(self, index: int) -> list[Slot]:
        operand = self.fitter.operands[index]
        slots = (slot for zone in operand.zones for slot in self.slots[zone])
        return [slot for slot in slots if not slot or slot[0].label in operand.labels]


class Fitter:
    """Computes and caches the frames of a form. Nodes with equal operands and axes share one."""

    def __init__(self, operands: tuple[Operand, ...], axes: Axes) -> None:
        self.operands, self.axes = operands, axes
        self.sizes = [dict(zip(operand.labels, operand.sizes, strict=True)) for operand in operands]
        self._strides = [
            {label: stride for label, (_, stride) in zip(each.labels, orders.axis_digits(each.sizes), strict=True)}
            for each in operands
        ]
        self.zones = "".join(dict.fromkeys(zone for operand in operands for zone in operand.zones))
        named = {label: zones for zones, members in axes.zones for label in members}
        unnamed = "".join(zone for zone in self.zones if all(zone not in zones for zones, _ in axes.zones))
        self.allowed: dict[str, str] = {}
        self.extent: dict[str, int] = {}
        self.whole: set[str] = set()
        self.kind: dict[str, object] = {}  # labels of one kind may share an axis
        for label in dict.fromkeys(label for operand in operands for label in operand.labels):
            sizes = [by_label.get(label) for by_label in self.sizes]
            distinct = {size for size in sizes if size not in (None, 1)}
            self.allowed[label] = named.get(label, unnamed)
            self.extent[label] = max(filter(None, sizes))
            is_unit = label in axes.along and not distinct  # the operator names this axis, so it must remain
            if axes.rigid or label in axes.whole or is_unit or (len(distinct) > 1 and label not in axes.ragged):
                self.whole.add(label)
            self.kind[label] = label in axes.along, tuple(size and size > 1 for size in sizes)
        self._unmerged = self.whole.union(axes.ragged)
        self.is_broadcast = [self._is_broadcast(index) for index in range(len(operands))]
        self._distinct = {operand: index for index, operand in enumerate(operands)}
        self._frames: dict[tuple[int, Layout, int], Frame | None] = {}

    def size(self, index: int, factor: Factor) -> int:
        """How long a factor is in one operand."""
        whole = self.sizes[index].get(factor.label, 1)
        return 1 if whole == 1 else factor.size or whole // factor.stride

    def _is_broadcast(self, index: int) -> bool:
        free = (label for label in self.sizes[index] if label not in self._unmerged and label not in self.axes.along)
        return any(self.sizes[index][label] == 1 < self.extent[label] for label in free)

    def fit(self, index: int, layout: Layout, max_rank: int) -> Frame | None:
        """The frame in which operand `index` has exactly this order, and as nearly as possible this shape."""
        if (key := (index, layout, max_rank)) not in self._frames:
            self._frames[key] = self._fit(index, layout, max_rank)
        return self._frames[key]

    def _fit(self, index: int, layout: Layout, max_rank: int) -> Frame | None:
        slots = self._read(index, layout)
        if slots is None:  # the shape does not align with the operator's axes, but the order alone may
            slots = self._read(index, Layout(layout.order, tuple(size for size, _ in layout.order)))
        if slots is None or (slots := self._separate(slots)) is None:
            return None
        by_zone = self._place(index, self._complete(index, slots))
        for squeeze in (False, True):
            merged = {zone: self._merge(zone, members, squeeze) for zone, members in by_zone.items()}
            frame = Frame(self, merged)
            if not self._accepts(frame):
                continue
            layouts = {operand: self._layout(frame, each) for operand, each in self._distinct.items()}
            frame.layouts = tuple(map(layouts.__getitem__, self.operands))
            if all(len(each.dims) <= max_rank for each in layouts.values()):
                is_whole = all(math.prod(each.dims) == math.prod(operand.sizes) for operand, each in layouts.items())
                return frame if is_whole and frame.layouts[index].order == layout.order else None
        return None

    def _read(self, index: int, layout: Layout) -> list[Slot] | None:
        """The axes of `layout` in terms of this form's labels."""
        operand, memory = self.operands[index], tuple(size for size, _ in layout.order)
        slots = []
        for axis in orders.axis_digits(layout.dims):
            if (digits := orders.cut(memory, axis)) is None:
                return None
            slot: Slot = []
            for digit, size, stride in digits:
                if (parts := orders.cut(operand.sizes, (size, stride * layout.order[digit][1]))) is None:
                    return None
                slot += [Factor(operand.labels[position], size, stride) for position, size, stride in parts]
            slots.append(slot)
        return slots

    def _separate(self, slots: list[Slot]) -> list[Slot] | None:
        """Join the parts of labels that must not be split, and split axes whose factors must not be merged."""
        unsplit = self._unmerged.union(self.axes.fixed)
        result: list[Slot] = []
        last: Slot = []
        for slot in slots:
            if not slot:
                result.append([])
            for position, factor in enumerate(slot):
                label, size, stride = factor
                if last and label in unsplit and last[-1].label == label and last[-1].stride == size * stride:
                    last[-1] = Factor(label, last[-1].size * size, stride)
                elif position and self._may_share(last[-1], factor):
                    last.append(factor)
                else:
                    result.append(last := [factor])
        for label in unsplit:
            parts = sorted((f.stride, place, s) for s in result for place, f in enumerate(s) if f.label == label)
            if not parts:
                continue
            stride, place, slot = parts[-1]
            is_ragged = label in self.axes.ragged and label not in self.whole
            if stride > 1 and not (is_ragged and all(sizes.get(label, 0) % stride == 0 for sizes in self.sizes)):
                return None
            slot[place] = Factor(label, REST, stride)
        return result

    def _may_share(self, outer: Factor, inner: Factor) -> bool:
        first, second = outer.label, inner.label
        if first in self._unmerged or second in self._unmerged:
            return False
        return self.kind[first] == self.kind[second] and self.allowed[first] == self.allowed[second]

    def _complete(self, index: int, slots: list[Slot]) -> list[Slot]:
        """Add the labels that this operand lacks or broadcasts, each after the label that it follows now."""
        placed = {factor.label for slot in slots for factor in slot}
        for operand in self._distinct:
            for position, label in enumerate(operand.labels):
                needs_axis = self.extent[label] > 1 or label in self._unmerged
                if label in placed or not needs_axis:
                    continue
                before = next((other for other in reversed(operand.labels[:position]) if other in placed), None)
                place = max((at + 1 for at, s in enumerate(slots) if any(f.label == before for f in s)), default=0)
                if label in self.sizes[index]:  # it has size 1 here, so an axis of size 1 may be meant for it
                    units = [at for at, slot in enumerate(slots) if not slot and (at or not place)]
                    place = next((at for at in units if at >= place), units[-1] if units else place)
                    slots[place : place + bool(units)] = [[Factor(label, REST, 1)]]
                else:
                    slots.insert(place, [Factor(label, REST, 1)])
                placed.add(label)
        return slots

    def _place(self, index: int, slots: list[Slot]) -> dict[str, list[Slot]]:
        """Give each axis to the first zone that takes it, never going back to an outer one."""
        by_zone: dict[str, list[Slot]] = {zone: [] for zone in self.zones}
        ahead = self.operands[index].zones
        for slot in slots:
            if slot:
                allowed = self.allowed[slot[0].label]
                zone = next((zone for zone in ahead if zone in allowed), allowed[0])
            else:
                zone = next((zone for zone in ahead if zone not in self.axes.single or not by_zone[zone]), "")
            if zone and (slot or not self.axes.rigid):
                by_zone[zone].append(slot)
                ahead = ahead[max(ahead.find(zone), 0) :]
        return by_zone

    def _merge(self, zone: str, slots: list[Slot], squeeze: bool) -> list[Slot]:
        if zone in self.axes.single:
            return [[factor for slot in slots for factor in slot]]
        members = [label for label, allowed in self.allowed.items() if zone in allowed]
        if members and self.whole.issuperset(members):  # the operator counts the axes of such a zone
            return list(filter(None, slots))
        if not squeeze:
            return slots
        merged: list[Slot] = []
        for slot in filter(None, slots):
            if merged and self._may_share(merged[-1][-1], slot[0]):
                merged[-1] = merged[-1] + slot
            else:
                merged.append(slot)
        return merged

    def _accepts(self, frame: Frame) -> bool:
        slots = [slot for members in frame.slots.values() for slot in members]
        fixed = [factor.label for slot in slots for factor in slot if factor.label in self.axes.fixed]
        filled, zeros = self.axes.filled
        sizes = (self.size(0, factor) for zone in filled for slot in frame.slots[zone] for factor in slot)
        return (
            all(math.gcd(size, zeros) == 1 for size in sizes)
            and all(fewest <= len(frame.slots[zone]) <= most for zone, fewest, most in self.axes.spans)
            and all(self._may_share(*pair) for slot in slots for pair in pairwise(slot))
            and fixed == [label for label in self.axes.fixed if label in fixed]
        )

    def _layout(self, frame: Frame, index: int) -> Layout:
        min_rank, strides = self.operands[index].min_rank, self._strides[index]
        digits, dims = [], []
        for slot in frame.slots_of(index):
            dims.append(1)
            for factor in slot:
                if (size := self.size(index, factor)) > 1:
                    digits.append((size, factor.stride * strides[factor.label]))
                dims[-1] *= size
        while min_rank is not None and len(dims) > min_rank and dims[0] == 1:
            del dims[0]
        return Layout(orders.normal(digits), tuple(dims))


@memoized
def fitter_for(operands: tuple[Operand, ...], axes: Axes) -> Fitter:
    return Fitter(operands, axes)
