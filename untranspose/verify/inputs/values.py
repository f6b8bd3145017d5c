"""Values at the edges: far larger or smaller ones, and the special ones that real inputs are full of."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from untranspose.ir.tensor import Array
from untranspose.runtime import Feed
from untranspose.verify.inputs.landmarks import Level
from untranspose.verify.inputs.space import InputSpace

Edit = Callable[[Array, Generator], Array]

_GAINS = (16, 1000, 0.01)  # to reach a Clip, an overflow, and an epsilon
_MOST_ALONE, _MOST_FLAT, _MOST_LEVELS, _MOST_ROUNDS = 4, 4, 48, 8
_REACHED = 100  # the scaled runs already exceed any constant below this


class Values(NamedTuple):
    """How the values of a run depart from ordinary ones."""

    edits: tuple[tuple[str, Edit], ...] = ()  # by the input's name
    gain: float = 1
    is_special: bool = False  # they sit on edges, where a rounding step is no longer a small change

    @property
    def is_touchy(self) -> bool:
        return self.is_special or self.gain != 1

    def put_into(self, feed: Feed, seed: int) -> Feed:
        rng = np.random.default_rng(seed)
        return {**feed, **{name: _edited(feed[name], edit, rng) for name, edit in self.edits}}


def zeros(names: Iterable[str]) -> Values:
    return Values(_all(names, _zeros).edits)


def usual_values(space: InputSpace, feed: Feed) -> Iterator[tuple[str, Values]]:
    """The runs that every model gets, each with its purpose. `feed` holds ordinary values."""
    data, signals, masks = space.data, space.signals, space.masks
    for gain in _GAINS:
        yield f"values times {gain:g}", Values(_all(signals, partial(_times, gain)).edits, gain)
    yield "empty masks", zeros(masks)
    yield "all zeros", _all(data | masks, _zeros)
    for name in sorted(data)[:_MOST_ALONE]:
        yield f"{name} all zeros", _all([name], _zeros)
    yield "all zeros, counts and scales too", _all(data | masks | space.counters | space.knobs, _zeros)
    yield "zero-padded rows", _all(data | masks, _padded)
    yield "masks padded in front", _all(masks, _padded_in_front)
    floats = {name for name in signals if _kind(feed[name]) in "fV"}
    yield "whole numbers", _all(floats, _whole)
    yield "negative indices", _all(space.indices, _partly_negative)
    positive = {name for name in signals - space.indices if _kind(feed[name]) in "fi" and (feed[name] >= 0).all()}
    yield "negative numbers", _all(positive, _partly_negative)
    yield "negative counts", _all(space.counters - space.indices, _partly_negative)


def own_constants(space: InputSpace, feed: Feed, levels: Sequence[Level]) -> Iterator[tuple[str, Values]]:
    """Runs that put each of `levels` into its input. An input with few elements needs several runs."""
    levels = [level for level in levels if level.input in space.uses and _kind(feed[level.input]) in "fiuV"]
    for name, value, _ in [level for level in levels if level.is_flat and level.value][:_MOST_FLAT]:
        yield f"{name} at {value:g} throughout", _all([name], partial(_flat, value))
    pools: dict[str, list[float]] = {}
    for name, value, _ in levels:
        rows = space.uses[name].table_rows or np.inf
        near = [value, 2 * value] if abs(value) > _REACHED else [value]
        if _kind(feed[name]) in "iu":
            limits = np.iinfo(feed[name].dtype)
            least, most = max(limits.min, -rows), min(limits.max, rows - 1)
            near = [one for step in (0, 1, -1) if least <= (one := round(value) + step) <= most]
        pools.setdefault(name, []).extend(near)
    parts = {name: _in_parts(pool, feed[name].size) for name, pool in pools.items()}
    for turn in range(min(max(map(len, parts.values()), default=0), _MOST_ROUNDS)):
        edits = ((name, partial(_strewn, each[turn])) for name, each in parts.items() if turn < len(each))
        yield "the model's own constants", Values(tuple(edits), is_special=True)


def _in_parts(pool: Collection[float], size: int) -> list[list[float]]:
    distinct, step = list(dict.fromkeys(pool))[:_MOST_LEVELS], max(size, 1)
    return [distinct[start : start + step] for start in range(0, len(distinct), step)]


def _all(names: Iterable[str], edit: Edit) -> Values:
    return Values(tuple((name, edit) for name in sorted(names)), is_special=True)


def _kind(data: Any) -> str:
    return data.dtype.kind if isinstance(data, np.ndarray) else "O"


def _edited(data: Any, edit: Edit, rng: Generator) -> Any:
    if isinstance(data, list):
        return [_edited(item, edit, rng) for item in data]
    if _kind(data) in "OU" or not data.size:
        return data
    with np.errstate(all="ignore"):
        return np.asarray(edit(data, rng)).astype(data.dtype)


def _times(gain: float, data: Array, rng: Generator) -> Array:
    return data * float(gain)


def _zeros(data: Array, rng: Generator) -> Array:
    return np.zeros_like(data)


def _flat(value: float, data: Array, rng: Generator) -> Array:
    return np.full(data.shape, value)


def _padded(data: Array, rng: Generator) -> Array:
    """Zeros at the end of every axis: whole rows of them, and rows that end in them."""
    kept, padded = tuple(slice(size - (size + 1) // 3) for size in data.shape), np.zeros_like(data)
    padded[kept] = data[kept]
    return padded


def _padded_in_front(data: Array, rng: Generator) -> Array:
    """Under a causal mask, that leaves the first rows nothing to attend to."""
    return np.flip(_padded(np.ones_like(data), rng), -1) if data.ndim else data


def _whole(data: Array, rng: Generator) -> Array:
    """Whole numbers, with few distinct values so that there are ties."""
    return np.asarray(np.round(data.astype(float) * (3 if np.abs(data).max() < 4 else 1)))


def _partly_negative(data: Array, rng: Generator) -> Array:
    """An index stays in range, and counts from the end."""
    flipped = -1 - data if data.dtype.kind == "i" else -data
    return np.where((rng.permutation(data.size) % 2 == 0).reshape(data.shape), flipped, data)


def _strewn(pool: Sequence[float], data: Array, rng: Generator) -> Array:
    """Half of the elements are taken from `pool`, or more if all of it would not fit."""
    places = rng.permutation(data.size)[: max(data.size // 2, len(pool))]
    strewn: Array = data.copy()
    strewn.flat[places] = np.resize(pool, len(places)).astype(data.dtype)
    return strewn
