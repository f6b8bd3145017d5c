"""A run of a zoo, from choosing its models to the verdict. Imports are late, as every worker loads this."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from untranspose.api.destinations import write_json
from untranspose.api.pages import command_with, failure_page
from untranspose.ir.save import write_text
from untranspose.zoo.job import Job, Limits
from untranspose.zoo.result import Outcome, Row, ZooReport

PathLike = str | os.PathLike[str]


def run(
    zoo: PathLike,
    *,
    baseline: PathLike | None = None,
    update: bool = False,
    only: str | Sequence[str] = (),
    local_only: bool = False,
    jobs: int | None = None,
    timeout: float = 600,
    max_memory: int | str | None = None,
    resume: bool = True,
    time: bool = False,
    min_speedup: float | None = None,
    scheduler: str | None = None,
    json: PathLike | None = None,
    junit: PathLike | None = None,
    html: PathLike | None = None,
    markdown: PathLike | None = None,
    progress: Callable[[Row, int, int], None] | None = None,
    **flags: Any,
) -> ZooReport:
    """Optimize and verify every model of a folder or manifest, and compare with `baseline`, or with `update` record it.

    `flags` are keywords of `optimize`. `progress` gets each row, how many are done, and how many there are.
    A model that fails is a row of the report; only a bad zoo, baseline or option raises, with BadInputError.
    """
    given = {name: each for name, each in locals().items() if each != (run.__kwdefaults__ or {}).get(name, each)}
    command = command_with("zoo", zoo, given | flags | {"progress": None})

    from untranspose.zoo import views
    from untranspose.zoo.baseline import updated, write_baseline
    from untranspose.zoo.journal import Journal
    from untranspose.zoo.plan import check_reports, make_limits, make_plan

    with failure_page(html, command, [zoo, baseline, json, junit, markdown]):
        limits = make_limits(timeout, max_memory, jobs)
        plan = make_plan(Path(zoo), baseline, only, local_only, flags, update, time, min_speedup)
        work = plan.jobs
        inputs = [zoo, baseline, *(job.source.path for job in work)]
        check_reports(inputs, json=json, junit=junit, html=html, markdown=markdown)
        journal = Journal(Path(zoo), work)
        rows: dict[str, Row] = {}

        def finish(row: Row) -> None:
            rows[row.name] = plan.judge(row)
            if progress:
                progress(rows[row.name], len(rows), len(work))

        for row in map(journal.recall, work if resume else ()):
            if row:
                finish(row)
        with closing(_execute([job for job in work if job.name not in rows], limits, scheduler, jobs)) as outcomes:
            for outcome in outcomes:
                journal.note(outcome)
                finish(outcome.row)
        ordered = sorted([*rows.values(), *plan.gone], key=lambda row: row.name)
        if update and baseline:
            write_baseline(Path(baseline), updated(plan.records or {}, ordered))
        report = ZooReport(tuple(ordered), update)
        if json is not None:
            write_json(json, report.to_dict())
        page = partial(views.page, command=command, sources={job.name: job.source for job in work})
        for file, view in ((junit, views.junit), (html, page), (markdown, views.markdown)):
            if file is not None:
                write_text(file, view(report))
    journal.clear()
    return report


def make_test(
    zoo: PathLike,
    *,
    baseline: PathLike | None = None,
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

    limits = make_limits(timeout, max_memory, 1)
    plan = make_plan(Path(zoo), baseline, only, local_only, flags)

    def test(model: Job | Row) -> None:
        row = plan.judge(run_job(model, limits).row) if isinstance(model, Job) else model
        print(escaped(row.output), end="")
        if row.is_regression:
            pytest.fail(escaped(f"{row.name} {row.status}: {row.message}"), pytrace=False)

    models: list[Job | Row] = [*plan.jobs, *plan.gone]
    return pytest.mark.parametrize("model", models, ids=[model.name for model in models])(test)


def _execute(jobs: Sequence[Job], limits: Limits, scheduler: str | None, at_once: int | None) -> Generator[Outcome]:
    from untranspose.zoo.cluster import run_on_cluster
    from untranspose.zoo.isolate import run_here

    if scheduler is not None:
        return run_on_cluster(jobs, limits, scheduler, at_once)
    return run_here(jobs, replace(limits, sharers=max(1, min(limits.sharers, len(jobs)))))
