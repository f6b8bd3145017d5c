"""Values, nodes and graphs with use-def links. Every edit costs what it touches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx

from untranspose.errors import BadInputError
from untranspose.ir.protos import opsets_of
from untranspose.ir.tensor import Array, Tensor
from untranspose.ir.watched import WatchedDict

if TYPE_CHECKING:
    from untranspose.ir.sizes import Shape, Size

# An int, a float, a str, a Tensor, a Graph, a tuple of one of those, or an AttributeProto that is not modelled.
Attribute = Any

OUTPUTS = "<outputs>"
InputDim = tuple[str, int]  # an input's name and an axis
_FIRST_CONSTANT_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)  # before opset 9


class Tie(NamedTuple):
    """What an input dim is taken to equal."""

    dim: InputDim
    may_be_one: bool  # it may also be 1, and then broadcasts


class Value:
    """A tensor (or sequence, map, optional) that is defined once. A name always stands for the same data."""

    __slots__ = ("contents", "declared", "dtype", "graph", "name", "producer", "shape", "tensor", "uses")

    def __init__(self, graph: Graph, name: str, producer: Node | None = None) -> None:
        self.graph = graph
        self.name = name
        self.producer = producer
        # (reader, input position), in a dict for its order. Being a graph output is a use by `Graph.sink`.
        self.uses: dict[tuple[Node, int], None] = {}
        # Set for true constants alone, not for an initializer that a caller may override.
        self.tensor: Tensor | None = None
        # The type and shape that the file declares. They can be trusted only for the model's inputs.
        self.declared: onnx.ValueInfoProto | None = None
        # What inference knows: 0 and None are "unknown". `contents` are the elements of a small tensor of sizes.
        self.dtype = 0
        self.shape: Shape | None = None
        self.contents: tuple[Size, ...] | None = None

    def __repr__(self) -> str:
        return f"Value({self.name!r}, {self.shape})"

    @property
    def readers(self) -> list[Node]:
        return [node for node, _ in self.uses]

    @property
    def only_reader(self) -> Node | None:
        """The node that reads it, if that is its one use and lies in its own graph. An output has none."""
        reader = self.readers[0] if len(self.uses) == 1 else None
        return reader if reader is not None and reader in self.graph else None

    @property
    def is_output(self) -> bool:
        return any(node.op == OUTPUTS for node, _ in self.uses)

    def ints(self) -> list[int] | None:
        """The elements of a constant, flattened."""
        return None if self.tensor is None else [int(element) for element in self.tensor.numpy().flat]


class Node:
    """One operator. `op` is its name, written `domain::Name` outside the default domain.

    Its methods, and assignments to `op` and `attributes`, keep the links and tell inference what to look at again.
    """

    __slots__ = ("_attributes", "_op", "graph", "in_proto", "inputs", "name", "outputs", "proto", "stale", "subgraphs")

    def __init__(self, graph: Graph, op: str, name: str = "") -> None:
        self.graph = graph
        self._op = op
        self.name = name
        self.inputs: tuple[Value | None, ...] = ()  # None is an optional input left out
        self.outputs: tuple[Value, ...] = ()  # one left out has the name ""
        self._attributes: WatchedDict[str, Attribute] = WatchedDict(self._note_attributes)
        self.subgraphs: tuple[Graph, ...] = ()
        self.proto: onnx.NodeProto | None = None  # as read, without tensors and graphs; it keeps the metadata
        self.in_proto = False  # whether `proto` spells out the attributes as they are now
        self.stale = True

    def __repr__(self) -> str:
        return f"Node({self.op} {self.label!r})"

    @property
    def op(self) -> str:
        return self._op

    @op.setter
    def op(self, op: str) -> None:
        if op != self._op:
            self._op = op
            self.touch()

    @property
    def attributes(self) -> WatchedDict[str, Attribute]:
        return self._attributes

    @attributes.setter
    def attributes(self, attributes: Mapping[str, Attribute]) -> None:
        self.set_attributes(**{**dict.fromkeys(self._attributes), **attributes})

    @property
    def label(self) -> str:
        """What to call it in a message."""
        return self.name or next((value.name for value in self.outputs if value.name), "")

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def operand(self, position: int = 0) -> Value:
        """An input that the operator requires."""
        value = self.input(position)
        if value is None:
            raise BadInputError(f"{self.op} {self.label!r} lacks its input {position}; export the model again")
        return value

    def set_input(self, position: int, value: Value | None) -> None:
        inputs = [*self.inputs, *[None] * (position + 1 - len(self.inputs))]
        if (old := inputs[position]) is not None:
            del old.uses[self, position]
        if value is not None:
            value.uses[self, position] = None
        inputs[position] = value
        self.inputs = tuple(inputs)
        self.touch()

    def set_inputs(self, inputs: Iterable[Value | None]) -> None:
        for position, value in enumerate(self.inputs):
            if value is not None:
                del value.uses[self, position]
        self.inputs = tuple(inputs)
        for position, value in enumerate(self.inputs):
            if value is not None:
                value.uses[self, position] = None
        self.touch()

    def set_attributes(self, **changes: Attribute) -> None:
        """Set attributes; None removes one."""
        merged = {**self._attributes, **changes}
        self._attributes.load({name: new for name, new in merged.items() if new is not None})
        self._note_attributes()

    def _note_attributes(self) -> None:
        self.in_proto = False
        items = (each for new in self._attributes.values() for each in (new if type(new) is tuple else (new,)))
        self.subgraphs = tuple(graph for graph in items if isinstance(graph, Graph))
        for graph in self.subgraphs:
            graph.owner = self
        self.touch()

    def touch(self) -> None:
        """Record an edit: the node, and those that enclose it, need sorting and inference again."""
        self.graph.model.revision += 1
        node: Node | None = self
        while node is not None:
            node.stale = True
            node.graph.is_sorted = False
            node = node.graph.owner

    def needs(self) -> Iterator[Value]:
        """Its inputs, and the outer values that its subgraphs capture."""
        yield from filter(None, self.inputs)
        for graph in self.subgraphs:
            yield from graph.captures()


class Graph:
    """Nodes in no particular order: iterating sorts them, so an edit need not say where a new node goes."""

    def __init__(self, model: Model, owner: Node | None = None) -> None:
        self.model = model
        self.owner = owner
        self.inputs: list[Value] = []
        self.initializers: WatchedDict[Value, Tensor] = WatchedDict(model.note_edit)
        self.sparse_initializers: dict[Value, onnx.SparseTensorProto] = {}
        self.sink = Node(self, OUTPUTS)
        # Further inputs of the sink are not outputs, but values that training or an annotation refers to.
        self.output_count: int | None = None
        self.proto = onnx.GraphProto()  # the fields that are not modelled
        self.is_sorted = True
        self._nodes: dict[Node, None] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def __iter__(self) -> Iterator[Node]:
        """Producers before readers. Edits on the way are fine: new nodes are not visited, nor are removed ones."""
        if not self.is_sorted:
            self._sort()
        return (node for node in list(self._nodes) if node in self._nodes)

    def walk(self) -> Iterator[Node]:
        """Like iterating, with the nodes of each subgraph ahead of the node that holds it."""
        for node in self:
            for graph in node.subgraphs:
                yield from graph.walk()
            yield node

    @property
    def outputs(self) -> list[Value]:
        return list(filter(None, self.sink.inputs[: self.output_count]))

    @property
    def parent(self) -> Graph | None:
        return None if self.owner is None else self.owner.graph

    @property
    def takes_weights(self) -> bool:
        """Before IR version 4 an initializer must be listed as an input, and a subgraph's inputs are fixed."""
        return self.owner is None or self.model.ir_version >= 4

    def encloses(self, other: Graph | None) -> bool:
        """Whether `other` is this graph or lies inside it, and so sees its values."""
        while other is not None and other is not self:
            other = other.parent
        return other is self

    def captures(self) -> list[Value]:
        """The values of outer graphs that this one reads."""
        read = (value for node in (*self._nodes, self.sink) for value in node.needs())
        return list(dict.fromkeys(value for value in read if value.graph is not self))

    def append(self, node: Node) -> None:
        self._nodes[node] = None
        node.touch()

    def append_sorted(self, node: Node) -> None:
        """Append while building a graph in order, which counts as no edit."""
        self._nodes[node] = None

    def add_node(
        self, op: str, inputs: Iterable[Value | None], outputs: Sequence[str], /, **attributes: Attribute
    ) -> Node:
        """Add a node whose outputs are named after `outputs`, made unique."""
        node = Node(self, op)
        node.outputs = tuple(Value(self, hint and self.model.fresh_name(hint), node) for hint in outputs)
        node.set_inputs(inputs)
        if attributes:
            node.set_attributes(**attributes)
        self.append(node)
        return node

    def add(self, op: str, *inputs: Value | None, name: str = "", **attributes: Attribute) -> Value:
        """Add a node with one output and return that, as in `graph.add("Transpose", x, perm=(1, 0))`."""
        return self.add_node(op, inputs, [name or op.rpartition(":")[2].lower()], **attributes).output

    def constant(self, data: Tensor | Array | Sequence[int], name: str = "const") -> Value:
        """Add a constant; a plain sequence becomes an int64 vector."""
        if not isinstance(data, Tensor):
            data = Tensor.of(np.asarray(data, data.dtype if isinstance(data, np.ndarray | np.generic) else np.int64))
        if not self.takes_weights and (self.model.opset >= 9 or data.dtype in _FIRST_CONSTANT_TYPES):
            value = self.add("Constant", name=name, value=data)
        else:
            value = Value(self if self.takes_weights else self.model.graph, self.model.fresh_name(name))
            value.graph.initializers[value] = data
        value.tensor, value.dtype, value.shape = data, data.dtype, data.shape
        return value

    def remove(self, node: Node) -> None:
        """Take out a node whose outputs nothing reads."""
        for graph in node.subgraphs:
            graph.sink.set_inputs(())
            for inner in list(graph._nodes):
                graph.remove(inner)
        was_sorted = self.is_sorted
        node.set_inputs(())
        del self._nodes[node]
        self.is_sorted = was_sorted

    def _sort(self) -> None:
        """Keep the present order, pulling each late producer to just ahead of its first reader."""
        done: dict[Node, None] = {}
        for start in self._nodes:
            if start in done:
                continue
            path = {start: start.needs()}
            while path:
                node = next(reversed(path))
                for value in path[node]:
                    producer = value.producer
                    if producer is None or producer in done or producer not in self._nodes:
                        continue
                    if producer in path:
                        raise BadInputError(
                            f"the graph has a cycle through {producer.op} {producer.label!r}; export the model again"
                        )
                    path[producer] = producer.needs()
                    break
                else:
                    done[path.popitem()[0]] = None
        self._nodes = done
        self.is_sorted = True


class Model:
    """A main graph and what surrounds it."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto = proto  # everything but the graph, local functions included
        self.opsets = opsets_of(proto)
        self.ir_version = proto.ir_version
        self.revision = 0  # grows with every edit, which is how the pass manager sees one
        self.loaded_revision = -1  # while `revision` equals this, the model is as it was read
        self.analyses: dict[object, tuple[int, object]] = {}  # results of `@analysis`, each with its revision
        self.source: Path | None = None
        self.has_external_data = False
        # Input dims proved to be nonzero in every successful run. Until then, inference trusts the declarations.
        self.positive_dims: frozenset[InputDim] | None = None
        self.pinned_scalars = frozenset[str]()  # inputs that the user says are scalars, which runtimes do not check
        self.positive_sizes: frozenset[Size] = frozenset()  # sums that are never 0, such as past + new tokens
        self.ties: Mapping[InputDim, Tie] = {}
        self.names: dict[str, int] = {}  # every value name ever used, with the last suffix given to it
        self.graph = Graph(self)

    @property
    def opset(self) -> int:
        """The version of the default domain."""
        return self.opsets.get("", 0)

    def graphs(self) -> Iterator[Graph]:
        """The main graph and all subgraphs, outer ones first."""
        pending = [self.graph]
        for graph in pending:
            yield graph
            pending.extend(inner for node in graph for inner in node.subgraphs)

    def note_edit(self) -> None:
        self.revision += 1

    def rewind(self, revision: int) -> None:
        """Declare that all edits since `revision` have been undone."""
        if revision != self.revision:
            self.revision = revision
            self.analyses = {key: known for key, known in self.analyses.items() if known[0] <= revision}

    def take_sizes(self, other: Model) -> None:
        """Copy what is known of the input sizes from `other`, which has the same inputs."""
        self.positive_dims, self.positive_sizes, self.ties = other.positive_dims, other.positive_sizes, other.ties
        self.pinned_scalars = other.pinned_scalars

    def fresh_name(self, hint: str) -> str:
        name = hint
        while name in self.names:
            self.names[hint] += 1
            name = f"{hint}_{self.names[hint]}"
        self.names[name] = 0
        return name
