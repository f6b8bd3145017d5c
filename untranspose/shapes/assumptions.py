"""Which assumptions about a model's inputs are worth making, judged from its graph alone.

Verification tries the original with each candidate broken. Without verification, only those are made that the graph
itself supports: an empty input must leave the original with nothing to answer.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from onnx import TensorProto

from untranspose.ir.assumptions import Assumption
from untranspose.ir.graph import OUTPUTS, Model, Node, Value
from untranspose.ir.polynomial import atoms_of
from untranspose.ir.sizes import Size, evaluate, symbols
from untranspose.shapes.contents import CALCULABLE
from untranspose.shapes.infer import infer_shapes
from untranspose.shapes.inputs import declared_shape, name_of_total
from untranspose.shapes.namesakes import tie_namesakes

_LARGE = 720720  # stands for the other sizes while one is 0; every small integer divides it
_NARROW_TYPES: dict[int, str] = {TensorProto.FLOAT: "float32", TensorProto.INT32: "int32"}
_PICKS = {"Cast", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_FILLS = {"Concat", "If", "Loop", "Pad", "Scan", "Shape", "Size"}  # these make something of an empty operand
_KEEPS_SCALARS = CALCULABLE | {"Cast", "CastLike", "Clip", "Cos", "Exp", "Identity", "Log", "Reciprocal", "Sin"}
_TAKES_SCALARS = {"Expand", "If", "Loop", "Range", "Reshape", "Unsqueeze", "Where", OUTPUTS}


class Candidates(NamedTuple):
    """Assumptions by how much speaks for them."""

    certain: frozenset[Assumption]  # the original fails without them
    plausible: frozenset[Assumption]
    doubtful: frozenset[Assumption]  # only running the original can tell


def find_candidates(model: Model) -> Candidates:
    """What may be assumed of `model`, whose functions are inlined. It is left inferred under all of that and more."""
    inputs = [value for value in model.graph.inputs if value.tensor is None]
    names = {name for value in inputs for size in declared_shape(value) or () for name in symbols(size)}
    scalars = {Assumption("scalar", v.name) for v in inputs if declared_shape(v) == () and _is_used_as_scalar(v)}
    model.assumptions = frozenset({*_nonempty(names), *scalars})
    infer_shapes(model)
    ties = tie_namesakes(model)

    refused = {name for node in model.graph for name in _refused_by(node)} if names else set()
    caches = {name for node in model.graph.walk() if node.op == "Concat" for name in _appended_to(node)} - refused
    unanswered = _emptying_all_outputs(model) if names - refused else set()
    unanswered |= set(_empty_totals(model)) if caches else set()
    plausible = frozenset({*_nonempty(unanswered - refused), *scalars, *ties, *_narrow_arithmetic(model)})
    return Candidates(_nonempty(refused), plausible, _nonempty(names - refused - unanswered - caches))


def assume(model: Model, assumptions: Iterable[Assumption]) -> None:
    """Infer `model` under these assumptions and no others."""
    model.assumptions = frozenset(assumptions)
    for node in model.graph:
        node.stale |= node.op == "Concat" and any(map(name_of_total, node.output.shape or ()))
    infer_shapes(model)


def _nonempty(names: Iterable[str]) -> frozenset[Assumption]:
    return frozenset(Assumption("nonempty", name) for name in names)


@lru_cache(maxsize=1 << 12)
def _zeroing(size: Size) -> frozenset[str]:
    """The input sizes that each, at 0, leave nothing of `size`."""
    return frozenset(name for name in symbols(size) if evaluate(size, {name: 0}, _LARGE) <= 0)


def _refused_by(node: Node) -> Iterator[str]:
    """A Conv needs room for its kernel, and a Gather something to pick from."""
    if node.op == "Conv":
        yield from (name for side in (node.output.shape or ())[2:] for name in _zeroing(side))
    elif node.op == "Gather" and node.output.shape and (picks := node.operand(1).tensor) is not None and picks.size:
        yield from _zeroing((node.operand().shape or ())[node.attributes.get("axis", 0)])


def _emptying_all_outputs(model: Model) -> set[str]:
    """The input sizes that each, at 0, make every output empty. Where shapes are unknown, empty begets empty."""
    inherited: dict[Value, set[str]] = {}

    def emptying(value: Value) -> set[str]:
        return inherited.get(value, set()).union(*map(_zeroing, value.shape or ()))

    for node in model.graph:
        for value in node.outputs:
            if value.shape is None or any(map(_depends_on_data, value.shape)):
                operands = [emptying(operand) for operand in filter(None, node.inputs)] or [set()]
                inherited[value] = set.intersection(*operands) if node.op in _FILLS else set.union(*operands)
    return set.intersection(*map(emptying, model.graph.outputs)) if model.graph.outputs else set()


def _empty_totals(model: Model) -> Iterator[str]:
    """The sums, such as a cache's length plus the new tokens, that at 0 make every output empty."""
    for total in {size for node in model.graph if node.op == "Concat" for size in node.output.shape or ()}:
        zeros = dict.fromkeys(symbols(total), 0)
        sizes = ([evaluate(size, zeros, _LARGE) for size in value.shape or ()] for value in model.graph.outputs)
        if (name := name_of_total(total)) and all(0 in each for each in sizes):
            yield name


def _depends_on_data(size: Size) -> bool:
    return any(atom.kind == "unknown" or any(map(_depends_on_data, atom.args)) for atom in atoms_of(size))


def _appended_to(concat: Node) -> Iterator[str]:
    """The sizes along which inputs of the model are extended, as a cache is. A cache starts empty."""
    for operand in filter(None, concat.inputs):
        source = operand
        while source.producer is not None and source.producer.op in _PICKS:
            source = source.producer.operand()
        axis, shape = concat.attributes["axis"], operand.shape or ()
        if source.producer is None and -len(shape) <= axis < len(shape):
            yield from symbols(shape[axis])


def _is_used_as_scalar(value: Value) -> bool:
    """Some exporters declare a scalar for an input of unknown rank. Nobody transposes or measures a real one."""
    scalars = [value]
    seen = {value}
    for scalar in scalars:
        for node, position in scalar.uses:
            if node.op not in _KEEPS_SCALARS:
                if position == 0 and node.op not in _TAKES_SCALARS:
                    return False
            elif node.output not in seen and all(v in seen or v.tensor is not None for v in filter(None, node.inputs)):
                seen.add(node.output)
                scalars += [node.output] if all(not v.shape for v in filter(None, node.inputs)) else []
    return True


def _narrow_arithmetic(model: Model) -> set[Assumption]:
    """The types, narrower than int64, in which inference followed sizes that vary."""
    values = (value for node in model.graph.walk() for value in node.outputs if value.dtype in _NARROW_TYPES)
    varying = (value for value in values if any(map(symbols, value.contents or ())))
    return {Assumption("fits", _NARROW_TYPES[value.dtype]) for value in varying}
