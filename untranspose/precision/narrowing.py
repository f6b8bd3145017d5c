"""The precision phase: search, check on other samples, and back off until the budget holds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from untranspose.analysis.layers import is_stored
from untranspose.choose.cost import work
from untranspose.choose.plan import Choice
from untranspose.ir import Model, Node
from untranspose.ops.traits import LAYERS
from untranspose.passes import Context
from untranspose.precision.forms import allowed_forms
from untranspose.precision.frontier import Point
from untranspose.precision.lab import Lab
from untranspose.precision.record import FLOAT32, Narrowing, Reason, Stayed, Tradeoff
from untranspose.precision.search import Search
from untranspose.precision.sites import Kind, Site, never_narrowed, reads_quantized, too_wide_for_float16
from untranspose.precision.stored import read_stored
from untranspose.runtime import RunError
from untranspose.verify.agreement import Agreement, OutputAgreement, agreement, worst_error
from untranspose.verify.lossy import Inference, paired_results
from untranspose.verify.samples import Sample

_BACK_OFF = 0.95  # a little more than the miss asks for, so that one more try usually does


class Outcome(NamedTuple):
    model: Model
    record: Narrowing
    choices: Sequence[Choice]  # with which --choices builds the same model


def narrow(
    exact: Model,
    precision: str,
    may_raise_opset: bool,
    budget: float,
    context: Context,
    lab: Lab,
    checking: Sequence[Sample],
    why_unfit: Callable[[Model, Inference], str],
) -> Outcome:
    """The samples in `checking` take no part in choosing. `why_unfit` gives any other reason to refuse a model."""
    offered, samples = allowed_forms(precision, context.target.precisions), checking or lab.choosing
    forms = {form for form in offered if may_raise_opset or form.least_opset <= exact.opset}
    if ruled_out := sorted(form.value for form in offered - forms):
        context.note(f"--opset {exact.opset} rules out {', '.join(ruled_out)}")
    search = Search(exact, forms, budget, context, lab, read_stored(context.choices))
    model, outputs = exact, list[OutputAgreement]()
    while (point := search.points[search.best]).plan:
        lab.tell(f"checking {len(point.plan)} narrow operators on {len(samples)} samples")
        candidate = search.build(point)
        try:
            with lab.load(exact) as old, lab.load(candidate) as new:
                found = agreement([value.name for value in exact.graph.outputs], paired_results(old, new, samples))
                flaw = why_unfit(candidate, new) if worst_error(found) <= budget else ""
        except RunError as error:
            found, flaw = [], f"does not run: {error}"
        if not flaw and worst_error(found) <= budget:
            model, outputs = candidate, found
            break
        if flaw:
            context.note(f"a narrower plan was given up, since it {flaw}")
            search.back_off(0.5)
        else:
            search.back_off(_BACK_OFF * budget / worst_error(found), checking)
    record = Narrowing(
        precision,
        Agreement(budget, tuple(outputs), len(samples)),
        choosing=len(lab.choosing),
        is_held_back=bool(checking),
        layers=_count_layers(search.model, point),
        stayed=tuple(sorted(_stayed(search, point, precision), key=lambda each: -each.share)),
        tradeoffs=tuple(_tradeoffs(search)),
        chosen=search.best if search.is_measured else 0,
        opset=model.opset if model.opset != exact.opset else None,
    )
    return Outcome(model, record, search.choices(point))


def _layer_nodes(model: Model) -> list[Node]:
    products = (node for node in model.graph.walk() if node.op in LAYERS)
    return [node for node in products if any(map(is_stored, filter(None, node.inputs[:2])))]


def _count_layers(model: Model, point: Point) -> dict[str, int]:
    """How many layers and tables have each form, the most first."""
    forms = dict.fromkeys(_layer_nodes(model), FLOAT32)
    for each in point.plan:
        if each.site.kind is not Kind.BETWEEN or each.site.nodes[0] in forms:
            forms[each.site.nodes[0]] = each.form.value
    return dict(Counter(forms.values()).most_common())


def _tradeoffs(search: Search) -> Iterator[Tradeoff]:
    """None for stored choices, whose errors are not measured."""
    for _, cost in search.points if search.is_measured else ():
        if math.isfinite(cost.error):
            yield Tradeoff(search.whole.time / max(cost.time, 1), cost.error, cost.bytes / max(search.whole.bytes, 1))


def _stayed(search: Search, point: Point, precision: str) -> Iterator[Stayed]:
    """The layers that are computed in float32, and why."""
    model, context = search.model, search.context
    sites = {site.nodes[0]: site for site in search.alternatives}
    narrow = {each.site.nodes[0] for each in point.plan if each.form.changes_kernel}
    spared, too_wide = never_narrowed(model), too_wide_for_float16(model) if precision == "float16" else set()
    for node in _layer_nodes(model):
        if node in narrow:
            continue
        share, error = work(node, context.sizes, context.target).time / max(search.whole.time, 1), None
        if node in sites:
            reason, error = _why_not_chosen(search, sites[node])
        elif node.graph is not model.graph:
            reason = Reason.SUBGRAPH
        elif reads_quantized(node):
            reason = Reason.QUANTIZED
        else:
            reason = Reason.NEVER if node in spared else Reason.RANGE if node in too_wide else Reason.NO_FORM
        yield Stayed(node.label, share, reason.value, error)


def _why_not_chosen(search: Search, site: Site) -> tuple[Reason, float | None]:
    """With the error that its fastest form would add, if that is known."""
    options = [each for each in search.alternatives[site] if each.form.changes_kernel]
    if not options:
        return Reason.RANGE if site in search.unfit else Reason.SLOWER, None
    if not search.is_measured:
        return Reason.STORED, None
    if not math.isfinite(error := min(options, key=lambda each: each.cost).cost.error):
        return Reason.ERROR, None
    return Reason.ERROR if any(each in search.fastest.plan for each in options) else Reason.SLOWER, error
