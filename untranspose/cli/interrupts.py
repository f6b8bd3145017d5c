"""How the program ends on Ctrl-C, which may come before the commands are imported."""

import sys

INTERRUPTED = 130


def interrupted() -> int:
    print("untranspose: interrupted", file=sys.stderr)
    return INTERRUPTED
