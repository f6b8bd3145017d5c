"""What a text format would lose of a model. ONNX's own syntax has no place for most metadata, nor for some tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from untranspose.errors import BadInputError
from untranspose.ir import formats
from untranspose.ir.stored import DATA_FIELDS, StoredTensor, raw_chunks


def require_no_loss(proto: onnx.ModelProto, data: bytes, path: Path) -> None:
    """Refuse `data` for the file `path` unless it reads back as `proto`."""
    if (form := formats.format_of(path)) in (None, "protobuf"):
        return
    lost = "this model"
    with suppress(BadInputError):
        lost = next(_differences(proto, formats.decode(data, path)), "")
    if lost:
        remedy = "write a .onnx file" + " or a .textproto" * (form == "onnxtxt")
        raise BadInputError(f"{path}: onnx {onnx.__version__} cannot express {lost} as {form}; {remedy}")


def _differences(old: Any, new: Any) -> Iterator[str]:
    """What differs between two messages. A plain field that is left out counts as its default."""
    owner = old.DESCRIPTOR.name
    if len(UnknownFieldSet(old)):
        yield f"the fields of {owner} that it does not know"
    for field in dict.fromkeys(field for each in (old, new) for field, _ in each.ListFields()):
        name, before, after = field.name, getattr(old, field.name), getattr(new, field.name)
        if isinstance(old, onnx.TensorProto) and name in DATA_FIELDS:  # the parser may fill another of these
            if old.data_type != new.data_type or _bytes(old) != _bytes(new):
                yield "the exact numbers of a tensor"
        elif (isinstance(before, Message) or field.containing_oneof) and old.HasField(name) != new.HasField(name):
            yield f"{owner}.{name}"
        elif isinstance(before, Message):
            yield from _differences(before, after)
        elif field.message_type is None:
            if repr(before) != repr(after):  # which tells -0.0 from 0.0, and takes NaN for NaN
                yield f"{owner}.{name}"
        elif len(before) != len(after):
            yield f"{owner}.{name}"
        else:
            yield from (lost for pair in zip(before, after, strict=True) for lost in _differences(*pair))


def _bytes(tensor: onnx.TensorProto) -> bytes:
    return b"".join(raw_chunks(StoredTensor(tensor)))
