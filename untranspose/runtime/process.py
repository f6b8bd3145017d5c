"""Child processes that run `child.py`. Idle ones are kept, as starting one costs more than most runs."""

from __future__ import annotations

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from untranspose.errors import BadInputError
from untranspose.runtime.errors import CrashError, HangError, RunError

_POLL_SECONDS = 0.1
_MOST_IDLE = 2  # enough to time two models in turns
_MEMORY_SHARE = 0.9  # of what the child could have
_LAST_WORDS = 300  # bytes

_idle: list[Process] = []


class Process:
    """One child, which serves one caller at a time. It is killed with this object, and at exit."""

    def __init__(self) -> None:
        self._parent = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `kill`)
        self._popen = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("child.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self.kill = weakref.finalize(self, _kill, self._popen, self._log, self._parent)
        self._replies = queue.SimpleQueue[Any]()
        threading.Thread(target=_listen, args=[self._popen.stdout, self._replies], daemon=True).start()

    @staticmethod
    def take() -> Process:
        with suppress(IndexError):
            while not (process := _idle.pop()).is_usable:
                pass
            return process
        return Process()

    def give_back(self) -> None:
        if self.is_usable and len(_idle) < _MOST_IDLE:
            with suppress(RunError):
                self.call("unload")
                _idle.append(self)
        else:
            self.kill()

    @property
    def is_usable(self) -> bool:
        """False once the child has ended, and in a fork, which inherits the object but not the child."""
        return self._parent == os.getpid() and self._popen.poll() is None

    def call(self, method: str, *arguments: object, limit: float | None = None) -> Any:
        """Call a method of the child's `Server`, and wait up to `limit` seconds."""
        assert self._popen.stdin is not None
        try:
            with suppress(OSError):  # it has died, which the lack of a reply reports
                pickle.dump((method, arguments), self._popen.stdin, pickle.HIGHEST_PROTOCOL)
                self._popen.stdin.flush()
            outcome, content = self._wait(limit)
        except BaseException:  # Ctrl-C too: a child that still owes a reply is of no use
            self.kill()
            raise
        if outcome == "bad library":
            raise BadInputError(f"--custom-ops: {RunError(content)}")
        if outcome == "refused":
            raise RunError(content)
        return content

    def _wait(self, limit: float | None) -> tuple[str, Any]:
        started = time.monotonic()
        while True:
            with suppress(queue.Empty):
                if (reply := self._replies.get(timeout=_POLL_SECONDS)) is None:
                    break
                return reply[0], reply[1]
            if limit is not None and time.monotonic() - started > limit:
                raise HangError(f"it gave no answer within {limit:.3g} s")
            with suppress(psutil.Error):
                used = psutil.Process(self._popen.pid).memory_info().rss
                if used > _MEMORY_SHARE * (used + psutil.virtual_memory().available):
                    raise CrashError(f"it ran out of memory at {used / 1e9:.1f} GB")
        raise CrashError(self._cause_of_death())

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout=5)
        code = self._popen.returncode
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_WORDS))
        words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        how = f"{signal.strsignal(-code)}, signal {-code}" if code and code < 0 else f"exit code {code}"
        return f"its process crashed ({how})" + (f": {words}" if words else "")


def _listen(stream: IO[bytes], replies: queue.SimpleQueue[Any]) -> None:
    """Queue each reply, and None at the end. It runs in a thread, as Windows cannot read a pipe with a time limit."""
    try:
        with stream, suppress(EOFError, pickle.UnpicklingError):
            while True:
                replies.put(pickle.load(stream))
    finally:
        replies.put(None)


def _kill(popen: subprocess.Popen[bytes], log: IO[bytes], parent: int) -> None:
    if parent == os.getpid():
        popen.kill()
        popen.wait()
        assert popen.stdin is not None
        with log, suppress(OSError):
            popen.stdin.close()
