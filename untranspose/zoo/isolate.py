"""Running each job in a process of its own, within limits of time and memory."""

from __future__ import annotations

import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import psutil

from untranspose.errors import UntransposeError
from untranspose.zoo.download import fetch
from untranspose.zoo.job import Job, Limits
from untranspose.zoo.memory import memory_limit
from untranspose.zoo.result import Outcome, Row

_POLL_SECONDS = 0.02
_POLLS_PER_CENSUS = 25  # listing a process's descendants reads every process of the machine
# `python -m` would search the working folder first, where a user's `onnx.py` hides the library.
_START_WORKER = "import sys; sys.path[:] = filter(None, sys.path); from untranspose.zoo.worker import main; main()"
_MAX_OUTPUT_BYTES = 16 << 20


def run_here(jobs: Sequence[Job], limits: Limits) -> Generator[Outcome]:
    """Outcomes as they come. Closing the generator ends the processes that still run."""
    stop = threading.Event()
    with ThreadPool(limits.sharers) as pool:
        try:
            yield from pool.imap_unordered(partial(run_job, limits=limits, stop=stop), jobs)
        finally:
            stop.set()
            time.sleep(3 * _POLL_SECONDS)  # for their threads to clean up; a download is not waited for


def run_job(job: Job, limits: Limits, stop: threading.Event | None = None) -> Outcome:
    """Run one job. Any error becomes a failed row. A download does not count against the time limit."""
    started = time.monotonic()
    try:
        path = fetch(job.source)
        with tempfile.TemporaryDirectory(prefix="untranspose-zoo-", ignore_cleanup_errors=True) as folder:
            outcome = _run_process(job, path, limits, Path(folder), stop or threading.Event())
    except (UntransposeError, OSError) as error:
        outcome = Outcome(Row(job.name, "failed", str(error)))
    return outcome._replace(row=replace(outcome.row, licence=job.licence, seconds=round(time.monotonic() - started, 3)))


def _run_process(job: Job, path: Path, limits: Limits, folder: Path, stop: threading.Event) -> Outcome:
    (folder / "job").write_bytes(pickle.dumps((job, path)))
    command = [sys.executable, "-c", _START_WORKER, str(folder)]
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace", "PYTHONUNBUFFERED": "1"}
    with (folder / "output").open("w+b") as log:
        # The worker ends itself when its input closes, so that it cannot outlive this process.
        with psutil.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment) as process:
            try:
                problem = _watch(process, limits, stop)
            finally:
                _kill(process)
        log.seek(max(0, log.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES))
        output = log.read().decode(errors="replace")
    if problem or not (folder / "outcome").exists():
        last_words = "".join(f"\n{line[:300]}" for line in output.strip().splitlines()[-1:])
        return Outcome(
            Row(job.name, "failed", problem or _describe_exit(process.returncode) + last_words, output=output)
        )
    outcome: Outcome = pickle.loads((folder / "outcome").read_bytes())
    return outcome._replace(row=replace(outcome.row, output=output))


def _watch(process: psutil.Popen, limits: Limits, stop: threading.Event) -> str:
    """Wait for the process to end, or return why it must be killed. The memory cap is on resident memory."""
    deadline = time.monotonic() + limits.seconds
    cap = limits.memory or memory_limit() // limits.sharers
    family: list[psutil.Process] = [process]
    for poll in itertools.count(1):
        if process.poll() is not None:
            break
        if time.monotonic() > deadline:
            return f"timed out after {limits.seconds:g} s; raise --timeout"
        if poll % _POLLS_PER_CENSUS == 0:
            family = _family(process)
        if sum(map(_resident_bytes, family)) > cap:
            return f"went over the memory cap of {cap / 1e6:,.0f} MB; raise --max-memory"
        if stop.wait(_POLL_SECONDS):
            return "interrupted"
    return ""


def _family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def _kill(process: psutil.Popen) -> None:
    for member in _family(process):
        with suppress(psutil.Error):
            member.kill()


def _describe_exit(code: int | None) -> str:
    if code is not None and code < 0:
        return f"its process crashed: {signal.strsignal(-code)} (signal {-code})"
    return f"its process ended with exit code {code} and no result"
