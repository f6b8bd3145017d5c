"""`--html`: the page of a run, with the command that made it, or the page of its failure."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from untranspose.api.arguments import several
from untranspose.errors import UntransposeError
from untranspose.ir.save import write_text
from untranspose.options import File, Flag, OptimizeOptions, RewriteOptions, flags_of
from untranspose.report import Explanation
from untranspose.report.command import Command
from untranspose.report.history import History

# Flags that fit only the model as it was, and not the result.
SPENT = {"inputs", "outputs", "input_layout", "output_layout", "input_shape", "dim", "test_input_shape", "choices"}
SPENT |= {"constant", "rename"}
_LONGEST_LIST = 16  # elements of a constant that is written into a command


def command_of(name: str, call: object, *files: object) -> Command:
    """The command line that does what `call` does. An argument that is no file gets a placeholder."""
    flags = {
        keyword: tuple(_words(keyword, flag, given))
        for keyword, flag in flags_of(type(call)).items()
        if (given := getattr(call, keyword)) is not None and not _is_default(given, getattr(type(call), keyword))
    }
    return Command(name, tuple(map(_text, files, ("MODEL.onnx", "OUT.onnx"))), flags)


def command_with(name: str, file: File, keywords: Mapping[str, Any]) -> Command:
    """The command line of a call with these keywords. Those that `optimize` lacks are switches, numbers or paths."""
    known = flags_of(OptimizeOptions)
    flags = {
        keyword: tuple(_words(keyword, known.get(keyword), given))
        for keyword, given in keywords.items()
        if given is not None
    }
    return Command(name, (os.fsdecode(file),), flags)


def write_page(html: File, command: Command, explanation: Explanation, history: History) -> None:
    from untranspose.report.page import render

    write_text(html, render(explanation, history, command, _sequel(command)))


@contextmanager
def failure_page(html: File | None, command: Command, others: Sequence[object]) -> Iterator[None]:
    """If the block fails, write the failure to `html` in place of a stale page, unless it is one of `others`."""
    try:
        yield
    except BaseException as error:
        with suppress(UntransposeError, OSError):  # the first failure is the one to report
            if html is not None and _is_free(Path(html), others):
                from untranspose.report.templating import fill

                title = PurePath(origin := command.arguments[0]).name
                fault, message = getattr(error, "fault", None), _describe(error)
                page = fill("failure.html", origin, title=title, command=command, fault=fault, message=message)
                write_text(html, page)
        raise


def _is_free(html: Path, others: Sequence[object]) -> bool:
    """Whether the path is free or holds a page. The user may have mixed up paths, so nothing else is replaced."""
    if os.path.realpath(html) in {os.path.realpath(each) for each in others if isinstance(each, str | os.PathLike)}:
        return False
    if not html.is_file():
        return True
    with html.open("rb") as file:
        start = file.read(100)
    return not start or start.lstrip().lower().startswith((b"<!doctype html", b"<html"))


def _describe(error: BaseException) -> str:
    if isinstance(error, UntransposeError):
        return str(error)
    return repr(error) if isinstance(error, Exception) else "the run was interrupted"


def _sequel(command: Command) -> Command:
    """`explain` for an `optimize` and the reverse, with the flags that shape the result."""
    source, *output = command.arguments
    stem, keywords = PurePath(source).stem, list(flags_of(RewriteOptions))
    if command.name == "explain":
        return Command("optimize", (source, f"{stem}.optimized.onnx"), command.only(keywords))
    if output and os.path.realpath(output[0]) == os.path.realpath(source):
        keywords = [keyword for keyword in keywords if keyword not in SPENT]
    return Command("explain", (source,), command.only(keywords) | {"html": ("--html", f"{stem}.explain.html")})


def _is_default(given: object, default: object) -> bool:
    return type(given) is type(default) and given == default


def _words(keyword: str, flag: Flag | None, given: Any) -> Iterator[str]:
    word = keyword.replace("_", "-")
    if flag.kind is bool if flag else isinstance(given, bool):
        yield f"--{word}" if given else f"--no-{word}"
        return
    if flag is None:
        yield from (each for one in several(given) for each in (f"--{word}", str(one)))
        return
    if isinstance(given, Mapping) and flag.reads_files:
        given = [f"{name}:{_text(data, 'FILE.npy')}" for name, data in given.items()]
    elif isinstance(given, Mapping) and keyword == "constant":
        given = [f"{name}={_constant_text(value)}" for name, value in given.items()]
    elif isinstance(given, Mapping):
        mark = "=" if keyword in ("dim", "rename") else ":"
        given = [f"{name}{mark * bool(name)}{','.join(map(str, several(sizes)))}" for name, sizes in given.items()]
    for each in [None] if isinstance(given, Iterator) else several(given):  # the run needs the iterator's items
        placeholder = getattr(each, "name", "") if keyword == "passes" else flag.metavar
        yield from (f"--{word}", _text(each, str(placeholder)) if flag.kind is str else str(each))


def _constant_text(given: Any) -> str:
    """A value as `--constant` reads it, or a placeholder for an array that only a file can hold."""
    array = np.asarray(given)
    is_literal = array.dtype.kind in "biuf" and 0 < array.size <= _LONGEST_LIST and np.isfinite(array).all()
    return json.dumps(array.tolist(), separators=(",", ":")) if is_literal else _text(given, "FILE.npy")


def _text(given: object, placeholder: str) -> str:
    return os.fsdecode(given) if isinstance(given, str | os.PathLike) else placeholder
