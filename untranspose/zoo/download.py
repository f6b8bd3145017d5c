"""Getting a model onto this machine's disk, checked against its checksums."""

from __future__ import annotations

import hashlib
import os
import re
import time
from pathlib import Path, PurePosixPath
from urllib.parse import quote, urljoin, urlsplit

import pooch

from untranspose.errors import BadInputError
from untranspose.ir.save import data_files
from untranspose.zoo.job import Source

_RETRIES = 3  # after 1, 2 and 3 seconds


def cache_folder() -> Path:
    return Path(pooch.os_cache("untranspose"))


def fetch(source: Source) -> Path:
    if source.url:
        return _from_url(source)
    if source.huggingface:
        return _from_hub(source)
    for location, checksum in source.external_data.items():
        _check(Path(source.path).parent / location, checksum)
    return _check(Path(source.path), source.sha256)


def _from_hub(source: Source) -> Path:
    """Its data files come from the commit that the model came from, even if `revision` is a branch that moves on."""
    model = _check(_hub_file(source, source.path, source.revision), source.sha256)
    snapshot = model.parents[len(PurePosixPath(source.path).parts) - 1].resolve()  # it is named after the commit
    listed = {model.parent.resolve() / location: checksum for location, checksum in source.external_data.items()}
    for file, checksum in (dict.fromkeys(data_files(model), "") | listed).items():
        if (path := Path(os.path.normpath(file))).is_relative_to(snapshot):  # loading the model refuses any other
            _check(_hub_file(source, path.relative_to(snapshot).as_posix(), snapshot.name), checksum)
    return model


def _hub_file(source: Source, path: str, revision: str, attempt: int = 1) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source.huggingface, path, revision=revision))
    except Exception as error:  # its errors and those of its transports share no narrower base
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        if attempt <= _RETRIES and any(getattr(each, "status_code", 0) >= 500 for each in responses):
            time.sleep(attempt)  # the hub's client tries again by itself only for some of its requests
            return _hub_file(source, path, revision, attempt + 1)
        raise _cannot_download(f"{path} of {source.huggingface} at {revision}", error) from None


def _from_url(source: Source) -> Path:
    # Its notices repeat the URL, which may hold a token; the progress bar is enough. huggingface_hub brings its tqdm.
    pooch.get_logger().setLevel("WARNING")
    contents = " ".join([source.sha256, *source.external_data.values()])
    folder = cache_folder() / "downloads" / hashlib.sha256(contents.encode()).hexdigest()
    query = urlsplit(source.url).query  # it may sign the whole folder
    urls = {name: urljoin(source.url, quote(name)) + f"?{query}" * bool(query) for name in source.external_data}
    urls["model.onnx"] = source.url
    checksums = {name: f"sha256:{each}" for name, each in {**source.external_data, "model.onnx": source.sha256}.items()}
    store = pooch.Pooch(folder, "", checksums, urls, retry_if_failed=_RETRIES)
    for name, url in urls.items():
        try:
            store.fetch(name, progressbar=True)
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
