"""A run of a zoo, from choosing its models to the verdict. Imports are late, to keep the workers' start fast."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from untranspose.api.destinations import write_json
from untranspose.api.pages import command_with, failure_page
from untranspose.ir.save import write_text
from untranspose.options import File, ZooOptions, flags_of
from untranspose.zoo.job import Job, Limits
from untranspose.zoo.result import Outcome, Row, ZooReport


def run(zoo: File, *, progress: Callable[[Row, int, int], None] | None = None, **keywords: Any) -> ZooReport:
    """Optimize and verify every model of a folder or manifest, and compare with `baseline`, or with `update` record it.

    `keywords` are the flags of the command `zoo`. `progress` gets each row, how many are done, and how many there are.
    A model that fails is a row of the report; only a bad zoo, baseline or option raises, with BadInputError.
    """
    from untranspose.zoo import views
    from untranspose.zoo.baseline import updated, write_baseline
    from untranspose.zoo.journal import Journal
    from untranspose.zoo.plan import check_reports, make_limits, make_plan

    own = {name: keywords.pop(name) for name in flags_of(ZooOptions) if name in keywords}
    own = {name: each for name, each in own.items() if each != getattr(ZooOptions, name)}
    given, command = ZooOptions(**own), command_with("zoo", zoo, own | keywords)
    with failure_page(given.html, command, [zoo, given.baseline, given.json, given.junit, given.markdown]):
        limits, plan = make_limits(given), make_plan(Path(zoo), given, keywords)
        work = plan.jobs
        check_reports([zoo, given.baseline, *(job.source.path for job in work)], given)
        journal = Journal(Path(zoo), work)
        rows: dict[str, Row] = {}

        def finish(row: Row) -> None:
            rows[row.name] = plan.judge(row)
            if progress:
                progress(rows[row.name], len(rows), len(work))

        for row in map(journal.recall, work if given.resume else ()):
            if row:
                finish(row)
        with closing(_execute([job for job in work if job.name not in rows], limits, given)) as outcomes:
            for outcome in outcomes:
                journal.note(outcome)
                finish(outcome.row)
        ordered = sorted([*rows.values(), *plan.gone], key=lambda row: row.name)
        if given.update and given.baseline:
            write_baseline(Path(given.baseline), updated(plan.records or {}, ordered))
        report = ZooReport(tuple(ordered), given.update)
        if given.json is not None:
            write_json(given.json, report.to_dict())
        page = partial(views.page, command=command, sources={job.name: job.source for job in work})
        for file, view in ((given.junit, views.junit), (given.html, page), (given.markdown, views.markdown)):
            if file is not None:
                write_text(file, view(report))
    journal.clear()
    return report


def make_test(
    zoo: File,
    *,
    baseline: File | None = None,
    only: str | Sequence[str] = (),
    local_only: bool = False,
    timeout: float = 600,
    max_memory: int | str | None = None,
    **flags: Any,
) -> Callable[..., None]:
    """A pytest test with one case for each model. Assign it to a name that starts with `test_`."""
    import pytest

    from untranspose.zoo.isolate import run_job
    from untranspose.zoo.plan import make_limits, make_plan
    from untranspose.zoo.views import escaped

    given = ZooOptions(
        baseline=baseline, only=only, local_only=local_only, timeout=timeout, max_memory=max_memory, jobs=1
    )
    limits, plan = make_limits(given), make_plan(Path(zoo), given, flags)

    def test(model: Job | Row) -> None:
        row = plan.judge(run_job(model, limits).row) if isinstance(model, Job) else model
        print(escaped(row.output), end="")
        if row.is_regression:
            pytest.fail(escaped(f"{row.name} {row.status}: {row.message}"), pytrace=False)

    models: list[Job | Row] = [*plan.jobs, *plan.gone]
    return pytest.mark.parametrize("model", models, ids=[model.name for model in models])(test)


def _execute(jobs: Sequence[Job], limits: Limits, given: ZooOptions) -> Generator[Outcome]:
    from untranspose.zoo.cluster import run_on_cluster
    from untranspose.zoo.isolate import run_here

    if given.scheduler is not None:
        return run_on_cluster(jobs, limits, given.scheduler, given.jobs)
    return run_here(jobs, replace(limits, sharers=max(1, min(limits.sharers, len(jobs)))))
