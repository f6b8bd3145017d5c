"""The one place that writes sizes into a graph, as Reshape targets or plain vectors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from onnx import TensorProto

from untranspose.ir.graph import Graph, Model, Value
from untranspose.ir.sizes import Expr, Shape, Size, exact_div, factorize, floor_div, lowest, minimum, product
from untranspose.ir.walks import reachable
from untranspose.shapes.arithmetic import Planner, Term, UnwritableError, constant, is_live
from untranspose.shapes.infer import infer_node


class Target(NamedTuple):
    """How to write a Reshape."""

    plan: Term
    allowzero: bool = False
    detour: Term | None = None  # set where an empty input needs other dims first, see `SizeWriter._detour`


def _is_recovered(source: Sequence[Size], shape: Sequence[Size], axis: int) -> bool:
    """Whether inference would recover this dim from a -1 in the target, rather than an opaque quotient."""
    if not source or not isinstance(shape[axis], Expr):
        return True
    total, others = product(source), product([*shape[:axis], *shape[axis + 1 :]])
    return total == product(shape) or floor_div(total, others) == shape[axis]


class SizeWriter:
    """Writes sizes with few nodes, which later calls share. The model's inputs must have been inferred."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._planner = Planner(model)
        self._written: dict[tuple[Graph, Term], Value] = {}
        self._positive: set[Expr] = set()  # factors that are not zero whenever the model runs at all

    def offer(self, value: Value) -> None:
        """Say that `value` is computed before all that is written from now on, so that it may be measured."""
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, Expr):
                if dim.least >= 1 and value.graph.owner is None and dim not in self._positive:
                    self._positive.update((dim, *factorize(dim)[1]))
                if not self.derivable(dim) and (value.producer is None or value.producer.op != "Transpose"):
                    self._planner.offer(value, axis, dim)

    def derivable(self, size: Size) -> bool:
        """Whether `size` can be written from the model's inputs alone."""
        return not isinstance(size, Expr) or self._planner.derivable(size)

    def is_literal(self, source_shape: Sequence[Size], shape: Sequence[Size]) -> bool:
        """Whether a Reshape between these shapes has a constant target."""
        return self._literal(source_shape, shape) is not None

    def vector(self, graph: Graph, sizes: Sequence[Size], source: Value | None = None) -> Value:
        """An int64 vector that holds `sizes`. `source` is one more value that may be measured."""
        return self.write(graph, self.plan_vector(graph, sizes, source))

    def reshape(self, graph: Graph, value: Value, shape: Sequence[Size], name: str = "") -> Value:
        """`value` in another shape with as many elements."""
        shape = tuple(shape)
        if value.shape == shape:
            return value
        target = self.plan_reshape(graph, value, shape)
        source = value if target.detour is None else self._detour(graph, value, len(shape), target.detour)
        sizes = self.write(graph, target.plan)
        result = graph.add("Reshape", source, sizes, name=name, **({"allowzero": 1} if target.allowzero else {}))
        result.dtype, result.shape = value.dtype, shape
        return result

    def plan_vector(self, graph: Graph, sizes: Sequence[Size], source: Value | None = None) -> Term:
        return self._planner.vector(graph, sizes, source)

    def plan_reshape(self, graph: Graph, value: Value, shape: Shape) -> Target:
        if self._model.opset < 5:
            raise UnwritableError("Reshape takes its target as an input only from opset 5")
        if value.shape is not None and (literal := self._literal(value.shape, shape)) is not None:
            return Target(constant(*literal[0]), literal[1])
        source = value.shape or ()
        entries = self._entries(source, shape)
        positive = self._positives(value.shape, shape)
        # A computed entry that turns out 0 means "copy", which is right only if the source has a 0 there too.
        unsafe = [
            axis
            for axis, entry in enumerate(entries)
            if not positive[axis]
            and (axis >= len(source) or (source[axis] != shape[axis] and exact_div(source[axis], entry) is None))
        ]
        # onnxruntime turns a lone computed entry into -1, which fails beside an empty dim: compute that one as well.
        measured = [entry if sure else dim for entry, dim, sure in zip(entries, shape, positive, strict=True)]
        options = [] if unsafe else [measured if any(isinstance(entry, Expr) for entry in entries) else entries]
        for axis, entry in enumerate(entries):
            is_gap = isinstance(entry, Expr) or axis in unsafe
            if is_gap and all(positive[:axis] + positive[axis + 1 :]) and _is_recovered(source, shape, axis):
                options.append([*entries[:axis], -1, *entries[axis + 1 :]])
        plans = []
        for option in options:
            with suppress(UnwritableError):
                plans.append(self.plan_vector(graph, option, value))
        if plans:
            return Target(min(plans, key=self.cost))
        plan = self.plan_vector(graph, shape, value)
        if self._model.opset >= 14:
            return Target(plan, allowzero=True)
        if self._model.opset < 8:
            raise UnwritableError("an empty tensor cannot be given this shape before opset 8")
        is_filled = product(minimum(dim, 1) for dim, sure in zip(shape, positive, strict=True) if not sure)
        return Target(plan, detour=self.plan_vector(graph, [1, *[is_filled] * (len(shape) - 1)], value))

    def _detour(self, graph: Graph, value: Value, rank: int, ones_or_zeros: Term) -> Value:
        """Before `allowzero`, a 0 in a target can only be copied: make all dims 0 if the tensor is empty."""
        column = graph.add("Reshape", value, graph.constant([-1, *[1] * (rank - 1)], "shape"))
        return graph.add("Expand", column, self.write(graph, ones_or_zeros))

    def _positives(self, source: Sequence[Size] | None, shape: Sequence[Size]) -> list[bool]:
        """For each dim of `shape`, whether it is surely not zero."""

        def is_positive(dim: Size) -> bool:
            if lowest(dim) >= 1:
                return True
            return dim != 0 and all(lowest(part) >= 1 or part in self._positive for part in factorize(dim)[1])

        if source is not None and all(map(is_positive, source)):
            return [True] * len(shape)
        return list(map(is_positive, shape))

    @staticmethod
    def _entries(source: Sequence[Size], shape: Sequence[Size]) -> list[Size]:
        """`shape`, with 0 for each symbolic dim that can be copied."""
        return [
            0 if isinstance(dim, Expr) and axis < len(source) and source[axis] == dim else dim
            for axis, dim in enumerate(shape)
        ]

    def _literal(self, source: Sequence[Size], shape: Sequence[Size]) -> tuple[list[int], bool] | None:
        """A constant target, and whether it needs `allowzero`."""
        entries = [entry if isinstance(entry, int) else -1 for entry in self._entries(source, shape)]
        if -1 not in entries and 0 not in shape:
            return entries, False
        zeros = [axis for axis, dim in enumerate(shape) if dim == 0 and (axis >= len(source) or source[axis] != 0)]
        if zeros and self._model.opset >= 14 and all(isinstance(dim, int) for dim in shape):
            return entries, True
        gaps = [axis for axis, entry in enumerate(entries) if entry == -1 or axis in zeros]
        positive = self._positives(source, shape)
        if len(gaps) > 1 or (gaps and not all(positive[: gaps[0]] + positive[gaps[0] + 1 :])):
            return None
        if gaps and not _is_recovered(source, shape, gaps[0]):
            return None
        return [-1 if axis in gaps else entry for axis, entry in enumerate(entries)], False

    def _lowered(self, step: Term) -> Term:
        """The ONNX operator for a step."""
        if step.op != "Measure":
            return step
        value, axes = step.inputs[0], step.numbers
        assert isinstance(value, Value)
        whole = Term("Shape", (value,))
        if axes == tuple(range(len(value.shape or ()))):
            return whole
        if self._model.opset >= 15 and axes == tuple(range(axes[0], axes[-1] + 1)):
            return Term("Shape", (value,), (axes[0], axes[-1] + 1))
        return Term("Gather", (whole, constant(*axes)))

    def cost(self, plan: Term) -> int:
        """How many nodes `plan` takes, if none has been written yet."""

        def operands(step: Term) -> list[Term]:
            return [self._lowered(inner) for inner in step.inputs if isinstance(inner, Term)]

        return sum(step.op != "Constant" for step in reachable([self._lowered(plan)], operands))

    def write(self, graph: Graph, plan: Term) -> Value:
        step = self._lowered(plan)
        scope: Graph | None = graph
        while scope is not None:
            value = self._written.get((scope, step))
            if value is not None and (is_live(value) if value.producer else value in scope.initializers):
                return value
            scope = scope.parent
        if step.op == "Constant":
            value = graph.constant(step.numbers, "shape")
        else:
            inputs = [self.write(graph, inner) if isinstance(inner, Term) else inner for inner in step.inputs]
            attributes = {"axis": 0} if step.op == "Concat" else dict(zip(("start", "end"), step.numbers, strict=False))
            node = graph.add_node(step.op, inputs, ["size"], **attributes)
            infer_node(node)
            node.stale = True  # a shape that the caller set by hand may yet be inferred otherwise
            value = node.output
            value.dtype = TensorProto.INT64
        self._written[graph, step] = value
        return value
