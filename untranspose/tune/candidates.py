"""The choices that hold for a whole model, in the order in which they are worth a trial."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from untranspose.analysis import rounding_of
from untranspose.choose.cost import running, total_work, work
from untranspose.choose.plan import Choice
from untranspose.ir import Model
from untranspose.layout.forms.form import Op, PinnedError
from untranspose.layout.memory.codes import SizeCodes
from untranspose.layout.rules import port_groups
from untranspose.passes import Context, Pipeline
from untranspose.passes.layout.fuse_settled import FuseSettled
from untranspose.passes.layout.normalize_permutations import NormalizePermutations
from untranspose.passes.lower.channels_last import MoveChannelsLast
from untranspose.passes.lower.fill_tiles import FillTiles
from untranspose.passes.lower.fold_rows import FoldRows
from untranspose.passes.lower.spell_out import SpellOut
from untranspose.passes.restructure.combine import CombineOperators
from untranspose.shapes import SizeWriter
from untranspose.targets import Target

_RULE_PROMISE = 0.03  # what leaving a rule out may save, as a share of the time of the nodes that it rewrote
_LAYOUT_PROMISE, _TILE_PROMISE = 0.01, 0.1  # of the whole model
_LEAST_PROMISE = 0.005
_DOUBTFUL = (CombineOperators, NormalizePermutations, FuseSettled)  # each may be left out whole
_FOR_TILES = (FillTiles, FoldRows, MoveChannelsLast)


def whole_model_choices(untuned: Model, pipeline: Pipeline, context: Context) -> list[Choice]:
    """`context` is the one in which `pipeline` made the model, with a record of what the rules touched."""
    total = max(total_work(untuned, context.sizes, context.target).time, 1)
    promises = {Choice(each.name, False): _LAYOUT_PROMISE for each in pipeline.loop if isinstance(each, _DOUBTFUL)}
    if context.target.channels_last or max(context.target.tile_side, context.target.tile_depth) > 1:
        promises |= {Choice(each.name, False): _TILE_PROMISE for each in pipeline.once if isinstance(each, _FOR_TILES)}
    for name, time in _time_by_form(untuned, context.target, context.sizes).items():
        promises[Choice(name, True)] = context.target.promises.get(name, 0) * time / total
    for name, time in (context.touched or {}).items():
        if name in _optional_rules(pipeline):
            promises[Choice(name, False)] = _RULE_PROMISE * min(time / total, 1)
    ranked = sorted(promises, key=lambda choice: -promises[choice])
    return [choice for choice in ranked if promises[choice] >= _LEAST_PROMISE]


def _optional_rules(pipeline: Pipeline) -> Iterator[str]:
    """The rules that may be left out. Other rules need the canonical spellings, and the target needs spell-out."""
    optional = (each for each in pipeline.loop if each.phase != "canonicalize" and not isinstance(each, SpellOut))
    return (rule.name for each in optional for rule in each.rules)


def _time_by_form(model: Model, target: Target, sizes: Mapping[str, int]) -> dict[str, float]:
    """For each form that the target does not forbid, the time of the nodes that it could write."""
    target = replace(target, forms={name: bool(preference) for name, preference in target.forms.items()})
    times: dict[str, float] = defaultdict(float)
    codes, rounding = SizeCodes(sizes, SizeWriter(model).derivable), rounding_of(model)
    for node in running(model.graph.walk()):
        with suppress(PinnedError):
            groups = port_groups(Op(node, codes, target, rounding.shows(node)))
            for name in dict.fromkeys(form.name for group in groups for form in group.forms):
                times[name] += work(node, sizes, target).time
    return times
