"""From a file's bytes to a ModelProto and back, in the format that its extension names."""

from __future__ import annotations

import re
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, EncodeError
from onnx.serialization import registry

from untranspose.errors import BadInputError
from untranspose.ir.limits import MAX_NESTING, MAX_PROTO_BYTES
from untranspose.ir.protos import printable

LFS_POINTER = b"version https://git-lfs"

_FOREIGN = {
    re.escape(LFS_POINTER): "a Git LFS pointer, not the model itself; fetch it with `git lfs pull`",
    rb"....TFL3": "a TFLite model; convert it to ONNX first, for example with tf2onnx",
    rb"....ORTM": "in onnxruntime's own ORT format; pass the .onnx file that it was made from",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint; unpack it, or export the model to ONNX",
    rb"\x80[\x02-\x05]": "a pickle, such as a PyTorch checkpoint; export the model with torch.onnx.export",
    rb"\x89HDF": "an HDF5 file, such as a Keras model; convert it to ONNX first, for example with tf2onnx",
    rb"GGUF": "a GGUF file; export the model to ONNX",
    rb"....\0\0\0\0\{": "a safetensors file, which holds weights alone; export the model to ONNX",
    rb"\x1f\x8b": "compressed with gzip; unpack it first",
    rb"(?i)\s*<(!doctype|html)": "a web page; download the model itself, not the page about it",
}
_PARSE_ERRORS = (
    DecodeError,
    text_format.ParseError,
    json_format.ParseError,
    onnx.parser.ParseError,
    ValueError,
    IndexError,
    RuntimeError,
)


def format_of(path: Path) -> str | None:
    return registry.get_format_from_file_extension(path.suffix.lower())


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_PROTO_BYTES:
            with path.open("rb") as stream:
                _refuse_foreign(stream.read(64))
            raise BadInputError("an ONNX file cannot be over 2 GB; export the model with external data")
        return path.read_bytes()
    except FileNotFoundError:
        cause = "this link points to nothing" if path.is_symlink() else "there is no such file"
        raise BadInputError(f"{cause}; check the path") from None
    except IsADirectoryError:
        raise BadInputError("this is a folder; name the .onnx file in it") from None
    except OSError as error:
        raise BadInputError(f"cannot read it ({error.strerror}); check the path and its permissions") from None


def decode(data: bytes, path: Path) -> onnx.ModelProto:
    if not data:
        raise BadInputError("the file is empty; download or export the model again")
    form = format_of(path) or "protobuf"
    try:
        proto = _parse(data, form)
    except _PARSE_ERRORS as error:
        _refuse_foreign(data)
        raise BadInputError(_explain(error, data, form)) from None
    if not proto.HasField("graph"):
        _refuse_foreign(data)
    return proto


def encode(proto: onnx.ModelProto, path: Path) -> bytes:
    form = format_of(path) or "protobuf"
    if form != "protobuf":
        text: bytes = registry.get(form).serialize_proto(proto)
        return text
    try:
        data: bytes = proto.SerializeToString(deterministic=True)
        if len(data) <= MAX_PROTO_BYTES:
            return data
    except (EncodeError, ValueError):
        pass
    raise BadInputError(f"{path}: what cannot go to external data is over 2 GB; make large tensors initializers")


def _parse(data: bytes, form: str) -> onnx.ModelProto:
    if form == "protobuf":
        return onnx.ModelProto.FromString(data)
    text = data.decode("utf-8-sig")
    if form == "onnxtxt":  # the registry's reader would print a warning
        return onnx.parser.parse_model(text)
    return registry.get(form).deserialize_proto(text, onnx.ModelProto())


def _refuse_foreign(data: bytes) -> None:
    for pattern, description in _FOREIGN.items():
        if re.match(pattern, data[:64], re.DOTALL):
            raise BadInputError(f"the file is {description}") from None


def _explain(error: Exception, data: bytes, form: str) -> str:
    first = error.args[0] if error.args else ""
    message = first.decode(errors="replace") if isinstance(first, bytes) else str(error)
    detail = " ".join(re.sub("Error context:.*", "", message).split())  # the context is a whole line of the file
    if isinstance(error, RecursionError) or re.search("MaxDepth|too deep|recursion depth", detail):
        return f"subgraphs nest deeper than the limit of {MAX_NESTING}; export the model with flatter control flow"
    if isinstance(error, UnicodeDecodeError):
        return "its extension names a text format, but it is not UTF-8; save it as UTF-8, or name a binary model .onnx"
    if form != "protobuf":
        remedy = "correct the text or the file's extension, or upgrade onnx if a newer one wrote it"
        return f"cannot read it as {form} ({printable(detail[:300])}); {remedy}"
    if b"ir_version" in data[:200] or b"irVersion" in data[:200]:
        return "it holds a model as text; give it that format's extension: .onnxtxt, .textproto or .json"
    return "the file is cut off, damaged or no ONNX model; download or export the model again"
