"""The sizes of a model's inputs: their symbols, and a plausible value for each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from untranspose.ir.graph import InputDim, Model, Value
from untranspose.ir.sizes import Expr, Shape, Size, symbol, symbols
from untranspose.ops.traits import WAVEFORM_READERS
from untranspose.ops.types import FLOATS

_NO_NAMES = ("", "?", "none", "-1")

_BATCH, _CHANNELS, _IMAGE_SIDE, _VOLUME_SIDE, _TOKENS, _SAMPLES = 1, 3, 224, 64, 128, 16000
_FRONT_END = 6  # nodes that may normalize, pad and reshape a waveform
_BY_NAME = (
    (r"batch", _BATCH),
    (r"height|width", _IMAGE_SIDE),
    (r"channel", _CHANNELS),
    (r"sample", _SAMPLES),
    (r"seq|token|phoneme|past", _TOKENS),
)
_NEW_TOKENS = re.compile(r"(?!.*(past|total)).*(seq|token)", re.IGNORECASE)


def declared_shape(value: Value) -> Shape | None:
    """The shape that the file gives an input. A dim without a real name is a symbol of its own, such as `x[0]`."""
    if value.declared is None or not (tensor := value.declared.type.tensor_type).HasField("shape"):
        return None
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else symbol(f"{value.name}[{axis}]" if str(dim.dim_param).strip().lower() in _NO_NAMES else str(dim.dim_param))
        for axis, dim in enumerate(tensor.shape.dim)
    )


def input_shapes(model: Model, empty: InputDim | None = None) -> Iterator[tuple[Value, Shape | None]]:
    """What holds of the declared inputs in every run, or in those where the dim `empty` is 0.

    Dims of one name are different symbols unless they are tied: runtimes do not check that they are equal, and
    exporters do use one name for the new tokens and for the whole mask. Nor is the rank of a declared scalar checked.
    """
    positive, ties = model.positive_dims, model.ties
    shapes = {value: declared_shape(value) for value in model.graph.inputs if value.tensor is None and value.declared}
    dims = (((value.name, axis), size) for value, shape in shapes.items() for axis, size in enumerate(shape or ()))
    names = {dim: name for dim, size in dims for name in symbols(size)}
    first = {name: dim for dim, name in reversed(names.items())}

    def size_of(dim: InputDim) -> Size:
        tie = ties.get(dim)
        if tie and not tie.may_be_one:
            return size_of(tie.dim)
        place = "" if dim == first[names[dim]] else "{}[{}]".format(*dim)
        least = int(positive is None or dim in positive)
        return 0 if dim == empty else symbol(names[dim], least, place, size_of(tie.dim) if tie else None)

    for value, shape in shapes.items():
        if shape:
            yield value, tuple(s if isinstance(s, int) else size_of((value.name, at)) for at, s in enumerate(shape))
        else:
            yield value, shape if positive is None or value.name in model.pinned_scalars else None


def nominal_sizes(
    model: Model, test_shapes: Mapping[str, Sequence[int]] | None = None, pinned: Mapping[str, int] | None = None
) -> dict[str, int]:
    """A size for each input symbol, at which costs are compared: from `test_shapes`, or else a plausible one.

    `pinned` gives the symbols that the user has fixed. A free symbol's name may still refer to them: `past + new`.
    """
    guessed: dict[str, int] = {}
    given: dict[str, int] = {}
    for value in model.graph.inputs:
        shape = declared_shape(value) or ()
        test_shape = (test_shapes or {}).get(value.name, ())
        for axis, dim in enumerate(shape):
            for name in symbols(dim):
                guessed.setdefault(name, _guess(name, value, shape, axis))
                if len(test_shape) == len(shape):
                    given.setdefault(name, int(test_shape[axis]))
    sizes = guessed | given
    known = {**(pinned or {}), **sizes}
    return sizes | {name: total for name in guessed if name not in given and (total := _total(name, known))}


def one_token_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    """The sizes at which a decoder adds one token to its cache. For a model without a cache, they are `sizes`."""
    if not any("past" in name.lower() for name in sizes):
        return dict(sizes)
    step = {name: 1 if _NEW_TOKENS.match(name) else size for name, size in sizes.items()}
    return step | {name: total for name in step if (total := _total(name, step))}


def _total(name: str, sizes: Mapping[str, int]) -> int:
    """For the length of a decoder's mask, called `past + sequence` or `total_length`, that sum; else 0."""
    if "+" in name:
        terms = [int(term) if term.isdecimal() else sizes.get(term) for term in map(str.strip, name.split("+"))]
        return 0 if None in terms else sum(filter(None, terms))
    cached = [size for other, size in sizes.items() if "past" in other.lower()]
    new = [size for other, size in sizes.items() if _NEW_TOKENS.match(other)]
    return cached[0] + new[0] if "total" in name.lower() and cached and new else 0


def _guess(name: str, value: Value, shape: Shape, axis: int) -> int:
    rank = len(shape)
    is_float = value.declared is not None and value.declared.type.tensor_type.elem_type in FLOATS
    is_signal = is_float and all(dim == 1 for other, dim in enumerate(shape) if other not in (0, axis))
    if name != f"{value.name}[{axis}]":
        if is_signal and axis and "seq" in name.lower() and _reaches_conv(value):
            return _SAMPLES  # exporters call a waveform's length `sequence_length` too
        for pattern, size in _BY_NAME:
            if re.search(pattern, name, re.IGNORECASE):
                return size
    if axis == 0 and rank > 1:
        return _BATCH
    if rank >= 4:
        if axis == 1 and isinstance(shape[-1], Expr):
            return _CHANNELS
        return _IMAGE_SIDE if rank == 4 else _VOLUME_SIDE
    if rank == 3 and axis == 1 and shape[0] != 1 and isinstance(shape[0], int) and isinstance(shape[2], int):
        return _BATCH  # a recurrent state: layers, batch, features
    return _SAMPLES if is_signal else _TOKENS


def _reaches_conv(value: Value) -> bool:
    """Whether a Conv or an STFT reads `value` within a few nodes, as it does a waveform and never a mask."""
    values = {value}
    for _ in range(_FRONT_END):
        readers = {reader for each in values for reader in each.readers if reader.op != "Shape"}
        if any(reader.op in WAVEFORM_READERS for reader in readers):
            return True
        values = {output for reader in readers for output in reader.outputs}
    return False
