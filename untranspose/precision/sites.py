"""The places in a model whose precision is chosen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from onnx import TensorProto

from untranspose.analysis import is_trained_layer
from untranspose.analysis.layers import Layer, plain_layer
from untranspose.ir import Model, Node, Value, substitute
from untranspose.ir.walks import origin, upstream
from untranspose.ops.edges import DECIDING_INPUTS, EDGES, Edge
from untranspose.ops.traits import (
    ABSORBED_BY_QUANTIZERS,
    CASTS,
    COPIES,
    DEQUANTIZERS,
    ELEMENTWISE,
    MEASURES,
    PASSED_BY_QUANTIZERS,
    RUN_IN_INT8,
)
from untranspose.shapes import infer_shapes

_SMALLEST_TABLE = 4096  # elements


class Kind(Enum):
    DENSE = auto()  # a MatMul or Gemm
    CONV = auto()
    TABLE = auto()  # a Gather of embeddings
    BETWEEN = auto()  # an operator that is worth narrowing only to stay narrow from one layer to the next


@dataclass(frozen=True, eq=False)
class Site:
    kind: Kind
    nodes: tuple[Node, ...]  # the operator, and then any Add of a bias and any Relu or Clip that runtimes fuse with it
    layer: Layer | None = None

    @property
    def name(self) -> str:
        """The name of its result. Unlike the names of nodes, that survives other passes and a change of opset."""
        return self.result.name

    @property
    def result(self) -> Value:
        return self.nodes[-1].output

    @property
    def operands(self) -> list[Value]:
        """The floats that it reads at run time."""
        inputs = self.nodes[0].inputs
        return [value for value in inputs if value and value.tensor is None and value.dtype == TensorProto.FLOAT]

    @property
    def is_product(self) -> bool:
        """Whether it is a layer that one MatMul can compute, from its input's positions or patches."""
        return self.layer is not None and self.layer.is_plain and self.layer.group == 1

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a layer that maps each position by itself."""
        return self.layer is not None and self.layer.is_plain and self.layer.window is None

    @property
    def activation(self) -> tuple[Node, ...]:
        return self.nodes[len(self.layer.nodes) if self.layer else 1 :]

    def within(self, values: Mapping[str, Value]) -> Site:
        """The same site in a copy of the model, whose values these are."""
        twins = {node: twin for node in self.nodes if (twin := values[node.output.name].producer)}
        layer = self.layer and replace(self.layer, nodes=tuple(twins[node] for node in self.layer.nodes))
        return Site(self.kind, tuple(twins.values()), layer)


def split_residuals(model: Model) -> None:
    """Give a computed value that a Gemm adds an Add of its own, so that the product is a plain layer."""
    for node in list(model.graph) if model.opset >= 11 else ():
        residual = node.input(2) if node.op == "Gemm" and node.attributes.get("beta", 1) == 1 else None
        if residual and residual.tensor is None and node.operand(1).tensor is not None:
            product = model.graph.add("Gemm", *node.inputs[:2], name=f"{node.output.name}_product", **node.attributes)
            substitute(node.output, model.graph.add("Add", product, residual), is_new=True)
    infer_shapes(model)


def find_layers(model: Model, spared: set[Node]) -> list[Site]:
    """The layers and tables of the main graph, in running order."""
    sites = (_layer_site(node) or _table_site(node) for node in model.graph if node not in spared)
    return [site for site in sites if site and spared.isdisjoint(site.nodes)]


def find_between(model: Model, spared: set[Node], layers: Iterable[Site], ops: frozenset[str]) -> list[Site]:
    """The nodes of these operators that read what the `layers`, or others of them, compute."""
    taken = {node for site in layers for node in site.nodes}
    found = []
    for node in model.graph:
        if node.op not in ops or node in taken or node in spared or not _is_plain_float(node):
            continue
        if (node.op == "Div" and node.operand(1).tensor is None) or (node.op == "Mul" and len({*node.inputs}) == 1):
            continue  # the steps of a normalization, which span too wide a range
        site = Site(Kind.BETWEEN, (node, *(_fused_activation(node.output) if ops is RUN_IN_INT8 else ())))
        if any(value.producer in taken for value in site.operands) and spared.isdisjoint(site.nodes):
            found.append(site)
            taken.update(site.nodes)
    return found


def never_narrowed(model: Model) -> set[Node]:
    """What decides a size, an index or a branch, what computes angles and masks, and what is quantized already."""
    deciding = upstream((value for node in model.graph.walk() for value in _deciding_inputs(node)), MEASURES)
    spared = {value.producer for value in deciding if value.producer}
    of_data = {value for value in model.graph.inputs if value.tensor is None and value.dtype == TensorProto.FLOAT}
    for node in model.graph:
        if _table_site(node) or is_trained_layer(node) or (node.op not in MEASURES and of_data & {*node.needs()}):
            of_data.update(node.outputs)
        else:
            spared.add(node)
        if reads_quantized(node):
            spared.add(node)
    return spared


def reads_quantized(node: Node) -> bool:
    return any(value and value.producer and value.producer.op in DEQUANTIZERS for value in node.inputs)


def rounded_on_cpu(model: Model) -> set[Node]:
    """The nodes which, in int8, would make an NPU's compiler leave something to the CPU.

    The CPU quantizes a model's inputs and dequantizes its outputs, even across views. And the compiler takes Erf
    only within a Gelu, which it does not recognize behind a DequantizeLinear.
    """
    graph = model.graph
    scalings = (node.operand().producer for node in graph if node.op == "Erf")
    ends = [*graph.outputs, *(value for node in scalings if node for value in node.inputs if value)]
    found = {node for value in ends if (node := origin(value, PASSED_BY_QUANTIZERS).producer)}
    fed = {value for value in graph.inputs if value.tensor is None and value.dtype == TensorProto.FLOAT}
    return found | {
        node for node in graph if any(origin(each, PASSED_BY_QUANTIZERS) in fed for each in node.inputs if each)
    }


def _deciding_inputs(node: Node) -> Iterator[Value]:
    first = DECIDING_INPUTS.get(node.op)
    if first is not None:
        yield from filter(None, node.inputs[first])
    if node.op == "Loop":
        yield node.attributes["body"].outputs[0]


def _is_plain_float(node: Node) -> bool:
    return len(node.outputs) == 1 and node.output.dtype == TensorProto.FLOAT and node.output.shape is not None


def _layer_site(node: Node) -> Site | None:
    layer = Layer.of(node) if _is_plain_float(node) else None
    if layer is None or node.operand().tensor is not None or not node.operand().shape:
        return None
    is_conv = node.op == "Conv" and (layer.bias is not None or node.input(2) is None)
    if not (layer.is_plain or is_conv):
        return None
    reader = node.output.only_reader
    if node.op == "MatMul" and reader and (biased := plain_layer(reader.output)) and biased.nodes[0] is node:
        layer = biased
    if is_conv:
        return Site(Kind.CONV, (node, *_fused_activation(node.output)), layer)
    return Site(Kind.DENSE, layer.nodes, layer)


def _table_site(node: Node) -> Site | None:
    table = node.operand().tensor if node.op == "Gather" and _is_plain_float(node) else None
    if table is None or len(table.shape) != 2 or table.size < _SMALLEST_TABLE or node.attributes.get("axis", 0):
        return None
    return None if _holds_positions(node) else Site(Kind.TABLE, (node,))


def _holds_positions(gather: Node) -> bool:
    """Whether the table is one of angles, or of their sines or cosines."""
    table = gather.operand().tensor
    assert table is not None
    if any(Edge.LARGE in EDGES.get(reader.op, {}).values() for reader in gather.output.readers):
        return True
    return table.size <= 1 << 24 and bool(0.999 < np.abs(table.numpy()).max() <= 1)


def _fused_activation(value: Value) -> tuple[Node, ...]:
    reader = value.only_reader
    if reader is None or reader.op not in ABSORBED_BY_QUANTIZERS:
        return ()
    return (reader,) if all(not bound or bound.tensor for bound in reader.inputs[1:]) else ()


def too_wide_for_float16(model: Model) -> set[Node]:
    """The nodes that read a constant which is too large or too small for float16, and those that depend on its size.

    A mask's huge value is followed through elementwise operators and copies. A tiny epsilon is followed up to the
    division that it protects.
    """
    huge, guarded, found, half = set[Value](), set[Value](), set[Node](), np.finfo(np.float16)
    for node in model.graph:
        numbers = [*filter(None, node.inputs)]
        peaks = [peak for peak in map(_peak, numbers) if peak]
        onward = node.outputs if node.op in ELEMENTWISE | COPIES | CASTS | {"Trilu"} else ()
        if huge.intersection(numbers) or not all(peak <= float(half.max) for peak in peaks):
            found.add(node)
            huge.update(onward)
        elif guarded.intersection(numbers) or any(peak < float(half.smallest_normal) for peak in peaks):
            found.add(node)
            guarded.update(onward if sum(value.tensor is None for value in numbers) == 1 else ())
        elif node.op == "ConstantOfShape" and "value" in node.attributes:
            is_huge = abs(node.attributes["value"].numpy().item()) > float(half.max)
            huge.update(node.outputs if is_huge else ())
    return found


def _peak(value: Value) -> float:
    """The largest magnitude in a float32 constant, and otherwise 0."""
    if value.tensor is None or value.dtype != TensorProto.FLOAT:
        return 0
    return float(np.abs(value.tensor.numpy()).max(initial=0))
