"""The `untranspose` program: its commands, and how it ends."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from untranspose.cli.commands import explain, optimize, passes, targets, verify, zoo
from untranspose.cli.inspecting import inspect
from untranspose.errors import INTERRUPTED, BadInputError, UntransposeError, interrupted

UNEXPECTED = 70  # a bug of ours, which scripts must not mistake for "results differ"
TRACEBACK_VARIABLE = "UNTRANSPOSE_TRACEBACK"

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Exit codes: 1, results differ or a pass failed; 2, bad input or usage; 3, the original could not be run.",
)
for command in (optimize, verify, explain, inspect, passes, targets, zoo):
    app.command()(command)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        typer.echo(f"untranspose {version('untranspose')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """An ONNX optimizer: makes models faster and smaller, and proves the result with onnxruntime."""


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code. Every failure is a few lines on stderr."""
    try:
        app(arguments, prog_name="untranspose")
    except SystemExit as ended:
        if ended.code == INTERRUPTED:
            return interrupted()
        return ended.code if isinstance(ended.code, int) else int(ended.code is not None)
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        message, code = _describe(error)
        print("untranspose:", message, file=sys.stderr)
        return code
    return 0


def _describe(error: Exception) -> tuple[str, int]:
    if isinstance(error, UntransposeError):
        from untranspose.ir.protos import printable

        return "\n".join(map(printable, str(error).split("\n"))), error.exit_code
    if isinstance(error, MemoryError):
        return "out of memory; --no-verify or a smaller --test-input-shape needs less", BadInputError.exit_code
    if isinstance(error, OSError):
        return f"{error}; check the path, its permissions and the free space", BadInputError.exit_code
    advice = f"This is a bug in untranspose. Please report it, with what {TRACEBACK_VARIABLE}=1 prints."
    return f"{error!r}\n{advice}", UNEXPECTED
