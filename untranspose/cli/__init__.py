"""The command line: flags in, library calls out. Heavy imports wait until a command runs."""

import gc
import io
import sys

INTERRUPTED = 130


def main() -> None:
    # A graph is many small objects that all stay alive, which the collector would walk again and again.
    gc.set_threshold(5_000_000)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        from untranspose.cli.app import run

        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = interrupted()
    gc.freeze()  # spares the walk at exit
    sys.exit(code)


def interrupted() -> int:
    print("untranspose: interrupted", file=sys.stderr)
    return INTERRUPTED
