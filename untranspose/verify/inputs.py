"""The space of a model's test inputs: free sizes, recipes for values, and settings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from untranspose.errors import BadInputError, CannotVerifyError
from untranspose.ir import Model
from untranspose.verify.given import apply_given
from untranspose.verify.interface import Port
from untranspose.verify.options import MAX_TEST_ELEMENTS, VerifyOptions
from untranspose.verify.recipes import Order, Recipe, constant, is_float, recipes_for, settings_of, vary
from untranspose.verify.session import Feed
from untranspose.verify.uses import find_operand_sizes, find_uses, find_vocabulary

Settings = Mapping[str, float | None]  # the value of each input that chooses a branch; None leaves an optional out

_WINDOWED = ("Conv", "Pool", "STFT")
_SEQUENCE_LENGTH = 3
_MOST_RUNS = 8
_FEW_ELEMENTS = 8  # a weight this small may hold sizes or scales
_MOST_OVERRIDDEN = 2**26  # elements
RANKS = (4, 3, 2, 1, 5, 0)  # to try on an input that declares none


class Guess(NamedTuple):
    """One point of the space."""

    sizes: tuple[int, ...]  # of each free size
    recipes: tuple[int, ...]  # which recipe fills each input


class FreeSize(NamedTuple):
    role: str  # "batch", "side" (of an image), "samples" (of audio), "frames" (that a window slides over) or "count"
    input: int  # where it is first seen
    ordinal: int  # which of that input's free dims it is


class InputSpace:
    """Everything that the search needs to know of a model, so that the model itself need not stay in memory."""

    def __init__(self, model: Model, ports: Mapping[str, Port], options: VerifyOptions) -> None:
        ports, self.given = apply_given(ports, options)
        self.seed = options.seed
        self.declared = [port for port in ports.values() if not port.has_default and port.name not in self.given]
        for port in self.declared:
            if not port.dtype:
                raise CannotVerifyError(f"input {port.name!r} has no type, so the model cannot be run; use --no-verify")
        values = {value.name: value for value in model.graph.inputs}
        uses = {port.name: find_uses(values[port.name]) for port in self.declared}
        words, self._keys = find_vocabulary(model)
        self._words = list(dict.fromkeys(words))
        self._is_windowed = any(kind in node.op for node in model.graph.walk() for kind in _WINDOWED)
        self.operand_sizes = find_operand_sizes(model)
        self.recipes = [recipes_for(port, uses[port.name], self._words) for port in self.declared]
        self._choices: dict[str, list[float | None]] = {}
        for port in self.declared:
            choices: list[float | None] = [*settings_of(port, uses[port.name])]
            if port.containers[:1] == ("optional",):
                choices = [*(choices or [math.nan]), None]  # NaN stands for any value
            if choices:
                self._choices[port.name] = choices
        self._overridable = {
            value.name: tensor
            for value, tensor in model.graph.initializers.items()
            if value.name in ports and value.name not in self.given and tensor.dtype < TensorProto.BFLOAT16
        }
        self.assume_rank(RANKS[0])
        if (elements := self.elements(Guess((1,) * len(self.free), ()))) > MAX_TEST_ELEMENTS:
            raise BadInputError(
                f"the test inputs would have {elements:,} elements, and the limit is {MAX_TEST_ELEMENTS:,}; "
                "give smaller ones with --test-input-shape, or use --no-verify"
            )

    def assume_rank(self, rank: int) -> None:
        """Number the free sizes, taking inputs that declare no rank to have this one."""
        self.ports = [replace(port, dims=("",) * rank) if port.dims is None else port for port in self.declared]
        self.free: list[FreeSize] = []
        self.free_of: list[dict[int, int]] = []  # for each input, the free size on each of its free axes
        numbers: dict[object, int] = {}
        for index, port in enumerate(self.ports):
            axes = [axis for axis, dim in enumerate(port.dims or ()) if isinstance(dim, str)]
            self.free_of.append({})
            for ordinal, axis in enumerate(axes):
                symbol = (port.dims or ())[axis] or (index, axis)
                self.free_of[index][axis] = numbers.setdefault(symbol, len(numbers))
                if len(numbers) > len(self.free):
                    self.free.append(FreeSize(self._role(port, axis), index, ordinal))

    def _role(self, port: Port, axis: int) -> str:
        dims = port.dims or ()
        if axis == 0 and len(dims) > 1:
            return "batch"
        if not self._is_windowed or not (is_float(port.dtype) or port.dtype == TensorProto.UINT8):
            return "count"
        inner = dims[1:] or dims
        if sum(isinstance(dim, str) for dim in inner) > 1:
            return "side"
        is_waveform = axis == len(dims) - 1 or dims[-1] == 1
        return "samples" if is_waveform and math.prod(dim for dim in inner if isinstance(dim, int)) <= 2 else "frames"

    def shapes(self, guess: Guess) -> list[tuple[int, ...]]:
        return [
            tuple(dim if isinstance(dim, int) else guess.sizes[free[axis]] for axis, dim in enumerate(port.dims or ()))
            for port, free in zip(self.ports, self.free_of, strict=True)
        ]

    def elements(self, guess: Guess) -> int:
        return sum(map(math.prod, self.shapes(guess)))

    def settings(self) -> list[Settings]:
        """What to run with: every combination while there are few, and at least each value of each setting."""
        names, choices = list(self._choices), list(self._choices.values())
        if math.prod(map(len, choices)) <= _MOST_RUNS:
            combinations = list(itertools.product(*choices))
        else:
            longest = max(map(len, choices))
            combinations = [
                tuple(values[(run + index * (run // longest)) % len(values)] for index, values in enumerate(choices))
                for run in range(2 * longest)
            ]
        if len(combinations) == 1 and self.declared:
            combinations *= 2
        return [dict(zip(names, combination, strict=True)) for combination in combinations]

    def feed(self, guess: Guess, settings: Settings, run: int) -> Feed:
        shapes = self.shapes(guess)
        known = [*shapes, *(data.shape for data in self.given.values() if isinstance(data, np.ndarray))]
        main = max(range(len(known)), key=lambda index: math.prod(known[index]), default=0)
        free = (
            [guess.sizes[number] for axis, number in self.free_of[main].items() if axis] if main < len(shapes) else []
        )
        feed = dict(self.given)
        for index, (port, shape) in enumerate(zip(self.ports, shapes, strict=True)):
            length = max(free or known[main][1:2] or known[main], default=1)
            order = Order(np.random.default_rng([self.seed, run, index]), shape, known[main], length)
            setting = settings.get(port.name, math.nan)
            if setting is None:
                feed[port.name] = None
                continue
            recipe = self.recipes[index][guess.recipes[index]] if math.isnan(setting) else constant(setting)
            feed[port.name] = self._fill(port, port.containers, recipe, order)
        return feed

    def _fill(self, port: Port, containers: tuple[str, ...], recipe: Recipe, order: Order) -> Any:
        if not containers:
            return np.asarray(recipe(order), port.numpy_dtype)
        if containers[0] == "map":
            keys = self._words if port.key_dtype == TensorProto.STRING else self._keys
            return {key: self._fill(port, (), recipe, order._replace(shape=())).item() for key in keys}
        if containers[0] == "sequence":
            return [self._fill(port, containers[1:], recipe, order) for _ in range(_SEQUENCE_LENGTH)]
        return self._fill(port, containers[1:], recipe, order)

    def overrides(self) -> Iterator[Feed]:
        """New values for the weights that a caller may override: for all, and failing that for the larger ones."""
        rng, room, feed = np.random.default_rng(self.seed), _MOST_OVERRIDDEN, {}
        for name, tensor in sorted(self._overridable.items(), key=lambda item: item[1].size):
            if (room := room - tensor.size) >= 0:
                feed[name] = vary(tensor.numpy(), rng)
        larger = {name: data for name, data in feed.items() if data.size > _FEW_ELEMENTS}
        yield from filter(None, [feed, larger if len(larger) < len(feed) else {}])
