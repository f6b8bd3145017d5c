"""Operators of no higher rank than the target takes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from untranspose.ir import Model, Node
from untranspose.layout import tidy
from untranspose.layout.forms.form import PinnedError
from untranspose.layout.ranks import before_reshapes, fit_within, rank_of, refit, skip_reshapes
from untranspose.layout.rules import OLDEST_OPSET
from untranspose.layout.solver.costs import Pricing
from untranspose.ops.traits import CONVS, LINEAR_QUANTIZATION, MEASURES, RESHAPES, VIEWS
from untranspose.passes.base import Context, Pass
from untranspose.passes.canonicalize.avoid_quirks import keep_clear_of_quirks
from untranspose.passes.lower.channels_last import is_channel_shuffle
from untranspose.passes.lower.leftovers import MOST_NAMED
from untranspose.shapes import infer_shapes
from untranspose.targets import Target


@dataclass
class LimitRank(Pass):
    """Bring every operator down to the allowed rank, by merging or dropping axes and by splitting Transposes."""

    name = "limit-rank"
    phase = "lower"

    def run(self, model: Model, context: Context) -> None:
        target = context.target
        if model.opset < 5 or not (limits := [limit for limit in (target.max_rank, *target.ranks.values()) if limit]):
            return
        lowered_from = model.revision
        for step in (_split_transposes, _merge_axes, _skip_reshapes):
            if any(rank_of(node) > min(limits) for node in model.graph.walk()):
                step(model, Pricing(model, target, context.sizes))
                infer_shapes(model)
        if model.revision != lowered_from:  # this may raise a rank, so it comes before the notes
            keep_clear_of_quirks(model, context)
            infer_shapes(model)
        for text in _leftovers(model, Pricing(model, target, context.sizes)):
            context.note(text)


def is_too_high(node: Node, target: Target) -> bool:
    is_shuffle = target.channels_last and is_channel_shuffle(node)  # it has its own kernel
    return rank_of(node) > (target.rank_of("Reshape" if is_shuffle else node.op) or math.inf)


def _leftovers(model: Model, pricing: Pricing) -> Iterator[str]:
    """Notes on the nodes that stay above the rank limit. Reshapes are named only if no other node is."""
    left = [node for node in model.graph.walk() if node.op not in MEASURES and is_too_high(node, pricing.target)]
    left = [node for node in left if node.op not in RESHAPES] or left
    for node in left[:MOST_NAMED]:
        limit, reason = pricing.target.rank_of(node.op) or 0, ""
        try:
            if node.op not in VIEWS:
                fit_within(node, limit, pricing)
        except PinnedError as error:
            reason = f": it {error}"
        yield f"{node.op} `{node.label}` has rank {rank_of(node)} and could not be lowered to {limit}{reason}."
    if len(left) > MOST_NAMED:
        yield f"{len(left) - MOST_NAMED} more nodes are above the target's rank."


def _split_transposes(model: Model, pricing: Pricing) -> None:
    for run in tidy.runs(model, pricing, merging=False):
        if any(is_too_high(node, pricing.target) for node in run.transposes):
            tidy.improve(run, [*tidy.shortest(run, pricing), *tidy.without_units(run, pricing)], pricing)


def _merge_axes(model: Model, pricing: Pricing) -> None:
    for node in list(model.graph.walk()) if model.opset >= OLDEST_OPSET else ():
        results = node.outputs
        if node in node.graph and node.op not in VIEWS | MEASURES:
            for limit in _limits_to_try(node, pricing.target):
                with suppress(PinnedError):
                    results = refit(node, fit_within(node, limit, pricing), pricing)
                    break
        for value in results:
            pricing.writer.offer(value)


def _limits_to_try(node: Node, target: Target) -> list[int]:
    """The ranks to try. A node within its own limit is still lowered if an input is reshaped, to save Reshapes."""
    rank, own = rank_of(node), target.rank_of(node.op)
    if own is not None and rank > own:
        # PyTorch writes a group normalization as an InstanceNormalization of rank 3, which compilers recognize.
        lower = 3 if node.op == "InstanceNormalization" else target.max_rank or own
        return [] if _serves_high_rank(node, own) else sorted({min(lower, own), own})
    is_reshaped = any(value and before_reshapes(value) is not value for value in node.inputs)
    return [target.max_rank] if target.max_rank and rank > target.max_rank and is_reshaped else []


def _serves_high_rank(node: Node, limit: int) -> bool:
    """Whether it quantizes for a Conv above the limit. That keeps its rank, and the two must stay adjacent."""
    if node.op not in LINEAR_QUANTIZATION:
        return False
    others = node.output.readers if node.op == "DequantizeLinear" else [node.operand().producer]
    return any(other and other.op in CONVS and rank_of(other) > limit for other in others)


def _skip_reshapes(model: Model, pricing: Pricing) -> None:
    """Reshapes in a row become one, which drops the shapes of a high rank between them."""
    limit = pricing.target.max_rank or pricing.target.rank_of("Reshape") or math.inf
    skip_reshapes(model, pricing, lambda value: len(value.shape or ()) > limit)
