"""What the page needs to remember of a run: an observer of the passes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from untranspose import ir
from untranspose.ops.traits import RESHAPES
from untranspose.passes import Pass, Step, summary_of
from untranspose.passes.canonicalize.inline_functions import inlined
from untranspose.passes.diff import unified_diff
from untranspose.report.matching import counterparts

FLAGS = "the flags"  # what changes a model before step 0: cuts, layouts and the opset

Kind = Literal["kept", "changed", "added", "removed"]


@dataclass(frozen=True)
class Fate:
    """One Transpose, as a node of the input and of the result, and the pass that last touched it."""

    kind: Kind
    node: ir.Node  # the later of the two
    old: ir.Node | None
    author: str
    change: str = ""  # in words, if it is "changed"

    @property
    def new(self) -> ir.Node | None:
        return None if self.kind == "removed" else self.node


@dataclass(frozen=True, eq=False)
class _Sighting:
    """A Transpose after one step. `source` is the value that it reads and `sinks` its readers, both past Reshapes."""

    node: ir.Node  # which later steps may edit
    name: str
    output: str
    source: str
    sinks: frozenset[str]
    perm: tuple[int, ...]
    shape: tuple[object, ...]
    first: _Sighting | None = None  # the same Transpose in the input model
    author: str = ""

    def is_same(self, other: _Sighting) -> bool:
        """New names around it are no change, and neither are sizes that have only become known."""
        sizes = zip(self.shape, other.shape, strict=False)
        is_resized = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
        is_in_place = self.output == other.output or self.source == other.source or self.sinks == other.sinks
        is_same_node = bool(self.name) and self.name == other.name
        return self.perm == other.perm and (is_in_place or is_same_node) and not is_resized

    def change_from(self, old: _Sighting) -> str:
        if self.perm != old.perm:
            return "It has another permutation."
        if not self.is_same(replace(old, source=self.source)):
            return "It moves a tensor of another shape."
        return f"The same move between other nodes: it read `{old.source}`, and now reads `{self.source}`."


# Passes replace nodes freely, so Transposes are matched across steps by these keys.
_KEYS: tuple[Callable[[_Sighting], Hashable], ...] = (
    lambda each: (each.name, each.output, each.source, each.perm),
    lambda each: (each.source, each.sinks),
    lambda each: each.output,
    lambda each: each.name,
    lambda each: each.source,
    lambda each: each.sinks,
)


class History:
    """Each step's diff, and what became of each Transpose. A call of a local function counts as its body."""

    def __init__(self, model: ir.Model) -> None:
        self.original = self.result = inlined(ir.clone(model))
        self._first_text = ir.to_text(model)
        self.edits: Mapping[str, Sequence[str]] = {}  # the diff of each rule, and of each pass without its rules
        self.summaries: dict[str, str] = {}  # the first sentence of each rule and pass

    def take_credit(self, edits: Mapping[str, Sequence[str]], passes: Sequence[Pass]) -> None:
        self.edits, self.summaries = edits, {each.name: summary_of(type(each)) for each in passes}
        self.summaries |= {rule.name: rule.summary for each in passes for rule in each.rules}

    def _reset(self) -> None:
        self.diffs: dict[int, str] = {}  # by step
        self.nodes: dict[int, int] = {}  # by step, without Constants
        self._text = self._first_text
        self._live = [replace(each, first=each) for each in _sightings(self.original)]
        self._removed: list[Fate] = []

    def __call__(self, step: Step, model: ir.Model) -> None:
        if step.index == 0:  # the passes may start again, with one left out
            self._reset()
        if step.changed:
            text, flat = ir.to_text(model), inlined(model)
            self.diffs[step.index], self._text = unified_diff(self._text, text), text
            self.nodes[step.index] = sum(node.op != "Constant" for node in flat.graph.walk())
            self._follow(flat, step.name if step.index else FLAGS)
            self.result = flat

    def fates(self) -> list[Fate]:
        """Each Transpose of `original` and of `result`, once."""
        fates = []
        for each in self._live:
            kind: Kind = "added" if each.first is None else "kept" if each.is_same(each.first) else "changed"
            change = each.change_from(each.first) if each.first and kind == "changed" else ""
            fates.append(Fate(kind, each.node, each.first.node if each.first else None, each.author, change))
        return fates + self._removed

    def _follow(self, model: ir.Model, author: str) -> None:
        found = _sightings(model)
        earlier = counterparts(found, self._live, _KEYS)
        followed = set(earlier)
        gone = (each.first for each in self._live if each not in followed)
        self._removed += [Fate("removed", first.node, first.node, author) for first in gone if first]
        self._live = [
            replace(new, first=old.first, author=old.author if new.is_same(old) else author)
            if old
            else replace(new, author=author)
            for new, old in zip(found, earlier, strict=True)
        ]


def _sightings(model: ir.Model) -> list[_Sighting]:
    return [_sighting(node) for node in model.graph.walk() if node.op == "Transpose"]


def _sighting(node: ir.Node) -> _Sighting:
    source, shape = node.operand(), tuple(node.operand().shape or ())
    while source.producer is not None and source.producer.op in RESHAPES:
        source = source.producer.operand()
    views, sinks = [node.output], set()
    for value in views:
        views += [reader.output for reader in value.readers if reader.op in RESHAPES and reader.operand() is value]
        sinks |= {reader.label or value.name for reader in value.readers if reader.op not in {*RESHAPES, "Shape"}}
    perm = tuple(node.attributes.get("perm", reversed(range(len(shape)))))
    return _Sighting(node, node.name, node.output.name, source.name, frozenset(sinks), perm, shape)
