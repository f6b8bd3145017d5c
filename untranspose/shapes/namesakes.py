"""Input dims of one name that the model itself takes for one another.

PyTorch's exporter measures a size on any input that has its name, and reshapes the tensors of the others with it.
Inference learns nothing behind such a Reshape unless it may assume what the exporter did.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from untranspose.ir.assumptions import Assumption, InputDim
from untranspose.ir.graph import Model, Node
from untranspose.ir.polynomial import Atom, as_atom, atoms_of, terms_of
from untranspose.ir.sizes import Size, symbols
from untranspose.shapes.contents import CALCULABLE, contents_of
from untranspose.shapes.infer import infer_shapes

_MAX_ROUNDS = 4  # each round's ties let inference see further


def tie_namesakes(model: Model) -> frozenset[Assumption]:
    """The assumptions that tie such dims together. They are added to those of `model`, which is inferred."""
    counts = Counter(name for value in model.graph.inputs for size in value.shape or () for name in symbols(size))
    shared = {name for name, count in counts.items() if count > 1}
    if shared:
        shared -= {name for node in model.graph.walk() if node.op in CALCULABLE for name in _told_apart(node)}
    others, ties = model.assumptions or frozenset(), _Ties(model)
    for _ in range(_MAX_ROUNDS if shared else 0):
        meetings = [pair for node in model.graph for pair in _meetings(node) if pair[0].label in shared]
        if not ties.add(meetings):
            break
        model.assumptions = others | ties.assumptions()
        infer_shapes(model)
    return ties.assumptions()


def _symbols_in(sizes: Iterable[Size], *, broadcast: bool = True) -> dict[Atom, None]:
    """Without `broadcast`, a symbol is left out where it is only broadcast against another."""
    found: dict[Atom, None] = {}
    for atom in (atom for size in sizes for atom in atoms_of(size)):
        if atom.kind == "symbol":
            found[atom] = None
        else:
            inner = (arg for arg in atom.args if broadcast or atom.kind != "broadcast" or as_atom(arg) is None)
            found |= _symbols_in(inner, broadcast=broadcast)
    return found


def _told_apart(node: Node) -> Iterator[str]:
    """The names of dims that a node subtracts or compares, which makes sense only if they can differ."""
    if node.op not in ("Add", "Mul"):
        atoms = _symbols_in(size for value in node.inputs for size in contents_of(value) or ())
        operands = [{atom.label for atom in _symbols_in(contents_of(value) or ())} for value in node.inputs]
        counts = Counter(atom.label for atom in atoms)
        yield from (name for name, count in counts.items() if count > 1 and all(name in names for names in operands))


def _meetings(node: Node) -> Iterator[tuple[Atom, Atom, bool]]:
    """Pairs of namesakes that `node` takes for each other, and whether the second may also be 1."""
    if node.op == "Reshape" and (source := node.operand().shape) and (target := contents_of(node.input(1))):
        wanted, firm = _symbols_in(target), _symbols_in(source, broadcast=False)
        named = {atom.label: atom for atom in wanted}
        for atom in _symbols_in(source):
            if atom not in wanted and atom.label in named:
                yield named[atom.label], atom, atom not in firm
    for a, b in _matched_sizes(node):
        match terms_of(a - b):
            case (((first,), 1 | -1 as sign), ((second,), factor)) if factor == -sign and first.label == second.label:
                if first.kind == second.kind == "symbol":
                    yield first, second, False


def _matched_sizes(node: Node) -> Iterator[tuple[Size, Size]]:
    """Sizes of a node's operands that must agree."""
    shapes = [value.shape for value in filter(None, node.inputs) if value.shape]
    if node.op == "MatMul" and len(shapes) == 2:
        yield shapes[0][-1], shapes[1][-2:][0]
    elif node.op == "Concat" and len(set(map(len, shapes))) == 1:
        columns = dict(enumerate(zip(*shapes, strict=True)))
        del columns[node.attributes["axis"] % len(columns)]
        yield from (pair for column in columns.values() for pair in pairwise(column))


class _Ties:
    """Groups of equal dims, and dims that broadcast to a group."""

    def __init__(self, model: Model) -> None:
        self._model = model
        dims = {(value.name, axis): size for value in model.graph.inputs for axis, size in enumerate(value.shape or ())}
        self._names = {dim: name for dim, size in dims.items() for name in symbols(size)}
        self._groups = {dim: [dim] for dim in self._names}  # the members of a group share one list
        self._wider: dict[InputDim, InputDim] = {}

    def add(self, meetings: Iterable[tuple[Atom, Atom, bool]]) -> bool:
        """Return whether any of them was new."""
        before, inputs = self.assumptions(), self._model.graph.inputs
        dims = {as_atom(size): (value.name, axis) for value in inputs for axis, size in enumerate(value.shape or ())}
        for first, second, may_be_one in meetings:
            ours, theirs = self._groups[dims[first]], self._groups[dims[second]]
            if may_be_one:
                self._wider.setdefault(dims[second], dims[first])
            elif ours is not theirs:
                large, small = sorted((ours, theirs), key=len, reverse=True)
                large += small
                self._groups |= dict.fromkeys(small, large)
        return self.assumptions() != before

    def assumptions(self) -> frozenset[Assumption]:
        members: dict[int, list[InputDim]] = {}
        for dim, group in self._groups.items():  # in the order of the inputs
            members.setdefault(id(group), []).append(dim)
        alone = {dim: wide for dim, wide in self._wider.items() if len(self._groups[dim]) == 1}
        pairs = [(wide, dim) for dim, wide in alone.items() if wide not in alone]
        return frozenset(
            [Assumption("equal", self._names[dims[0]], tuple(dims)) for dims in members.values() if len(dims) > 1]
            + [Assumption("broadcast", self._names[pair[0]], pair) for pair in pairs]
        )
