"""The failures that users are told about. A message names the cause and what to do."""

import errno
import logging
import sys

INTERRUPTED = 130  # the exit code after Ctrl-C
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
FREE_SPACE = "free some space, or choose another place: TMPDIR sets that of temporary files"


def interrupted() -> int:
    print("untranspose: interrupted", file=sys.stderr)
    return INTERRUPTED


def log_surprise(what: str) -> None:
    """Log the unexpected exception that is being handled. The run goes on, but the test suite fails on such a log."""
    logging.getLogger("untranspose").debug("unforeseen error in %s", what, exc_info=True)


def described(error: BaseException) -> str:
    """An exception from a plugin's code, worded to follow "failed with"."""
    if isinstance(error, SystemExit):
        return f"a call of sys.exit({error.code!r})"
    return f"{type(error).__name__}: {error}"


class UntransposeError(Exception):
    """Base of every expected failure; the command line exits with `exit_code`."""

    exit_code = 2


class ResultsDifferError(UntransposeError):
    """The rewritten model does not compute what the original does."""

    exit_code = 1


class BadInputError(UntransposeError):
    """A model, a file or an option cannot be used."""

    exit_code = 2


class CannotVerifyError(UntransposeError):
    """The original model could not be run, so nothing was proved."""

    exit_code = 3
