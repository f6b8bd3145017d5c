"""One estimate of what a node takes to run, at nominal sizes. Restructuring rules decide by it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from untranspose.ir import Model, Node, Value
from untranspose.ir.elements import element_bits
from untranspose.ir.sizes import nominal
from untranspose.ops.traits import MEASURES, RANDOM, RESHAPES, names
from untranspose.rewrite.builder import Builder
from untranspose.rewrite.match import require

# Times on one CPU core, counted in the multiply-adds that a large MatMul does meanwhile.
_BYTE_TIME = 2
_NODE_TIME = 50_000
_SCATTER_BYTES = 20  # a ConvTranspose stores each product of a pixel and a tap, and then adds it into place

_CONVS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}  # and the position of the weights
_PRODUCTS = names("MatMul MatMulInteger QLinearMatMul")
_PICKS = names("Gather GatherElements GatherND Slice")  # they read no more than they write
_FREE = RESHAPES | MEASURES | {"Constant"}
_FIXED_DEPTH = 8
_LEAST_GAIN = 0.1  # as a share of what is replaced; the estimate is no finer than this


@dataclass(frozen=True)
class Work:
    multiply_adds: int = 0  # of products and convolutions; other operators wait for memory
    bytes: int = 0  # read and written
    nodes: int = 0

    def __add__(self, other: Work) -> Work:
        return Work(self.multiply_adds + other.multiply_adds, self.bytes + other.bytes, self.nodes + other.nodes)

    @property
    def time(self) -> int:
        """All of it as one number, in multiply-adds."""
        return self.multiply_adds + _BYTE_TIME * self.bytes + _NODE_TIME * self.nodes


def work(node: Node, sizes: Mapping[str, int]) -> Work:
    """What one run of `node` takes, without its subgraphs. A value of unknown rank counts as one element."""
    if node.op in _FREE:
        return Work(nodes=int(node.op != "Constant"))
    written = sum(bytes_of(value, sizes) for value in node.outputs if value.name)
    read = sum(bytes_of(value, sizes) for value in set(node.inputs) if value)
    read = min(read, written) if node.op in _PICKS else read
    multiply_adds = _multiply_adds(node, sizes)
    scattered = multiply_adds // max(_dims(node.operand(1), sizes)[0], 1) if node.op == "ConvTranspose" else 0
    return Work(multiply_adds, read + written + _SCATTER_BYTES * scattered, 1)


def work_of(nodes: Iterable[Node], sizes: Mapping[str, int]) -> Work:
    """The sum over nodes in running order, less what follows from constants alone: runtimes compute that at load."""
    return sum((work(node, sizes) for node in running(nodes)), Work())


def running(nodes: Iterable[Node]) -> Iterator[Node]:
    """Those of `nodes` that do not follow from constants alone."""
    folded = set[Value]()
    for node in nodes:
        if _is_pure(node) and all(value.tensor is not None or value in folded for value in node.inputs if value):
            folded.update(node.outputs)
        else:
            yield node


def is_fixed(value: Value, depth: int = _FIXED_DEPTH) -> bool:
    """Whether `value` is a constant, or follows from constants alone in a few steps."""
    if value.tensor is not None or (node := value.producer) is None:
        return value.tensor is not None
    return depth > 0 and _is_pure(node) and all(is_fixed(each, depth - 1) for each in node.inputs if each)


def _is_pure(node: Node) -> bool:
    return bool(node.inputs) and node.op not in RANDOM and not node.subgraphs


def total_work(model: Model, sizes: Mapping[str, int]) -> Work:
    """The sum over all graphs, with each subgraph counted once."""
    return work_of(model.graph.walk(), sizes)


def built_for(build: Builder, *results: Value) -> list[Node]:
    """The nodes of the present attempt that `results` need, in running order."""
    needed, nodes = set(results), dict[Node, None]()
    for value in reversed(build.made):
        if value in needed and value.producer is not None:
            nodes[value.producer] = None
            needed.update(filter(None, value.producer.inputs))
    return list(reversed(nodes))


def require_less_work(build: Builder, replaced: Iterable[Node], *results: Value) -> None:
    """Decline unless what was built for `results` takes clearly less time than the nodes that then go."""
    old = sum((work(node, build.sizes) for node in set(replaced)), Work())
    new = work_of(built_for(build, *results), build.sizes)
    saved, overhead = old.time - new.time, _NODE_TIME * old.nodes
    require(saved > _LEAST_GAIN * (old.time - overhead), "the work would not fall by a tenth")


def _dims(value: Value, sizes: Mapping[str, int]) -> list[int]:
    return [nominal(size, sizes) for size in value.shape or ()] or [1]


def bytes_of(value: Value, sizes: Mapping[str, int]) -> int:
    return math.prod(_dims(value, sizes)) * element_bits(value.dtype) // 8


def _multiply_adds(node: Node, sizes: Mapping[str, int]) -> int:
    def dims(position: int) -> list[int]:
        return _dims(node.operand(position), sizes)

    results = math.prod(_dims(node.output, sizes)) if node.outputs else 0
    if node.op in _CONVS:
        return results * math.prod(dims(_CONVS[node.op])[1:])
    if node.op in _PRODUCTS:
        return results * dims(0)[-1]
    match node.op:
        case "ConvTranspose":
            return math.prod(dims(0)) * math.prod(dims(1)[1:])
        case "Gemm":
            return results * dims(0)[0 if node.attributes.get("transA") else -1]
        case "RNN" | "GRU" | "LSTM":
            return math.prod(dims(0)[:2]) * (math.prod(dims(1)) + math.prod(dims(2)))
        case "Attention":
            past = _dims(keys, sizes)[-2:][0] if (keys := node.input(4)) else 0
            return (math.prod(dims(0)) + results) * (dims(1)[-2:][0] + past)
        case "Einsum" if len(node.inputs) > 1:
            return _einsum_terms(node, sizes)
    return 0


def _einsum_terms(node: Node, sizes: Mapping[str, int]) -> int:
    """The product of the sizes of all labels."""
    extents: dict[str | int, int] = {}
    terms = node.attributes.get("equation", "").replace(" ", "").partition("->")[0].split(",")
    for term, value in zip(terms, filter(None, node.inputs), strict=False):
        dims, (head, _, tail) = _dims(value, sizes), term.partition("...")
        labels: list[str | int] = [*head, *reversed(range(len(dims) - len(head) - len(tail))), *tail]
        for label, size in zip(labels, dims, strict=False):
            extents[label] = max(size, extents.get(label, 1))
    return math.prod(extents.values())
