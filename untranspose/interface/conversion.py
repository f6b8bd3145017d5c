"""Parses layouts such as `NHWC-to-NCHW` into the transposes and reshapes that convert a tensor."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from untranspose.errors import BadInputError
from untranspose.interface.dim_order import contiguous, dense_order, is_dim_order
from untranspose.ir.sizes import Shape, evaluate, exact_div
from untranspose.ir.tensor import Array

FORMS = "NHWC-to-NCHW, NCHW-to-NCHW8c, order=0,2,3,1, strides=60,1,15,3 or auto"


@dataclass(frozen=True)
class Permute:
    order: tuple[int, ...]

    def inverse(self) -> Permute:
        return Permute(tuple(map(self.order.index, range(len(self.order)))))

    def apply(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.order)


@dataclass(frozen=True)
class SplitAxis:
    """Splits an axis of size n into two, of sizes n / block and block."""

    axis: int
    block: int

    def inverse(self) -> MergeAxes:
        return MergeAxes(self.axis, self.block)

    def apply(self, shape: Shape) -> Shape:
        size = shape[self.axis]
        if (blocks := exact_div(size, self.block)) is None:
            advice = "choose a block that does" if isinstance(size, int) else "pin it with --dim or --input-shape"
            raise ValueError(f"blocks of {self.block} do not divide the size {size}; {advice}")
        return (*shape[: self.axis], blocks, self.block, *shape[self.axis + 1 :])


@dataclass(frozen=True)
class MergeAxes:
    """Undoes SplitAxis."""

    axis: int
    block: int

    def inverse(self) -> SplitAxis:
        return SplitAxis(self.axis, self.block)

    def apply(self, shape: Shape) -> Shape:
        if (size := shape[self.axis + 1]) != self.block:
            raise ValueError(f"its blocks have the size {size}, not {self.block}")
        return (*shape[: self.axis], shape[self.axis] * self.block, *shape[self.axis + 2 :])


Move = Permute | SplitAxis | MergeAxes


def undo(moves: Sequence[Move]) -> list[Move]:
    return [move.inverse() for move in reversed(moves)]


def numpy_line(shape: Shape, moves: Sequence[Move]) -> str:
    """A numpy expression that applies `moves` to an array `x` of `shape`."""
    line, sizes = "x", [str(size) if isinstance(size, int) else f"x.shape[{axis}]" for axis, size in enumerate(shape)]
    for move in moves:
        if isinstance(move, Permute):
            sizes = [sizes[axis] for axis in move.order]
            line += f".transpose({', '.join(map(str, move.order))})"
            continue
        size, block = sizes[move.axis], move.block
        if isinstance(move, SplitAxis):
            blocks = str(int(size) // block) if size.isdigit() else f"{size} // {block}"
            sizes[move.axis : move.axis + 1] = [blocks, str(block)]
        else:
            sizes[move.axis : move.axis + 2] = [str(int(size) * block) if size.isdigit() else f"{size} * {block}"]
        line += f".reshape({', '.join(sizes)})"
    return f"np.ascontiguousarray({line})"


def converted(array: Array, moves: Sequence[Move]) -> Array:
    for move in moves:
        if isinstance(move, Permute):
            array = array.transpose(move.order)
        else:
            array = array.reshape([evaluate(size, {}, 0) for size in move.apply(array.shape)])
    return np.ascontiguousarray(array)


@dataclass(frozen=True)
class LayoutRequest:
    """A parsed `[NAME:]LAYOUT`. For `auto`, `rank` is None and there are neither moves nor strides."""

    flag: str  # as typed, for messages
    name: str
    rank: int | None = None
    moves: tuple[Move, ...] = ()
    strides: tuple[int, ...] = ()
    sides: tuple[str, str] = ("", "")  # the old and the new layout, where they are plain letters

    def looks_reversed(self, shape: Shape) -> bool:
        """Whether the user seems to have swapped the two layouts: only the new one puts C on an axis of size 1 to 4."""
        if not all("C" in side for side in self.sides):
            return False
        as_old, as_new = (shape[side.index("C")] in (1, 2, 3, 4) for side in self.sides)
        return as_new and not as_old

    def moves_for(self, shape: Shape) -> list[Move]:
        """Raises ValueError where the layout does not fit `shape`."""
        if not self.strides:
            return _shortest(self.moves)
        try:
            return _shortest([Permute(dense_order(self.strides, shape))])
        except ValueError as error:
            raise ValueError(f"{error}; give a dense buffer's strides in elements, not in bytes") from None


def read_request(option: str, text: str) -> LayoutRequest:
    """Parse `[NAME:]LAYOUT`. It is split at the last colon, since a name may contain colons."""
    name, _, layout = text.rpartition(":")
    flag, layout = f"{option} {text}", layout.strip().upper()
    if layout == "AUTO":
        return LayoutRequest(flag, name)
    if match := re.fullmatch(r"(ORDER|STRIDES)\s*=\s*[(\[]?\s*((?:-?[0-9]{1,19}\b[\s,]*)+)[)\]]?", layout):
        numbers = tuple(map(int, re.findall(r"-?\d+", match[2])))
        if match[1] == "STRIDES":
            return LayoutRequest(flag, name, len(numbers), strides=numbers)
        if not is_dim_order(numbers):
            raise BadInputError(f"{flag}: an order must name each axis from 0 to {len(numbers) - 1} once")
        return LayoutRequest(flag, name, len(numbers), (Permute(numbers),))
    if not (match := re.fullmatch(rf"({_LAYOUT})(?:[\s_-]+TO[\s_-]+|\s*->\s*)({_LAYOUT})", layout)):
        raise BadInputError(f"{flag}: cannot read the layout; write {FORMS}, after NAME: where it is for one name")
    old, new = (re.findall(r"(\d*)([A-Z])", side) for side in match.groups())
    letters = [letter for block, letter in old if not block]
    moves = (*undo(_arranged(letters, old, flag)), *_arranged(letters, new, flag))
    sides = (match[1], match[2]) if (match[1] + match[2]).isalpha() else ("", "")
    return LayoutRequest(flag, name, len(old), moves, sides=sides)


_LAYOUT = r"(?:(?:[1-9][0-9]{0,8})?[A-Z])+"


def _arranged(letters: list[str], layout: list[tuple[str, str]], flag: str) -> list[Move]:
    """The moves from the unblocked layout `letters` to `layout`, a list of (block size or "", letter)."""
    blocked = [letter for block, letter in layout if block]
    whole = sorted(letter for block, letter in layout if not block)
    if whole != sorted(set(letters)) or sorted(blocked) != sorted(set(blocked) & set(letters)):
        raise BadInputError(f"{flag}: both sides must name the same axes, each once and with at most one block")
    factors = [("", letter) for letter in letters]
    moves: list[Move] = []
    for block, letter in layout:
        if block:
            axis = factors.index(("", letter))
            factors.insert(axis + 1, (block, letter))
            moves.append(SplitAxis(axis, int(block)))
    return [*moves, Permute(tuple(map(factors.index, layout)))]


def _shortest(moves: Sequence[Move]) -> list[Move]:
    kept: list[Move] = []
    for move in moves:
        if kept and isinstance(move, Permute) and isinstance(last := kept[-1], Permute):
            kept[-1] = Permute(tuple(last.order[axis] for axis in move.order))
        elif kept and kept[-1] == move.inverse():
            kept.pop()
        else:
            kept.append(move)
        if kept and isinstance(last := kept[-1], Permute) and last.order == contiguous(len(last.order)):
            kept.pop()
    return kept
