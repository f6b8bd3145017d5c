"""The options of verification, and the reader of test data."""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from untranspose.errors import BadInputError

# Of all generated inputs of one run together: 2 GiB as float32.
MAX_TEST_ELEMENTS = 2**29
DEFAULT_BUDGET = 40.0  # seconds
_LEAST_PATIENCE = 60.0

Text = str | PathLike[str]


@dataclass(frozen=True)
class VerifyOptions:
    """Shapes and data are keyed by input name and are in the original's layout; `None` picks a fitting tolerance."""

    test_input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    test_data: Mapping[str, Any] = field(default_factory=dict)
    rtol: float | None = None
    atol: float | None = None
    seed: int = 0
    custom_ops: Sequence[Text] = ()
    budget: float = DEFAULT_BUDGET  # seconds of a nominal machine, for the runs at large sizes
    more_data: Sequence[Callable[[], Mapping[str, Any]]] = ()  # each reads one more sample
    tries_edges: bool = True  # false to run only the given inputs, and no edge cases

    @property
    def patience(self) -> float:
        """The seconds after which a required run counts as a hang."""
        return max(_LEAST_PATIENCE, self.budget)

    def __post_init__(self) -> None:
        numbers = {"--rtol": self.rtol, "--atol": self.atol, "--seed": self.seed, "--verify-budget": self.budget}
        for flag, number in numbers.items():
            if number is not None and not 0 <= number < math.inf:
                raise BadInputError(f"{flag} must be a finite number of 0 or more, not {number}")
        for name, shape in self.test_input_shapes.items():
            if min(shape, default=0) < 0:
                raise BadInputError(f"the test shape {list(shape)} of {name!r} has a negative size; give real sizes")
        for library in self.custom_ops:
            if not Path(library).is_file():
                raise BadInputError(f"--custom-ops: there is no file {fspath(library)!r}; give a shared library")


def read_test_data(given: Text | Iterable[Text] | Mapping[str, Any] | None) -> dict[str, Any]:
    """Read `FILE.npz` and `NAME:FILE.npy`, or take a mapping of arrays. A bare `FILE.npy` is for the only input."""
    if isinstance(given, Mapping):
        return dict(given)
    data: dict[str, Any] = {}
    for text in [given] if isinstance(given, str | PathLike) else given or ():
        prefix, path = name_and_file(fspath(text))
        if not path.is_file():
            raise BadInputError(
                f"--test-data {fspath(text)!r} names no file that exists; write FILE.npz or NAME:FILE.npy"
            )
        for name, array in _read_arrays(prefix[:-1].strip(), path).items():
            if data.setdefault(name, array) is not array:
                raise BadInputError(f"--test-data gives {name!r} twice; keep one")
    return data


def name_and_file(text: str, folder: Path = Path()) -> tuple[str, Path]:
    """Split `[NAME:]FILE` after the colon. Both parts may hold colons, so take the first split whose file exists."""
    starts = [0, *(colon.end() for colon in re.finditer(":", text))]
    splits = [(text[:start], folder / Path(text[start:].strip()).expanduser()) for start in starts]
    return next((split for split in splits if split[1].exists()), splits[-1])


def _read_arrays(name: str, path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BadInputError(
            f"--test-data: {str(path)!r} does not hold plain arrays; write it with numpy.save or numpy.savez"
        ) from error
    if not name or name in arrays:
        return {name: arrays[name]} if name else arrays
    if len(arrays) != 1:
        raise BadInputError(f"--test-data: {str(path)!r} holds {list(arrays)}, and none is {name!r}; drop the name")
    return {name: arrays.popitem()[1]}
