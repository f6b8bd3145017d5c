"""Fills the templates of the pages, which work offline. Jinja escapes every name, and no name reaches the script."""

from __future__ import annotations

import base64
import hashlib
from datetime import datetime, timezone
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import jinja2

from untranspose.ir.protos import printable
from untranspose.report import wording


def checksum(path: str | None) -> str:
    """The SHA-256 of a file. It is empty if `path` is no file, or cannot be read."""
    digest = hashlib.sha256()
    try:
        if path is None or not Path(path).is_file():
            return ""
        with Path(path).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError:
        return ""
    return digest.hexdigest()


def fill(template: str, origin: str | None = None, **content: object) -> str:
    """`origin` is the file or folder that the page is about."""
    script = files(__package__).joinpath("templates/page.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda shown: printable(shown) if type(shown) is str else shown,
    )
    return environment.get_template(template).render(
        content,
        wording=wording,
        origin=origin,
        checksum=checksum(origin),
        now=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M:%S} UTC",
        version=version("untranspose"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
