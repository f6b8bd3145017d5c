"""The file of `--save-choices` and `--choices`."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from untranspose.errors import BadInputError
from untranspose.ir import Model
from untranspose.names import choose
from untranspose.passes import Pass
from untranspose.passes.choices import ALL_PASSES, Choice, Choices
from untranspose.targets import PORTABLE

FORMAT_VERSION = 2


class Stored(NamedTuple):
    file: str
    choices: Choices
    model: str  # the fingerprint of the one that was tuned, or empty for any

    def require_model(self, given: str) -> None:
        if self.model not in ("", given):
            raise BadInputError(
                f"--choices: {self.file} was made for another model; tune this one, "
                "or take the key 'model' out of the file to use its choices anyway"
            )


def fingerprint(model: Model) -> str:
    """Of its operators and the shapes of its weights, so that it outlasts new names and more training."""
    ops = sorted(node.op for node in model.graph.walk())
    shapes = sorted(tuple(map(int, tensor.shape)) for graph in model.graphs() for tensor in graph.initializers.values())
    return hashlib.sha256(json.dumps([ops, shapes]).encode()).hexdigest()[:16]


def choices_document(choices: Choices, model: str) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "model": model,
        "sizes": dict(choices.sizes),
        "choices": list(map(as_entry, choices.items)),
    }


def as_entry(choice: Choice) -> dict[str, Any]:
    return {"name": choice.name, "on": choice.is_on} | ({"region": choice.region} if choice.region else {})


def read_choices(file: str | os.PathLike[str], passes: Collection[type[Pass]]) -> Stored:
    """`passes` are those whose names and rules may be chosen."""
    from untranspose.tune.schema import read_document  # pydantic is slow to import

    document = read_document(Path(file).expanduser())
    rules = [rule.name for each in passes for rule in each.rules]
    names = [*rules, *(each.name for each in passes), *PORTABLE.forms, ALL_PASSES]
    try:
        items = [
            Choice(choose(entry.name, names, "form, rule or pass"), entry.on, " ".join(entry.region.split()))
            for entry in document.choices
        ]
        if wrong := [each.name for each in items if each.region and each.name not in rules]:
            raise BadInputError(f"{wrong[0]} is no rule, and so has no region; leave that out")
    except BadInputError as error:
        raise BadInputError(f"--choices: {file}: {error}") from None
    return Stored(str(file), Choices(sizes=document.sizes).plus(*items), document.model)
