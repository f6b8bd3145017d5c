"""Ties input dims of one name in a decoder that repeats the heads of its caches.

PyTorch's exporter reads a size from any input with that dim's name, and expands every cache by it. If those dims could
differ, each repeat might also broadcast, and every cache would be copied for each token. So they are assumed to agree,
and the summary says so.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from untranspose.ir.graph import InputDim, Model, Node, Tie
from untranspose.ir.polynomial import Atom, as_atom, atoms_of, terms_of
from untranspose.ir.sizes import Size
from untranspose.ops.traits import RESHAPES
from untranspose.shapes.contents import CALCULABLE, contents_of
from untranspose.shapes.infer import infer_shapes

_MAX_ROUNDS = 4  # each round's ties let inference see further


def tie_cache_dims(model: Model) -> None:
    """Set `model.ties`. The model is inferred, and is left so."""
    if not any(map(_repeats_cache, model.graph)):
        return
    apart = {name for node in model.graph.walk() if node.op in CALCULABLE for name in _told_apart(node)}
    inputs = model.graph.inputs
    order = [(value.name, axis) for value in inputs for axis in range(len(value.shape or ()))]
    leaders: dict[InputDim, InputDim] = {dim: dim for dim in order}
    wider: dict[InputDim, InputDim] = {}
    for _ in range(_MAX_ROUNDS):
        dims = {as_atom(size): (value.name, axis) for value in inputs for axis, size in enumerate(value.shape or ())}
        for first, second, may_be_one in dict.fromkeys(pair for node in model.graph for pair in _meetings(node)):
            if first.label in apart:
                continue
            if may_be_one:
                wider.setdefault(dims[second], dims[first])
            else:
                kept, gone = sorted((leaders[dims[first]], leaders[dims[second]]), key=order.index)
                leaders = {dim: kept if leader == gone else leader for dim, leader in leaders.items()}
        members = Counter(leaders.values())
        alone = {dim: leaders[wide] for dim, wide in wider.items() if members[leaders[dim]] == 1}
        ties = {dim: Tie(leader, False) for dim, leader in leaders.items() if dim != leader}
        ties |= {dim: Tie(wide, True) for dim, wide in alone.items() if wide not in alone}
        if ties == model.ties:
            break
        model.ties = ties
        infer_shapes(model)


def _repeats_cache(node: Node) -> bool:
    """Whether it is a Concat that appends to an input for an output, whose result gets a new axis and is expanded."""
    if node.op != "Concat" or node.operand().producer is not None or not node.output.is_output:
        return False
    views = (reader for reader in node.output.readers if reader.op in RESHAPES)
    return any(reader.op == "Expand" for view in views for reader in view.output.readers)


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
    """Pairs of dims of one name that `node` needs to be equal, and whether the second may also be 1."""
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
