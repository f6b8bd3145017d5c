"""A target as the passes read it. To add a key, add a field here and a commented line in portable.toml."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeAlias

from untranspose.names import choose
from untranspose.targets import files
from untranspose.targets.files import Table

# For a form: never, only where --tune finds it faster, or wherever it lowers the cost.
Preference: TypeAlias = Literal[False, "tune", True]
Block: TypeAlias = Literal["attention", "head-splits", "normalizations", "spellings", "int8-pairs"]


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


@dataclass(frozen=True)
class Target:
    """Each field but the name is a key of a target file. portable.toml says what it means, and gives its default."""

    name: str  # for reports alone
    description: str
    max_rank: int | None
    lacks: frozenset[str]
    lacks_types: frozenset[str]
    fixed_shapes: bool
    normalizes_one_axis: bool
    compiler: str
    channels_last: bool
    tile_side: int
    tile_depth: int
    slow_operators: frozenset[str]
    precisions: frozenset[str]
    may_add_bytes: bool
    counts_saved_time: bool
    searches_all_operators: bool
    keeps: frozenset[Block]
    ranks: Mapping[str, int] = field(hash=False)
    rules: Mapping[str, bool] = field(hash=False)
    forms: Mapping[str, Preference] = field(hash=False)
    prices: Mapping[str, float] = field(hash=False)
    strided: Mapping[str, float] = field(hash=False)
    costs: Costs
    work: Mapping[str, float] = field(hash=False)
    multiply_add: Mapping[str, float] = field(hash=False)

    def rank_of(self, op: str) -> int | None:
        """The highest rank at which the target runs an operator."""
        return self.ranks.get(op, self.max_rank)

    def with_max_rank(self, limit: int | None) -> Target:
        """As `--max-rank` changes it: no operator may be above the limit."""
        if limit is None:
            return self
        return replace(self, max_rank=limit, ranks={op: min(rank, limit) for op, rank in self.ranks.items()})

    def price_of(self, form: str, writes: Iterable[str] = ()) -> float | None:
        """The price of a named form that introduces these operators, or None if the solver may not take it."""
        is_allowed = self.forms.get(form) is True and self.lacks.isdisjoint(writes)
        return self.prices.get(form, 0) if is_allowed else None

    def to_toml(self) -> str:
        """A commented file with every key, which loads as this target."""
        return files.write(asdict(self) | {"max_rank": self.max_rank or False})


def _target(name: str, table: Table) -> Target:
    converted: Table = {"costs": Costs(**table["costs"]), "max_rank": table["max_rank"] or None}
    return Target(name, **table | converted)


TARGETS = {name: _target(name, files.built_in(name)) for name in files.BUILT_IN}
PORTABLE = TARGETS[files.DEFAULT]


def load_target(given: str | os.PathLike[str]) -> Target:
    """The target of this name, or the one in this file, which is then named after the file."""
    if files.is_file_name(given) and given not in TARGETS:
        from untranspose.targets.schema import read_target  # pydantic is slow to import

        return _target(Path(given).name, read_target(Path(given).expanduser()))
    return TARGETS[choose(str(given), TARGETS, "target")]
