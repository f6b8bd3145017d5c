"""How a rule adds nodes. If the opset, the types or the target do not allow a node, the rule declines."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from onnx import TensorProto

from untranspose.choose.cost import total_work
from untranspose.choose.growth import Room
from untranspose.choose.plan import Choice
from untranspose.ir import Graph, Model, Node, Tensor, Value, remove_unused
from untranspose.ir.sizes import Size
from untranspose.ir.tensor import Array
from untranspose.ops.schemas import TYPE_NAMES, Schema, check_spelling, first_version, schema_of
from untranspose.ops.traits import ELEMENTWISE, VARIADIC, has_kernel
from untranspose.rewrite.arguments import Input, arguments
from untranspose.rewrite.idioms.kept import kept_nodes
from untranspose.rewrite.match import DeclinedError, Match, require
from untranspose.shapes import SizeWriter, UnwritableError, infer_node
from untranspose.targets import Target


class Builder:
    """`build.Relu(x)` adds a node and returns its output, with its shape inferred.

    A keyword sets an attribute, or the input of that name in opsets that have one: `build.Squeeze(x, axes=[0])`.
    """

    def __init__(self, model: Model, target: Target, sizes: Mapping[str, int], size_limit: int | None = None) -> None:
        self.model = model
        self.target = target
        self.sizes = sizes  # the nominal size of each input symbol, for costs alone
        self.room = Room(model, size_limit)
        self.choice: Choice | None = None  # the plan's choice that asks for this attempt
        self._match = Match(model.graph.sink)
        self.made: list[Value] = []
        self.dropped: list[Node] = []  # the unread nodes that `finish` removed, old ones included
        self._copies: dict[Node, Node] = {}
        self._imported: set[str] = set()  # the domains that the present attempt has added to the model
        self._revision = model.revision
        self._memos: dict[Callable[[Model], Any], Any] = {}

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.op, op)

    @property
    def graph(self) -> Graph:
        return self._match.root.graph

    @property
    def opset(self) -> int:
        return self.model.opset

    def has(self, op: str) -> bool:
        """Whether the opset has a standard operator and the target takes it."""
        check_spelling(op)
        return schema_of(op, self.opset) is not None and op not in self.target.lacks

    @cached_property
    def kept(self) -> set[Node]:
        """The nodes whose spelling a tool further on relies on. The driver lets no rule replace one."""
        return kept_nodes(self.model, self.target)

    @cached_property
    def total_time(self) -> float:
        """The estimated time of the whole model, at the first use in this pass."""
        return max(total_work(self.model, self.sizes, self.target).time, 1)

    def once(self, analysis: Callable[[Model], Any]) -> Any:
        """The result of an analysis of the whole model, made at its first use in this pass and never updated."""
        if analysis not in self._memos:
            self._memos[analysis] = analysis(self.model)
        return self._memos[analysis]

    def op(self, op: str, *inputs: Input, **parameters: Any) -> Value:
        """A node with one output. `op` is written `domain::Name` outside the default domain."""
        return self.node(op, inputs, 1, **parameters).output

    def node(self, op: str, inputs: Sequence[Input], outputs: int, /, **parameters: Any) -> Node:
        """A node with any number of outputs."""
        schema = schema_of(op, self.opset)
        if "::" in op:
            self._import_domain(op)
        elif schema is None:
            if all(node.op != op for node in self._match.nodes):
                check_spelling(op)
            raise DeclinedError(f"opset {self.opset} has no {op}")
        data = [*inputs[op == "Where" :], *parameters.values()]  # the first input of a Where is the condition
        like = next((each.dtype for each in data if isinstance(each, Value)), self._match.root.output.dtype)
        values, attributes = arguments(op, self.opset, inputs, parameters, like, self.constant)
        self._require_runnable(op, schema, values, like)
        stem = f"{self._match.root.output.name}_{op.rpartition(':')[2].lower()}"
        node = self.graph.add_node(op, values, [stem] * outputs, **attributes)
        self.made += node.outputs
        infer_node(node)
        return node

    def like(self, node: Node, *inputs: Input, **changes: Any) -> Value:
        """The operator and attributes of `node` on other inputs. None for a keyword removes that attribute."""
        new = self.node(node.op, inputs, len(node.outputs), **{**node.attributes, **changes})
        self._copies.setdefault(node, new)
        return new.output

    def constant(self, data: Tensor | Array | Sequence[int], name: str = "") -> Value:
        """A constant. A plain list becomes an int64 vector."""
        self.made.append(self.graph.constant(data, name or f"{self._match.root.output.name}_const"))
        return self.made[-1]

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        """`value` in another shape, whose sizes may be symbolic."""
        require(value.dtype <= TensorProto.UINT64, "Reshape may not take this type")
        return self._written(lambda: self._writer.reshape(self.graph, value, shape, f"{value.name}_reshaped"))

    def vector(self, sizes: Sequence[Size], source: Value | None = None) -> Value:
        """An int64 vector of sizes. Symbolic ones are measured on the model's inputs, or else on `source`."""
        return self._written(lambda: self._writer.vector(self.graph, sizes, source))

    def start(self, match: Match) -> None:
        """Begin an attempt. Only the driver calls `start` and `finish`."""
        self._match, self.made, self._copies, self._revision = match, [], {}, self.model.revision
        self.choice, self.dropped = None, []

    def finish(self, is_taken: bool) -> list[Node]:
        """Remove what was built and is not read, and return the nodes that stay."""
        for value in reversed(self.made):
            if value.producer is not None:
                self.dropped += remove_unused(value.producer)
            elif not value.uses:
                value.graph.initializers.pop(value, None)
        for old, new in self._copies.items():  # a Conv keeps its name when a later node is folded into it
            if old not in old.graph and old is not self._match.root:
                for value in self.made:  # another new node may have been given that name
                    if value.producer is not None and value.producer.name == old.name:
                        value.producer.name = ""
                new.name = old.name
        if not is_taken:
            self.model.rewind(self._revision)
        staying = [node for value in self.made if (node := value.producer) is not None and node in node.graph]
        while self._imported:
            domain = self._imported.pop()
            if all(node.op.rpartition("::")[0] != domain for node in staying):
                del self.model.opsets[domain]
        return staying

    def _import_domain(self, op: str) -> None:
        if (domain := op.rpartition("::")[0]) and domain not in self.model.opsets:
            self.model.opsets[domain] = first_version(op)
            self._imported.add(domain)

    @cached_property
    def _writer(self) -> SizeWriter:
        return SizeWriter(self.model)

    def _written(self, write: Callable[[], Value]) -> Value:
        count = len(self.graph), len(self.graph.initializers)
        try:
            value = write()
        except UnwritableError as error:
            raise DeclinedError(str(error)) from None
        self.made += [value] * (count != (len(self.graph), len(self.graph.initializers)))
        return value

    def _require_runnable(self, op: str, schema: Schema | None, inputs: Sequence[Value | None], dtype: int) -> None:
        if self.opset < (8 if op in VARIADIC else 7) and op in ELEMENTWISE and op != "PRelu":
            require(len({value.shape for value in inputs if value}) == 1, f"{op} cannot broadcast in this opset")
        if any(node.op == op and dtype in (v.dtype for v in node.inputs if v) for node in self._match.nodes):
            return  # the model has it already
        require(op not in self.target.lacks, f"the target lacks {op}")
        require(has_kernel(op, dtype), f"runtimes may have no {op} for {TYPE_NAMES[dtype]}")
        for value, allowed in zip(inputs, schema.types if schema else (), strict=False):
            if value is not None and TYPE_NAMES[value.dtype] not in allowed:
                raise DeclinedError(f"{op} takes no {TYPE_NAMES[value.dtype]} in opset {self.opset}")
