"""Many sets of real inputs. They stay in files, and each is read when it is needed."""

from __future__ import annotations

import pickle
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from untranspose.errors import BadInputError
from untranspose.runtime import Feed
from untranspose.verify.inputs.given import apply_given
from untranspose.verify.interface import Port
from untranspose.verify.options import VerifyOptions, read_test_data


@dataclass(frozen=True)
class Sample:
    label: str  # for messages
    read: Callable[[], Mapping[str, Any]]

    def fitted(self, ports: Mapping[str, Port]) -> Feed:
        """With the model's own names and types. It must give every input that has no default."""
        try:
            _, feed = apply_given(ports, VerifyOptions(test_data=self.read()))
            if missing := [name for name, port in ports.items() if name not in feed and not port.has_default]:
                raise BadInputError(f"it lacks the input {missing[0]!r}; give every input in each sample")
        except BadInputError as error:
            raise BadInputError(f"the sample {self.label}: {str(error).removeprefix('--test-data: ')}") from None
        return feed

    def then(self, change: Callable[[Sample], Feed]) -> Sample:
        return replace(self, read=lambda: change(self))


def read_samples(given: Any) -> list[Sample]:
    """What `--test-data` holds: folders of samples, an iterable of mappings, or else the parts of one sample."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        return [Sample("1", lambda: given)]
    items = iter([given] if isinstance(given, str | PathLike) else given)
    if (first := next(items, None)) is None:
        return []
    if isinstance(first, Mapping):
        spool = _Spool()
        return [spool.keep(number, feed) for number, feed in enumerate(chain([first], items), 1)]
    texts = [first, *items]
    if not all(isinstance(text, str | PathLike) for text in texts):
        raise BadInputError("test_data holds neither paths nor dicts; give one dict of arrays for each sample")
    if folders := [path for text in texts if str(text).strip() and (path := Path(text).expanduser()).is_dir()]:
        if len(folders) < len(texts):
            raise BadInputError("--test-data names both a folder of samples and a file; put the file into the folder")
        return [sample for folder in folders for sample in _in_folder(folder)]
    data = read_test_data(texts)
    return [Sample(str(first), lambda: data)]


def _in_folder(folder: Path) -> Iterator[Sample]:
    try:
        entries = sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=_by_number)
    except OSError as error:
        raise BadInputError(f"--test-data: cannot read the folder {folder}: {error.strerror}") from None
    files = [path for path in entries if path.suffix.lower() == ".npz" and path.is_file()]
    sets = [path for path in entries if path.name.lower().startswith("test_data_set") and path.is_dir()]
    if not files and not sets and _tensor_files(folder):
        sets = [folder]
    if not files and not sets:
        raise BadInputError(f"--test-data: {folder} holds no .npz file and no test_data_set_N folder; save some there")
    yield from (Sample(str(path), partial(read_test_data, path)) for path in files)
    yield from (Sample(str(path), partial(_read_set, path)) for path in sets)


def _by_number(path: Path) -> list[str]:
    """So that 10 comes after 9."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def _tensor_files(folder: Path) -> list[Path]:
    return sorted((path for path in folder.iterdir() if re.fullmatch(r"(?i)input_\d+\.pb", path.name)), key=_by_number)


def _read_set(folder: Path) -> dict[str, Any]:
    """ONNX's own layout: input_N.pb is the Nth input. The names inside the files are often wrong."""
    try:
        tensors = map(onnx.load_tensor, _tensor_files(folder))
        return {f"arr_{at}": onnx.numpy_helper.to_array(tensor) for at, tensor in enumerate(tensors)}
    except (OSError, DecodeError, TypeError, ValueError):
        raise BadInputError("an input_N.pb holds no tensor; write it with onnx.save_tensor") from None


class _Spool:
    """A temporary folder for the samples of an iterator, which is read only once and may not fit into memory.

    It lasts as long as a sample in it.
    """

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="untranspose-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def keep(self, number: int, feed: object) -> Sample:
        """Pickled, since an input may be a sequence, a map or absent."""
        if not isinstance(feed, Mapping):
            raise BadInputError(f"the sample {number} is no dict; give one dict of arrays for each sample")
        try:
            data = pickle.dumps(dict(feed))
        except (pickle.PicklingError, AttributeError, TypeError):
            raise BadInputError(f"the sample {number} holds no plain arrays; convert them with numpy.asarray") from None
        (self.folder / str(number)).write_bytes(data)
        return Sample(str(number), lambda: pickle.loads((self.folder / str(number)).read_bytes()))


def held_back(samples: Sequence[Sample]) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """Those to choose by, and the last quarter to check by. They are not shuffled, as neighbours are often alike."""
    count = len(samples) - len(samples) // 4
    return samples[:count], samples[count:]
