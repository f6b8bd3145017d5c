"""Reads and writes tensor data, stored inline in the model or in an external data file."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from google.protobuf.message import Message
from onnx import TensorProto, helper, numpy_helper

from untranspose.errors import BadInputError
from untranspose.ir.elements import element_bits, from_entries, from_raw, to_raw
from untranspose.ir.formats import LFS_POINTER
from untranspose.ir.protos import nested_tensors
from untranspose.ir.tensor import Array, Tensor

_CHUNK_BYTES = 4 << 20
_FIELDS = {dtype: helper.tensor_dtype_to_field(dtype) for dtype in helper.get_all_tensor_dtypes()}
DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")


class DataFile:
    """A file of external data. It is open only while it is read, as a model may have thousands."""

    in_use: ClassVar[weakref.WeakSet[DataFile]] = weakref.WeakSet()

    def __init__(self, path: Path) -> None:
        self.path = path
        status = path.stat()
        self.size = status.st_size
        self._version = file_version(status)
        self._copy: _PrivateCopy | None = None
        DataFile.in_use.add(self)

    @staticmethod
    def detach_readers_of(path: Path) -> None:
        """Give the models in memory that read `path` a copy of it, so that it can be replaced.

        Keeping the file itself open would be cheaper, but Windows does not replace a file that is open.
        """
        version = file_version(path.stat())
        readers = [file for file in DataFile.in_use if (file.path, file._version, file._copy) == (path, version, None)]
        if readers:
            copy = _PrivateCopy(path)
            for file in readers:
                file._copy = copy

    def sha1(self, offset: int, length: int) -> str:
        digest = hashlib.sha1(usedforsecurity=False)
        for chunk in self.chunks(offset, length):
            digest.update(chunk)
        return digest.hexdigest()

    def chunks(self, offset: int, length: int) -> Iterator[bytes]:
        return (self.read(offset + at, min(_CHUNK_BYTES, length - at)) for at in range(0, length, _CHUNK_BYTES))

    def read(self, offset: int, length: int) -> bytes:
        try:
            if self._copy is not None:
                return self._copy.read(offset, length)
            with self.path.open("rb") as stream:
                if file_version(os.fstat(stream.fileno())) == self._version:
                    stream.seek(offset)
                    return stream.read(length)
        except OSError as error:
            raise BadInputError(f"cannot read data file {self.path} ({error.strerror}); restore it") from None
        raise BadInputError(f"data file {self.path} changed after the model was loaded; load the model again")


class _PrivateCopy:
    """A temporary copy of a file, on the same disk. The system deletes it when it is closed or the process ends."""

    def __init__(self, path: Path) -> None:
        self._stream = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._stream.close)
        with path.open("rb") as original:
            shutil.copyfileobj(original, self._stream, _CHUNK_BYTES)
        self._stream.flush()

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._stream.seek(offset)
            return self._stream.read(length)


def file_version(status: os.stat_result) -> tuple[int, int, int]:
    """Changes when a file is written to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class Region(NamedTuple):
    file: DataFile
    offset: int
    length: int


class StoredTensor(Tensor):
    """A tensor from a file, which is written back unchanged. If its data is external, `region` says where it is."""

    __slots__ = ("proto", "region")

    def __init__(self, proto: TensorProto, region: Region | None = None) -> None:
        super().__init__(proto.data_type, tuple(proto.dims[:]), partial(_to_array, proto, region))
        self.proto = proto
        self.region = region

    @property
    def is_whole(self) -> bool:
        """Whether it has as much data as its shape calls for."""
        if self.region is not None:
            return True
        if self.proto.HasField("raw_data") and self.dtype != TensorProto.STRING:
            return len(self.proto.raw_data) == self.nbytes
        entries = self.nbytes if element_bits(self.dtype) in (2, 4) else self.size
        is_complex = self.dtype in (TensorProto.COMPLEX64, TensorProto.COMPLEX128)
        return len(getattr(self.proto, _FIELDS[self.dtype])) == (2 * entries if is_complex else entries)


def _to_array(proto: TensorProto, region: Region | None) -> Array:
    dtype, shape = proto.data_type, proto.dims[:]
    try:
        if region is not None:
            return from_raw(region.file.read(region.offset, region.length), dtype, shape)
        if proto.HasField("raw_data") and dtype != TensorProto.STRING:
            return from_raw(proto.raw_data, dtype, shape)
        if dtype >= TensorProto.COMPLEX64:
            return from_entries(getattr(proto, _FIELDS[dtype]), dtype, shape)
        return numpy_helper.to_array(proto)
    except ValueError as error:
        raise BadInputError(f"cannot read tensor {proto.name!r} ({error}); export the model again") from None


class TensorReader:
    """Finds the external data of one model's tensors and checks that it is all there. Only a checksum reads it."""

    def __init__(self, model_path: Path | None, checks_sums: bool = True) -> None:
        self.model_path = model_path
        self.checks_sums = checks_sums
        self._sha1 = cache(DataFile.sha1)
        self.files: dict[str, DataFile] = {}

    def read(self, proto: TensorProto) -> StoredTensor:
        tensor = StoredTensor(proto)
        if tensor.dtype not in _FIELDS or min(tensor.shape, default=0) < 0:
            raise BadInputError(
                f"tensor {proto.name!r} has an unknown type ({tensor.dtype}) or a bad shape ({list(tensor.shape)}); "
                "upgrade the onnx package, or export the model again"
            )
        if proto.data_location != TensorProto.EXTERNAL:
            return tensor
        is_loaded = proto.HasField("raw_data") and self.model_path is None
        region = None if is_loaded else self._locate(proto, tensor.nbytes)
        proto.ClearField("external_data")
        proto.ClearField("data_location")
        return StoredTensor(proto, region)

    def embed(self, message: Message) -> None:
        """Load the external data of a message that the IR does not model, such as a local function, into it."""
        for proto in nested_tensors(message):
            if proto.data_location == TensorProto.EXTERNAL and (region := self.read(proto).region):
                proto.raw_data = region.file.read(region.offset, region.length)

    def _locate(self, proto: TensorProto, needed: int) -> Region:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        if location not in self.files:
            self.files[location] = self._find(location)
        file = self.files[location]
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or needed
        except ValueError:
            offset = length = -1
        if offset < 0 or length < needed or proto.data_type == TensorProto.STRING:
            raise BadInputError(
                f"tensor {proto.name!r} has a bad offset or length in data file {location!r}; export the model again"
            )
        if offset + needed > file.size:
            raise BadInputError(
                f"data file {location!r} is cut short: it has {file.size:,} bytes, and tensor {proto.name!r} ends at "
                f"{offset + needed:,}; download or export it again"
            )
        # The standard means the checksum of the whole file. That of the tensor's own bytes is accepted too.
        sums = (self._sha1(file, *span) for span in ((0, file.size), (offset, needed)))
        if self.checks_sums and (stated := entries.get("checksum")) and stated.lower() not in sums:
            raise BadInputError(
                f"data file {location!r} does not have the SHA-1 checksum that tensor {proto.name!r} states; "
                "download or export it again"
            )
        return Region(file, offset, needed)

    def _find(self, location: str) -> DataFile:
        if self.model_path is None:
            raise BadInputError(
                f"the ModelProto's weights are in data file {location!r}, in a folder that it does not know; "
                "pass the model's path, or load it with its external data"
            )
        if not isinstance(location, str) or not location or "\0" in location:
            raise BadInputError(f"{location!r} is no name for a data file; export the model again")
        folder = self.model_path.parent
        path = Path(os.path.realpath(folder / location))
        leaves_folder = Path(location).anchor or Path(os.path.normpath(location)).parts[:1] == ("..",)
        if leaves_folder or not _may_hold_data(path, self.model_path):
            raise BadInputError(
                f"data file {location!r} is outside the model's folder, or a link that leads out of it; "
                "put the file itself beside the model, and name it by a relative location"
            )
        try:
            if not path.is_file():
                raise BadInputError(f"data file {location!r} is missing; put it beside the model, in {folder}")
            file = DataFile(path)
        except OSError as error:
            raise BadInputError(
                f"cannot read data file {location!r} ({error.strerror}); check its permissions"
            ) from None
        if file.read(0, len(LFS_POINTER)) == LFS_POINTER:
            raise BadInputError(f"data file {location!r} is a Git LFS pointer; fetch it with `git lfs pull`")
        return file


def _may_hold_data(real_path: Path, model_path: Path) -> bool:
    """Whether a data file, with its links followed, is in the model's folder or in the same Hugging Face cache.

    There `HUB/REPO/snapshots/REVISION/FILE` links to `HUB/REPO/blobs/HASH`. That is the file itself, or a link into
    `HUB/blobs/XX/`, which all repositories share. The model and each data file may end in either place.
    """
    folder, real_folder = model_path.parent.resolve(), model_path.resolve().parent
    ancestors = (each for start in (folder, real_folder) for each in (start, *start.parents))
    stores = (
        above / "blobs" for each in ancestors if each.name in ("snapshots", "blobs") for above in each.parents[:2]
    )
    return real_path.parent == real_folder or any(map(real_path.is_relative_to, (folder, *stores)))


def raw_chunks(tensor: Tensor) -> Iterator[bytes]:
    """The tensor as `raw_data`, in pieces, so that no second copy of a large one is made."""
    if isinstance(tensor, StoredTensor) and tensor.region is not None:
        yield from DataFile.chunks(*tensor.region)
    elif element_bits(tensor.dtype) < 8:
        yield to_raw(tensor.numpy())
    else:
        array = np.atleast_1d(tensor.numpy().squeeze())
        rows = max(1, len(array) * _CHUNK_BYTES // max(array.nbytes, 1))
        for start in range(0, len(array), rows):
            yield to_raw(array[start : start + rows])


def write_header(tensor: Tensor, out: TensorProto) -> None:
    """Write all of a tensor but its data."""
    if isinstance(tensor, StoredTensor):
        header = TensorProto()  # a message of its own, as clearing a field does not free its memory
        header.CopyFrom(tensor.proto)
        for field in DATA_FIELDS:
            header.ClearField(field)
        out.CopyFrom(header)
    else:
        out.data_type = tensor.dtype
        out.dims.extend(tensor.shape)


def write_inline(tensor: Tensor, out: TensorProto) -> None:
    if isinstance(tensor, StoredTensor) and tensor.region is None:
        out.CopyFrom(tensor.proto)
    elif tensor.dtype == TensorProto.STRING:
        out.CopyFrom(numpy_helper.from_array(tensor.numpy()))
    else:
        write_header(tensor, out)
        out.raw_data = b"".join(raw_chunks(tensor))


def as_proto(tensor: Tensor) -> TensorProto:
    out = TensorProto()
    write_inline(tensor, out)
    return out
