"""What `optimize` returns."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import onnx

from untranspose import ir
from untranspose.options import File
from untranspose.report import Report


class Result:
    """An optimized model. Its weights stay in the input's files until `model` or `save` asks for them."""

    def __init__(self, graph: ir.Model, report_at_size: Callable[[int], Report], external: bool | None = None) -> None:
        self._graph = graph
        self._external = external
        self._report_at_size = report_at_size
        self._report: Report | None = None

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model with all its weights inside. It is a copy: editing it does not change what `save` writes."""
        return ir.to_proto(self._graph)

    @property
    def report(self) -> Report:
        """The figures before and after. The file size is that of the last `save`, or of a trial one before that."""
        if self._report is None:
            self._report = self._report_at_size(size_when_saved(self._graph, external=self._external))
        return self._report

    def save(self, path: File) -> None:
        """Write the model atomically, streaming external weights to `<path>.data`. `path` may be the input's."""
        self._report = self._report_at_size(ir.save(self._graph, path, external=self._external))


def size_when_saved(model: ir.Model, like: File | None = None, external: bool | None = None) -> int:
    """The size of a trial save. It goes beside `like` and has the same name, since the extension sets the format."""
    with tempfile.TemporaryDirectory(prefix=".untranspose-", dir=None if like is None else Path(like).parent) as folder:
        return ir.save(model, Path(folder, Path(like or "model.onnx").name), external=external)
