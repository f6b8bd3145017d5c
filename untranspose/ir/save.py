"""Saves a model and its data file atomically: wherever the process stops, the path holds a complete model."""

from __future__ import annotations

import itertools
import os
import shutil
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import TensorProto

from untranspose.errors import DISK_FULL, FREE_SPACE, BadInputError
from untranspose.ir import formats
from untranspose.ir.graph import Model
from untranspose.ir.losses import require_no_loss
from untranspose.ir.protos import nested_tensors, printable
from untranspose.ir.stored import DataFile, StoredTensor, raw_chunks, write_header, write_inline
from untranspose.ir.tensor import Tensor
from untranspose.ir.write import to_proto

_MIN_EXTERNAL_BYTES = 1024
_MAX_SIZES_BYTES = 1 << 20  # a longer vector of integers is a table of weights, unless an operator below reads it
# The inputs whose values shape inference reads however many they are.
_READ_BY_INFERENCE = {("Split", 1), ("SplitToSequence", 1), ("OneHot", 0)}
_MAX_INLINE_BYTES = 1_900_000_000  # leaves room for the nodes below protobuf's 2 GB


def save(
    model: Model, path: str | os.PathLike[str], weights: SharedWeights | None = None, external: bool | None = None
) -> int:
    """Write `model` in the format that the extension names, and return the bytes on disk, data file included.

    A model that came with external data, or needs it, gets the file `<path>.data`, unless `weights` takes its data.
    `external` overrules that.
    """
    path = Path(path)
    try:
        target = path.parent.resolve() / path.name
        _require_replaceable(target, model)
        with ExitStack() as cleanup:
            if weights is not None:
                proto, data_size = weights.add(model, target)
            elif (moves_inline := _moves_inline(model, external)) or (model.has_external_data and external is None):
                require_storable_name(target)
                cleanup.enter_context(_locked(target))
                return _save_with_data(model, target, moves_inline, cleanup)
            else:
                proto, data_size = to_proto(model), 0
            return data_size + _install(_draft(proto, target, cleanup), target)
    except OSError as error:
        raise cannot_write(path, error) from None


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write all of `text`, or leave the file as it was. A link is followed, and a pipe or a device is written to."""
    data, real = text.encode(errors="backslashreplace"), Path(os.path.realpath(path))
    try:
        if _can_rename_over(Path(path), real):
            with ExitStack() as cleanup:
                with _temporary(real, cleanup) as (draft, stream):
                    stream.write(data)
                with suppress(OSError):  # a file that is mounted by itself cannot be replaced
                    draft.replace(real)
                    return
        Path(path).write_bytes(data)
    except OSError as error:
        raise cannot_write(Path(path), error) from None


def cannot_write(path: Path, error: OSError) -> BadInputError:
    cause = error.strerror if os.path.isdir(path.parent) else "its folder does not exist"  # noqa: PTH112 (it never raises)
    remedy = FREE_SPACE if error.errno in DISK_FULL else "choose another place for it"
    return BadInputError(f"cannot write {path} ({cause}); {remedy}")


def _can_rename_over(path: Path, real: Path) -> bool:
    is_open_stream = path.absolute().as_posix().startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return not is_open_stream and (real.is_file() or not path.exists()) and os.access(real.parent, os.W_OK)


def require_storable_name(path: Path) -> None:
    """Refuse a name for a model with external data that cannot be written into it as the data file's location."""
    try:
        path.name.encode()
    except UnicodeEncodeError:
        raise BadInputError(
            f"cannot write {printable(str(path))}: the name is not UTF-8, and ONNX stores the name of the data file "
            "as UTF-8; choose another name"
        ) from None


def size_on_disk(path: str | os.PathLike[str]) -> int:
    """The bytes of a model's file and of the data files that it names."""
    path = Path(path)
    return path.stat().st_size + sum(file.stat().st_size for file in data_files(path) if file.is_file())


class SharedWeights:
    """One data file for all the models saved into a folder, in which each large tensor is stored once."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.path: Path | None = None
        self._offsets: weakref.WeakKeyDictionary[Tensor, int] = weakref.WeakKeyDictionary()

    def add(self, model: Model, target: Path) -> tuple[onnx.ModelProto, int]:
        """Append the weights not yet stored. Returns the model that refers to them, and the data file's size."""
        if not (external := _external_tensors(model, moves_inline=True)):
            return to_proto(model), 0
        if self.path is None:
            names = (f"weights.{number}.data" if number else "weights.data" for number in itertools.count())
            self.path = self.folder.resolve() / next(name for name in names if not os.path.lexists(self.folder / name))
        with self.path.open("ab") as stream:
            data = _DataWriter(stream, self.path.relative_to(target.parent).as_posix(), self._offsets, external)
            return to_proto(model, data.write), stream.tell()

    def discard(self, name: str, model: Model) -> None:
        """Remove the data file of an earlier run, unless `model` or one in the folder still reads it."""
        path = self.folder.resolve() / name
        if not _is_needed(path, path, model):
            path.unlink(missing_ok=True)


class _DataWriter:
    """Streams the `external` tensors to a data file, one at a time."""

    def __init__(
        self, stream: BinaryIO, location: str, offsets: weakref.WeakKeyDictionary[Tensor, int], external: set[Tensor]
    ) -> None:
        self.stream = stream
        self.location = location
        self.offsets = offsets
        self.external = external
        self.locations: list[onnx.StringStringEntryProto] = []

    def write(self, tensor: Tensor, out: TensorProto) -> None:
        if tensor not in self.external:
            write_inline(tensor, out)
            return
        if tensor not in self.offsets:
            # Runtimes map the file and use it in place: by pages, or on Windows in steps of 64 KiB.
            alignment = 65536 if tensor.nbytes >= 1 << 20 else 4096
            self.stream.write(bytes(-self.stream.tell() % alignment))
            offset = self.stream.tell()
            self.stream.writelines(raw_chunks(tensor))
            self.offsets[tensor] = offset
        write_header(tensor, out)
        out.data_location = TensorProto.EXTERNAL
        self.locations.append(out.external_data.add(key="location", value=self.location))
        out.external_data.add(key="offset", value=str(self.offsets[tensor]))
        out.external_data.add(key="length", value=str(tensor.nbytes))

    def relocate(self, location: str) -> None:
        for entry in self.locations:
            entry.value = location


@contextmanager
def _locked(target: Path) -> Iterator[None]:
    """Make processes that save to `target` take turns, or one's graph could end up with the other's data."""
    from filelock import FileLock

    path = target.with_name(f".untranspose-{zlib.crc32(target.name.casefold().encode()):08x}.lock")
    with FileLock(path):
        try:
            yield
        finally:
            # Whoever waits on the deleted file starts again on a new one. On Windows, filelock deletes it on release.
            with suppress(PermissionError):
                path.unlink()


def _save_with_data(model: Model, target: Path, moves_inline: bool, cleanup: ExitStack) -> int:
    data_path = _free_data_path(target, model)
    with _temporary(data_path, cleanup) as (draft_data, stream):
        data = _DataWriter(stream, data_path.name, weakref.WeakKeyDictionary(), _external_tensors(model, moves_inline))
        proto = to_proto(model, data.write)
    draft = _draft(proto, target, cleanup)
    if not data.locations:
        return _install(draft, target)
    if data_path.exists():
        DataFile.detach_readers_of(data_path)
        if target.exists():
            # The old model may read `data_path`, and two files cannot be swapped at once. So first install
            # a version of the new model that reads its data under a temporary name.
            second_name = target.with_name(f"{target.name}.{os.urandom(4).hex()}.data")
            try:
                _link_or_copy(draft_data, second_name)
                data.relocate(second_name.name)
                _install(_draft(proto, target, cleanup), target)
            except (OSError, BadInputError):
                second_name.unlink(missing_ok=True)
                raise
            size = _install(draft_data, data_path) + _install(draft, target)
            second_name.unlink()
            return size
    return _install(draft_data, data_path) + _install(draft, target)


def _link_or_copy(source: Path, name: Path) -> None:
    try:
        name.hardlink_to(source)
    except OSError:  # not every file system has links
        shutil.copyfile(source, name)


@contextmanager
def _temporary(path: Path, cleanup: ExitStack) -> Iterator[tuple[Path, BinaryIO]]:
    """Open a temporary file that will be renamed to `path`, with the same permissions."""
    draft = path.with_name(f".untranspose-{os.urandom(6).hex()}.tmp")
    with draft.open("xb") as stream:
        cleanup.callback(draft.unlink, missing_ok=True)
        if path.exists():
            shutil.copymode(path, draft)
        yield draft, stream
        stream.flush()
        os.fsync(stream.fileno())


def _draft(proto: onnx.ModelProto, target: Path, cleanup: ExitStack) -> Path:
    data = formats.encode(proto, target)
    require_no_loss(proto, data, target)
    with _temporary(target, cleanup) as (draft, stream):
        stream.write(data)
    return draft


def _install(draft: Path, path: Path) -> int:
    """Move `draft` into place and return its size. A link at `path` is replaced, and what it led to is left."""
    size = draft.stat().st_size
    draft.replace(path)
    return size


def _require_replaceable(target: Path, model: Model) -> None:
    if target.exists() and not target.is_file():
        raise BadInputError(f"cannot write {target}: it is a folder or a device; name a file, such as model.onnx")
    if target.exists() and model.has_external_data and model.source and _reads(model.source, target):
        raise BadInputError(f"cannot write {target}: it holds the weights of {model.source}; choose another name")


def _free_data_path(target: Path, model: Model) -> Path:
    """`<target>.data`, or the first of `<target>.1.data` and so on that no other model needs."""
    numbered = (f"{target.name}.{number}.data" for number in itertools.count(1))
    paths = map(target.with_name, itertools.chain([f"{target.name}.data"], numbered))
    return next(path for path in paths if not path.exists() or (path.is_file() and not _is_needed(path, target, model)))


def _is_needed(data_path: Path, target: Path, model: Model) -> bool:
    """Whether a model other than the one at `target` reads `data_path`: the input, or a neighbour such as a backup."""
    others = [path for path in sorted(target.parent.iterdir()) if _may_be_model(path)]
    if model.source is not None:
        others.append(model.source.parent.resolve() / model.source.name)
    return any(_reads(path, data_path) for path in others if target not in (path, Path(os.path.realpath(path))))


def _may_be_model(path: Path) -> bool:
    name = path.name.lower()
    return (formats.format_of(path) is not None or ".onnx" in name) and not name.endswith("data") and path.is_file()


def _reads(model_path: Path, data_path: Path) -> bool:
    try:
        return any(data_path in (file, file.resolve()) for file in data_files(model_path))
    except (BadInputError, OSError, ValueError):  # a file that is no model reads no data file
        return False


def data_files(path: Path) -> list[Path]:
    data = formats.read_bytes(path)
    if b"location" not in data:
        return []
    tensors = (each for each in nested_tensors(formats.decode(data, path)) if each.data_location == each.EXTERNAL)
    locations = (entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location")
    folder = path.parent.resolve()
    return list(dict.fromkeys(folder / location for location in locations))


def weights_of(model: Model) -> Iterable[Tensor]:
    for graph in model.graphs():
        yield from graph.initializers.values()
        for node in graph:
            if node.op == "Constant" and isinstance(tensor := node.attributes.get("value"), Tensor):
                yield tensor


def _moves_inline(model: Model, external: bool | None) -> bool:
    """Whether even the weights that came inline go to a data file, by request or because they are too large."""
    keeps_external = model.has_external_data and external is None
    size = sum(tensor.nbytes for tensor in weights_of(model) if _came_inline(tensor) or not keeps_external)
    if external is False and size > _MAX_INLINE_BYTES:
        raise BadInputError(f"{size / 1e9:.1f} GB of weights do not fit in one ONNX file; leave out --no-external-data")
    return bool(external) or size > _MAX_INLINE_BYTES


def _came_inline(tensor: Tensor) -> bool:
    return isinstance(tensor, StoredTensor) and tensor.region is None


def _external_tensors(model: Model, moves_inline: bool) -> set[Tensor]:
    """The tensors that go to the data file. Those that the input stored inline go only with `moves_inline`.

    Shape inference in runtimes cannot read external data, so whatever it may need stays in the model.
    """
    operands = (
        value
        for node in model.graph.walk()
        for at, value in enumerate(node.inputs)
        if (node.op, at) in _READ_BY_INFERENCE
    )
    needed = {value.tensor or value.graph.initializers.get(value) for value in operands if value is not None}
    large = {tensor for tensor in weights_of(model) if _is_large(tensor) and not _may_hold_sizes(tensor)}
    return {tensor for tensor in large - needed if moves_inline or not _came_inline(tensor)}


def _is_large(tensor: Tensor) -> bool:
    return tensor.dtype != TensorProto.STRING and tensor.nbytes >= _MIN_EXTERNAL_BYTES


def _may_hold_sizes(tensor: Tensor) -> bool:
    """Inference may read any short vector of integers: through other operators, a subgraph or a function call."""
    is_integer = tensor.dtype in (TensorProto.INT32, TensorProto.INT64)
    return is_integer and len(tensor.shape) == 1 and tensor.nbytes <= _MAX_SIZES_BYTES
