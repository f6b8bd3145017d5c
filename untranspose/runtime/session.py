"""The interface to a runtime: load a model, run it, time it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from untranspose.runtime.process import Process
from untranspose.runtime.profile import Profile, read_profile

Feed = Mapping[str, Any]  # arrays; lists for sequences, dicts for maps, None for an optional left out


@dataclass(frozen=True)
class Settings:
    """The defaults are a user's. Without `optimized`, each node runs as it is written."""

    optimized: bool = True
    threads: int = 0  # 0 for one on each core
    spins: bool = True  # idle threads wait busily, which is fastest only while nothing else runs
    provider: str = "CPUExecutionProvider"
    provider_options: Mapping[str, str] = field(default_factory=dict)
    custom_ops: Sequence[str | os.PathLike[str]] = ()
    data_folder: Path | None = None  # of the external data, if that is not beside the model
    load_limit: float | None = None  # in seconds
    rounds_inputs: bool = True  # a MatMul of weights in blocks is fused into a kernel that rounds its input to int8
    profile_folder: Path | None = None  # if given, the profiler is on, and writes there


class Seconds(NamedTuple):
    wall: float
    cpu: float  # of all the runtime's threads


class Session:
    """One model, loaded in a child process until the `with` block ends.

    Every method raises RunError. A run that passes its `limit`, in seconds, is a HangError. After that or a
    CrashError, the next call loads the model again in a new process.
    """

    def __init__(self, path: Path, settings: Settings | None = None) -> None:
        settings = settings or Settings()
        self._path = path.absolute()
        self._load_limit = settings.load_limit
        self._settings = vars(settings) | {  # the child knows neither our types nor our working folder
            "provider_options": dict(settings.provider_options),
            "custom_ops": [Path(library).absolute() for library in settings.custom_ops],
            "data_folder": settings.data_folder and settings.data_folder.absolute(),
        }
        self._process = Process.take()
        try:
            self.load()
        except BaseException:
            self._process.give_back()
            raise

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.give_back()

    def load(self) -> None:
        """Load the model anew, which also restarts its random operators."""
        if not self._process.is_usable:
            self._process = Process.take()
        self._process.call("load", self._path, self._settings, limit=self._load_limit)

    def run(self, feed: Feed, limit: float | None = None, filler: int = 0) -> list[Any]:
        """The outputs, in their order. A sparse tensor is a list of its indices and its values.

        With glibc, new memory is first filled according to `filler`. A result that changes with it is uninitialized.
        """
        return list(self._call("run", dict(feed), filler, limit=limit))

    def time(self, feed: Feed, runs: int = 1, limit: float | None = None) -> list[Seconds]:
        """The time of each of `runs` runs. It is taken in the child, so it leaves out the transfer of data."""
        return [Seconds(*pair) for pair in self._call("time", dict(feed), runs, limit=limit)]

    def profile(self) -> Profile:
        """Of the runs so far. It needs a `profile_folder`, and turns the profiler off."""
        return read_profile(self._call("end_profile", limit=self._load_limit))

    def _call(self, method: str, *arguments: object, limit: float | None) -> Any:
        if not self._process.is_usable:
            self.load()
        return self._process.call(method, *arguments, limit=limit)


def available_providers() -> list[str]:
    """The execution providers that the installed onnxruntime was built with, and Qualcomm's if that is installed."""
    process = Process.take()
    try:
        return list(process.call("providers"))
    finally:
        process.give_back()
