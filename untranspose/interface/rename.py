"""Renames inputs, outputs and sizes, as `--rename` asks."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from untranspose.errors import BadInputError
from untranspose.interface.lookup import declared_tensor, find_name, redeclare, size_names
from untranspose.ir import Model
from untranspose.ir.write import defined_values


def rename(model: Model, wanted: Mapping[str, str], cut_at: Collection[str] = ()) -> dict[str, str]:
    """Returns the old name of each renamed value. An inner value is renamed only if its new name is in `cut_at`."""
    graph = model.graph
    ports = [*graph.inputs, *graph.outputs]
    ports += [value for value in defined_values(graph) if wanted.get(value.name) in cut_at]
    values, sizes = {value.name: value for value in ports}, size_names(ports)
    names = {find_name(old, [*values, *sizes], "input, output or size", "--rename"): new for old, new in wanted.items()}
    for known in (values, sizes):
        after = [names.get(name, name) for name in known]
        if twice := next((name for name in after if after.count(name) > 1), None):
            raise BadInputError(f"--rename would give two things the name {twice!r}; choose another")
    renamed = {new: old for old, new in names.items() if old in values}
    for new in renamed:
        model.names.setdefault(new, 0)
    for value in (value for each in model.graphs() for value in defined_values(each)):
        if value.name in renamed and values.get(value.name) is not value:
            value.name = model.fresh_name(value.name)
    for new, old in renamed.items():
        values[old].name = new
    rename_sizes(model, {old: new for old, new in names.items() if old in sizes})
    graph.sink.touch()
    return renamed


def rename_sizes(model: Model, names: Mapping[str, str]) -> None:
    """Rename sizes in every declaration, also inside formulas such as `past + new`."""

    def renamed(text: str) -> str:
        return names.get(text) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)

    for value in (value for graph in model.graphs() for value in defined_values(graph)):
        if names and (tensor := declared_tensor(value)):
            redeclare(value, {at: renamed(dim.dim_param) for at, dim in enumerate(tensor.shape.dim) if dim.dim_param})
