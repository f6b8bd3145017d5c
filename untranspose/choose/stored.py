"""The file of `--save-choices` and `--choices`."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from untranspose.choose.plan import ALL_PASSES, Choice, Plan
from untranspose.errors import BadInputError
from untranspose.ir import Model
from untranspose.names import choose
from untranspose.targets import PORTABLE

FORMAT_VERSION = 2


class Stored(NamedTuple):
    file: str
    choices: Plan
    model: str  # the fingerprint of the one that was tuned, or empty for any

    def require_model(self, given: str) -> None:
        if self.model not in ("", given):
            raise BadInputError(
                f"--choices: {self.file} was made for another model; tune this one, "
                "or take the key 'model' out of the file to use its choices anyway"
            )


def fingerprint(model: Model) -> str:
    """A hash of the operators and the shapes of the weights, which survives renaming and retraining."""
    ops = sorted(node.op for node in model.graph.walk())
    shapes = sorted(tuple(map(int, tensor.shape)) for graph in model.graphs() for tensor in graph.initializers.values())
    return hashlib.sha256(json.dumps([ops, shapes]).encode()).hexdigest()[:16]


def choices_document(choices: Plan, model: str) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "model": model,
        "sizes": dict(choices.sizes),
        "choices": list(map(as_entry, choices.items)),
    }


def as_entry(choice: Choice) -> dict[str, Any]:
    optional = {"region": choice.region, "site": choice.site, "data": dict(choice.data)}
    return {"name": choice.name, "on": choice.is_on} | {key: value for key, value in optional.items() if value}


def read_choices(file: str | os.PathLike[str], passes: Iterable[str], local: Collection[str]) -> Stored:
    """`local` names the rules and other alternatives, which unlike passes may have a region or a site."""
    from untranspose.choose.schema import read_document  # pydantic is slow to import

    document, names = read_document(Path(file).expanduser()), [*local, *passes, *PORTABLE.forms, ALL_PASSES]
    spelled = cache(lambda typed: choose(typed, names, "form, rule or pass"))
    try:
        items = [
            Choice(spelled(one.name), one.on, " ".join(one.region.split()), one.site, one.data)
            for one in document.choices
        ]
        for each in items:
            if each.is_local and each.name not in local:
                raise BadInputError(
                    f"{each.name} holds for the whole model, and so has no region or site; leave that out"
                )
            if each.region and each.site:
                raise BadInputError(f"{each.name} has both a region and a site; keep one")
    except BadInputError as error:
        raise BadInputError(f"--choices: {file}: {error}") from None
    return Stored(str(file), Plan(sizes=document.sizes).plus(*items), document.model)
