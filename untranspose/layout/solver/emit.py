"""Writing the chosen layouts into the model."""

from __future__ import annotations

import numpy as np

from untranspose.choose.plan import TURNED
from untranspose.ir import Graph, Node, Value, remove_unused
from untranspose.ir.edit import replace_output
from untranspose.layout.forms.editor import NodeEditor
from untranspose.layout.forms.form import Port
from untranspose.layout.forms.frames import Layout
from untranspose.layout.memory import orders
from untranspose.layout.solver.assignment import Assignment
from untranspose.layout.solver.sites import Net, Site
from untranspose.ops.traits import MEASURES


def emit(assignment: Assignment) -> None:
    if assignment.changes:
        _Emitter(assignment).run()


def _turned(value: Value) -> str:
    return value.name.partition(TURNED)[0] + TURNED


class _NetValues:
    """The values that hold one net's data, in each layout made so far."""

    def __init__(self, assignment: Assignment, net: Net) -> None:
        self.source = assignment.layout(net.source)
        self.placements = assignment.placements(net)
        self.made: dict[Layout, Value] = {}
        self.first: dict[orders.Order, Layout] = {}
        codes, members = assignment.pricing.codes, net.group.members
        self.members = {member: Layout(order, codes.dims(member) or ()) for member, order in members.items()}

    def add(self, layout: Layout, value: Value) -> None:
        self.made[layout] = value
        self.first.setdefault(layout.order, layout)


class _Emitter:
    """Rewrites the nodes in topological order, so that new shape arithmetic only reads values that exist by then."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._pricing = assignment, assignment.pricing
        self._nets = [_NetValues(assignment, net) for change in assignment.changes for net in change.nets]
        self._net_of = {member: net for net in self._nets for member in net.members}
        self._sites: dict[Node, list[Site]] = {}
        self._layouts: dict[Port, Layout] = {}  # of the ports that change
        for site in (site for change in assignment.changes for site in change.sites):
            self._sites.setdefault(site.node, []).append(site)
            ports = zip(site.ports, site.candidates[0].layouts, assignment.candidate(site).layouts, strict=True)
            self._layouts |= {port: new for port, old, new in ports if new != old}
        self._constants: dict[tuple[Value, Layout], Value] = {}
        self._released: list[Value] = []

    def run(self) -> None:
        self._sweep(self._assignment.model.graph)
        for value in reversed(self._released):
            if value.producer is not None:
                remove_unused(value.producer)
            elif not value.uses and value not in value.graph.inputs:
                value.graph.initializers.pop(value, None)
        for net in self._nets:
            self._keep_names(net)

    def _sweep(self, graph: Graph) -> None:
        graph.inputs[:] = map(self._define, graph.inputs)
        for value in [value for value in graph.initializers if value in self._net_of]:
            self._define(value)
        for node in graph:
            if node.outputs and node.output in self._net_of and self._assignment.sites.views.is_view(node):
                self._released.append(node.output)
            elif node.op in MEASURES and node.operand() in self._net_of:
                self._measure(node)
            else:
                self._read_all(node)
                for inner in node.subgraphs:
                    self._sweep(inner)
                node.outputs = tuple(map(self._define, node.outputs))
                self._rewrite(node)
        self._return_all(graph)

    def _define(self, old: Value) -> Value:
        """The value that takes the place of `old`. In a new layout it gets a new name, as its contents differ."""
        new, net = old, self._net_of.get(old)
        if (layout := self._layouts.get(old)) is not None:
            new = Value(old.graph, old.name and old.graph.model.fresh_name(_turned(old)), old.producer)
            new.dtype, new.shape = old.dtype, self._pricing.codes.shape(layout.dims)
            (old.producer or old.graph.sink).touch()
        if net is not None:
            net.add(net.source, new)
        if new.name and new.tensor is None:
            self._pricing.writer.offer(new)
        return new

    def _rewrite(self, node: Node) -> None:
        for site in self._sites.get(node, ()):
            _, form, frame, _ = self._assignment.candidate(site)
            if form is not None and form.rewrite is not None and frame is not None:
                self._released += filter(None, node.inputs)
                form.rewrite(NodeEditor(node, frame))

    def _read_all(self, node: Node) -> None:
        inputs = tuple(old and self._read(node, position, old) for position, old in enumerate(node.inputs))
        if inputs != node.inputs:
            node.set_inputs(inputs)

    def _return_all(self, graph: Graph) -> None:
        sink = graph.sink
        for position, old in enumerate(sink.inputs):
            # An output that is listed twice is replaced at once.
            if old is None or sink.inputs[position] is not old or (new := self._read(sink, position, old)) is old:
                continue
            if graph.owner is None:
                replace_output(old, new)
            elif new.graph is not graph or new.producer is None or new.is_output:
                sink.set_input(position, graph.add("Identity", new, name=new.name))
            else:
                sink.set_input(position, new)

    def _read(self, node: Node, position: int, old: Value) -> Value:
        """What a node is to read in place of `old`."""
        wanted, net = self._layouts.get((node, position)), self._net_of.get(old)
        if net is not None:
            new = self._obtain(net, wanted or net.members[old])
        elif wanted is not None:
            new = self._constant(old, wanted)
        else:
            return old
        self._released.append(old)
        return new

    def _obtain(self, net: _NetValues, wanted: Layout) -> Value:
        if wanted not in net.made:
            start = net.first.get(wanted.order, net.source)
            value = net.made[start]
            links = self._pricing.links(start, wanted, value.dtype)
            assert links is not None, "the assignment holds only what can be written"
            net.add(wanted, self._pricing.chains.write(net.placements[wanted.order], value, start.dims, links))
        return net.made[wanted]

    def _constant(self, old: Value, layout: Layout) -> Value:
        if (old, layout) not in self._constants:
            assert old.tensor is not None
            dims, perm = orders.as_transpose(layout.order)
            data = old.tensor.derive(
                layout.dims, lambda a: np.array(a.reshape(dims).transpose(perm)).reshape(layout.dims)
            )
            self._constants[old, layout] = old.graph.constant(data, _turned(old))
        return self._constants[old, layout]

    def _measure(self, node: Node) -> None:
        """Compute a Shape or Size from the net's source, so that no Transpose is kept only for that."""
        old = node.operand()
        net, shape = self._net_of[old], old.shape or ()
        source = net.made[net.source]
        self._released.append(old)
        if node.op == "Size" or source is old:
            node.set_input(0, source)
            return
        sizes = shape[node.attributes.get("start", 0) : node.attributes.get("end")]
        node.op = "Identity"
        node.set_attributes(start=None, end=None)
        node.set_input(0, self._pricing.writer.vector(node.graph, sizes, source))

    @staticmethod
    def _keep_names(net: _NetValues) -> None:
        """A new view that equals an old one takes its name."""
        for old, layout in net.members.items():
            new = net.made.pop(layout, None)
            if new is None or new is old or new.producer is None or old.producer is None or layout == net.source:
                continue
            if not new.is_output and not old.uses and new.graph is old.graph:
                new.name = old.name
                if new.producer.op == old.producer.op and old.producer not in old.graph:
                    new.producer.name, new.producer.proto = old.producer.name, old.producer.proto
