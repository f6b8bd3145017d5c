"""What a run of a zoo found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from untranspose.report import Figures, wording
from untranspose.runtime.timing import Timing

Status = Literal["ok", "improved", "new", "worse", "gone", "forbidden", "slower", "differs", "failed"]


@dataclass(frozen=True)
class Census:
    """What an optimized model holds. Subgraphs count once."""

    work: int  # the estimated time of one run, in multiply-adds
    operators: dict[str, int]
    rank: int  # the highest of any value
    rank_at: str  # a value that has it
    unknown_ranks: int  # how many values have an unknown rank
    error_ppm: int | None = None  # under --precision, the worst output's error in parts per million


@dataclass(frozen=True)
class Row:
    """One model. `before` and `after` are set if it was optimized, and `relative_error` if it was also verified."""

    name: str
    status: Status
    message: str = ""
    licence: str = ""
    before: Figures | None = None
    after: Figures | None = None
    baseline_bytes_moved: int | None = None
    relative_error: float | None = None
    inference: Timing | None = None
    notes: tuple[str, ...] = ()
    output: str = ""  # what its process printed
    seconds: float = 0.0
    resumed: bool = False
    census: Census | None = None
    baseline: dict[str, Any] | None = None  # the figures that the baseline holds
    worse_figures: tuple[str, ...] = ()  # those that rose beyond their tolerance
    unrecorded: tuple[str, ...] = ()  # those that were to be compared, and that the baseline lacks

    @property
    def broke(self) -> bool:
        return self.status in ("forbidden", "slower", "differs", "failed")

    @property
    def is_regression(self) -> bool:
        return self.broke or self.status in ("worse", "gone")

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> Row:
        kinds = {"before": Figures, "after": Figures, "inference": Timing, "census": Census}
        nested: dict[str, Any] = {name: kind(**fields[name]) for name, kind in kinds.items() if fields.get(name)}
        lists: dict[str, Any] = {name: tuple(each) for name, each in fields.items() if isinstance(each, list)}
        return Row(**{**fields, **nested, **lists})


class Outcome(NamedTuple):
    row: Row
    data_files: Sequence[Path] = ()  # of the model
    exit_code: int = 1  # if it failed: that of `optimize` on this model alone


@dataclass(frozen=True)
class ZooReport:
    """The rows of a run, sorted by name."""

    rows: tuple[Row, ...]
    updated: bool = False  # whether the run was recorded as the baseline

    @property
    def regressions(self) -> tuple[Row, ...]:
        """Recording a baseline accepts its figures, but never a failure."""
        return tuple(row for row in self.rows if (row.broke if self.updated else row.is_regression))

    @property
    def passed(self) -> bool:
        return not self.regressions

    @property
    def verdict(self) -> str:
        models = wording.counted(len(self.rows), "model")
        return f"{models} passed" if self.passed else f"{len(self.regressions):,} of {models} failed"

    @property
    def summary(self) -> str:
        counts = Counter(row.status for row in self.rows if row.status not in ("ok", "failed"))
        parts = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        return self.verdict + f" ({parts})" * bool(parts) + "." + " The baseline is updated." * self.updated

    def to_dict(self) -> dict[str, Any]:
        rows = [
            {name: list(each) if isinstance(each, tuple) else each for name, each in asdict(row).items()}
            for row in self.rows
        ]
        return {"format_version": 1, "passed": self.passed, "updated": self.updated, "models": rows}
