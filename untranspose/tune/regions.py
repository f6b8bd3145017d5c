"""The kinds of region in which a rule may be chosen, and a small model of each to measure it on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, helper

from untranspose import ir
from untranspose.analysis import range_of
from untranspose.choose.cost import is_fixed, work, work_of
from untranspose.choose.plan import region_of
from untranspose.errors import BadInputError
from untranspose.ir import Graph, Model, Node, Value
from untranspose.ir.sizes import nominal
from untranspose.rewrite import Match, Rule, find
from untranspose.runtime import Feed
from untranspose.shapes import infer_shapes
from untranspose.targets import Target

_MOST_BYTES = 2**32  # that a region reads and writes
_REACH = 2  # steps from a match to the neighbours that may fuse with it, or set the layout of its operands


@dataclass
class Region:
    kind: str
    match: Match  # the first of its kind
    rules: list[Rule] = field(default_factory=list)  # whose patterns match it
    time: float = 0  # of all of its kind, as estimated


def find_regions(model: Model, rules: Sequence[Rule], sizes: Mapping[str, int], target: Target) -> list[Region]:
    """The most time first. A rule that needs finite values is left out for a kind unless all of that kind have them."""
    regions: dict[str, Region] = {}
    unsafe: set[tuple[str, Rule]] = set()
    for node in model.graph.walk():
        matches = {rule: next(find(rule.pattern, node), None) for rule in rules if node.op in rule.pattern.roots}
        found: dict[str, Region] = {}
        for rule, match in matches.items():
            if match is not None and _can_be_cut(match.nodes):
                kind = region_of(match.nodes, sizes)
                found[kind] = region = regions.setdefault(kind, Region(kind, match))
                if not all(range_of(match[name]).is_finite for name in rule.finite):
                    unsafe.add((kind, rule))
                region.rules = [each for each in dict.fromkeys([*region.rules, rule]) if (kind, each) not in unsafe]
        for region in found.values():
            region.time += work_of(region.match.nodes, sizes, target).time
    return sorted(regions.values(), key=lambda region: -region.time)


def cut_out(match: Match, sizes: Mapping[str, int]) -> tuple[Model, Feed] | None:
    """The match and its neighbours as a model of fixed sizes, and inputs for it.

    Nominal sizes are guesses, which need not fit each other or the memory. Then it is the match alone, or None.
    """
    for nodes in (_with_neighbours(match.nodes, sizes), dict.fromkeys(match.nodes)):
        if work_of(nodes, sizes).bytes <= _MOST_BYTES:
            with suppress(BadInputError):
                return _as_model(nodes, match.root.graph, sizes)
    return None


def _as_model(nodes: Mapping[Node, None], home: Graph, sizes: Mapping[str, int]) -> tuple[Model, Feed]:
    whole = home.model
    shapes = {value: [nominal(size, sizes) for size in value.shape or ()] for value in _operands(nodes)}
    random = np.random.default_rng(0)
    numbers = {value: random.random(shape, np.float32) for value, shape in shapes.items()}
    shapes = {value: shape for value, shape in shapes.items() if not is_fixed(value)}
    inputs = [helper.make_tensor_value_info(value.name, value.dtype, shape) for value, shape in shapes.items()]
    opsets = [helper.make_opsetid(domain, version) for domain, version in whole.opsets.items()]
    empty = helper.make_graph([], "region", inputs, [])
    model = ir.load(helper.make_model(empty, opset_imports=opsets, ir_version=max(whole.ir_version, 4)))
    graph, copies = model.graph, dict(zip(shapes, model.graph.inputs, strict=True))
    for node in (node for node in home if node in nodes):
        for value in filter(None, node.inputs):
            if value not in copies:
                copies[value] = graph.constant(value.tensor or numbers[value], value.name)
        operands = [value and copies[value] for value in node.inputs]
        twin = graph.add_node(node.op, operands, [value.name for value in node.outputs], **node.attributes)
        copies.update(zip(node.outputs, twin.outputs, strict=True))
    results = (value for node in nodes for value in node.outputs if not nodes.keys() >= set(value.readers))
    graph.sink.set_inputs(copies[value] for value in results)
    infer_shapes(model)
    return model, {value.name: numbers[value] for value in shapes}


def _with_neighbours(matched: Sequence[Node], sizes: Mapping[str, int]) -> dict[Node, None]:
    """The neighbours take no more time than the match, so that a change in the match can still be measured."""
    nodes, room = dict.fromkeys(matched), work_of(matched, sizes).time
    for _ in range(_REACH):
        for other in [other for node in nodes for other in _neighbours(node)]:
            if other not in nodes and _can_be_cut([other]) and (time := work(other, sizes).time) <= room:
                nodes[other], room = None, room - time
    return nodes


def _neighbours(node: Node) -> Iterator[Node]:
    readers = (reader for value in node.outputs for reader in value.readers)
    producers = (value.producer for value in node.inputs if value and not is_fixed(value))
    return (other for other in (*readers, *producers) if other is not None and other in node.graph)


def _operands(nodes: Iterable[Node]) -> dict[Value, None]:
    """What these nodes read from others, constants aside."""
    inside = dict.fromkeys(nodes)
    read = (value for node in inside for value in node.inputs if value)
    return dict.fromkeys(value for value in read if value.tensor is None and value.producer not in inside)


def _can_be_cut(nodes: Sequence[Node]) -> bool:
    """Whether all their inputs are floats, for which random values will do. Sizes and indices need real ones."""
    are_data = all(value.dtype == TensorProto.FLOAT and value.shape is not None for value in _operands(nodes))
    return are_data and not any(node.subgraphs or "::" in node.op for node in nodes)
