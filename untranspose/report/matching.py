"""Finds the counterparts of things whose names may have changed."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def counterparts(wanted: Sequence[T], offered: Sequence[T], keys: Iterable[Callable[[T], Hashable]]) -> list[T | None]:
    """For each of `wanted`, one of `offered` with an equal key, or None. No two get the same one.

    The keys are tried in order, so the most reliable comes first. An empty key matches nothing.
    """
    found: list[T | None] = [None] * len(wanted)
    for key in keys:
        alike: dict[Hashable, deque[T]] = defaultdict(deque)
        for each in offered:
            alike[key(each)].append(each)
        for place, each in enumerate(wanted):
            if found[place] is None and (sign := key(each)) and alike[sign]:
                found[place] = alike[sign].popleft()
        offered = [each for left in alike.values() for each in left]
    return found
