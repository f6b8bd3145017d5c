"""What the standard says of an operator in one opset."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from onnx import defs, helper

from untranspose.ir.graph import Attribute


class Schema(NamedTuple):
    defaults: Mapping[str, Attribute]  # every attribute, with None where it has no default
    inputs: tuple[str, ...]
    types: tuple[frozenset[str], ...]  # that each input takes, written as `tensor(float)`
    like_first: tuple[bool, ...]  # whether each input must have the type of the first


@cache
def schema_of(op: str, opset: int) -> Schema | None:
    """None where the default domain has no such operator in this opset."""
    if (
        opset > defs.onnx_opset_version()
        or not defs.has(op, opset)
        or (schema := defs.get_schema(op, opset)).deprecated
    ):
        return None
    defaults = {
        name: _plain(helper.get_attribute_value(each.default_value)) if each.default_value.type else None
        for name, each in schema.attributes.items()
    }
    return Schema(
        defaults,
        tuple(each.name for each in schema.inputs),
        tuple(frozenset(each.types) for each in schema.inputs),
        tuple(each.type_str == schema.inputs[0].type_str for each in schema.inputs),
    )


def _plain(content: Attribute) -> Attribute:
    if isinstance(content, list):
        return tuple(map(_plain, content))
    return content.decode() if isinstance(content, bytes) else content
