"""The commands, except `inspect`."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, echo

import untranspose
from untranspose import options
from untranspose.cli.flags import Keywords, takes
from untranspose.cli.progress import progress
from untranspose.errors import BadInputError, UntransposeError, described

if TYPE_CHECKING:
    from untranspose.report.terminal import Terminal
    from untranspose.zoo import Row


@takes(options.OptimizeOptions, options.TimeOptions, options.PageOptions)
def optimize(
    source: Annotated[str, Argument(metavar="IN", help="The ONNX model, or a folder of models and other files.")],
    output: Annotated[
        str, Argument(metavar="OUT", help="Where to write the result. A file may be IN; a folder must be new.")
    ],
    keywords: Keywords,
) -> None:
    """Make a model faster and smaller, and prove the result."""
    if os.path.isdir(source):  # noqa: PTH112 (it never raises)
        from untranspose.zoo import optimize_folder, views

        with progress() as tell:
            report = optimize_folder(source, output, progress=tell, **keywords)
        views.print_table(report)
        return
    with _working_on(source) as tell:
        result = untranspose.optimize(source, output, progress=tell, **keywords)
    _terminal().report(result.report)


@takes(options.CompareOptions, options.JsonOptions)
def verify(
    original: Annotated[str, Argument(metavar="A", help="The original model.")],
    candidate: Annotated[str, Argument(metavar="B", help="The model that should compute the same.")],
    keywords: Keywords,
) -> None:
    """Check in onnxruntime that two models give the same results."""
    with _working_on(original, candidate) as tell:
        verification = untranspose.compare(original, candidate, progress=tell, **keywords)
    _terminal().comparison(verification)


@takes(options.RewriteOptions, options.PageOptions)
def explain(
    source: Annotated[str, Argument(metavar="MODEL", help="The ONNX model. It is not changed.")],
    keywords: Keywords,
) -> None:
    """Say which Transposes stay, why, and which flags remove them."""
    with _working_on(source) as tell:
        explanation = untranspose.explain(source, progress=tell, **keywords)
    _terminal().explanation(explanation)


@takes(options.RewriteOptions, only=["plugin"])
def passes(keywords: Keywords) -> None:
    """List the passes in their order, with their options."""
    from untranspose.passes import available_passes

    _terminal().passes(available_passes(keywords.get("plugin", ())).values())


def targets(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="A built-in target, or a target file.")] = None,
) -> None:
    """List the built-in targets, or print one as a file to edit and give to --target."""
    from untranspose.targets import TARGETS, load_target

    if name is not None:
        echo(load_target(name).to_toml().encode(), nl=False)  # TOML is UTF-8, whatever the terminal's encoding
        return
    for target in TARGETS.values():
        echo(f"{target.name:<{max(map(len, TARGETS))}}  {target.description}")


@takes(options.ZooOptions, options.OptimizeOptions)
def zoo(
    source: Annotated[str, Argument(metavar="DIR_OR_MANIFEST", help="A folder of .onnx files, or a manifest in TOML.")],
    keywords: Keywords,
) -> None:
    """Optimize and verify many models, and exit with 1 on a regression."""
    from untranspose.ir.protos import printable
    from untranspose.zoo import run, views

    def tell(row: "Row", done: int, total: int) -> None:
        took = "resumed" if row.resumed else f"{row.seconds:.1f} s"
        print(f"[{done}/{total}] {printable(row.name)}: {row.status} ({took})", file=sys.stderr, flush=True)
        if row.output and "print_after" in keywords:
            print(views.escaped(row.output), end="", flush=True)

    # Dask logs tracebacks of its own when it loses the scheduler, which the run reports in one line.
    logging.getLogger("distributed.client").addFilter(lambda record: not record.exc_info)
    report = run(source, progress=tell, **keywords)
    views.print_table(report)
    raise Exit(0 if report.passed else 1)


@contextmanager
def _working_on(*files: str) -> Iterator[Callable[[str], None]]:
    """Shows progress, and makes a failure name the files that it is about."""
    try:
        with progress() as tell:
            yield tell
    except SystemExit as error:  # from plugin code outside its passes, such as an axis rule
        at = traceback.extract_tb(error.__traceback__)[-1]
        raise BadInputError(f"the plugin {at.filename} failed at line {at.lineno} with {described(error)}") from error
    except UntransposeError as error:
        if str(error).startswith(tuple(f"{Path(file)}: " for file in files)):
            raise
        named = UntransposeError(f"{' and '.join(files)}: {error}")
        named.exit_code = error.exit_code
        raise named from error


def _terminal() -> "Terminal":
    from untranspose.report.terminal import Terminal

    return Terminal()
