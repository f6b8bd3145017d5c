"""Linear and cubic Resize in numpy, by which the position embeddings of vision transformers are folded."""

from __future__ import annotations

import numpy as np

from untranspose.ir import Node
from untranspose.ir.tensor import Array

_PLAIN = {"antialias": 0, "axes": (), "exclude_outside": 0, "keep_aspect_ratio_policy": "stretch"}
_REACH = {"linear": 1, "cubic": 2}  # how many neighbours on each side count
_PLACINGS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


def resized(node: Node, x: Array, roi: Array | None, scales: Array | None = None, *_: Array | None) -> Array | None:
    """None for any Resize but a plain one of finite floats."""
    is_plain = all(node.attributes.get(name, usual) == usual for name, usual in _PLAIN.items())
    if not is_plain or node.attributes.get("mode") not in _REACH or _placing(node) not in _PLACINGS:
        return None
    if node.graph.model.opset < 11 or x.dtype != np.float32 or not x.size or not np.isfinite(x).all():
        return None
    for axis, (old, new) in enumerate(zip(x.shape, node.output.shape or (), strict=True)):
        assert isinstance(new, int)
        scale = scales[axis] if scales is not None and scales.size else np.float32(new) / np.float32(old)
        if new == old and scale != 1:
            return None  # onnxruntime may copy the input
        if new != old:
            x = _interpolated(node, x, axis, _coordinates(node, old, new, scale))
    return x


def _coordinates(node: Node, old: int, new: int, scale: np.float32) -> Array:
    """Where each new element lies in the input, in float32 as runtimes compute it."""
    index = np.arange(new, dtype=np.float32)
    centred = (index + 0.5) / scale - 0.5
    options: list[Array] = [centred, centred * (new > 1), index * (old - 1) / max(new - 1, 1), index / scale]
    return options[_PLACINGS.index(_placing(node))]


def _placing(node: Node) -> str:
    return str(node.attributes.get("coordinate_transformation_mode", "half_pixel"))


def _interpolated(node: Node, x: Array, axis: int, coordinates: Array) -> Array:
    reach = _REACH[node.attributes["mode"]]
    a, rows = node.attributes.get("cubic_coeff_a", -0.75), np.moveaxis(x, axis, -1)
    result = np.zeros((*rows.shape[:-1], len(coordinates)), np.float32)
    for offset in range(1 - reach, reach + 1):
        taps = np.floor(coordinates) + offset
        d = abs(taps - coordinates)
        cubic = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
        result += rows[..., taps.astype(int).clip(0, rows.shape[-1] - 1)] * (1 - d if reach == 1 else cubic)
    return np.moveaxis(result, -1, axis)
