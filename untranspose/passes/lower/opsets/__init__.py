"""Converts a model to another opset, as `--opset` asks."""

from untranspose.passes.lower.opsets.convert import change_opset, require_opset

__all__ = ["change_opset", "require_opset"]
