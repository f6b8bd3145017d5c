"""Parses keywords. Each takes the text of its flag, a list of such texts, or an equivalent Python value."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from untranspose.errors import BadInputError
from untranspose.names import choose
from untranspose.options import CompareOptions, Dims, File, InputShapes, OptimizeOptions, Texts
from untranspose.passes import Pass
from untranspose.targets import Target, load_target

if TYPE_CHECKING:
    from untranspose.runtime import Settings
    from untranspose.verify import VerifyOptions
    from untranspose.verify.samples import Sample

Source = File | onnx.ModelProto

_SAMPLES_PROVED = 4
_SUFFIX = "ExecutionProvider"


def several(given: object) -> list[Any]:
    """One item, or any number of them."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [] if given is None else [given]
    return list(given)


def path_of(source: Source) -> str | None:
    if isinstance(source, onnx.ModelProto):
        return None
    if not isinstance(source, str | os.PathLike):
        raise BadInputError(f"a model is a path or an onnx.ModelProto, not {type(source).__name__}")
    return os.fspath(source)


def read_target(given: File, max_rank: int | None, passes: Iterable[type[Pass]]) -> Target:
    """A target may only name rules of these `passes`."""
    target, rules = load_target(given), [rule.name for each in passes for rule in each.rules]
    kind = f"rule for the target {target.name}"
    target = replace(target, rules={choose(typed, rules, kind): is_on for typed, is_on in target.rules.items()})
    if max_rank is not None and max_rank < 2:
        raise BadInputError(f"--max-rank {max_rank}: a Transpose has a rank of at least 2; give 2 or more")
    return target.with_max_rank(max_rank)


def read_shapes(given: InputShapes | None, flag: str, allows_names: bool = False) -> dict[str, tuple[Any, ...]]:
    """Read `NAME:1,3,224,224`, or a mapping that says the same. Without `NAME:` it is for the only input."""

    def is_name(size: object) -> bool:
        return allows_names and isinstance(size, str) and not size.lstrip("-").isdecimal()

    if isinstance(given, Mapping):
        return {name: tuple(size if is_name(size) else int(size) for size in shape) for name, shape in given.items()}
    shapes: dict[str, tuple[Any, ...]] = {}
    for text in several(given):
        name, _, sizes = text.rpartition(":")
        sizes = sizes.strip("[](), \t\r\n")
        parts = re.split(r"\s*,\s*|(?<=[0-9])\s*[xX×]\s*(?=[0-9])|\s+", sizes) if sizes else []
        if not all((allows_names and part.isidentifier()) or re.fullmatch("[0-9]{1,19}", part) for part in parts):
            raise BadInputError(f"{flag} {text!r} is not a name and sizes; write it like x:1,3,224,224")
        shape = tuple(part if is_name(part) else int(part) for part in parts)
        if shapes.setdefault(name.strip(), shape) != shape:
            raise BadInputError(f"{flag} gives {name!r} two shapes; keep one")
    return shapes


def read_pairs(given: Texts | Mapping[str, Any] | None, flag: str, example: str) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    pairs: dict[str, Any] = {}
    for text in several(given):
        name, _, content = map(str.strip, text.partition("="))
        if not name or not content:
            raise BadInputError(f"{flag} {text!r} has no = between two parts; write it like {example}")
        if pairs.setdefault(name, content) != content:
            raise BadInputError(f"{flag} gives {name!r} twice; keep one")
    return pairs


def is_array_file(text: str) -> bool:
    return text.strip().lower().endswith(".npy")


def read_constants(given: Texts | Mapping[str, Any] | None) -> dict[str, Any]:
    constants = read_pairs(given, "--constant", "sr=16000")
    for name, text in constants.items():
        if isinstance(text, str):
            try:
                read = np.load(Path(text).expanduser()) if is_array_file(text) else json.loads(text.lower())
                constants[name] = np.array(read)
            except (OSError, ValueError, EOFError):
                raise BadInputError(
                    f"--constant {name}: {text!r} is no value; give a number, true, false, a list such as [1,2], or "
                    "a FILE.npy that numpy.save wrote"
                ) from None
    return constants


def read_dims(given: Dims | None) -> dict[str, int]:
    if isinstance(given, Mapping):
        return dict(given)
    dims: dict[str, int] = {}
    for text in several(given):
        match = re.fullmatch(r"(.+?)\s*=\s*(-?[0-9]{1,19})", text.strip(), re.DOTALL)
        if match is None:
            raise BadInputError(f"--dim {text!r} is not a name and a size; write it like batch=1")
        if re.search(r"=\s*[0-9]+\s*,", match[1]):
            raise BadInputError(f"--dim {text!r} holds several sizes; repeat the flag for each")
        if dims.setdefault(match[1], int(match[2])) != int(match[2]):
            raise BadInputError(f"--dim gives {match[1]!r} two sizes; keep one")
    return dims


def read_verify_options(given: CompareOptions, samples: Sequence[Sample]) -> VerifyOptions:
    """The proof derives its edge cases from the first sample, and also runs the next few as they are."""
    from untranspose.verify import VerifyOptions

    shapes, data = read_shapes(given.test_input_shape, "--test-input-shape"), samples[0].read() if samples else {}
    options = VerifyOptions(shapes, data, given.rtol, given.atol, given.seed, several(given.custom_ops))
    options = replace(options, more_data=[sample.read for sample in samples[1:_SAMPLES_PROVED]])
    return options if given.verify_budget is None else replace(options, budget=given.verify_budget)


def read_samples(given: CompareOptions) -> Sequence[Sample]:
    if given.test_data is None:
        return []
    from untranspose.verify import samples

    return samples.read_samples(given.test_data)


def read_max_error(given: float | None) -> float | None:
    if given is not None and not 0 < given < math.inf:
        raise BadInputError(f"--max-error must be a finite number above 0, not {given}")
    return given


def read_settings(given: OptimizeOptions) -> Settings:
    from untranspose.runtime import Settings, available_providers

    if not isinstance(given.threads, int) or not 0 <= given.threads <= 1024:
        raise BadInputError(f"--threads {given.threads}: give a count up to 1024, or 0 for one on each core")
    name = given.provider.strip()
    name = name[: -len(_SUFFIX)] if name.lower().endswith(_SUFFIX.lower()) else name
    names = ["CPU"] if name.upper() == "CPU" else [each.removesuffix(_SUFFIX) for each in available_providers()]
    return Settings(threads=given.threads, provider=choose(name, names, "provider in this onnxruntime") + _SUFFIX)
