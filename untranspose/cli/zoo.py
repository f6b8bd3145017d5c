"""The `zoo` command."""

import logging
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from untranspose.cli.flags import Keywords, takes
from untranspose.options import JsonOptions, OptimizeOptions

if TYPE_CHECKING:
    from untranspose.zoo import Row


@takes(OptimizeOptions, JsonOptions)
def zoo(
    source: Annotated[str, Argument(metavar="DIR_OR_MANIFEST", help="A folder of .onnx files, or a manifest in TOML.")],
    keywords: Keywords,
    baseline: Annotated[str | None, Option(metavar="FILE", help="Compare with this baseline.")] = None,
    update: Annotated[bool, Option("--update", help="Record the baseline from this run.")] = False,
    only: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Run only the models of this name, such as 'tf_*'. Repeatable."),
    ] = None,
    local_only: Annotated[bool, Option("--local-only", help="Leave out the models that are downloaded.")] = False,
    jobs: Annotated[
        int | None, Option("--jobs", "-j", metavar="N", help="Models at once. The default is one a core, at most 4.")
    ] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="Time limit for each model.")] = 600,
    max_memory: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="Memory cap for each model, such as 4GB. The default is its share of what there is."
        ),
    ] = None,
    resume: Annotated[bool, Option(help="Keep the results of an interrupted run.")] = True,
    time: Annotated[bool, Option("--time", help="Measure inference time before and after.")] = False,
    min_speedup: Annotated[
        float | None,
        Option(metavar="RATIO", help="With --time, the least speed against the original, such as 0.95."),
    ] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    junit: Annotated[str | None, Option(metavar="FILE", help="Write JUnit XML, one test case a model.")] = None,
    html: Annotated[str | None, Option(metavar="FILE", help="Write the table as a page.")] = None,
    markdown: Annotated[str | None, Option(metavar="FILE", help="Write a summary for a pull request.")] = None,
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
    report = run(
        source,
        baseline=baseline,
        update=update,
        only=only or (),
        local_only=local_only,
        jobs=jobs,
        timeout=timeout,
        max_memory=max_memory,
        resume=resume,
        time=time,
        min_speedup=min_speedup,
        scheduler=scheduler,
        junit=junit,
        html=html,
        markdown=markdown,
        progress=tell,
        **keywords,
    )
    views.print_table(report)
    raise Exit(0 if report.passed else 1)
