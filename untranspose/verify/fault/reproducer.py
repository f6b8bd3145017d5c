"""A folder that shows a fault: a model, its inputs, and the command that runs the one pass on them."""

from __future__ import annotations

import inspect
import json
import os
import shlex
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from untranspose import ir
from untranspose.passes import Pass, Plugin
from untranspose.targets import TARGETS, Target
from untranspose.verify.cases import Case
from untranspose.verify.options import VerifyOptions

FORMAT_VERSION = 1
MODEL, INPUTS, MANIFEST, TARGET = "model.onnx", "inputs.npz", "manifest.json", "target.toml"
_SAVEZ_KEYWORDS = ("file", "allow_pickle")

default_parent: str | None = None  # for a process whose temporary folder will not outlast it


def new_folder(parent: str | os.PathLike[str] | None) -> Path:
    return Path(tempfile.mkdtemp(prefix="untranspose-fault-", dir=parent or default_parent)).absolute()


def save_case(case: Case, folder: Path) -> None:
    """Write the model and the tensors that it is fed. Verification makes up other kinds of input again."""
    ir.save(case.model, folder / MODEL)
    graph, arrays = case.model.graph, dict[str, Any]()
    required = [value.name for value in graph.inputs if value not in graph.initializers]
    for position, name in enumerate(required):
        if isinstance(data := (case.feed or {}).get(name), np.ndarray):
            # A key becomes the name of a file in the archive, so any but a plain word goes by its position.
            key = name if name.isascii() and name.isidentifier() and name not in _SAVEZ_KEYWORDS else f"arr_{position}"
            arrays[key] = data.astype(str) if data.dtype == object else data
    np.savez(folder / INPUTS, **arrays)


def replay_command(
    folder: Path, spec: str, target: Target, plugins: Iterable[Plugin], options: VerifyOptions, can_run: bool
) -> str:
    flags: list[tuple[str, object]] = [("--passes", spec), *_target_flags(target, folder)]
    flags += [("--plugin", file) for file in dict.fromkeys(map(_file_of, plugins))]
    flags += [("--custom-ops", Path(library).absolute()) for library in options.custom_ops]
    flags += [("--rtol", options.rtol), ("--atol", options.atol), ("--seed", options.seed or None)]
    flags.append(("--test-data", folder / INPUTS if can_run else None))
    words = [str(word) for flag, value in flags if value is not None for word in (flag, value)]
    checks = ["--verify-each"] if can_run else ["--verify-each", "--no-verify"]
    return shlex.join(["untranspose", "optimize", str(folder / MODEL), str(folder / "out.onnx"), *words, *checks])


def _target_flags(target: Target, folder: Path) -> list[tuple[str, object]]:
    """A target that flags cannot name is written into the folder, so that the reproducer stands by itself."""
    named = TARGETS.get(target.name)
    if named is not None and target in (named, named.with_max_rank(target.max_rank)):
        return [("--target", target.name), ("--max-rank", None if target == named else target.max_rank)]
    (folder / TARGET).write_text(target.to_toml(), encoding="utf-8")
    return [("--target", folder / TARGET)]


def save_manifest(folder: Path, **fields: object) -> None:
    manifest = {"version": FORMAT_VERSION, "model": MODEL, "inputs": INPUTS, **fields}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def _file_of(plugin: Plugin) -> Path | None:
    if isinstance(plugin, str | os.PathLike):
        return Path(plugin).absolute()
    module = inspect.getmodule(type(plugin) if isinstance(plugin, Pass) else plugin)
    file = getattr(module, "__file__", None)
    return Path(file).absolute() if file else None
