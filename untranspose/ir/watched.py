"""A dict that reports its changes, so that a plain assignment into it counts as an edit of the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class WatchedDict(dict[Key, Item]):
    __slots__ = ("_notify",)

    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify

    def load(self, items: Mapping[Key, Item]) -> None:
        """Replace all items, without reporting a change."""
        items = dict(items)
        super().clear()
        super().update(items)

    def __setitem__(self, key: Key, item: Item) -> None:
        if key not in self or self[key] is not item:
            super().__setitem__(key, item)
            self._notify()

    def update(self, *arguments: Any, **keywords: Any) -> None:
        for key, item in dict(*arguments, **keywords).items():
            self[key] = item


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    def resize(items: WatchedDict[Any, Any], *arguments: Any) -> Any:
        count, result = len(items), method(items, *arguments)
        if len(items) != count:
            items._notify()
        return result

    return resize


for _name in ("__delitem__", "clear", "pop", "popitem", "setdefault"):
    setattr(WatchedDict, _name, _reporting(getattr(dict, _name)))
