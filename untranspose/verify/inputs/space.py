"""The space of a model's test inputs: free sizes, recipes for values, and settings."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from untranspose.errors import BadInputError, CannotVerifyError
from untranspose.ir import Model
from untranspose.ops.axes import WINDOWED
from untranspose.ops.types import INDEX_TYPES
from untranspose.runtime import Feed
from untranspose.verify.inputs.given import apply_given
from untranspose.verify.inputs.landmarks import sizes_decide_branches
from untranspose.verify.inputs.recipes import (
    Order,
    Recipe,
    constant,
    is_float,
    is_setting,
    recipes_for,
    settings_of,
    vary,
)
from untranspose.verify.inputs.uses import find_operand_sizes, find_stride, find_uses, find_vocabulary
from untranspose.verify.inputs.workload import Shapes, Workload, elements
from untranspose.verify.interface import Port
from untranspose.verify.options import MAX_TEST_ELEMENTS, VerifyOptions

Settings = Mapping[str, float | None]  # the value of each input that chooses a branch; None leaves an optional out

_SEQUENCE_LENGTH = 3
_MOST_RUNS = 8
_FEW = 4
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
        """The shapes of `model` must be inferred."""
        self.interface = ports
        ports, self.given = apply_given(ports, options)
        self.seed = options.seed
        self.declared = [port for port in ports.values() if not port.has_default and port.name not in self.given]
        for port in self.declared:
            if not port.dtype:
                raise CannotVerifyError(f"input {port.name!r} has no type, so the model cannot be run; use --no-verify")
        values = {value.name: value for value in model.graph.inputs}
        self.uses = uses = {name: find_uses(values[name]) for name, port in ports.items() if not port.has_default}
        self.workload = Workload(model)
        words, self._keys = find_vocabulary(model)
        self._words = list(dict.fromkeys(words))
        self._is_windowed = any(node.op in WINDOWED for node in model.graph.walk())
        self.stride = find_stride(model)
        self.sizes_decide_branches = sizes_decide_branches(model)
        self.operand_sizes = find_operand_sizes(model)
        self.recipes = [recipes_for(port, uses[port.name], self._words) for port in self.declared]
        self._choices: dict[str, list[float | None]] = {}
        for port in self.declared:
            choices: list[float | None] = [*settings_of(port, uses[port.name])]
            if port.containers[:1] == ("optional",):
                choices = [*(choices or [math.nan]), None]  # NaN stands for any value
            if choices:
                self._choices[port.name] = choices
        self._sort_inputs([ports[name] for name in uses])
        self._overridable = {
            value.name: tensor
            for value, tensor in model.graph.initializers.items()
            if value.name in ports and value.name not in self.given and tensor.dtype < TensorProto.BFLOAT16
        }
        self._number(self._ranked(RANKS[0]))
        if (count := self.elements(Guess((1,) * len(self.free), ()))) > MAX_TEST_ELEMENTS:
            raise BadInputError(
                f"the test inputs would have {count:,} elements, and the limit is {MAX_TEST_ELEMENTS:,}; "
                "give smaller ones with --test-input-shape, or use --no-verify"
            )

    def _sort_inputs(self, ports: Sequence[Port]) -> None:
        """Tell data from masks, from integers that may be lengths or positions, and from knobs such as a speed."""
        self.data, self.masks, self.counters, self.knobs = set[str](), set[str](), set[str](), set[str]()
        self.signals, self.indices = set[str](), set[str]()  # inputs that may be scaled, and that may be negative
        for port in ports:
            name, use, is_integer = port.name, self.uses[port.name], port.dtype in INDEX_TYPES
            if name in self._choices or port.containers[:1] == ("map",) or port.dtype == TensorProto.STRING:
                continue
            if is_integer and use.is_index:
                self.indices.add(name)
            if is_integer and port.dims is not None and len(port.dims) <= 1:
                self.counters.add(name)
            elif port.dtype == TensorProto.BOOL or (is_integer and use.is_mask and not use.table_rows):
                self.masks.add(name)
            elif use.sets_sizes or _is_knob(port, ports):
                self.knobs.add(name)
            else:
                self.data.add(name)
                if (is_integer or is_float(port.dtype)) and not use.table_rows:
                    self.signals.add(name)

    def readings(self) -> list[InputSpace]:
        """Variants of this space: each possible rank of an input without one, then declared scalars as tensors."""
        is_ranked = all(port.dims is not None for port in self.declared)
        readings = [self._ranked(rank) for rank in (RANKS[:1] if is_ranked else RANKS)]
        scalars = [port for port in self.ports if port.dims == () and not port.containers]
        for ports in [scalars, *([port] for port in scalars[:_FEW] if len(scalars) > 1)] if scalars else ():
            readings += [
                [replace(port, dims=("",) * rank) if port in ports else port for port in self.ports]
                for rank in RANKS[:-1]
            ]
        return [copy.copy(self)._number(ports) for ports in readings]

    def untied(self) -> InputSpace | None:
        """This space with dims of one name independent. Some decoders give their tokens and longer mask one name."""
        names = [dim for port in self.ports for dim in (port.dims or ())[1:] if dim and isinstance(dim, str)]
        if len(set(names)) == len(names):
            return None
        return copy.copy(self)._number(list(map(_without_inner_names, self.ports)))

    def resized(self, ports: list[Port]) -> InputSpace:
        """This space with other dims for its `ports`."""
        return copy.copy(self)._number(ports)

    def _ranked(self, rank: int) -> list[Port]:
        return [replace(port, dims=("",) * rank) if port.dims is None else port for port in self.declared]

    def _number(self, ports: list[Port]) -> InputSpace:
        """Take the inputs to be `ports`, and number their free sizes."""
        self.ports = ports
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
        return self

    def role(self, name: str, axis: int) -> str:
        return self._role(next((port for port in self.ports if port.name == name), self.interface[name]), axis)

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

    def shapes(self, guess: Guess) -> Shapes:
        """The shapes of the generated inputs, followed by those of the user's tensors."""
        return {
            port.name: tuple(
                dim if isinstance(dim, int) else guess.sizes[free[axis]] for axis, dim in enumerate(port.dims or ())
            )
            for port, free in zip(self.ports, self.free_of, strict=True)
        } | {name: data.shape for name, data in self.given.items() if isinstance(data, np.ndarray)}

    def elements(self, guess: Guess) -> int:
        return elements(self.shapes(guess))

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
        return [dict(zip(names, combination, strict=True)) for combination in combinations]

    def feed(self, guess: Guess, settings: Settings, run: int, shapes: Shapes | None = None) -> Feed:
        """The inputs at a point of the space, or at other `shapes` with the same recipes."""
        shapes = shapes or self.shapes(guess)
        known = list(shapes.values()) or [()]
        main = max(range(len(known)), key=lambda index: math.prod(known[index]))
        free = [known[main][axis] for axis in self.free_of[main] if axis] if main < len(self.ports) else []
        length = max(free or known[main][1:2] or known[main], default=1)
        feed = {
            name: np.resize(data, shapes[name]) if name in shapes and data.shape != shapes[name] else data
            for name, data in self.given.items()
        }
        for index, port in enumerate(self.ports):
            order = Order(np.random.default_rng([self.seed, run, index]), shapes[port.name], known[main], length)
            setting = settings.get(port.name, math.nan)
            if setting is None:
                feed[port.name] = None
                continue
            recipe = self.recipes[index][guess.recipes[index]] if math.isnan(setting) else constant(setting)
            with np.errstate(over="ignore"):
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


def _is_knob(port: Port, ports: Sequence[Port]) -> bool:
    """Whether it is a small parameter, such as a speed. A large value there can make the output very long."""
    return is_setting(port) and not all(map(is_setting, ports))


def _without_inner_names(port: Port) -> Port:
    dims = port.dims or ()
    return replace(port, dims=(*dims[:1], *(dim if isinstance(dim, int) else "" for dim in dims[1:])))
