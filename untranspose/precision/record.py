"""What `--precision` did to a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from untranspose.verify.agreement import Agreement

FLOAT32 = "float32"


class Reason(Enum):
    """Why a layer is computed in float32. `report/precision.py` has the words for each."""

    ERROR = "error"
    SLOWER = "slower"
    RANGE = "range"
    NEVER = "never"
    QUANTIZED = "quantized"
    SUBGRAPH = "subgraph"
    NO_FORM = "no-form"
    STORED = "stored"


class Stayed(NamedTuple):
    """A layer that is computed in float32."""

    name: str
    share: float  # of the exact model's estimated time
    reason: str  # the value of a Reason
    error: float | None = None  # that its fastest form would add, if that was measured


class Tradeoff(NamedTuple):
    """One plan, as estimated from the errors of its layers and the target's times."""

    speedup: float  # over the exact result
    error: float
    size: float  # as a share of the exact result's


@dataclass(frozen=True)
class Narrowing:
    precision: str
    agreement: Agreement  # with no outputs if the result is exact
    choosing: int  # how many samples the choice was made by
    is_held_back: bool  # whether the agreement was measured on other samples than those
    layers: Mapping[str, int] = field(hash=False)  # how many have each form, or FLOAT32
    stayed: tuple[Stayed, ...] = ()  # the most time first
    tradeoffs: tuple[Tradeoff, ...] = ()  # by rising error; none under --choices
    chosen: int = 0  # among the tradeoffs
    opset: int | None = None  # if it had to rise

    @property
    def is_exact(self) -> bool:
        return not self.agreement.outputs
