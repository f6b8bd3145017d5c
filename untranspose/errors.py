"""The failures that users are told about. A message names the cause and what to do."""

import errno
import logging

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
FREE_SPACE = "free some space, or choose another place: TMPDIR sets that of temporary files"


def log_surprise(what: str) -> None:
    """Record the exception being handled, which no check foresaw. A user's run goes on, and a test fails."""
    logging.getLogger("untranspose").debug("unforeseen error in %s", what, exc_info=True)


def described(error: BaseException) -> str:
    """What other people's code did, as in "failed with ..."."""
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
