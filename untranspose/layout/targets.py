"""What each `--target` allows and what it charges. A target is data for the one solver."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    max_rank: int | None = None  # of a Transpose


PORTABLE = Target("portable")
TARGETS = {target.name: target for target in (PORTABLE, Target("ort-cpu"), Target("npu", max_rank=4))}
