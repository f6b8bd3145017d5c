"""The passes that exist, and the pipeline that a pass list asks for."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence

from untranspose.errors import BadInputError
from untranspose.passes.base import Pass
from untranspose.passes.fold_constants import FoldConstants
from untranspose.passes.manager import Pipeline
from untranspose.passes.merge_duplicates import MergeDuplicates
from untranspose.passes.plugins import Plugin, load_plugins
from untranspose.passes.remove_dead import RemoveDead
from untranspose.passes.remove_no_ops import RemoveNoOps
from untranspose.passes.spec import canonical, choose, configure, read_spec

# In the order in which they run. Plugins' passes follow.
BUILT_IN: tuple[type[Pass], ...] = (
    # InlineFunctions,
    # FoldShapes,
    RemoveDead,
    RemoveNoOps,
    MergeDuplicates,
    FoldConstants,
    # InferConcatShapes,
    # FoldUpsampling,
    # NormalizePermutations,
    # RemoveUnitDims,
    # FoldFlattenable,
    # LimitRank,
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
    chosen: list[tuple[Pass | type[Pass], dict[str, str]]] = []
    for entry in [DEFAULT] if passes is None else [passes] if isinstance(passes, str) else passes:
        if not isinstance(entry, str):
            chosen.append((entry, {}))
            continue
        for typed, options in read_spec(entry):
            if canonical(typed) == DEFAULT and not options:
                chosen += [(each, {}) for each in known.values()]
            else:
                chosen.append((known[choose(typed, known, "pass")], options))

    names = dict.fromkeys([*known, *(each.name for each, _ in chosen)])
    lists = [skip] if isinstance(skip, str) else skip
    skipped = {choose(typed, names, "pass") for text in lists for typed, _ in read_spec(text)}
    loop: list[Pass] = []
    after: list[Pass] = []
    for base, options in chosen:
        if base.name not in skipped:
            each, once = configure(base, options)
            (after if once or each.after_loop else loop).append(each)
    return Pipeline(tuple(loop), tuple(after))


def _known(plugins: Iterable[Plugin]) -> dict[str, Pass | type[Pass]]:
    known: dict[str, Pass | type[Pass]] = {}
    for each in (*BUILT_IN, *load_plugins(plugins)):
        first = known.get(key := canonical(each.name), each)
        if _class_of(first) is not _class_of(each) or key in (DEFAULT, "input"):
            raise BadInputError(f"the name {each.name!r} is taken; rename the plugin's pass {_class_of(each).__name__}")
        known[key] = each
    return {each.name: each for each in known.values()}


def _class_of(each: Pass | type[Pass]) -> type[Pass]:
    return each if isinstance(each, type) else type(each)
