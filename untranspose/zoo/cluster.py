"""Running the jobs on a Dask cluster. Each task fetches its model and starts a process, as a local run does."""

from __future__ import annotations

import queue
import time
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from untranspose.errors import BadInputError
from untranspose.zoo.isolate import run_job
from untranspose.zoo.job import Job, Limits
from untranspose.zoo.memory import memory_limit
from untranspose.zoo.result import Outcome, Row

_LOST = "lost the Dask scheduler; once it is back, the same command resumes"


def run_on_cluster(jobs: Sequence[Job], limits: Limits, address: str, at_once: int | None) -> Generator[Outcome]:
    """Outcomes as they come. Dask gives the task of a worker that dies to another."""
    waiting, running, ended = deque(jobs), dict[Any, Job](), queue.SimpleQueue[Any]()
    with _connect(address) as client:
        while waiting or running:
            while waiting and len(running) < (at_once or len(jobs)):
                future = client.submit(_task, waiting[0], limits, pure=False)
                running[future] = waiting.popleft()
                future.add_done_callback(ended.put)
            future = _wait(ended, client, limits.seconds)
            job = running.pop(future)
            try:
                outcome = future.result()
            except Exception as error:  # such as KilledWorker, or a worker that lacks untranspose
                outcome = Outcome(Row(job.name, "failed", f"Dask: {type(error).__name__}: {error}", job.licence))
            yield outcome


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise BadInputError("--scheduler needs Dask; install untranspose with its extra `dask`") from None
    try:
        return Client(address, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError) as error:
        raise BadInputError(f"cannot reach a Dask scheduler at {address!r} ({error}); check its address") from None


def _wait(ended: queue.SimpleQueue[Any], client: Any, patience: float) -> Any:
    """The next future to end. Dask itself would wait for ever for a worker to join."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        try:
            future = ended.get(timeout=min(patience, 1))
        except queue.Empty:
            if _has_workers(client):
                deadline = time.monotonic() + patience
            continue
        if future.cancelled():
            raise BadInputError(_LOST)
        return future
    raise BadInputError(f"the Dask cluster had no worker for {patience:g} s; start one, and the same command resumes")


def _has_workers(client: Any) -> bool:
    try:
        return bool(client.nthreads())
    except (OSError, AttributeError):  # a client that is reconnecting has no scheduler to ask
        raise BadInputError(_LOST) from None


def _task(job: Job, limits: Limits) -> Outcome:
    from distributed import get_worker

    # Dask watches only its own process, and the model runs in another.
    worker = get_worker()
    sharers, allowed = worker.state.nthreads, worker.memory_manager.memory_limit or memory_limit()
    return run_job(job, replace(limits, memory=limits.memory or min(allowed, memory_limit()) // sharers))
