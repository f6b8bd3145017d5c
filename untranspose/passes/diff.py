"""A line diff that stays quick on graphs of any size, where difflib's own search takes quadratic time."""

from __future__ import annotations

import difflib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence


def unified_diff(before: str, after: str, before_name: str = "before", after_name: str = "after") -> str:
    """The changes from one text to another, as `diff -u` shows them; empty if there are none."""
    old, new = before.splitlines(), after.splitlines()
    lines = []
    for hunk in _Matcher(old, new).get_grouped_opcodes(2):
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = hunk[0], hunk[-1]
        lines.append(f"@@ -{_span(old_start, old_end)} +{_span(new_start, new_end)} @@")
        for kind, old_from, old_to, new_from, new_to in hunk:
            lines += [(" " if kind == "equal" else "-") + line for line in old[old_from:old_to]]
            if kind != "equal":
                lines += ["+" + line for line in new[new_from:new_to]]
    return "\n".join([f"--- {before_name}", f"+++ {after_name}", *lines, ""]) if lines else ""


def _span(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


class _Matcher(difflib.SequenceMatcher[str]):
    """Patience diff: it anchors on lines that occur once, as nearly all lines of a graph do."""

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__()
        self.old, self.new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        blocks: list[difflib.Match] = []
        for i, j in self._matches():
            if blocks and (last := blocks[-1]).a + last.size == i and last.b + last.size == j:
                blocks[-1] = difflib.Match(last.a, last.b, last.size + 1)
            else:
                blocks.append(difflib.Match(i, j, 1))
        return [*blocks, difflib.Match(len(self.old), len(self.new), 0)]

    def _matches(self) -> Iterator[tuple[int, int]]:
        """The anchors, and the equal lines next to them, such as closing braces."""
        old, new = self.old, self.new
        i = j = 0
        for old_end, new_end in [*_anchors(old, new), (len(old), len(new))]:
            while i < old_end and j < new_end and old[i] == new[j]:
                yield i, j
                i, j = i + 1, j + 1
            back = 0
            while back < min(old_end - i, new_end - j) and old[old_end - back - 1] == new[new_end - back - 1]:
                back += 1
            yield from ((old_end + offset, new_end + offset) for offset in range(-back, old_end < len(old)))
            i, j = old_end + 1, new_end + 1


def _anchors(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """The most lines that occur once on each side and come in the same order on both."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: j for j, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    ends: list[int] = []  # for each length, the least place in `new` at which a rising run of that length ends
    pairs = []
    for i, line in enumerate(old):
        if (j := places.get(line)) is not None:
            length = bisect_left(ends, j)
            ends[length : length + 1] = [j]
            pairs.append((length, i, j))
    run: list[tuple[int, int]] = []
    for length, i, j in reversed(pairs):
        if length == len(ends) - 1 - len(run):
            run.append((i, j))
    return run[::-1]
