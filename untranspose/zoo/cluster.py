"""Running the jobs on a Dask cluster. A task there does what a thread does here: it fetches, then starts a process."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from untranspose.errors import BadInputError
from untranspose.zoo.isolate import Outcome, run_job
from untranspose.zoo.job import Job, Limits
from untranspose.zoo.result import Row

_RESUME = "the same command resumes"


def run_on_cluster(jobs: Sequence[Job], limits: Limits, address: str, at_once: int | None) -> Generator[Outcome]:
    """Outcomes as they come. Dask gives the task of a worker that dies to another."""
    try:
        import distributed
    except ImportError:
        raise BadInputError("--scheduler needs Dask; install untranspose with its extra `dask`") from None
    dask: Any = distributed  # it has few annotations
    try:
        client = dask.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise BadInputError(f"cannot reach a Dask scheduler at {address} ({error}); check its address") from None

    waiting, running = deque(jobs), dict[Any, Job]()
    with client:
        while waiting or running:
            while waiting and len(running) < (at_once or len(jobs)):
                job = waiting.popleft()
                running[client.submit(_task, job, limits, pure=False)] = job
            for future in _wait(dask, client, list(running), limits.seconds):
                job = running.pop(future)
                if future.cancelled():
                    raise BadInputError(f"lost the Dask scheduler at {address}; once it is back, {_RESUME}")
                try:
                    yield future.result()
                except Exception as error:  # such as KilledWorker, or a worker that lacks untranspose
                    yield Outcome(Row(job.name, "failed", f"Dask: {type(error).__name__}: {error}", job.licence))


def _wait(dask: Any, client: Any, futures: list[Any], patience: float) -> list[Any]:
    """The futures that end next. Dask itself would wait for ever for a worker to join."""
    deadline = time.monotonic() + patience
    while not (done := [future for future in futures if future.done()]):
        try:
            dask.wait(futures, timeout=1, return_when="FIRST_COMPLETED")
        except TimeoutError:
            if client.nthreads():
                deadline = time.monotonic() + patience
            elif time.monotonic() > deadline:
                raise BadInputError(
                    f"the Dask cluster had no worker for {patience:g} s; start one, and {_RESUME}"
                ) from None
    return done


def _task(job: Job, limits: Limits) -> Outcome:
    from distributed import get_worker

    return run_job(job, replace(limits, sharers=get_worker().state.nthreads))
