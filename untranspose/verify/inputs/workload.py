"""How long a run at given shapes takes on a nominal machine. Runs are planned by this, and never by the clock."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from functools import cache, partial

import onnx

from untranspose.choose.cost import bytes_of, running, work
from untranspose.ir import Model, Node, Value
from untranspose.ir.sizes import UNKNOWN_SIZE, Shape, nominal, symbols
from untranspose.layout.traffic import has_known_size
from untranspose.shapes import declared_shape

Shapes = Mapping[str, tuple[int, ...]]

MOST_ELEMENTS = 2**23  # of the inputs of a run whose sizes we choose
_RATE = 4e10  # multiply-adds in a second: two cores, with onnxruntime's optimizations off
_ELEMENT_SECONDS, _BYTE_SECONDS = 2e-8, 5e-9  # to make and send an input, and to fetch and compare an output


class Workload:
    """Estimates run time from one copy of each distinct node, without keeping the model in memory."""

    def __init__(self, model: Model) -> None:
        """The shapes of `model` must be inferred."""
        self._dims = [
            (name, value.name, axis)
            for value in model.graph.inputs
            for axis, size in enumerate(declared_shape(value) or ())
            for name in symbols(size)
        ]
        self._graph, known = Model(onnx.ModelProto()).graph, {name: 1 for name, _, _ in self._dims}
        self._values: dict[tuple[int, Shape], Value] = {}  # by type and shape
        self._outputs = list(map(self._bare, model.graph.outputs))
        self._counts: Counter[tuple[Node, bool]] = Counter()
        self._seconds: dict[tuple[int, ...], float] = {}
        twins: dict[object, Node] = {}
        for node in running(model.graph.walk()):
            inputs = tuple(value and self._bare(value) for value in node.inputs)
            outputs = tuple(map(self._bare, node.outputs))
            if (key := (node.op, inputs, outputs)) not in twins:
                twins[key] = twin = Node(self._graph, node.op)
                twin.inputs, twin.outputs = inputs, outputs
                twin.attributes = {name: one for name, one in node.attributes.items() if isinstance(one, int | str)}
            self._counts[twins[key], all(has_known_size(value, known) for value in node.outputs[:1])] += 1

    def _bare(self, value: Value) -> Value:
        if (node := value.producer) and node.op == "If":  # where its branches disagree, its own sizes are unknown
            results = (graph.outputs[node.outputs.index(value)] for graph in node.subgraphs)
            return self._bare(max(results, key=lambda result: bytes_of(result, {})))
        twin = self._values.setdefault((value.dtype, value.shape or ()), Value(self._graph, "bare"))
        twin.dtype = value.dtype
        return twin

    def seconds(self, shapes: Shapes) -> float:
        sizes: dict[str, int] = {}
        for name, source, axis in self._dims:
            sizes[name] = max(sizes.get(name, 1), *shapes.get(source, ())[axis : axis + 1], 1)
        if (key := tuple(sizes.values())) not in self._seconds:
            self._seconds[key] = self._seconds_at(sizes)
        return self._seconds[key] + _ELEMENT_SECONDS * elements(shapes)

    def _seconds_at(self, sizes: Mapping[str, int]) -> float:
        number = cache(partial(nominal, sizes=sizes))
        for (_, shape), value in self._values.items():
            value.shape = tuple(map(number, shape))
        # A data-dependent size, such as the frames of generated speech, is assumed to grow with the longest input.
        growth = max(1, max(sizes.values(), default=1) / UNKNOWN_SIZE)
        kinds = self._counts.items()
        time = sum(work(node, {}).time * count * (1 if is_known else growth) for (node, is_known), count in kinds)
        return time / _RATE + _BYTE_SECONDS * sum(bytes_of(value, {}) for value in self._outputs)


def elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
