"""The command line: flags in, library calls out. Heavy imports wait until a command runs."""

from untranspose.cli.app import main

__all__ = ["main"]
