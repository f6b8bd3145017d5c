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

FORMAT_VERSION = 1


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
    try:
        document = json.loads(Path(file).expanduser().read_bytes(), object_pairs_hook=_without_repeats)
        return Stored(str(file), *_read(document, passes))
    except OSError as error:
        raise BadInputError(f"--choices: cannot read {file} ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"--choices: {file} is not JSON ({error}); write it with --save-choices") from None
    except BadInputError as error:
        raise BadInputError(f"--choices: {file}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        raise BadInputError(f"a key stands twice among {', '.join(table)}; keep one")
    return table


def _read(document: object, passes: Collection[type[Pass]]) -> tuple[Choices, str]:
    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, int) and version != FORMAT_VERSION:  # ahead of its keys, which may be new ones
        raise BadInputError(
            f"its format_version is {version!r}, not {FORMAT_VERSION}; upgrade untranspose or tune again"
        )
    table = _table(document, "the file", {"format_version": int, "choices": list}, {"model": str, "sizes": dict})
    sizes = table.get("sizes", {})
    if wrong := [name for name, size in sizes.items() if type(size) is not int or not 0 <= size < 2**63]:
        raise BadInputError(f"the size {wrong[0]!r} is not a whole number of 0 or more")
    rules = [rule.name for each in passes for rule in each.rules]
    names = [*rules, *(each.name for each in passes), *PORTABLE.all_forms, ALL_PASSES]
    items = []
    for number, given in enumerate(table["choices"], 1):
        entry = _table(given, f"choice {number}", {"name": str, "on": bool}, {"region": str})
        name, region = choose(entry["name"], names, "form, rule or pass"), " ".join(entry.get("region", "").split())
        if region and name not in rules:
            raise BadInputError(f"{name} is no rule, and so has no region; leave that out")
        items.append(Choice(name, entry["on"], region))
    return Choices(sizes=sizes).plus(*items), table.get("model", "")


def _table(given: object, what: str, required: dict[str, type], optional: dict[str, type]) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise BadInputError(f"{what} is no JSON object; write it with --save-choices")
    kinds = required | optional
    table = {choose(key, kinds, f"key of {what}"): content for key, content in given.items()}
    for key in (*required, *table):
        if key not in table:
            raise BadInputError(f"{what} lacks the key {key!r}")
        if type(table[key]) is not kinds[key]:
            raise BadInputError(f"{key!r} of {what} must be {_KINDS[kinds[key]]}")
    return table


_KINDS = {int: "a whole number", list: "a list", dict: "an object", str: "a text", bool: "true or false"}
