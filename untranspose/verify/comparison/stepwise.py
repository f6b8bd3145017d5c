"""Comparing piece by piece, for a model that amplifies rounding so much that its outputs cannot be compared.

A vocoder's phase or a near tie makes even the original disagree with itself. So each piece of the new model that is
not literally the original's is fed the original's own values, and no error is carried from one piece to the next.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from untranspose.ir import Model, Tensor, Value
from untranspose.ir.elements import element_type
from untranspose.ir.tensor import Array
from untranspose.verify.cases import Case, values_by_name
from untranspose.verify.interface import Edge
from untranspose.verify.runner import Runner
from untranspose.verify.staging import StagedModel
from untranspose.verify.tolerance import Tolerance, compare


def redefined(old: Mapping[str, Value], new: Mapping[str, Value]) -> list[str]:
    """The values that the new model computes differently. Only these can be the first to differ."""
    return [name for name, value in new.items() if name in old and not _same_definition(old[name], value)]


def _same_definition(old: Value, new: Value) -> bool:
    before, after = old.producer, new.producer
    if before is None or after is None:
        return before is after and _same(old.graph.initializers.get(old), new.graph.initializers.get(new))
    return (
        before.op == after.op
        and "::" not in after.op  # the body of a local function may have changed
        and before.outputs.index(old) == after.outputs.index(new)
        and [value and value.name for value in before.inputs] == [value and value.name for value in after.inputs]
        and before.attributes.keys() == after.attributes.keys()
        and all(_same(content, after.attributes[name]) for name, content in before.attributes.items())
    )


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old is not new:
        return (old.dtype, old.shape) == (new.dtype, new.shape) and np.array_equal(old.numpy(), new.numpy())
    return bool(old == new)  # subgraphs are never equal


def agree_stepwise(
    original: Case, candidate: Case, seeded_like: StagedModel, tolerance: Tolerance, edges: Sequence[Edge]
) -> bool:
    """Whether each redefined value matches the original's, when it is computed from the original's earlier values."""
    old, new = values_by_name(original.model.graph), values_by_name(candidate.model.graph)
    moved = {edge.name: edge for edge in edges}
    suspects = dict.fromkeys(redefined(old, new))
    for name in moved:  # these keep their names, though not their data
        suspects |= {value.name: None for node in new[name].readers for value in node.outputs if value.name in old}
        suspects |= {name: None} if new[name].producer else {}
    if not suspects or original.model.opset != candidate.model.opset:
        return False

    pieces = candidate.showing(list(suspects))
    shared = {name for name, value in old.items() if value.producer and value.tensor is None and name not in moved}
    cuts = _first_shared(pieces.model, shared)
    data = original.evaluate(list(dict.fromkeys([*suspects, *(value.name for value in cuts)])), seeded_like)
    feed = dict(pieces.fitted_options().test_data)
    for value in cuts:
        if isinstance(array := data[value.name], np.ndarray):
            feed[_feed_readers(value, array)] = array
    pieces = pieces.showing(list(suspects))
    with Runner(StagedModel(pieces.model, like=seeded_like), original.options) as runner:
        results = dict(zip(suspects, runner.run(feed), strict=True))
    results |= {name: edge.to_old(results[name]) for name, edge in moved.items() if name in results}
    return not any(compare(data[name], result, tolerance, nudged=[]).problem for name, result in results.items())


def _first_shared(model: Model, shared: set[str]) -> list[Value]:
    """Going back from the outputs, the first values that the original has too."""
    cuts: dict[Value, None] = {}
    nodes = [value.producer for value in model.graph.outputs if value.producer is not None]
    seen = set(nodes)
    for node in nodes:
        for value in node.needs():
            if value.name in shared:
                cuts[value] = None
            elif value.producer is not None and value.producer not in seen:
                seen.add(value.producer)
                nodes.append(value.producer)
    return list(cuts)


def _feed_readers(value: Value, array: Array) -> str:
    """Let the nodes that read `value` read a new input, whose name is returned."""
    graph = value.graph
    fed = Value(graph, graph.model.fresh_name(value.name))
    fed.declared = helper.make_tensor_value_info(fed.name, element_type(array.dtype), None)
    graph.inputs.append(fed)
    for reader, position in list(value.uses):
        if reader is not graph.sink:
            reader.set_input(position, fed)
    return fed.name
