"""Runs a staged model, and undoes what staging changed about its inputs and outputs."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

import numpy as np

from untranspose.runtime import Feed, Seconds, Session, Settings
from untranspose.runtime.profile import Profile
from untranspose.verify.options import VerifyOptions
from untranspose.verify.staging import FOREIGN_TYPES, StagedModel

_LOAD_PATIENCE = 10  # times the limit for a run: onnxruntime's optimizer takes minutes on the largest graphs


class Runner:
    """One model in memory, until the `with` block ends."""

    def __init__(
        self,
        model: StagedModel,
        options: VerifyOptions,
        optimized: bool = False,
        settings: Settings | None = None,
        *,
        rounds_inputs: bool = True,
    ) -> None:
        """`settings` hold the user's threads and provider. If they are given, `optimized` is ignored."""
        self.model = model
        self.seconds = 0.0  # that the last run took
        self.branches: set[int] = set()  # that it took, as positions in `model.branches`
        self._patience = options.patience
        self._has_run = False
        self.settings = replace(
            settings or Settings(optimized, spins=False),
            custom_ops=options.custom_ops,
            data_folder=model.data_folder,
            load_limit=_LOAD_PATIENCE * options.patience,
            rounds_inputs=rounds_inputs,
        )
        self._session = Session(model.path, self.settings)

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.__exit__()

    def run(self, feed: Feed, repeatable: bool = True, limit: float | None = None, filler: int = 0) -> list[Any]:
        """The outputs. Random operators keep their state between runs, so a `repeatable` run reloads such a model."""
        if repeatable and self._has_run and self.model.is_random:
            self._session.load()
        self._has_run, started = True, time.monotonic()
        outputs = self._session.run(self.model.adapt(feed), limit or self._patience, filler)
        self.seconds = time.monotonic() - started
        if self.model.branches:
            self.branches = set(map(int, outputs.pop()))
        return [
            np.asarray(data).astype(port.numpy_dtype) if port.dtype in FOREIGN_TYPES and not port.containers else data
            for port, data in zip(self.model.interface.outputs, outputs, strict=True)
        ]

    def time(self, feed: Feed) -> Seconds:
        return self._session.time(self.model.adapt(feed), limit=self._patience)[0]

    def profile(self) -> Profile:
        return self._session.profile()
