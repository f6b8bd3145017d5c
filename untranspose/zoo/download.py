"""Getting a model onto this machine's disk, checked against its checksums."""

from __future__ import annotations

import hashlib
import posixpath
import re
from pathlib import Path
from urllib.parse import quote, urljoin

import pooch

from untranspose.errors import BadInputError
from untranspose.zoo.job import Source


def cache_folder() -> Path:
    return Path(pooch.os_cache("untranspose"))


def fetch(source: Source) -> Path:
    if source.url:
        return _from_url(source)
    get = _from_hub if source.huggingface else _from_disk
    for location, checksum in source.external_data.items():
        _check(get(source, posixpath.join(posixpath.dirname(Path(source.path).as_posix()), location)), checksum)
    return _check(get(source, source.path), source.sha256)


def _from_disk(source: Source, path: str) -> Path:
    return Path(path)


def _from_hub(source: Source, path: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source.huggingface, path, revision=source.revision))
    except Exception as error:  # its errors and those of its transports share no narrower base
        raise _cannot_download(f"{path} of {source.huggingface} at {source.revision}", error) from None


def _from_url(source: Source) -> Path:
    # Its notices repeat the URL, which may hold a token; the progress bar is enough. huggingface_hub brings its tqdm.
    pooch.get_logger().setLevel("WARNING")
    contents = " ".join([source.sha256, *source.external_data.values()])
    folder = cache_folder() / "downloads" / hashlib.sha256(contents.encode()).hexdigest()
    files = [(urljoin(source.url, quote(name)), name, checksum) for name, checksum in source.external_data.items()]
    for url, name, checksum in [*files, (source.url, "model.onnx", source.sha256)]:
        file = folder / name
        try:
            pooch.retrieve(url, f"sha256:{checksum}", file.name, file.parent, progressbar=True)
        except (OSError, ValueError) as error:
            raise _cannot_download(url, error) from None
    return folder / "model.onnx"


def _cannot_download(what: str, error: Exception) -> BadInputError:
    # Reports get published, and a URL's query or user may be a secret.
    cause = re.sub(r"\?\S+|(?<=://)[^/@\s]+@", "", " ".join(f"cannot download {what} - {error}".split()))
    return BadInputError(f"{cause}\nCheck the manifest and the network, or leave such models out with --local-only.")


def _check(path: Path, checksum: str) -> Path:
    if checksum:
        try:
            found = pooch.file_hash(str(path))
        except OSError as error:
            raise BadInputError(f"cannot read {path} ({error.strerror}); correct its path in the manifest") from None
        if found != checksum:
            raise BadInputError(
                f"{path} has the sha256 {found}, and the manifest says {checksum}; "
                "get the file again, or if it changed on purpose, correct the manifest"
            )
    return path
