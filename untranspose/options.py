"""Every option, declared once. The library's keywords, the command line's flags and the zoo's manifest come from here.

`--help` reads this file, so it imports nothing heavy.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

if TYPE_CHECKING:
    from untranspose.passes import Pass, Plugin

File = str | os.PathLike[str]
Files = File | Sequence[File]
Texts = str | Sequence[str]
Shapes = Texts | Mapping[str, Sequence[int]]
InputShapes = Texts | Mapping[str, Sequence[int | str]]
Dims = Texts | Mapping[str, int]
Arrays = Files | Mapping[str, Any] | Iterable[Mapping[str, Any]]
Passes: TypeAlias = Union[str, "Pass", "type[Pass]", Sequence["str | Pass | type[Pass]"]]
Plugins: TypeAlias = Union["Plugin", Sequence["Plugin"]]
Progress = Callable[[str], None]

T = TypeVar("T")


@dataclass(frozen=True)
class Flag:
    """How an option is given as text, on the command line or in a manifest."""

    kind: type  # of one value: bool, int, float or str
    metavar: str | None
    help: str
    repeats: bool = False
    reads_files: bool = False  # its values are `[NAME:]FILE`, in a manifest relative to the manifest
    adds_up: bool = True  # in a zoo, repeated values from the command line are added to the manifest's
    short: str = ""  # a one-letter spelling, such as -j


def option(default: T, kind: type, metavar: str | None, help_text: str, **traits: Any) -> T:
    return field(default=default, metadata={"flag": Flag(kind, metavar, help_text, **traits)})


def repeatable(metavar: str, help_text: str, **traits: bool) -> Any:
    return option(None, str, metavar, f"{help_text} Repeatable.", repeats=True, **traits)


def flags_of(options: type[Any]) -> dict[str, Flag]:
    return {each.name: each.metadata["flag"] for each in fields(options) if "flag" in each.metadata}


def silent(stage: str) -> None:
    """The progress callback of a caller who wants none."""


def _test_input_shape() -> Any:
    return repeatable("NAME:1,3,224,224", "Test and count bytes at this shape. Pins nothing.")


@dataclass(frozen=True, kw_only=True)
class RewriteOptions:
    """Options that change the result: for `optimize`, `explain` and the zoo."""

    target: File = option(
        "portable", str, "NAME|FILE.toml", "What to optimize for: portable (the default), ort-cpu, npu, or a file."
    )
    opset: int | None = option(
        None, int, "N", "Convert to opset N first: up for newer operators, or down to 11 or above."
    )
    max_rank: int | None = option(None, int, "N", "Bring every operator down to this rank, by merging its axes.")
    inputs: Texts | None = repeatable("NAME", "Cut the model: these values become its inputs.")
    outputs: Texts | None = repeatable("NAME", "Cut the model: these values become its outputs.")
    input_layout: Texts | None = repeatable(
        "[NAME:]LAYOUT",
        "Change the layout that the model takes: NHWC-to-NCHW, NCHW-to-NCHW8c, order=0,2,3,1, strides=60,1,15,3 or "
        "auto.",
    )
    output_layout: Texts | None = repeatable("[NAME:]LAYOUT", "The same for the layout that the model gives.")
    input_shape: InputShapes | None = repeatable(
        "NAME:1,3,224,224", "Pin or change the shape of an input. A name, such as batch, frees a size."
    )
    dim: Dims | None = repeatable("NAME=SIZE", "Pin a named size, such as batch=1.")
    constant: Texts | Mapping[str, Any] | None = repeatable("NAME=VALUE|NAME=FILE.npy", "Fix the value of an input.")
    rename: Texts | Mapping[str, str] | None = repeatable(
        "OLD=NEW", "Rename an input, an output or a size. Other flags use the new name."
    )
    freeze_initializers: bool = option(
        False, bool, None, "Make constants of the weights that the model also lists as inputs."
    )
    passes: Passes | None = repeatable(
        "A,B{OPTION=VALUE}", "Run these passes in place of the default ones.", adds_up=False
    )
    skip: Texts | None = repeatable("PASS", "Leave this pass or rule out.")
    plugin: Plugins | None = repeatable("FILE.py", "Load rules and passes of your own.", reads_files=True)
    choices: Files | None = repeatable("FILE.json", "Replay the choices that --save-choices stored.", reads_files=True)
    why_not: Texts | None = repeatable("RULE", "Say why this rule does not fire where it comes nearest.")
    test_input_shape: Shapes | None = _test_input_shape()


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """How two models are compared: for `optimize`, `compare` and the zoo."""

    test_input_shape: Shapes | None = _test_input_shape()
    test_data: Arrays | None = repeatable(
        "FOLDER|FILE.npz|NAME:FILE.npy", "Real inputs: a folder of samples, or the files of one.", reads_files=True
    )
    max_error: float | None = option(
        None, float, "E", "The error that a lossy model may have: 0.1 is a cosine of 0.995. --precision has a default."
    )
    rtol: float | None = option(None, float, "X", "Relative tolerance. The default fits each output's type.")
    atol: float | None = option(None, float, "X", "Absolute tolerance. The default fits each output's type and scale.")
    seed: int = option(0, int, "N", "Seed of the test inputs and of random operators. The default is 0.")
    custom_ops: Files | None = repeatable("LIBRARY", "Load this onnxruntime custom operator library.", reads_files=True)
    verify_budget: float | None = option(
        None, float, "SECONDS", "Estimated time for the test runs at large sizes. The default is 40."
    )


@dataclass(frozen=True, kw_only=True)
class OptimizeOptions(CompareOptions, RewriteOptions):
    """For `optimize` and the zoo."""

    verify: bool = option(True, bool, None, "Compare results in onnxruntime, which is the default.")
    precision: str | None = option(
        None,
        str,
        "float16|int8|int4",
        "Narrow layers down to this type, within --max-error. Integers need --test-data.",
    )
    tune: bool = option(False, bool, None, "Settle choices by timing them on this machine, and keep the fastest model.")
    tune_budget: float | None = option(None, float, "SECONDS", "Tune for about this long at most. The default is 60.")
    threads: int = option(1, int, "N", "Time on this many threads. The default is 1, and 0 is one on each core.")
    provider: str = option("CPU", str, "NAME", "Time with this execution provider of onnxruntime. The default is CPU.")
    external_data: bool | None = option(
        None, bool, None, "Store the weights in OUT.data, or in OUT itself. The default is as the input does."
    )
    verify_each: bool = option(False, bool, None, "Check the graph and its results after every pass.")
    dump_dir: File | None = option(
        None, str, "DIR", "Write the model, its text and a diff after each pass that changes it."
    )
    print_after: Texts | None = repeatable("PASS", "Print the model after this pass.")


@dataclass(frozen=True, kw_only=True)
class TimeOptions:
    """For `optimize` alone."""

    time: bool | None = option(
        None, bool, None, "Measure inference time before and after. The default is a brief look after verification."
    )
    save_choices: File | None = option(None, str, "FILE.json", "Store what --tune chose, for --choices to replay.")


@dataclass(frozen=True, kw_only=True)
class JsonOptions:
    """How a single run reports."""

    json: File | None = option(None, str, "FILE", "Write the report as JSON too.")
    progress: Progress = silent


@dataclass(frozen=True, kw_only=True)
class PageOptions(JsonOptions):
    html: File | None = option(None, str, "FILE", "Write a page with charts, diffs and drawings.")


@dataclass(frozen=True, kw_only=True)
class ZooOptions:
    """For the zoo, beside `OptimizeOptions`."""

    baseline: File | None = option(None, str, "FILE", "Compare with this baseline.")
    update: bool = option(False, bool, None, "Record the baseline from this run.")
    only: Texts | None = repeatable("PATTERN", "Run only the models of this name, such as 'tf_*'.")
    local_only: bool = option(False, bool, None, "Leave out the models that are downloaded.")
    jobs: int | None = option(None, int, "N", "Models at once. The default is one a core, at most 4.", short="-j")
    timeout: float = option(600, float, "SECONDS", "Time limit for each model. The default is 600.")
    max_memory: int | str | None = option(
        None, str, "SIZE", "Memory cap for each model, such as 4GB. The default is an equal share of all memory."
    )
    resume: bool = option(True, bool, None, "Keep the results of an interrupted run, which is the default.")
    time: bool = option(False, bool, None, "Measure inference time before and after.")
    min_speedup: float | None = option(None, float, "RATIO", "With --time, the least speed-up allowed, such as 0.95.")
    scheduler: str | None = option(None, str, "ADDRESS", "Run on this Dask cluster.")
    json: File | None = option(None, str, "FILE", "Write the report as JSON too.")
    junit: File | None = option(None, str, "FILE", "Write JUnit XML, one test case a model.")
    html: File | None = option(None, str, "FILE", "Write the table as a page.")
    markdown: File | None = option(None, str, "FILE", "Write a summary for a pull request.")
