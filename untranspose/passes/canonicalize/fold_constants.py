"""The pass `fold-constants`.

A node folds by itself if its result takes no more room than what it frees. The others form groups: a mask that is built
at full size and then reduced, or a weight that three Slices share. A group folds as far as the file gains by it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto as Type

from untranspose.analysis import Rounding
from untranspose.choose.growth import Room, node_bytes, size_limit
from untranspose.ir import Model, Node, Tensor, Value
from untranspose.ir.elements import element_bits
from untranspose.ir.tensor import Array
from untranspose.ops.traits import CASTS, SIZED_BY_DATA, VIEWS
from untranspose.ops.types import FLOATS, may_round
from untranspose.ops.values import INEXACT
from untranspose.passes.base import Context, Pass
from untranspose.passes.canonicalize.constants import BranchInliner, release, store
from untranspose.passes.canonicalize.evaluate import can_evaluate, evaluate
from untranspose.rewrite.idioms.kept import kept_blocks
from untranspose.shapes import infer_node, infer_shapes

SMALL_BYTES = 4096  # a result of this size is worth storing even if the file grows
AMPLE_BYTES = 4 << 20  # a result up to this size is stored if the file is at least 50 times as large
SCRATCH_BYTES = 32 << 20  # what the values inside a group may take at one time
LAZY_BYTES = 65536  # a larger view of a weight is computed when it is read
_MAX_LAZY_DEPTH = 8
_MAX_ROUNDS = 8


@dataclass
class FoldConstants(Pass):
    """Compute what depends on constants alone, and inline an If whose condition is constant.

    A result that makes the file larger is stored only if it is small: up to 4 KiB, or a fiftieth of the file and at
    most 4 MiB. Quantized weights stay quantized, and only operators that were checked against onnxruntime are folded.
    """

    name = "fold-constants"
    phase = "canonicalize"
    sharpens_shapes = True

    def run(self, model: Model, context: Context) -> None:
        folder = _Folder(model, context.size_limit or size_limit(model))
        folder.refused |= kept_blocks(model, context.target)
        for _ in range(_MAX_ROUNDS):
            folder.fold_singly(model.graph.walk())
            infer_shapes(model)
            if not folder.fold_groups():
                break


@dataclass(frozen=True)
class _Cut:
    """The first `length` nodes of a group, and the bytes that the file grows by when they are folded."""

    length: int = 0
    growth: int = 0


class _Folder:
    def __init__(self, model: Model, limit: int) -> None:
        self.model = model
        self.limit = limit
        self.refused: set[Node] = set()
        self.rounding = Rounding(model)
        self.inliner = BranchInliner(model)
        self.lazy_depth: dict[Tensor, int] = {}
        self.unrounded: dict[Tensor, Array] = {}  # what small float16 results were in float32

    def fold_singly(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in node.graph:
                continue
            if node.op == "Constant":
                stays = node.output.is_output or node in self.refused
                if node.output.tensor is not None and node.graph.takes_weights and not stays:
                    store(node, [node.output.tensor])
            elif not _reads_constants(node):
                continue
            elif node.op == "If":
                self.fold_singly(self.inliner.inline(node))
            else:
                infer_node(node)
                if self._is_foldable(node):
                    self._fold_alone(node)

    def fold_groups(self) -> bool:
        """Return whether another round may find more."""
        groups = self._groups()
        plans = list(map(self._cuts, groups))
        # All or nothing: if only some were folded, optimizing the result again would fold more.
        cuts = next(cuts for cuts in zip(*plans, strict=True) if self._has_room(cuts)) if plans else ()
        chosen = [group[: cut.length] for group, cut in zip(groups, cuts, strict=True)]
        for nodes in chosen:
            self._fold(nodes)
        return any(chosen)

    def _has_room(self, cuts: Iterable[_Cut]) -> bool:
        growth = sum(cut.growth for cut in cuts if cut.growth > 0)
        return growth == 0 or Room(self.model, self.limit).has(growth)

    def _is_foldable(self, node: Node) -> bool:
        if node in self.refused or not any(value.uses for value in node.outputs) or not can_evaluate(node):
            return False
        if node.op in INEXACT and may_round(node.output.dtype) and self.rounding.shows(node):
            return False  # as for the Log in floor(log(8) / log(2))
        needs_node = not node.graph.takes_weights or any(value.is_output for value in node.outputs)
        # Before opset 9, a Constant node holds floats only.
        return self.model.opset >= 9 or not needs_node or all(value.dtype in FLOATS for value in node.outputs)

    def _fold_alone(self, node: Node) -> None:
        if all(map(_is_static, node.outputs)):
            if next(self._growth([node]))[0] <= 0:
                self._fold([node])
        elif node.op in SIZED_BY_DATA and _bytes(node.operand()) <= LAZY_BYTES:
            results = self._compute(node, [value.tensor if value else None for value in node.inputs])
            if results and results[0].nbytes <= SMALL_BYTES:
                self._replace(node, results)

    def _groups(self) -> list[list[Node]]:
        """The nodes that could be computed, in running order, joined where they share more than a few bytes."""
        leaders: dict[Node, Node] = {}
        holders: dict[Value, Node] = {}  # for a result its producer, for a constant its first reader

        def leader(node: Node) -> Node:
            while leaders[node] is not node:
                leaders[node] = leaders[leaders[node]]
                node = leaders[node]
            return node

        for node in self.model.graph.walk():
            if not node.inputs or not all(v is None or v.tensor is not None or v in holders for v in node.inputs):
                continue
            if self._is_foldable(node) and all(map(_is_static, node.outputs)):
                leaders[node] = node
                holders.update(dict.fromkeys(node.outputs, node))
                for value in filter(None, node.inputs):
                    if value.tensor is None or value.tensor.nbytes > 256:
                        leaders[leader(node)] = leader(holders.setdefault(value, node))
        groups: dict[Node, list[Node]] = {}
        for node in leaders:
            groups.setdefault(leader(node), []).append(node)
        return list(groups.values())

    def _cuts(self, group: Sequence[Node]) -> tuple[_Cut, _Cut, _Cut]:
        """Three prefixes of the group to fold: if the file may grow much, a little, or not at all."""
        free = small = ample = _Cut()
        past_moves: _Cut | None = None  # the smallest prefix that includes every Transpose so far
        for length, (growth, held) in enumerate(self._growth(group), 1):
            if growth > SCRATCH_BYTES:
                break
            cut = _Cut(length, growth)
            free = cut if growth <= 0 else free
            small = cut if growth <= 0 or held <= SMALL_BYTES else small
            ample = cut if growth <= min(self.limit // 50, AMPLE_BYTES) else ample
            if group[length - 1].op == "Transpose" or (past_moves and growth <= past_moves.growth):
                past_moves = cut
        if past_moves and past_moves.length > small.length and past_moves.growth <= self.limit // 25:
            small = past_moves
        return max(ample, small, key=lambda cut: cut.length), small, free

    def _growth(self, nodes: Sequence[Node]) -> Iterator[tuple[int, int]]:
        """After each node: how much larger the file is, and how many bytes of results are still needed."""
        reads: Counter[Value] = Counter()
        held = freed = 0
        for node in nodes:
            held += sum(_bytes(value) for value in node.outputs if value.uses)
            freed += node_bytes(node)
            for value in filter(None, node.inputs):
                reads[value] += 1
                if reads[value] == len(value.uses):
                    if value.tensor is None:
                        held -= _bytes(value)
                    else:
                        freed += value.tensor.nbytes
            yield held - freed, held

    def _fold(self, nodes: Sequence[Node]) -> None:
        """Fold all of `nodes` or, if one cannot be computed, none."""
        known: dict[Value, Tensor] = {}
        reads: Counter[Value] = Counter()
        for node in nodes:
            results = self._compute(node, [value.tensor or known[value] if value else None for value in node.inputs])
            if results is None:
                self.refused.add(node)
                return
            known.update(zip(node.outputs, results, strict=True))
            for value in filter(None, node.inputs):
                reads[value] += 1
                if reads[value] == len(value.uses):
                    known.pop(value, None)
        for node in reversed(nodes):
            self._replace(node, [known.get(value) for value in node.outputs])

    def _replace(self, node: Node, results: Sequence[Tensor | None]) -> None:
        sources = node.inputs
        store(node, results)
        release(sources)

    def _compute(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor] | None:
        if node.op in VIEWS:
            return self._view(node, inputs[0]) if inputs[0] else None
        unrounded = {} if node.op in CASTS else self.unrounded
        arrays = evaluate(node, [unrounded.get(tensor, tensor.numpy()) if tensor else None for tensor in inputs])
        if arrays is None or any(
            _is_static(v) and v.shape != a.shape for v, a in zip(node.outputs, arrays, strict=True)
        ):
            return None
        results = list(map(self._stored, node.outputs, arrays))
        return None if None in results else list(filter(None, results))

    def _stored(self, value: Value, array: Array) -> Tensor | None:
        """None if rounding to float16 would show, since onnxruntime would not round here: quirk float16-chain."""
        if value.dtype != Type.FLOAT16:
            return Tensor.of(array)
        with np.errstate(over="ignore"):
            rounded = array.astype(np.float16)
        if np.array_equal(rounded, array, equal_nan=True):
            return Tensor.of(rounded)
        if self.rounding.why_shown(value) or not np.array_equal(np.isinf(rounded), np.isinf(array)):
            return None
        tensor = Tensor.of(rounded)
        if tensor.nbytes <= LAZY_BYTES:
            self.unrounded[tensor] = array
        return tensor

    def _view(self, node: Node, source: Tensor) -> list[Tensor] | None:
        shape, perm = _static_shape(node.output), node.attributes.get("perm") or None
        if math.prod(shape) != source.size:
            return None
        if node.op == "Identity":
            return [source]
        moves = node.op == "Transpose"

        def arrange(array: Array) -> Array:
            return array.transpose(perm) if moves else array.reshape(shape)

        view = source.derive(shape, arrange)
        depth = self.lazy_depth.get(source, 0) + 1
        if view.nbytes <= LAZY_BYTES or depth > _MAX_LAZY_DEPTH:
            array = view.numpy()
            result = Tensor(view.dtype, shape, lambda: array)
            if source in self.unrounded:
                self.unrounded[result] = arrange(self.unrounded[source])
            return [result]
        self.lazy_depth[view] = depth
        return [view]


def _reads_constants(node: Node) -> bool:
    return bool(node.inputs) and all(value is None or value.tensor is not None for value in node.inputs)


def _is_static(value: Value) -> bool:
    return value.shape is not None and all(isinstance(size, int) and size >= 0 for size in value.shape)


def _static_shape(value: Value) -> tuple[int, ...]:
    return tuple(size for size in value.shape or () if isinstance(size, int))


def _bytes(value: Value) -> int:
    return -(-math.prod(_static_shape(value)) * element_bits(value.dtype) // 8)
