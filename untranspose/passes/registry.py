"""The passes that exist, and the pipeline that a pass list asks for."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence

from untranspose.errors import BadInputError
from untranspose.names import canonical, choose
from untranspose.passes.base import PHASES, Pass
from untranspose.passes.canonicalize.algebra import SimplifyAlgebra
from untranspose.passes.canonicalize.avoid_quirks import AvoidQuirks
from untranspose.passes.canonicalize.fold_constants import FoldConstants
from untranspose.passes.canonicalize.fold_shapes import FoldShapes
from untranspose.passes.canonicalize.infer_concat_shapes import InferConcatShapes
from untranspose.passes.canonicalize.inline_functions import InlineFunctions
from untranspose.passes.canonicalize.merge_duplicates import MergeDuplicates, MergeWeights
from untranspose.passes.canonicalize.remove_dead import RemoveDead
from untranspose.passes.canonicalize.remove_no_ops import RemoveNoOps
from untranspose.passes.canonicalize.unroll_loops import UnrollLoops
from untranspose.passes.fuse.fold_upsampling import FoldUpsampling
from untranspose.passes.fuse.fuse_operators import FuseOperators
from untranspose.passes.fuse.weights import FoldIntoWeights, SpellScales
from untranspose.passes.layout.fuse_settled import FuseSettled
from untranspose.passes.layout.normalize_permutations import NormalizePermutations, WriteChosenForms
from untranspose.passes.layout.tidying import FoldFlattenable, RemoveUnitDims
from untranspose.passes.lower.channels_last import MoveChannelsLast
from untranspose.passes.lower.cpu_kernels import SuitCpuKernels
from untranspose.passes.lower.depth_to_space import FuseDepthToSpace
from untranspose.passes.lower.fill_tiles import FillTiles
from untranspose.passes.lower.fold_rows import FoldRows
from untranspose.passes.lower.leftovers import NameLeftovers
from untranspose.passes.lower.limit_rank import LimitRank
from untranspose.passes.lower.spell_out import SpellOut
from untranspose.passes.manager import Pipeline
from untranspose.passes.plugins import Plugin, load_plugins
from untranspose.passes.restructure.combine import CombineOperators
from untranspose.passes.restructure.less_data import ComputeWhatIsRead
from untranspose.passes.restructure.linear import RestructureLinear
from untranspose.passes.restructure.tuned_forms import TunedForms
from untranspose.passes.spec import Entry, configure, read_spec

# Within each phase they run in this order, and plugins' passes follow.
BUILT_IN: tuple[type[Pass], ...] = (
    InlineFunctions,
    AvoidQuirks,
    FoldShapes,
    RemoveDead,
    RemoveNoOps,
    MergeDuplicates,
    FoldConstants,
    UnrollLoops,
    SimplifyAlgebra,
    InferConcatShapes,
    FuseOperators,
    FoldUpsampling,
    FoldIntoWeights,
    ComputeWhatIsRead,
    RestructureLinear,
    CombineOperators,
    NormalizePermutations,
    RemoveUnitDims,
    FoldFlattenable,
    FuseSettled,
    SpellOut,
    MergeWeights,
    WriteChosenForms,
    TunedForms,
    SpellScales,
    SuitCpuKernels,
    FuseDepthToSpace,
    FillTiles,
    MoveChannelsLast,
    FoldRows,
    LimitRank,
    NameLeftovers,
)

DEFAULT = "default"  # in a pass list, stands for all passes


def available_passes(plugins: Iterable[Plugin] = ()) -> dict[str, type[Pass]]:
    """Every pass by name, in the default order."""
    return {name: _class_of(each) for name, each in _known(plugins).items()}


def summary_of(kind: type[Pass]) -> str:
    """The first paragraph of a pass's docstring, on one line."""
    return " ".join(inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0].split())


def build_pipeline(
    passes: str | Sequence[str | Pass | type[Pass]] | None = None,
    skip: str | Sequence[str] = (),
    plugins: Iterable[Plugin] = (),
) -> Pipeline:
    """The pipeline for `--passes`, `--skip` and `--plugin`. With no pass list it holds every pass, plugins' too."""
    known = _known(plugins)
    homes = {rule.name: name for name, each in known.items() for rule in each.rules}
    defaults: list[Entry] = []
    named: list[Entry] = []
    for item in [DEFAULT] if passes is None else [passes] if isinstance(passes, str) else passes:
        if not isinstance(item, str):
            named.append(configure(item, {}))
            continue
        for typed, options in read_spec(item):
            if canonical(typed) == DEFAULT and not options:
                defaults = [configure(each, {}) for each in known.values()]
            elif (name := choose(typed, [*known, *homes], "pass")) not in known or _is_lone_off_rule(known[name]):
                named.append(configure(known[homes[name]], {**options, "only": name}))
            else:
                named.append(configure(known[name], options))

    names = dict.fromkeys([*known, *homes, *(each.name for each, _ in named)])
    lists = [skip] if isinstance(skip, str) else skip
    skipped = {choose(typed, names, "pass") for text in lists for typed, _ in read_spec(text)}
    entries = _merged(defaults, named)
    loop, after = (tuple(each for each, once in entries if once == wanted) for wanted in (False, True))
    return Pipeline(loop, after).without(skipped)


def _is_lone_off_rule(each: Pass | type[Pass]) -> bool:
    """Whether it only wraps a plugin's rule that is off by default. Naming such a pass turns the rule on."""
    return [(rule.name, rule.is_on) for rule in each.rules] == [(each.name, False)]


def _merged(defaults: list[Entry], named: list[Entry]) -> list[Entry]:
    """The default passes, with each named one replacing the default of that name, or else added."""
    if not defaults:
        return named
    places = {(each.name, once): place for place, (each, once) in enumerate(defaults)}
    entries, added = list(defaults), []
    for each, once in named:
        if (each.name, once) in places and not getattr(each, "only", ""):
            entries[places.pop((each.name, once))] = each, once
        else:
            added.append((each, once))
    # Added passes go last in the loop. After the loop they go first, so that limits such as --max-rank still hold.
    return [entry for entry in added if entry[1]] + entries + [entry for entry in added if not entry[1]]


def _known(plugins: Iterable[Plugin]) -> dict[str, Pass | type[Pass]]:
    """All passes by name. A later plugin replaces one of the same name, so a file overrides its installed copy."""
    known: dict[str, Pass | type[Pass]] = {canonical(kind.name): kind for kind in BUILT_IN}
    taken = {*known, DEFAULT, "input"}  # a plugin's pass may have a rule's name, which then means the pass
    for each in load_plugins(plugins):
        if canonical(each.name) in taken:
            raise BadInputError(f"the name {each.name!r} is taken; rename the plugin's pass {_class_of(each).__name__}")
        known[canonical(each.name)] = each
    return {each.name: each for each in sorted(known.values(), key=_place_of_phase)}


def _place_of_phase(each: Pass | type[Pass]) -> int:
    return PHASES.index(choose(str(each.phase), PHASES, f"phase for {each.name}"))


def _class_of(each: Pass | type[Pass]) -> type[Pass]:
    return each if isinstance(each, type) else type(each)
