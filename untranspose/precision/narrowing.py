"""The precision phase: search, check on other samples, and back off until the budget holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from untranspose.analysis.layers import is_stored
from untranspose.choose.cost import work
from untranspose.choose.plan import Choice
from untranspose.ir import Model
from untranspose.ops.traits import LAYERS
from untranspose.passes import Context
from untranspose.precision.forms import allowed_forms
from untranspose.precision.frontier import Point
from untranspose.precision.lab import Lab
from untranspose.precision.record import FLOAT32, Narrowing, Stayed, Tradeoff
from untranspose.precision.search import Search
from untranspose.precision.sites import Kind
from untranspose.precision.stored import read_stored
from untranspose.runtime import RunError
from untranspose.verify.agreement import Agreement, OutputAgreement, agreement, worst_error
from untranspose.verify.lossy import Inference
from untranspose.verify.samples import Sample

_BACK_OFF = 0.95  # a little more than the miss asks for, so that one more try usually does


class Outcome(NamedTuple):
    model: Model
    record: Narrowing
    choices: Sequence[Choice]  # that repeat it


def narrow(
    exact: Model,
    precision: str,
    may_raise_opset: bool,
    budget: float,
    context: Context,
    lab: Lab,
    checking: Sequence[Sample],
    why_unfit: Callable[[Inference], str],
) -> Outcome:
    """`checking` took no part in choosing. `why_unfit` tries a model that keeps the budget on other inputs."""
    forms, names = allowed_forms(precision, context.target.precisions), [value.name for value in exact.graph.outputs]
    forms = {form for form in forms if may_raise_opset or form.least_opset <= exact.opset}
    search = Search(exact, forms, budget, context, lab, read_stored(context.choices))
    model, outputs = exact, list[OutputAgreement]()
    while (point := search.points[search.best]).plan:
        lab.tell(f"checking {len(point.plan)} narrow operators on {len(checking or lab.choosing)} samples")
        candidate = search.build(point)
        try:
            with lab.load(exact) as old, lab.load(candidate) as new:
                feeds = (sample.read() for sample in checking or lab.choosing)
                found = agreement(names, ((old(feed), new(feed)) for feed in feeds))
                flaw = why_unfit(new) if worst_error(found) <= budget else ""
        except RunError as error:
            found, flaw = [], f"does not run: {error}"
        if not flaw and worst_error(found) <= budget:
            model, outputs = candidate, found
            break
        if flaw:
            context.note(f"a faster plan was given up, since it {flaw}")
            search.back_off(0.5)
        else:
            search.back_off(_BACK_OFF * budget / worst_error(found), checking)
    stayed = sorted(_stayed(search, point), key=lambda each: -each.share)
    layers = Counter(each.form.value for each in point.plan if each.site.kind is not Kind.BETWEEN)
    layers[FLOAT32] = len(stayed) - sum(
        each.site.layer is not None and not each.form.changes_kernel for each in point.plan
    )
    layers, whole = +layers, search.whole
    tradeoffs = [
        Tradeoff(whole.time / max(cost.time, 1), cost.error, cost.bytes / max(whole.bytes, 1))
        for _, cost in search.points
    ]
    checked = Agreement(budget, tuple(outputs), len(checking or lab.choosing))
    record = Narrowing(precision, checked, len(lab.choosing), bool(checking), dict(layers.most_common()))
    opset = model.opset if model.opset != exact.opset else None
    record = replace(record, stayed=tuple(stayed), tradeoffs=tuple(tradeoffs), chosen=search.best, opset=opset)
    return Outcome(model, record, search.choices(point))


def _stayed(search: Search, point: Point) -> Iterator[Stayed]:
    sites = {site.nodes[0]: site for site in search.alternatives}
    narrow = {each.site.nodes[0] for each in point.plan if each.form.changes_kernel}
    for node in search.model.graph.walk():
        if node.op in LAYERS and node not in narrow and any(map(is_stored, filter(None, node.inputs[:2]))):
            share = work(node, search.context.sizes, search.context.target).time / max(search.whole.time, 1)
            site = sites.get(node)
            options = [each for each in search.alternatives[site] if each.form.changes_kernel] if site else []
            if site is None or not options:
                yield Stayed(
                    node.label, share, "never" if site is None else "range" if site in search.unfit else "slower"
                )
            else:
                fastest = min(options, key=lambda each: each.cost)
                reason = "error" if any(each in search.fastest.plan for each in options) else "slower"
                yield Stayed(node.label, share, reason, fastest.cost.error if search.is_measured else None)
