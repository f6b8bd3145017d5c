"""Observers that show the model between passes: as files in a folder, or as text."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from untranspose.errors import BadInputError
from untranspose.ir import Model, SharedWeights, save, to_text
from untranspose.ir.protos import printable
from untranspose.names import choose
from untranspose.passes.diff import unified_diff
from untranspose.passes.manager import Step
from untranspose.passes.spec import read_spec

SUMMARY = "summary.txt"

_TITLE = "untranspose dumps, format 1"
_FILES = "Files of this run, which the next run into this folder removes:"
_OWN_NAME = re.compile(r"\d{2,}-[\w-]+\.(onnx|txt|diff)|weights(\.\d+)?\.data", re.ASCII)


class Dumper:
    """Writes `NN-pass.onnx`, `.txt` and `.diff` for the input and for each step that changed it, and `summary.txt`.

    The summary lists these files. That is how a later run tells them from the user's, which it never touches.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._weights = SharedWeights(self.folder)
        self._steps: list[tuple[Step, str]] = []
        self._files: dict[str, None] = {}
        self._text = ""

    def __call__(self, step: Step, model: Model) -> None:
        try:
            if step.index == 0:
                self._start(model)
            stems = [stem for _, stem in self._steps if stem]
            stem = f"{len(stems):02}-{_file_name(step.name)}" if step.changed else ""
            self._steps.append((step, stem))
            try:
                if stem:
                    self._dump(model, stem, stems[-1] if stems else "")
            finally:  # after every step, so that a run which fails leaves a true summary
                (self.folder / SUMMARY).write_text(self._summary(), encoding="utf-8")
        except OSError as error:
            raise BadInputError(
                f"cannot write dumps to {self.folder} ({error.strerror}); give --dump-dir another folder"
            ) from None

    def _start(self, model: Model) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._weights, self._steps, self._files = SharedWeights(self.folder), [], {}
        summary = self.folder / SUMMARY
        lines = summary.read_text(encoding="utf-8", errors="replace").splitlines() if summary.is_file() else []
        if lines[:1] != [_TITLE] or _FILES not in lines:
            self._require_free(summary)
            return
        stale = [self.folder.resolve() / name for name in lines[lines.index(_FILES) :] if _OWN_NAME.fullmatch(name)]
        if model.source is not None and model.source.resolve() in stale:
            raise BadInputError(f"new dumps in {self.folder} would replace the input; give --dump-dir another folder")
        for path in sorted(stale):  # the weights come last, after the dumps that read them
            if path.suffix == ".data":
                self._weights.discard(path.name, model)
            else:
                path.unlink(missing_ok=True)

    def _dump(self, model: Model, stem: str, previous: str) -> None:
        text = to_text(model)
        self._claim(f"{stem}.txt").write_text(text, encoding="utf-8")
        if previous:
            diff = unified_diff(self._text, text, f"{previous}.txt", f"{stem}.txt")
            self._claim(f"{stem}.diff").write_text(diff, encoding="utf-8")
        self._text = text
        try:
            save(model, self._claim(f"{stem}.onnx"), weights=self._weights)
        finally:
            if self._weights.path is not None:
                self._files[self._weights.path.name] = None

    def _claim(self, name: str) -> Path:
        self._require_free(self.folder / name)
        self._files[name] = None
        return self.folder / name

    def _require_free(self, path: Path) -> None:
        if os.path.lexists(path):
            raise BadInputError(
                f"{path} is in the way and is no earlier dump; move it or give --dump-dir another folder"
            )

    def _summary(self) -> str:
        rows: list[tuple[str, ...]] = [("step", "pass", "ms", "nodes", "Transposes", "bytes moved", "dump", "rules")]
        before = self._steps[0][0]
        for step, stem in self._steps:
            figures = (
                f"{new:,}" if step.index == 0 else f"{new:,} ({new - old:+,})" if step.changed else ""
                for old, new in zip(_figures(before), _figures(step), strict=True)
            )
            nodes, transposes, moved = figures
            if moved and step.unsized_moves:
                moved += f" and {step.unsized_moves:,} of unknown size"
            milliseconds = f"{step.seconds * 1000:.1f}"
            fired = printable(", ".join(f"{name} {count:,}" for name, count in step.rules.items()))
            name = printable(step.name)
            rows.append((str(step.index), name, milliseconds, nodes, transposes, moved, stem or "-", fired))
            before = step
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([_TITLE, "", *table, "", _FILES, *sorted(self._files), ""])


class Printer:
    """Hands `write` the model as text after the passes in `after`: at the first run of each, and at every change."""

    def __init__(self, after: Sequence[str], names: Collection[str], write: Callable[[str], object]) -> None:
        known = dict.fromkeys(["input", *names])
        self._wanted = {choose(name, known, "pass in this run") for text in after for name, _ in read_spec(text)}
        self._shown: set[str] = set()
        self._write = write

    def __call__(self, step: Step, model: Model) -> None:
        if step.name in self._wanted and (step.changed or step.name not in self._shown):
            self._shown.add(step.name)
            outcome = "" if step.changed else ", which changed nothing"
            self._write(f"# after {printable(step.name)} (step {step.index}){outcome}\n{to_text(model)}")


def _figures(step: Step) -> tuple[int, int, int]:
    return step.nodes, step.transposes, step.bytes_moved


def _file_name(pass_name: str) -> str:
    """A plugin may call its pass anything."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", pass_name).strip("-")[:80] or "pass"
