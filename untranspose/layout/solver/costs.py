"""The time of a move, and what a layout adds to the time of an operator, in the unit of `choose.cost`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import NamedTuple

from onnx import TensorProto

from untranspose.choose.cost import move_time
from untranspose.ir import Graph, Model, Value
from untranspose.layout.forms.frames import Frame, Layout
from untranspose.layout.memory import orders
from untranspose.layout.memory.chains import ChainWriter, Link, chain, is_swap, route
from untranspose.layout.memory.codes import SizeCodes
from untranspose.layout.memory.orders import Order
from untranspose.ops.types import FLOAT8S
from untranspose.shapes import SizeWriter
from untranspose.targets import Target

FORBIDDEN = 4e15

# Tie-breakers: each is far below the one before, and all are below the time to move one byte.
PER_TRANSPOSE = 2**-1
PER_RESHAPE = 2**-8
PER_CHANGE = 2**-12

SWAPS = "move-as-swaps"  # the one form that belongs to moves, and not to an operator
SAFE_RANK = 5
NOMINAL_TRIPS = 8

_MOST_MOVES = 64  # of its operands; no chain of slow Transposes around an operator takes longer
_SMALL = 4096  # elements; below this, the time to start an operator hides the effect of its layout


class Price(NamedTuple):
    cost: float
    moves: tuple[Order, ...]


def repeats(graph: Graph) -> int:
    """How often a graph is taken to run for each run of the model."""
    if graph.owner is None:
        return 1
    return repeats(graph.owner.graph) * (1 if graph.owner.op == "If" else NOMINAL_TRIPS)


class Pricing:
    """The costs of one model on one target."""

    def __init__(self, model: Model, target: Target, sizes: Mapping[str, int]) -> None:
        self.target = target
        self.writer = SizeWriter(model)
        self.codes = SizeCodes(sizes, self.writer.derivable, computes=model.opset >= 8)
        self.codes.divisions.learn(model.graph, self.writer.derivable)
        self.chains = ChainWriter(self.codes, self.writer)
        self._opset = model.opset
        values = [*model.graph.inputs, *(value for node in model.graph.walk() for value in node.outputs)]
        self.max_rank = max([SAFE_RANK, *(len(value.shape) for value in values if value.shape)])
        self.transpose_rank = min(self.max_rank, target.rank_of("Transpose") or self.max_rank)
        self._prices: dict[tuple[Order, int], Price] = {}
        self._links: dict[tuple[Layout, Layout, int], tuple[Link, ...] | None] = {}
        self._overheads: dict[tuple[Frame, str], float] = {}

    def as_written(self, move: Order, dtype: int) -> Price:
        """The price of a move that is made in one step, as far as the target's rank allows."""
        return self._priced(route(move, self.transpose_rank) or route(move, self.max_rank) or (move,), dtype)

    def price(self, move: Order | None, dtype: int) -> Price:
        """The cheapest way to make a move."""
        if move is None:
            return Price(FORBIDDEN, ())
        if orders.is_identity(move):
            return Price(0, ())
        if (move, dtype) not in self._prices:
            options = [self.as_written(move, dtype)]
            surcharge = self.target.price_of(SWAPS)
            if surcharge is not None and (swaps := route(move, self.transpose_rank, swaps_only=True)):
                extra = max(surcharge, 0) * self.as_swap(move, dtype)
                options.append(Price(self._priced(swaps, dtype).cost + extra, swaps))
            self._prices[move, dtype] = min(options, key=lambda price: price.cost)
        return self._prices[move, dtype]

    def as_swap(self, move: Order, dtype: int) -> float:
        """The cost of a move at the best speed. A tie goes to the move that does not grow with the batch."""
        count = orders.elements(move)
        tie = PER_TRANSPOSE * (1 + self.codes.batches(count))
        return move_time(self.target, self.codes.nominal(count), dtype) + tie

    def _priced(self, moves: tuple[Order, ...], dtype: int) -> Price:
        costs, count = self.target.costs, self.codes.nominal(orders.elements(moves[0]))
        total = len(moves) * self.as_swap(moves[0], dtype)
        for move in moves:
            if count >= _SMALL and not is_swap(move):
                size, stride = move[-1]
                run = self.codes.nominal(size) if stride == 1 else 1
                total += move_time(self.target, count, dtype) * min(costs.general_run / run, costs.general_limit)
        return Price(total, moves)

    def links(self, source: Layout, wanted: Layout, dtype: int) -> tuple[Link, ...] | None:
        """The nodes that bring a tensor from one layout to another; None where they cannot be written or run."""
        key = source, wanted, dtype
        if key not in self._links:
            price = self.price(orders.between(source.order, wanted.order), dtype)
            links = chain(source.dims, price.moves, wanted.dims, self.transpose_rank)
            is_writable = all(link.perm or self.codes.is_writable(link.dims) for link in links)
            is_fine = price.cost < FORBIDDEN and is_writable and (not links or self.has_kernels(dtype))
            self._links[key] = links if is_fine else None
        return self._links[key]

    def has_kernels(self, dtype: int) -> bool:
        """Whether Transpose and Reshape take this type in this opset."""
        if dtype in FLOAT8S:
            return self._opset >= 21
        return dtype <= TensorProto.UINT64 or (dtype == TensorProto.BFLOAT16 and self._opset >= 13)

    def overhead(self, frame: Frame, op: str) -> float:
        """The part of an operator's time that depends on its layout and form."""
        if (key := (frame, op)) not in self._overheads:
            self._overheads[key] = move_time(self.target, self._extra_elements(frame, op)) * self.target.costs.weight
        return self._overheads[key]

    def outweighing(self, frame: Frame) -> float:
        """A time above that of any Transposes around an operator, and yet far below `FORBIDDEN`."""
        return _MOST_MOVES * move_time(self.target, sum(self.codes.count(each.dims) for each in frame.layouts))

    def unfused(self, value: Value) -> float:
        """The time of one elementwise operator on `value` that is no longer fused."""
        count = self.codes.count(self.codes.dims(value) or ())
        return move_time(self.target, count) * self.target.costs.unfused * (count >= _SMALL)

    def longer_loop(self, frame: Frame, op: str, index: int) -> Layout | None:
        """The layout of one operand that gives the longest inner loop. None unless that could pay for two moves."""
        dims = frame.layouts[index].dims
        count = self.codes.count(dims)
        if frame.fitter.is_broadcast[index] or self.overhead(frame, op) < 2 * move_time(
            self.target, max(count, _SMALL)
        ):
            return None
        kinds = [slot and frame.fitter.kind[slot[0].label] for slot in frame.slots_of(index)[-len(dims) :]]
        stretches = [list(axes) for _, axes in groupby(range(len(dims)), kinds.__getitem__)]
        longest = max(stretches, key=lambda axes: self.codes.count(tuple(dims[axis] for axis in axes)))
        perm = (*(axis for axis in range(len(dims)) if axis not in longest), *longest)
        return Layout(orders.transposed(dims, perm), tuple(dims[axis] for axis in perm))

    def _extra_elements(self, frame: Frame, op: str) -> float:
        fitter, costs = frame.fitter, self.target.costs
        axes = fitter.axes
        counts = [self.codes.count(layout.dims) for layout in frame.layouts]
        count = max(counts)
        if count < _SMALL:
            return 0
        index = counts.index(count)
        factors = [factor for slot in reversed(frame.slots_of(index)) for factor in reversed(slot)]
        sized = [(factor.label, self.codes.nominal(fitter.size(index, factor))) for factor in factors]

        def stretches(key: Callable[[str], object]) -> list[tuple[object, int]]:
            """Runs of like factors with their lengths, innermost first."""
            runs = groupby((entry for entry in sized if entry[1] > 1), lambda entry: key(entry[0]))
            return [(kind, math.prod(size for _, size in run)) for kind, run in runs] or [(False, 1)]

        roles = stretches(lambda label: label in axes.along)
        (is_along, inner), is_strided = roles[0], any(role for role, _ in roles[1:])
        loop = 0.0
        if axes.loop == "broadcast":
            loop = costs.broadcast_run * count / stretches(fitter.kind.__getitem__)[0][1]
        elif axes.loop == "copy":
            loop = costs.copy_run * counts[-1] / math.prod(length for _, length in roles[: 2 - bool(is_along)])
        elif axes.loop == "reduce":
            loop = count * (costs.reduce_run / inner + costs.strided_reduce * is_strided)
        elif axes.loop == "gather":
            loop = costs.gather_run * counts[-1] / (1 if is_along else inner)
        elif axes.loop == "columns":
            loop = costs.broadcast_run * count / (1 if is_along else inner)
        strided = self.target.strided.get(op, axes.strided) * is_strided
        by_output = axes.surcharge + self._unit_tail(frame, counts)
        return counts[-1] * by_output + count * strided + max(loop - costs.overlooked * count, 0)

    def _unit_tail(self, frame: Frame, counts: list[int]) -> float:
        """What a last axis of size 1 adds for each element of the result. Some kernels loop over that axis."""
        if frame.layouts[-1].dims[-1:] != (1,) or counts[-1] < _SMALL:
            return 0
        if frame.fitter.axes.loop == "broadcast":
            return self.target.costs.broadcast_run * (1 in counts)  # onnxruntime then applies a scalar one by one
        return self.target.costs.narrow_image * (len(frame.slots.get("s", ())) > 1)
