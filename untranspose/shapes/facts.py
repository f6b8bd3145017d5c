"""Which input dims are never 0 in a run that succeeds. A rewrite may rely on that.

The proof is by contradiction: infer the model with the dim at 0, and find a node that then cannot run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

from untranspose.errors import BadInputError
from untranspose.ir.graph import InputDim, Model, Node
from untranspose.ir.polynomial import Atom, as_atom, atoms_of, nested_atoms
from untranspose.ir.sizes import Size, highest, lowest
from untranspose.ir.walks import reachable
from untranspose.shapes.caches import tie_cache_dims
from untranspose.shapes.contents import CALCULABLE, contents_of, integer_option
from untranspose.shapes.infer import infer_inputs, infer_node, infer_shapes
from untranspose.shapes.neural import conv_sides
from untranspose.shapes.rules import MalformedError, is_filled

_MOST_TRIED = 8  # each try may infer the whole model again


def prove_sizes(model: Model, *, ties_caches: bool = False) -> frozenset[InputDim]:
    """Set and return `model.positive_dims`, and leave the model inferred. Its functions should be inlined."""
    model.positive_dims, model.positive_sizes, model.ties = frozenset(), frozenset(), {}
    infer_shapes(model)
    if ties_caches:
        tie_cache_dims(model)
    if dims := _most_used_dims(model):
        # A runtime need not run a node that leads to no output, nor one in a subgraph.
        needed = set(reachable([model.graph.sink], lambda node: (value.producer for value in node.needs())))
        for dim in dims:
            if _fails_when_empty(model, dim, needed):
                model.positive_dims |= {dim}
        infer_shapes(model)
        if sizes := frozenset(size for node in needed if node.op == "Reshape" for size in _never_zero(node)):
            model.positive_sizes = sizes
            for node in model.graph:
                node.stale = True
            infer_shapes(model)
    return model.positive_dims


def _never_zero(reshape: Node) -> Iterator[Size]:
    """Sums of input dims in a Reshape's target beyond the input's rank, where a 0 would be an error."""
    source = reshape.operand().shape
    if source is not None and not reshape.attributes.get("allowzero"):
        for size in (contents_of(reshape.input(1)) or ())[len(source) :]:
            if lowest(size) == 0 and all(atom.kind == "symbol" for atom in atoms_of(size)) and size != 0:
                yield size


def _most_used_dims(model: Model) -> list[InputDim]:
    """The symbolic input dims, those first that the most values have in their shape."""
    dims: dict[Atom, InputDim] = {}
    for value in model.graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if atom := as_atom(size):
                dims.setdefault(atom, (value.name, axis))
    sizes = Counter(size for node in model.graph for value in node.outputs for size in value.shape or () if dims)
    uses: Counter[Atom] = Counter()
    for size, count in sizes.items():
        uses.update(dict.fromkeys(nested_atoms(size), count))
    return [dims[atom] for atom in sorted(dims, key=lambda atom: -uses[atom])[:_MOST_TRIED]]


def _fails_when_empty(model: Model, dim: InputDim, needed: Collection[Node]) -> bool:
    infer_inputs(model, empty=dim)
    for node in model.graph:
        if node.stale:
            try:
                infer_node(node)
                if node in needed and _cannot_run(node):
                    return True
            except (BadInputError, MalformedError):  # the standard refuses it, but onnxruntime may not
                return False
    return False


def _cannot_run(node: Node) -> bool:
    """Whether the node fails on an empty operand, by the standard and in onnxruntime."""
    shapes = [value.shape if value else None for value in node.inputs]
    shape = shapes[0] if shapes else None
    if shape is None:
        return False
    match node.op:
        case "Reshape":
            return _cannot_reshape(node)
        case "Conv" | "ConvInteger" | "QLinearConv":
            return any(highest(side) < 1 for side in conv_sides(node))
        case "Gather":
            return 0 in shape[node.attributes.get("axis", 0) :][:1] and is_filled(shapes[1])
        case "Squeeze":
            return any(0 in shape[axis:][:1] for axis in integer_option(node, "axes", 1) or ())
        case "MatMul" if shape and shapes[1]:
            depths = shape[-1], shapes[1][-2:][0]
            return 0 in depths and max(map(lowest, depths)) >= 1
        case "Attention":  # quirk attention-empty
            return 0 in shape[:-1]
    if node.op in CALCULABLE and len(shapes) == 2 and shapes[1] and not node.attributes.get("broadcast"):
        pairs = zip(shape[::-1], shapes[1][::-1], strict=False)
        return any(0 in pair and max(map(lowest, pair)) > 1 for pair in pairs)
    return False


def _cannot_reshape(node: Node) -> bool:
    source, target = node.operand().shape or (), contents_of(node.input(1))
    if target is None:
        return False
    if not node.attributes.get("allowzero"):
        if 0 in target[len(source) :]:
            return True
        target = tuple(source[axis] if entry == 0 else entry for axis, entry in enumerate(target))
        if -1 in target and 0 in target:  # any size would do for the -1
            return True
    return 0 in source and is_filled(target)
