"""The samples, and the runtime that models are tried on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from untranspose.ir import Model
from untranspose.tune.judge import Judge
from untranspose.verify import VerifyOptions
from untranspose.verify.lossy import Inference, deployed
from untranspose.verify.samples import Sample


@dataclass(frozen=True)
class Lab:
    choosing: Sequence[Sample]  # in the layout that the optimized model takes
    options: VerifyOptions
    tell: Callable[[str], None]
    judge: Judge | None = None  # measures times, under --tune
    tune_seconds: float = 0

    def load(self, model: Model) -> AbstractContextManager[Inference]:
        return deployed(model, self.options)
