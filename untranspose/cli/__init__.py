"""The command line: flags in, library calls out. Heavy imports wait until a command runs."""

import gc
import io
import signal
import sys
from types import FrameType

from untranspose.errors import interrupted

_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


class _Stopped(BaseException):
    """Raised by a signal, so that drafts, temporary folders and child processes are cleared away on the way out."""


def _stop(number: int, frame: FrameType | None) -> None:
    for each in _STOP_SIGNALS:  # a second signal must not cut that short
        signal.signal(each, signal.SIG_IGN)
    raise _Stopped(number)


def main() -> None:
    # A graph is many small objects that all stay alive, which the collector would walk again and again.
    gc.set_threshold(5_000_000)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, _stop)
        from untranspose.cli.app import run

        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = interrupted()
    except _Stopped as stopped:
        code = 128 + stopped.args[0]
    gc.freeze()  # spares the walk at exit
    sys.exit(code)
