"""Changes the batch size of a model that fixes it. The batch is followed through each node by its axis rule."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from untranspose.errors import BadInputError
from untranspose.interface.freeze import fold
from untranspose.interface.lookup import forget_declarations, redeclare
from untranspose.ir import Graph, Model, Node, Value, clone, remove_unused, substitute
from untranspose.ir.graph import Tie
from untranspose.ir.protos import function_key
from untranspose.ir.sizes import Shape, Size, exact_div
from untranspose.layout.rules import RULES
from untranspose.layout.rules.einsum import terms_of
from untranspose.ops.batches import BROADCASTING_ROWS, FOLLOWED_BY_SHAPE, NO_AXIS_RULE_NEEDED, OUTPUTS_ALIKE
from untranspose.ops.traits import (
    ALWAYS_RANDOM,
    BATCH_FIRST,
    LINEAR_QUANTIZATION,
    MEASURES,
    QUANTIZERS,
    RECURRENT,
    RESHAPES,
    RESIZES,
)
from untranspose.passes.canonicalize.algebra.parts import TO_THE_END
from untranspose.passes.canonicalize.inline_functions import inline_calls
from untranspose.passes.propagation import Place, by_axis_rule, places_before, places_in, with_length
from untranspose.rewrite import Builder, DeclinedError, parameter, require
from untranspose.rewrite.match import Match
from untranspose.shapes import infer_node
from untranspose.shapes.infer import infer_inputs
from untranspose.targets import PORTABLE

_MIXES = "it may mix the rows of a batch"

Axes = Mapping[int, int]  # for the position of an input or output, an axis counted from the end


class Batch(NamedTuple):
    """The batch of the original model: its size, and its axis in each input and output that has one."""

    rows: int = 1
    inputs: Mapping[str, int] = {}
    outputs: Mapping[str, int] = {}


def change_batch(model: Model, axes: Mapping[str, int], rows: int, batch: int | str) -> Batch:
    """Let the inputs take `batch` rows along `axes`, where they take `rows` now."""
    inline_calls(model, list(map(function_key, model.proto.functions)))
    fold(model)  # sizes that were computed from the old batch size become literals
    original = clone(model)
    first, *others = axes.items()
    for value in model.graph.inputs:
        if value.name in axes:
            redeclare(value, {axes[value.name]: batch})
    model.ties = dict.fromkeys(others, Tie(first, False))
    model.graph.sink.touch()
    batcher = _Batcher(original, model, axes, rows)
    batcher.rebuild(original.graph)
    found = {}
    for old, new in zip(original.graph.outputs, model.graph.outputs, strict=True):
        if place := batcher.places.get(old):
            if rows * place.inner != _shape(old)[place.axis]:
                raise _refusal(f"the output {old.name!r} would interleave the rows of a batch")
            found[new.name] = axis = place.axis % len(_shape(old))
            size = (new.shape or ())[axis]
            redeclare(new, {axis: batch if place.inner == 1 else size if isinstance(size, int) else str(size)})
    for node in reversed(list(model.graph.walk())):
        remove_unused(node)
    return Batch(rows, axes, found)


def _refusal(cause: str) -> BadInputError:
    return BadInputError(
        f"--input-shape cannot change the batch size: {cause}; give the shape of every input that has the batch, "
        "cut that part off with --outputs, or export the model again"
    )


def _shape(value: Value) -> Shape:
    require(value.shape is not None, f"the rank of {value.name!r} is unknown, so the rows cannot be followed")
    return value.shape or ()


class _Batcher:
    """Reads the original, and edits its clone. `places` has the values that depend on the rows of the inputs."""

    def __init__(self, original: Model, model: Model, axes: Mapping[str, int], rows: int) -> None:
        self.rows = rows
        self.nodes = dict(zip(original.graph.walk(), model.graph.walk(), strict=True))
        self.reader, self.build = Builder(original, PORTABLE, {}), Builder(model, PORTABLE, {})
        inputs = [value for value in original.graph.inputs if value.name in axes]
        self.places = {value: Place(axes[value.name] - len(_shape(value)), rows) for value in inputs}
        infer_inputs(model)
        self.batch = next(_shape(value)[axes[value.name]] for value in model.graph.inputs if value.name in axes)
        forget_declarations(model.graph)

    def rebuild(self, graph: Graph) -> None:
        for old in graph:
            new = self.nodes[old]
            self.build.start(Match(new))
            try:
                require(old.op not in ALWAYS_RANDOM, "all rows would get the same random numbers")
                if any(value in self.places for value in old.needs()):
                    self._rebuild(old, new)
                else:
                    infer_node(new)
            except DeclinedError as reason:
                where = " in a branch, which --constant may fold away" * (graph.owner is not None)
                raise _refusal(f"at {old.op} {old.label!r}{where}, {reason}") from None

    def _rebuild(self, old: Node, new: Node) -> None:
        if old.op in MEASURES:
            require(old.output.contents is not None, "the sizes are unknown")
            sizes = self.build.vector(old.output.contents or (), new.operand())
            substitute(new.output, self.build.reshape(sizes, _shape(old.output)), is_new=True)
        elif old.op in RESHAPES and not any(value in self.places for value in old.inputs[1:]):
            found = self._choices(old.output)
            require(found, _MIXES)
            self.places[old.output] = found[0]
            result = self.build.reshape(new.operand(), self._batched(old.output, found[0]))
            substitute(new.output, result, is_new=result is not new.operand())
        elif old.op == "If" and old.operand() not in self.places:
            self._rebuild_branches(old, new)
        elif old.op == "CastLike" and old.operand() not in self.places:
            infer_node(new)
        else:
            self._rebuild_by_axes(old, new)

    def _rebuild_branches(self, old: Node, new: Node) -> None:
        for graph in old.subgraphs:
            self.rebuild(graph)
        for value, *results in zip(old.outputs, *(graph.outputs for graph in old.subgraphs), strict=True):
            place, other = map(self.places.get, results)
            require(place == other, "the branches return the rows along different axes")
            self.places |= {value: place} if place else {}
        for graph in new.subgraphs:
            forget_declarations(graph)
        infer_node(new)

    def _rebuild_by_axes(self, old: Node, new: Node) -> None:
        reads, writes, inner = self._alignment(old)
        broadcasts = old.op in BROADCASTING_ROWS or self.rows > 1
        for position, axis in reads.items():
            value, place = old.operand(position), Place(axis, self.rows, inner)
            if value in self.places:
                new.set_input(position, self.build.reshape(new.operand(position), self._batched(value, place)))
            elif not broadcasts or _shape(value)[axis] != 1:
                self._require_equal_rows(value, place)
                new.set_input(position, self._repeated(new.operand(position), _shape(value), place))
        self.places |= {old.outputs[position]: Place(axis, self.rows, inner) for position, axis in writes.items()}
        if old.op == "Expand" or (old.op in RESIZES and (sizes := new.input(3)) and sizes.shape != (0,)):
            new.set_input(
                len(new.inputs) - 1,
                self.build.vector(self._batched(old.output, self.places[old.output]), new.operand()),
            )
        elif old.op == "Slice" and writes[0] in (steps := _steps(old)):  # its end may be the old batch size
            lists = {name: dict(zip(steps, parameter(old, name), strict=True)) for name in ("starts", "ends")}
            lists["starts"][writes[0]], lists["ends"][writes[0]] = 0, TO_THE_END
            lists |= {"steps": steps} if old.input(4) else {}
            axes = [axis % len(_shape(old.output)) for axis in steps]
            result = self.build.Slice(new.operand(), axes=axes, **{key: [*by.values()] for key, by in lists.items()})
            substitute(new.output, result, is_new=True)
            new = result.producer or new
        infer_node(new)
        for position in writes:
            place = self.places[old.outputs[position]]
            wanted = self._batched(old.outputs[position], place)[place.axis]
            got = _shape(new.outputs[position])[place.axis]
            require(got == wanted or "?" in str(got), "it is written for the present batch size")

    def _alignment(self, node: Node) -> tuple[Axes, Axes, Size]:
        """The batch axis of each input and output, and its `Place.inner`. Declines if the node may mix the rows."""
        require(node.op in RULES or node.op in NO_AXIS_RULE_NEEDED, "no axis rule shows that it keeps the rows apart")
        read = node.inputs[:1] if node.op == "CastLike" else node.inputs
        batched = {position: value for position, value in enumerate(read) if value and value in self.places}
        lines = [(reads, writes) for reads, writes in self._lines(node) if batched.keys() <= reads.keys()]
        # After a Reshape, the batch may fit several axes. Try the one that was chosen, and then the others.
        starts = [(position, self.places[value]) for position, value in batched.items()]
        starts += [(position, place) for position, value in batched.items() for place in self._choices(value)]
        for start, place in starts:
            for reads, writes in lines:
                fits = (
                    Place(reads[position], self.rows, place.inner)
                    in places_in(self.places[value], _shape(value), _shape(value))
                    for position, value in batched.items()
                )
                if reads[start] == place.axis and all(fits):
                    return reads, writes, place.inner
        raise DeclinedError(_MIXES)

    def _lines(self, node: Node) -> Iterator[tuple[Axes, Axes]]:
        """For each axis that the node neither works along nor reorders: where its inputs and outputs have it."""
        used = [position for position, value in enumerate(node.outputs) if value.uses]
        if node.op in RECURRENT:
            require(len(_shape(node.operand())) == 3, "it cannot run at these sizes")
            axis = -3 if node.attributes.get("layout") else -2
            reads = {position: -1 if position == 4 else axis for position in (0, 4, 5, 6) if node.input(position)}
            yield reads, {position: -4 if position == 0 and axis == -3 else axis for position in used}
        elif node.op in BATCH_FIRST:
            positions = [position for position in BATCH_FIRST[node.op] if node.input(position)]
            if node.op == "Attention" and (mask := node.input(3)) and len(_shape(mask)) == 4:
                positions.append(3)
            elif node.op == "RotaryEmbedding" and not node.input(3):
                positions += [1, 2]
            reads = {position: -len(_shape(node.operand(position))) for position in positions}
            yield reads, {position: -len(_shape(node.outputs[position])) for position in used}
        elif node.op == "Einsum":
            *terms, result = terms_of(node) or ["."]
            for label in result if "." not in "".join([result, *terms]) else ():
                reads = {at: term.index(label) - len(term) for at, term in enumerate(terms) if label in term}
                yield reads, {0: result.index(label) - len(result)}
        elif (used == [0] and node.op not in QUANTIZERS - LINEAR_QUANTIZATION) or node.op in OUTPUTS_ALIKE:
            for axis in range(-len(_shape(node.output)), 0):
                yield self._reads(node, axis), dict.fromkeys(used, axis)

    def _reads(self, node: Node, axis: int) -> Axes:
        """The inputs that have this axis of the result. The axis rules of a few operators leave that open."""
        before, after = _shape(node.operand()), _shape(node.output)
        if node.op in FOLLOWED_BY_SHAPE:
            is_kept = -axis <= len(before) and before[axis] == after[axis]
            return {0: axis} if is_kept and (node.op != "Slice" or _steps(node).get(axis, 1) == 1) else {}
        if node.op == "Gather":
            behind = len(before) - 1 - node.attributes.get("axis", 0) % len(before)
            if behind < -axis <= behind + len(_shape(node.operand(1))):
                return {1: axis + behind}
        if len(node.outputs) > 1:
            return by_axis_rule(node, axis, self.reader)
        return {at: place.axis for at, place in places_before(node, Place(axis, after[axis]), self.reader).items()}

    def _choices(self, value: Value) -> Sequence[Place]:
        """Where a Reshape can put the batch: best on an axis of its own, or else outermost in one."""
        node = value.producer
        if node is None or node.op not in RESHAPES or node.operand() not in self.places:
            return []
        place, before, after = self.places[node.operand()], _shape(node.operand()), _shape(value)
        found = [place] if before == after else places_in(place, before, after)
        if node.op == "Unsqueeze":  # an axis that it adds is not the batch
            added = [axis % len(after) - len(after) for axis in parameter(node, "axes", None) or ()]
            found = [each for each in found if each.axis not in added] or found
        return sorted(
            found, key=lambda each: (after[each.axis] != self.rows, after[each.axis] != self.rows * each.inner)
        )

    def _batched(self, value: Value, place: Place) -> Shape:
        return with_length(_shape(value), place, self.batch)

    def _require_equal_rows(self, start: Value, start_place: Place) -> None:
        """A value that does not depend on the batch can be resized if its rows are equal, as a class token's are."""
        pending, seen = [(start, start_place)] if self.rows > 1 else [], set()
        for value, place in pending:
            node, problem = value.producer, f"{value.name!r} keeps its {self.rows} rows, which may differ"
            if (value, place) in seen or (node and node.op == "ConstantOfShape"):
                continue
            seen.add((value, place))
            if value.tensor is not None:
                split, axis = _split_at_rows(_shape(value), place)
                rows = np.moveaxis(value.tensor.numpy().reshape([int(str(size)) for size in split]), axis, 0)
                require(len({row.tobytes() for row in rows}) == 1, problem)
            elif node and node.op == "Expand":
                before = _shape(node.operand())
                if -place.axis <= len(before) and before[place.axis] != 1:
                    pending.append((node.operand(), place))
            else:
                sources = places_before(node, place, self.reader) if node else {}
                require(sources, problem)
                pending += [(node.operand(position), source) for position, source in sources.items() if node]

    def _repeated(self, value: Value, shape: Shape, place: Place) -> Value:
        """The first row of a value with equal rows, repeated for each row of the new batch."""
        split, axis = _split_at_rows(shape, place)
        row = self.build.reshape(value, split)
        if self.rows > 1:
            row = self.build.Slice(row, starts=[0], ends=[1], axes=[axis])
        copies = self.build.Expand(row, self.build.vector([self.batch, *[1] * len(split[axis + 1 :])]))
        return self.build.reshape(copies, with_length(shape, place, self.batch))


def _split_at_rows(shape: Shape, place: Place) -> tuple[Shape, int]:
    """The shape in which the batch has an axis of its own, and that axis."""
    axis = place.axis % len(shape)
    outer = exact_div(shape[axis], place.length * place.inner)
    require(outer is not None, _MIXES)
    if shape[axis] == place.length:
        return shape, axis
    return (*shape[:axis], outer or 0, place.length, place.inner, *shape[axis + 1 :]), axis + 1


def _steps(node: Node) -> dict[int, int]:
    """For each axis that a Slice names."""
    rank = len(_shape(node.operand()))
    count = len(node.attributes["starts"]) if "starts" in node.attributes else _shape(node.operand(1))[0]
    require(isinstance(count, int), "its axes are only known at run time")
    axes = parameter(node, "axes") or range(int(str(count)))
    return dict(zip((axis % rank - rank for axis in axes), parameter(node, "steps") or repeat(1), strict=False))
