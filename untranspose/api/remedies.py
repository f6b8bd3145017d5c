"""Finds the flags that remove Transposes by optimizing the model again with each of a few."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from untranspose import ir, layout
from untranspose.api.config import Config
from untranspose.api.run import Run
from untranspose.errors import UntransposeError
from untranspose.interface.dim_order import contiguous
from untranspose.interface.lookup import fed_inputs
from untranspose.passes.overridable import overridable_weights
from untranspose.report import Remedy, wording
from untranspose.report.matching import counterparts
from untranspose.report.orders import CHANNELS_FIRST, CHANNELS_LAST

if TYPE_CHECKING:
    from untranspose.layout.explain import KeptTranspose

_EDGES_TRIED_ALONE = 4  # with more, all inputs are tried together, and all outputs


class _Candidate(NamedTuple):
    flags: tuple[str, ...]
    config: Config
    demand: str = ""  # what callers must then do; for a new layout it is worded after the trial


def find_remedies(done: Run, kept: Sequence[KeptTranspose]) -> tuple[Remedy, ...]:
    """The further flags that remove Transposes from `done`, the least intrusive first. A failed trial is noted."""
    if not kept:
        return ()
    remedies: list[Remedy] = []
    for words, config, demand in _candidates(done):
        flags = shlex.join(words)
        config.tell(f"trying {flags}")
        try:
            trial = Run(done.original, config)
            trial.change_edges()
            trial.steps = config.pipeline.run(trial.model, trial.context)
        except UntransposeError as error:  # such as nominal sizes that the model does not take
            done.context.note(f"{flags} could not be tried: {error}")
            continue
        without, tried = done.steps[-1], trial.steps[-1]
        saved = max(without.bytes_moved - tried.bytes_moved, 0)
        # A flag that only makes the size of a Transpose known saves nothing.
        removes_unsized = tried.unsized_moves < without.unsized_moves and tried.transposes < without.transposes
        if removes_unsized or (saved and tried.unsized_moves <= without.unsized_moves):
            left = trial.reasons().transposes
            gone = _gone(kept, left)
            new_edges = [edge for edge in trial.edges if edge.name not in {each.name for each in done.edges}]
            added, demand = len(left) - len(kept) + len(gone), demand or wording.new_layouts(new_edges)
            remedy = Remedy(flags, saved, len(left), gone, removes_unsized, added, demand)
            if not any(other.flags in flags and other.bytes_saved >= saved for other in remedies):
                remedies.append(remedy)
    return tuple(remedies)


def _candidates(done: Run) -> Iterator[_Candidate]:
    config = done.config
    yield from _other_layouts(done)
    if overridable_weights(done.model):
        frozen = replace(config, given=replace(config.given, freeze_initializers=True))
        yield _Candidate(("--freeze-initializers",), frozen, "Callers can then no longer override the weights.")
    if done.sizes:
        yield _pinned(done)


def _other_layouts(done: Run) -> Iterator[_Candidate]:
    """The orders that `auto` would choose, for each edge alone and for all together."""
    model, config, changed = done.model, done.config, {edge.name for edge in done.edges}

    def free(values: Sequence[ir.Value]) -> list[str]:
        movable = (value for value in values if not (value.is_output and value in model.graph.inputs))
        return list(dict.fromkeys(v.name for v in movable if len(v.shape or ()) > 1 and v.name not in changed))

    inputs, outputs = free(fed_inputs(model)), free(model.graph.outputs)
    orders = layout.choose_edge_orders(model, config.target, done.context.sizes, inputs, outputs)
    edges = [
        (flag, f"{name}:{_layout_text(orders[name])}")
        for flag, names in (("--input-layout", inputs), ("--output-layout", outputs))
        for name in names
        if name in orders and orders[name] != contiguous(len(orders[name]))
    ]
    sides = [[edge for edge in edges if edge[0] == flag] for flag in ("--input-layout", "--output-layout")]
    groups = [[edge] for edge in edges] if len(edges) <= _EDGES_TRIED_ALONE else sides
    for group in filter(None, dict.fromkeys(map(tuple, [*groups, edges]))):
        new_inputs, new_outputs = ([text for flag, text in side if (flag, text) in group] for side in sides)
        yield _Candidate(
            tuple(word for edge in group for word in edge),
            replace(
                config,
                input_layouts=[*config.input_layouts, *new_inputs],
                output_layouts=[*config.output_layouts, *new_outputs],
            ),
        )


def _layout_text(order: tuple[int, ...]) -> str:
    if (rank := len(order)) in CHANNELS_FIRST and order == (0, rank - 1, *range(1, rank - 1)):
        return f"{CHANNELS_LAST[rank]}-to-{CHANNELS_FIRST[rank]}"
    return f"order={','.join(map(str, order))}"


def _pinned(done: Run) -> _Candidate:
    """Every size pinned at its nominal value, at which the bytes moved were counted."""
    flags = tuple(word for name, size in done.sizes.items() for word in ("--dim", f"{name}={size}"))
    pinned = replace(done.config, dims={**done.config.dims, **done.sizes})
    return _Candidate(flags, pinned, "The model then takes only these sizes.")


_KEYS: tuple[Callable[[KeptTranspose], Hashable], ...] = (
    lambda each: (each.output, each.anchors, each.bytes),
    lambda each: (each.node, each.bytes, each.perm),
    lambda each: (each.anchors, each.bytes),
    lambda each: (each.anchors[:1], each.bytes),
    lambda each: (each.anchors[-1:], each.bytes),
    lambda each: each.node,
    lambda each: (each.bytes,),  # it has only moved
)


def _gone(kept: Sequence[KeptTranspose], left: Sequence[KeptTranspose]) -> tuple[str, ...]:
    """The outputs of those in `kept` that have no counterpart in `left`, where new names may have been made up."""
    found = counterparts(kept, left, _KEYS)
    return tuple(each.output for each, counterpart in zip(kept, found, strict=True) if counterpart is None)
