"""The ways in which the runtime gives no answer."""

from __future__ import annotations

import re

# What onnxruntime puts ahead of the cause: the status code, the path of our temporary copy, the node with all its
# operands, and the source line and C++ signature.
_CLUTTER = re.compile(
    r"Load model from .*? failed: ?|In Node, \(.*\) , Error |"
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h|cpp):\d+ "
    r"(?:.*?was false\. ?|.*?\) (?:const )?(?:\[with .*?\] )?(?=[A-Z])|\w+ )"
)
_FAILED_NODE = re.compile(r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: ")
_TOO_NEW = {
    r"Unsupported model IR version: (\d+), max supported IR version: (\d+)": "IR version {0} is past the limit of {1}",
    r"Opset (\d+) is under development.* domain (\S+) is till opset (\d+)": "opset {0} of {1} is past the limit of {2}",
}
_MESSAGE_LENGTH = 400


class RunError(Exception):
    """The runtime refused a model or its inputs."""

    def __init__(self, message: str) -> None:
        text = " ".join(message.split())
        self.nodes = [match[2] for match in _FAILED_NODE.finditer(text)]  # from the main graph inwards
        self.cause = _CLUTTER.sub("", _FAILED_NODE.split(text)[-1])
        self.is_too_new = False  # whether the model is newer than the runtime
        for pattern, phrase in _TOO_NEW.items():
            if found := re.search(pattern, text):
                self.cause, self.is_too_new = phrase.format(*found.groups()), True
        where = "".join(f"{match[1]} {match[2]!r}: " for match in _FAILED_NODE.finditer(text))
        cause = self.cause if self.cause.isprintable() else repr(self.cause)
        super().__init__(where + (cause if len(cause) <= _MESSAGE_LENGTH else cause[:_MESSAGE_LENGTH] + "..."))


class CrashError(RunError):
    """The runtime's process died, or was ended before it took all memory."""


class HangError(RunError):
    """The runtime's process was ended because it passed its time limit."""
