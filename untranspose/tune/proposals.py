"""What tuning measures: the alternatives at each place of a model, and choices for all of it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from untranspose.analysis import range_of
from untranspose.choose.cost import running, total_work, work_of
from untranspose.choose.plan import Choice, Plan, region_of, site_of
from untranspose.ir import Model, Node
from untranspose.layout.solver.costs import Pricing
from untranspose.layout.solver.sites import Sites
from untranspose.passes import Context, Pipeline
from untranspose.passes.lower.leftovers import NameLeftovers
from untranspose.passes.lower.limit_rank import LimitRank
from untranspose.passes.lower.spell_out import SpellOut
from untranspose.rewrite import Rule, find
from untranspose.tune.regions import can_be_cut, with_neighbours

DEMANDS = (SpellOut, LimitRank, NameLeftovers)  # the target needs these passes, so they always run

_LEAST_SHARE = 0.005  # of the model's estimated time, for a trial to be worth making


@dataclass(eq=False)
class Place:
    """Sites with equal nodes, neighbours and alternatives. They share their measurements."""

    nodes: Sequence[Node]  # of the first site
    region: str
    names: Sequence[str]  # of the rules and forms that fit
    sites: list[str] = field(default_factory=list)
    share: float = 0  # of the model's estimated time
    is_whole_region: bool = True  # if not, equal nodes lie in other places too

    def choices(self, name: str) -> list[Choice]:
        """Those that turn an alternative on here and nowhere else. A region is preferred, as it survives renaming."""
        if self.is_whole_region:
            return [Choice(name, region=self.region)]
        return [Choice(name, site=site) for site in self.sites]


def find_places(model: Model, pipeline: Pipeline, context: Context) -> list[Place]:
    """The places that are worth measuring."""
    sizes, target = context.sizes, context.target
    rules = [rule for each in pipeline.passes for rule in each.rules if not (rule.is_on or rule.name in target.rules)]
    writable = {name for each in pipeline.passes for name in each.alternatives}
    forms = {name: bool(preference) and name in writable for name, preference in target.forms.items()}
    sites = Sites(model, Pricing(model, replace(target, forms=forms), sizes), Plan())
    total = max(total_work(model, sizes, target).time, 1)
    places: dict[tuple[str, ...], Place] = {}
    for node in running(model.graph.walk()):
        for nodes, names in _alternatives(node, rules, sites).items():
            region, surroundings = (region_of(each, sizes) for each in (nodes, with_neighbours(nodes, sizes)))
            place = places.setdefault((region, surroundings, *names), Place(nodes, region, names))
            place.sites.append(site_of(node))
            place.share += work_of(nodes, sizes, target).time / total
    counts, shares = Counter(each.region for each in places.values()), defaultdict[str, float](float)
    for each in places.values():
        each.is_whole_region = counts[each.region] == 1
        shares[each.region] += each.share
    return [each for each in places.values() if shares[each.region] >= _LEAST_SHARE and can_be_cut(each.nodes)]


def _alternatives(root: Node, rules: Sequence[Rule], sites: Sites) -> dict[tuple[Node, ...], list[str]]:
    """The names of the rules and forms that could rewrite `root`, by the nodes that each would replace."""
    names = defaultdict[tuple[Node, ...], list[str]](list)
    for rule in (rule for rule in rules if root.op in rule.pattern.roots):
        if match := next(find(rule.pattern, root), None):
            is_safe = all(range_of(match[name]).is_finite for name in rule.finite)
            names[match.nodes] += [rule.name] * is_safe  # even if empty, so that no choice for the region reaches it
    if root.outputs and (found := sites.site_at(root.output)):
        for name in dict.fromkeys(form.name for form, _ in found[0].forms if form.name):
            names[root,].append(name)
    return names


def whole_model_choices(
    places: Sequence[Place], savings: Mapping[str, float], pipeline: Pipeline, context: Context
) -> list[list[Choice]]:
    """Sets of choices, those with the most time at stake first.

    `savings` holds the share of the time that each rule and pass has saved, as estimated. Each may be turned off.
    """
    target, at_stake = context.target, list[tuple[float, list[Choice]]]()
    for name in target.forms:  # a form may pay only together with its neighbours, which then need no Transposes
        fitting = [each for each in places if name in each.names]
        if sum(len(each.sites) for each in fitting) > 1:
            choices = [choice for each in fitting for choice in each.choices(name)]
            at_stake.append((sum(each.share for each in fitting), choices))
    is_accelerator = target.channels_last or max(target.tile_side, target.tile_depth) > 1
    for name, phase in _optional(pipeline):
        if name in savings:
            is_unestimated = is_accelerator and phase == "lower"  # the estimate knows nothing of tiles
            at_stake.append((1 if is_unestimated else abs(savings[name]), [Choice(name, is_on=False)]))
    return [choices for share, choices in sorted(at_stake, key=lambda entry: -entry[0]) if share >= _LEAST_SHARE]


def _optional(pipeline: Pipeline) -> Iterator[tuple[str, str]]:
    """The rules and passes that may be left out, with their phases. Other rules need the canonical spellings."""
    for each in pipeline.passes:
        if each.phase != "canonicalize" and not isinstance(each, DEMANDS):
            names = [rule.name for rule in each.rules] or [each.name] * each.is_built_in
            yield from ((name, each.phase) for name in names)
