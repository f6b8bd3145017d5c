"""Where and its conditions. Rules that drop a Where or swap its branches are inexact: quirk where-clears-sign."""

from __future__ import annotations

from untranspose.ops.types import INDEX_TYPES
from untranspose.ops.values import OPPOSITES
from untranspose.passes.canonicalize.algebra.elements import in_place_of_root, uniform
from untranspose.rewrite import ANY, Builder, Match, Replacement, op, require, rule


@rule(
    op.Where("condition", "a", "b"),
    """float[N,3] a, float[3] b: s = Shape(a)  c = ConstantOfShape<value=bool[1]{1}>(s)  w = Where(c, a, b)
    y = Neg(w)""",
    "bool[3] c, float[N,3] a: w = Where(c, a, a)  y = Neg(w)",
)
def drop_decided_where(m: Match, build: Builder) -> Replacement:
    """A Where that always picks the same value is that value."""
    choice = True if m["a"] is m["b"] else uniform(m["condition"])
    return None if choice is None else in_place_of_root(m, m["a"] if choice else m["b"])


@rule(
    op("And", "Or")(ANY, "decisive"),
    "bool[N] x: s = Shape(x)  c = ConstantOfShape<value=bool[1]{0}>(s)  a = And(x, c)  y = Not(a)",
    exact=True,
)
def drop_decided_logic(m: Match, build: Builder) -> Replacement:
    """An And with false is false, and an Or with true is true."""
    require(uniform(m["decisive"]) == (m.root.op == "Or"), "no operand decides")
    return in_place_of_root(m, m["decisive"])


@rule(op.Where(op.Not("condition"), "a", "b"), "bool[N] c, float[N] a: n = Not(c)  y = Where(n, a, 2.0)")
def swap_branches(m: Match, build: Builder) -> Replacement:
    """A Where on a negated condition takes its branches the other way round."""
    return build.Where(m["condition"], m["b"], m["a"])


@rule(
    op.Where("condition", op.Where("condition", "a", "unread"), "b")
    | op.Where("condition", "a", op.Where("condition", "unread", "b")),
    "bool[N] c, float[N] a: w = Where(c, 1.0, a)  y = Where(c, 2.0, w)",
)
def merge_wheres(m: Match, build: Builder) -> Replacement:
    """A Where inside a branch of another Where on the same condition is removed."""
    merged = build.Where(m["condition"], m["a"], m["b"])
    return merged if m["unread"].shape == () or merged.shape == m.shape() else None


@rule(op.Not(op(OPPOSITES)("a", "b").named("test")), "int64[N] a: t = Less(a, 20)  y = Not(t)", exact=True)
def invert_comparison(m: Match, build: Builder) -> Replacement:
    """The negation of a comparison of integers is the opposite comparison. With NaN it would not be."""
    require(m["a"].dtype in INDEX_TYPES, "it compares no integers")
    return build.op(OPPOSITES[m.node("test").op], m["a"], m["b"])
