"""Load, run and time a model in a child process, so that a crash or a hang of the runtime is an exception here."""

from untranspose.runtime.errors import CrashError, HangError, RunError
from untranspose.runtime.session import Feed, Seconds, Session, Settings, available_providers

__all__ = ["CrashError", "Feed", "HangError", "RunError", "Seconds", "Session", "Settings", "available_providers"]
