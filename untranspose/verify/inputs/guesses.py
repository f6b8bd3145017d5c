"""Where the search for inputs starts, and what it tries after a failure. Nothing here depends on a name."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from untranspose.verify.inputs.space import Guess, InputSpace
from untranspose.verify.inputs.workload import MOST_ELEMENTS

Change = dict[int, int]  # new values for some of the free sizes

# For each role: the sizes of the first run, and larger ones that no stride divides. The first sides are multiplied by
# the network's stride, so that its smallest feature maps have sides above 1. A side of 1 hides a wrong permutation.
_FIRST_SIZES = {
    "batch": ((2, 3, 4), (3, 2, 4)),
    "side": ((2, 3, 5, 4), (107, 75, 37, 21)),
    "samples": ((4096, 2048), (6001, 3001)),
    "frames": ((64, 48, 32), (45, 75, 37)),
    "count": ((7, 5, 11, 9), (12, 10, 6, 8)),
}
_SMALL_PAIRS = ((16, 24), (32, 48))
_LIKELY_PAIRS = ((96, 64), (64, 128), (128, 192), (192, 128))
_OTHER_PAIRS = ((32, 48), (256, 384), (8, 12), (6, 4), (56, 84), (60, 120), (512, 768))
_SQUARES = (224, 256, 128, 64, 32, 28, 384, 512, 640, 299, 112, 96, 48, 160, 192, 320, 416, 448, 518, 1024, 16, 8)
_SIZES = (1, 3, 2, 4, 8, 12, 16, 32, 64, 128, 256, 512, 1024, 60, 80, 77, 100, 224, 2048, 3000)
_SAMPLES = (512, 256, 576, 320, 1024, 1536, 8192, 16000, 16384, 32000, 48000, 65536, 160000, 262144, 480000)

_LARGEST = {"samples": 2**20, "batch": 256}
_LARGEST_OTHER = 4096  # attention grows with the square of a size
_FEW = 4
_LEAST_STRIDE, _MOST_STRIDE = 4, 32


def first_guess(space: InputSpace, previous: Guess | None, is_roomy: bool, most_elements: float) -> Guess:
    """Sizes above 1 that differ from each other, from the fixed ones and from those of the run before."""
    taken = {dim for port in space.ports for dim in port.dims or ()}
    leaders = {number: group[0] for group in _twins(space) if len(group) > _FEW for number in group[1:]}
    sizes: list[int] = []
    for number, free in enumerate(space.free):
        if number in leaders:
            sizes.append(sizes[leaders[number]])
            continue
        step = min(max(space.stride, _LEAST_STRIDE), _MOST_STRIDE) if free.role == "side" and not is_roomy else 1
        preferred = [step * size for size in _FIRST_SIZES[free.role][is_roomy]]
        old = previous and previous.sizes[number]
        sizes.append(next((size for size in (*preferred, *range(2, 14)) if size not in taken and size != old), 2))
        taken.add(sizes[-1])
    guess = Guess(tuple(sizes), previous.recipes if previous else (0,) * len(space.ports))
    while space.elements(guess) > min(most_elements, MOST_ELEMENTS) and (largest := max(guess.sizes, default=1)) > 1:
        guess = guess._replace(sizes=tuple(size // 2 if size == largest else size for size in guess.sizes))
    return guess


def other_recipes(space: InputSpace, guess: Guess) -> Iterator[Guess]:
    """The next recipes for all inputs of one type together, and for each alone."""
    counts = [len(recipes) for recipes in space.recipes]
    groups = _with_singles(_groups([port.dtype for port in space.ports]), len(counts))
    for step, group in itertools.product(range(1, max(counts, default=0)), groups):
        chosen = (old + step * (index in group) for index, old in enumerate(guess.recipes))
        yield guess._replace(recipes=tuple(new % count for new, count in zip(chosen, counts, strict=True)))


def summed_sizes(space: InputSpace, guess: Guess) -> Iterator[Guess]:
    """One count as the sum of two others, as a decoder's mask covers its past and its new tokens."""
    counts = dict.fromkeys(size for size, free in zip(guess.sizes, space.free, strict=True) if free.role == "count")
    for total, first, second in itertools.permutations(list(counts)[:_FEW], 3):
        yield guess._replace(sizes=tuple(first + second if size == total else size for size in guess.sizes))


def other_sizes(space: InputSpace, guess: Guess, hints: Sequence[int], accepted: Sequence[Guess]) -> Iterator[Guess]:
    """Sizes near those of a guess that failed, the likeliest first. `hints` are numbers that the failure points to."""
    limit = max(MOST_ELEMENTS, space.elements(guess))
    for change in _Changes(space, guess.sizes).likeliest_first(hints, accepted):
        changed = guess._replace(sizes=tuple(change.get(number, size) for number, size in enumerate(guess.sizes)))
        if space.elements(changed) <= limit:
            yield changed


class _Changes:
    def __init__(self, space: InputSpace, sizes: Sequence[int]) -> None:
        self.space = space
        self.sizes = sizes
        self.roles = [free.role for free in space.free]
        self.twins = _twins(space)
        self.movable = _with_singles([*self.twins, *_groups(sizes)], len(sizes))
        inner = ([number for number in axes.values() if self.roles[number] != "batch"] for axes in space.free_of)
        self.pairs = list(dict.fromkeys(pair for numbers in inner for pair in list(itertools.pairwise(numbers))[::-1]))

    def likeliest_first(self, hints: Sequence[int], accepted: Sequence[Guess]) -> Iterator[Change]:
        batches = [number for number, role in enumerate(self.roles) if role == "batch"]
        fixed = [dim for port in self.space.ports for dim in port.dims or () if isinstance(dim, int)]
        yield from self._ties(batches)
        yield from self._sides([pair for pair in _SMALL_PAIRS if min(pair) >= 2 * self.space.stride])
        yield from self._sides(_LIKELY_PAIRS)
        yield from self._each(_SAMPLES, only="samples")
        for guess in accepted:
            yield {number: old for number, old in enumerate(guess.sizes) if number not in batches}
            yield from ({number: guess.sizes[number] for number in group} for group in self.movable)
        yield from self._each([*hints[: 2 * _FEW], *(2 * hint for hint in hints[:_FEW]), *self.sizes])
        yield from self._each(map(sum, itertools.combinations(dict.fromkeys([*self.sizes, 1]), 2)))
        yield dict.fromkeys(batches, 1)
        yield from self._sides([*_OTHER_PAIRS, *((side, side) for side in _SQUARES)])
        yield from self._each([*fixed, *hints, *_SIZES])
        yield from (dict.fromkeys(range(len(self.sizes)), size) for size in _SIZES[: 2 * _FEW])

    def _ties(self, batches: list[int]) -> Iterator[Change]:
        """Make sizes equal that play the same part in different inputs."""
        same_place = _groups([free.ordinal for free in self.space.free])
        for groups in ([batches], *([group] for group in same_place), [*self.twins, batches], same_place):
            yield {number: self.sizes[group[0]] for group in groups for number in group}

    def _each(self, candidates: Iterable[int], only: str = "") -> Iterator[Change]:
        for size, group in itertools.product(dict.fromkeys(candidates), self.movable):
            role = self.roles[group[0]]
            if 0 < size <= _LARGEST.get(role, _LARGEST_OTHER) and only in ("", role):
                yield dict.fromkeys(group, size)

    def _sides(self, candidates: Iterable[tuple[int, int]]) -> Iterator[Change]:
        """Change two neighbouring sizes at once, and with them the sizes that they are equal to."""
        olds = dict.fromkeys((self.sizes[first], self.sizes[second]) for first, second in self.pairs)
        for height, width in candidates:
            for old in itertools.islice(olds, _FEW):
                pairs = [pair for pair in self.pairs if (self.sizes[pair[0]], self.sizes[pair[1]]) == old]
                yield {number: size for pair in pairs for number, size in zip(pair, (height, width), strict=True)}


def _twins(space: InputSpace) -> list[list[int]]:
    """Sizes that are probably one: the same axis of inputs that are declared alike, such as a decoder's caches."""
    patterns = [tuple(dim if isinstance(dim, int) else None for dim in port.dims or ()) for port in space.ports]
    return _groups([(free.ordinal, patterns[free.input]) for free in space.free])


def _groups(keys: Sequence[Hashable]) -> list[list[int]]:
    """The positions that share a key, for each key that several have."""
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return [group for group in groups.values() if len(group) > 1]


def _with_singles(groups: list[list[int]], count: int) -> list[list[int]]:
    """The groups, then each position alone, last first. Of a large group only the first few go alone."""
    crowd = {position for group in groups for position in group[_FEW:]}
    return [*groups, *([position] for position in reversed(range(count)) if position not in crowd)]
