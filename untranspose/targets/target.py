"""A target as the passes read it. To add a key, add a field here and a commented line in portable.toml."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from untranspose.names import choose
from untranspose.targets import files
from untranspose.targets.files import Table


@dataclass(frozen=True)
class Costs:
    """Times, in units of what a Transpose that moves one axis takes for one float32 element."""

    broadcast_run: float
    copy_run: float
    gather_run: float
    reduce_run: float
    strided_reduce: float
    unfused: float
    general_run: float
    general_limit: float
    overlooked: float
    unpacked_weights: float
    einsum_move: float
    narrow_image: float
    weight: float


@dataclass(frozen=True, init=False)
class Target:
    """Each field is a key of a target file. portable.toml says what it means, and gives its default."""

    name: str
    costs: Costs
    forms: tuple[str, ...]  # the allowed ones
    max_rank: int | None
    may_add_bytes: bool
    description: str
    lacks: frozenset[str]
    lacks_types: frozenset[str]
    fixed_shapes: bool
    compiler: str
    channels_last: bool
    image_tiles: bool
    slow_operators: frozenset[str]
    counts_saved_time: bool
    searches_all_operators: bool
    keeps_attention: bool
    keeps_head_splits: bool
    keeps_normalizations: bool
    turns_normalizations: bool
    keeps_spellings: bool
    keeps_int8_pairs: bool
    gates_by_hard_sigmoid: bool
    slow_depth_to_space: bool
    tiles_convs: bool
    ranks: Mapping[str, int] = field(hash=False)
    prices: Mapping[str, float] = field(hash=False)
    strided: Mapping[str, float] = field(hash=False)

    def __init__(self, *values: Any, keeps_fusions: bool | None = None, **keys: Any) -> None:
        names = [each.name for each in fields(self)]
        keys = _as_fields(files.built_in(files.DEFAULT)) | dict(zip(names, values, strict=False)) | keys
        if keeps_fusions is not None:
            kept = ("attention", "head_splits", "normalizations", "spellings")
            keys |= {f"keeps_{what}": keeps_fusions for what in kept}
        if wrong := keys.keys() ^ names:
            raise TypeError(f"Target() got unknown or missing arguments: {', '.join(sorted(wrong))}")
        vars(self).update(keys)

    @property
    def keeps_fusions(self) -> bool:
        """Whether attention and normalizations both stay whole. For plug-ins; our passes read the separate keys."""
        return self.keeps_attention and self.keeps_normalizations

    @property
    def all_forms(self) -> tuple[str, ...]:
        """The allowed ones and the others."""
        return tuple(files.built_in(files.DEFAULT)["forms"])

    def rank_of(self, op: str) -> int | None:
        """The highest rank at which the target runs an operator."""
        return self.ranks.get(op, self.max_rank)

    def with_max_rank(self, limit: int | None) -> Target:
        """As `--max-rank` changes it: no operator may be above the limit."""
        if limit is None:
            return self
        return replace(self, max_rank=limit, ranks={op: min(rank, limit) for op, rank in self.ranks.items()})

    def price_of(self, form: str, writes: Iterable[str] = ()) -> float | None:
        """The price of a named form that introduces these operators, or None if the target forbids it."""
        return self.prices.get(form, 0) if form in self.forms and self.lacks.isdisjoint(writes) else None

    def to_toml(self) -> str:
        """A commented file with every key, which loads as this target."""
        forms = {name: name in self.forms for name in self.all_forms}
        table = asdict(self) | {"forms": forms, "max_rank": self.max_rank or False}
        return files.write(table, extends=self.name if self.name in files.BUILT_IN else files.DEFAULT)


def _as_fields(table: Table) -> dict[str, Any]:
    forms = tuple(name for name, is_allowed in table["forms"].items() if is_allowed)
    return table | {"costs": Costs(**table["costs"]), "forms": forms, "max_rank": table["max_rank"] or None}


TARGETS = {name: Target(name, **_as_fields(files.built_in(name))) for name in files.BUILT_IN}
PORTABLE = TARGETS[files.DEFAULT]


def load_target(given: str | os.PathLike[str]) -> Target:
    """The target of this name, or the one in this file, which is then named after the file."""
    if files.is_file_name(given) and given not in TARGETS:
        return Target(Path(given).name, **_as_fields(files.read(Path(given).expanduser())))
    return TARGETS[choose(str(given), TARGETS, "target")]
