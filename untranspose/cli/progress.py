"""Shows on stderr what a long run is doing. A short run shows nothing."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 30.0


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives the callback that the library tells of each stage."""
    display = _Display()
    try:
        yield display.tell
    finally:
        display.is_done.set()
        if display.is_alive():
            display.join()


class _Display(threading.Thread):
    """A thread, so that the clock keeps running during a long pass or a long call of onnxruntime."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.is_done = threading.Event()
        self.stage = ""
        self.started = time.monotonic()

    def tell(self, stage: str) -> None:
        from untranspose.ir.protos import printable

        self.stage = printable(stage)
        if self.ident is None:  # not before the first stage, as imports alone can take a while
            self.start()

    def run(self) -> None:
        if not self.is_done.wait(QUIET_SECONDS):
            self._spin() if sys.stderr.isatty() else self._log()

    def _line(self) -> str:
        return f"[{time.monotonic() - self.started:.0f} s] {self.stage}"

    def _spin(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("dots", Text(self._line()))
        with Live(spinner, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()):
            while not self.is_done.wait(0.2):
                spinner.update(text=Text(self._line()))

    def _log(self) -> None:
        """Print lines at growing intervals, for a stderr that is no terminal."""
        pause = QUIET_SECONDS
        while not self.is_done.is_set():
            print(self._line(), file=sys.stderr, flush=True)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self.is_done.wait(pause)
