"""Running a model in onnxruntime, quietly."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from os import fsencode, fspath
from pathlib import Path
from typing import Any

import numpy as np

from untranspose.errors import BadInputError
from untranspose.verify.options import Text
from untranspose.verify.staging import FOREIGN_TYPES, StagedModel

Feed = Mapping[str, Any]  # arrays; lists for sequences, dicts for maps, None for an optional left out

_FATAL_ONLY = 4
# What onnxruntime puts ahead of the cause: the status code, the path of our temporary copy, the node with all its
# operands, and the source line and C++ signature.
_CLUTTER = re.compile(
    r"Load model from .*? failed: ?|In Node, \(.*\) , Error |"
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h|cpp):\d+ "
    r"(?:.*?was false\. ?|.*?\) (?:const )?(?:\[with .*?\] )?(?=[A-Z])|\w+ )"
)
_FAILED_NODE = re.compile(r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: ")
_MESSAGE_LENGTH = 400


class RunError(Exception):
    """onnxruntime refused a model or its inputs."""

    def __init__(self, error: Exception) -> None:
        text = " ".join(str(error).split())
        self.nodes = [match[2] for match in _FAILED_NODE.finditer(text)]  # from the main graph inwards
        self.cause = _CLUTTER.sub("", _FAILED_NODE.split(text)[-1])
        where = "".join(f"{match[1]} {match[2]!r}: " for match in _FAILED_NODE.finditer(text))
        cause = self.cause if self.cause.isprintable() else repr(self.cause)
        super().__init__(where + (cause if len(cause) <= _MESSAGE_LENGTH else cause[:_MESSAGE_LENGTH] + "..."))


class Session:
    """One model in memory, until the `with` block ends."""

    def __init__(
        self, model: StagedModel, custom_ops: Sequence[Text] = (), optimized: bool = False, timed: bool = False
    ) -> None:
        """A `timed` session runs on the calling thread alone, and keeps its buffers between runs as a user's does."""
        self.model = model
        self._custom_ops = custom_ops
        self._optimized = optimized
        self._timed = timed
        self._session = self._load()
        self._has_run = False

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self._session = None

    def run(self, feed: Feed, repeatable: bool = True) -> list[Any]:
        """The outputs. Random operators go on from their last run, so a repeatable run loads such a model anew."""
        if repeatable and self._has_run and self.model.is_random:
            self._session = None
            self._session = self._load()
        self._has_run = True
        names = self.model.feed_names
        feed = {
            names.get(name, name): np.asarray(data, np.float32) if name in names else data
            for name, data in feed.items()
        }
        try:
            outputs = self._session.run(None, feed)
        except Exception as error:  # its errors share no narrower base
            raise RunError(error) from None
        return [
            data.astype(port.numpy_dtype) if port.dtype in FOREIGN_TYPES and not port.containers else data
            for port, data in zip(self.model.interface.outputs, outputs, strict=True)
        ]

    def _load(self) -> Any:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.enable_cpu_mem_arena = self._timed
        options.intra_op_num_threads = 1 if self._timed else 0
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", fsencode(self.model.data_folder.absolute())
        )
        if not self._optimized:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            # Packing copies every weight, and makes the order of a sum depend on whether an operand is constant.
            options.add_session_config_entry("session.disable_prepacking", "1")
        for library in self._custom_ops:
            try:
                options.register_custom_ops_library(fspath(Path(library).absolute()))
            except Exception as error:
                raise BadInputError(f"--custom-ops: cannot load {fspath(library)!r}: {RunError(error)}") from None
        try:
            return ort.InferenceSession(self.model.path, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:
            raise RunError(error) from None
