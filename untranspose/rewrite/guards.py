"""What the driver checks of every rewrite, so that no rule can forget it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import TensorProto, defs

from untranspose.analysis import Rounding, range_of
from untranspose.ir import Node, Value
from untranspose.ops.types import may_round
from untranspose.rewrite.builder import Builder
from untranspose.rewrite.match import Match, require
from untranspose.rewrite.rule import Rule

_FEW_READERS = 8  # checking all readers of a much-read value at each edit would take quadratic time


def check_match(rule: Rule, match: Match, build: Builder) -> None:
    """Decline a match that no rule may rewrite."""
    require(build.opset <= defs.onnx_opset_version(), "the installed onnx does not know the model's opset")
    _require_not_kept(rule, set(match.nodes) - {*match.shared} | {match.root}, build)


def check_changes(rule: Rule, match: Match, changes: Mapping[Value, Value], build: Builder) -> None:
    """Decline replacements that could change an answer, and raise ValueError for one that cannot be right."""
    for old, new in changes.items():
        _check_fit(old, new)
    _require_not_kept(rule, (value.producer for value in changes), build)
    # A choice for a region skips this. Tuning checks it in the whole model, as a cut-out region cannot prove it.
    for name in () if build.choice and build.choice.region else rule.finite:
        require(range_of(match[name]).is_finite, f"{match[name].name!r} may hold an infinity or NaN")
    if not rule.exact:
        # An operator that the target lacks must be replaced, even if a later quantizer then rounds differently.
        is_optional = match.root.op not in build.target.lacks
        rounded = [value for value in changes if may_round(value.dtype)] or [node.output for node in match.nodes]
        for value in (each for each in rounded if may_round(each.dtype)):
            reason = build.once(Rounding).why_shown(value, with_quantizers=is_optional)
            require(not reason, reason)
        for value in _left_unread(changes):  # the replaced nodes themselves may magnify a rounding of these
            if value.producer is match.root or value.producer not in match.nodes:
                reason = build.once(Rounding).why_shown(value, with_quantizers=False)
                require(not reason, reason)


def _left_unread(changes: Mapping[Value, Value]) -> list[Value]:
    """The values that are replaced, and those that nothing reads afterwards."""
    found, gone, kept = list(changes), set(changes), set(changes.values())
    for value in found:
        for operand in value.producer.inputs if value.producer else ():
            if operand is None or operand in gone or operand in kept or len(operand.uses) > _FEW_READERS:
                continue
            if all(node.outputs and node.output in gone for node, _ in operand.uses):
                found.append(operand)
                gone.add(operand)
    return found


def require_free_order(node: Node) -> None:
    """Decline a regrouping of arithmetic on integers, which round at each step, or float16, which overflows."""
    require(node.output.dtype == TensorProto.FLOAT, "only float32 arithmetic may be regrouped")


def _require_not_kept(rule: Rule, nodes: Iterable[Node | None], build: Builder) -> None:
    is_free = rule.keeps_spelling or build.kept.isdisjoint(nodes)
    require(is_free, "other tools fuse it as it is spelled, and the target keeps spellings")


def _check_fit(old: Value, new: Value) -> None:
    if old.dtype and new.dtype and old.dtype != new.dtype:
        given, wanted = (TensorProto.DataType.Name(value.dtype).lower() for value in (new, old))
        raise ValueError(f"its replacement for {old.name!r} has the type {given}, not {wanted}")
    if old.shape is None or new.shape is None:
        return
    pairs = zip(old.shape, new.shape, strict=False)
    if len(old.shape) != len(new.shape) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        given, wanted = (f"[{', '.join(map(str, shape))}]" for shape in (new.shape, old.shape))
        raise ValueError(f"its replacement for {old.name!r} has the shape {given}, not {wanted}")
