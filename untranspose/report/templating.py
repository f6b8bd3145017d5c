"""Fills the templates of the pages, which work offline. Jinja escapes every name, and the script is given none."""

from __future__ import annotations

import base64
import hashlib
from importlib.metadata import version
from importlib.resources import files

import jinja2

from untranspose.ir.protos import printable
from untranspose.report import wording


def fill(template: str, **content: object) -> str:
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
        version=version("untranspose"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
