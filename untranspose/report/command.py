"""Command lines for a page to show, quoted for a POSIX shell."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Command:
    name: str
    arguments: tuple[str, ...]
    flags: Mapping[str, tuple[str, ...]]  # the words of each option, by its keyword

    def plus(self, *words: str) -> Command:
        """With more flags. A `--target` takes the place of the present one."""
        own = {name: given for name, given in self.flags.items() if name != "target" or words[0] != "--target"}
        return replace(self, flags={**own, "": words})

    def only(self, keywords: Iterable[str]) -> dict[str, tuple[str, ...]]:
        return {name: self.flags[name] for name in keywords if name in self.flags}

    def __str__(self) -> str:
        paths = [f"./{path}" if path.startswith("-") else path for path in self.arguments]
        words = ["untranspose", self.name, *paths, *(word for given in self.flags.values() for word in given)]
        return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """A page cannot show a control character, so a word with one is written in escapes."""
    if word.isprintable():
        return shlex.quote(word)
    letters = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(letters)}'"
