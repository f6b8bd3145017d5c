"""The folder that shows a fault: a small model, its inputs, and the command that runs the one pass on them."""

from __future__ import annotations

import inspect
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from untranspose.api.arguments import several
from untranspose.api.config import Options
from untranspose.api.destinations import write_json
from untranspose.api.pages import SPENT, command_of
from untranspose.api.run import Run
from untranspose.choose.stored import choices_document
from untranspose.errors import BadInputError
from untranspose.ir.save import write_text
from untranspose.passes import Pass, Plugin, available_passes
from untranspose.passes.spec import write_spec
from untranspose.targets import is_file_name
from untranspose.verify import Fault, Finding
from untranspose.verify.fault.blame import INPUTS, MODEL, save_case

FORMAT_VERSION = 1
MANIFEST, TARGET, CHOICES = "manifest.json", "target.toml", "choices.json"

# Options that a replay drops: they are already applied to the saved model, or concern other steps.
_DROPPED = [*SPENT, "opset", "freeze_initializers", "skip", "why_not", "print_after", "dump_dir", "json", "html"]
_DROPPED += ["time", "tune", "tune_budget", "save_choices", "threads", "provider", "precision", "max_error"]

default_parent: str | None = None  # set by a zoo's worker, whose own temporary folder is deleted when it ends


def with_reproducer(finding: Finding, run: Run) -> Fault:
    """The fault, with a new folder under `--dump-dir` or the temporary folder, unless that cannot be written."""
    with suppress(OSError):
        parent = run.config.given.dump_dir or default_parent
        folder = Path(tempfile.mkdtemp(prefix="untranspose-fault-", dir=parent)).absolute()
        try:
            return _write(finding, run, folder)
        except (OSError, BadInputError):
            shutil.rmtree(folder, ignore_errors=True)
    return finding.fault


def _write(finding: Finding, run: Run, folder: Path) -> Fault:
    save_case(finding.case, folder)
    command = command_of("optimize", _replay_options(finding, run, folder), folder / MODEL, folder / "out.onnx")
    fault = replace(finding.fault, folder=folder, command=str(command))
    manifest = {"version": FORMAT_VERSION, "model": MODEL, "inputs": INPUTS, "pass": fault.pass_name}
    manifest |= {name: getattr(fault, name) for name in ("step", "value", "problem", "rule", "replays", "command")}
    found_by = command_of("optimize", run.config.given, run.original.path, None)
    write_json(folder / MANIFEST, {**manifest, "found_by": str(found_by)})
    return fault


def _replay_options(finding: Finding, run: Run, folder: Path) -> Options:
    """The run's options, reduced to the faulty pass. Files are copied into `folder` or named by their full paths."""
    config, culprit, can_run = run.config, finding.culprit, finding.case.feed is not None
    given = replace(config.given, **{name: getattr(Options, name) for name in _DROPPED})
    if is_file_name(given.target):
        write_text(folder / TARGET, config.target.to_toml())
        given = replace(given, target=folder / TARGET)
    if (choices := replace(config.choices, sizes=run.context.sizes)).items or choices.sizes:
        write_json(folder / CHOICES, choices_document(choices, ""))
        given = replace(given, choices=folder / CHOICES)
    plugins = config.plugins if culprit.name in available_passes(config.plugins) else [*config.plugins, culprit]
    return replace(
        given,
        passes=write_spec(culprit, once=True),
        plugin=list(dict.fromkeys(filter(None, map(_file_of, plugins)))),
        custom_ops=[Path(each).absolute() for each in several(config.testing and config.testing.custom_ops)],
        test_data=folder / INPUTS if can_run else None,
        verify=can_run,
        verify_each=True,
    )


def _file_of(plugin: Plugin) -> Path | None:
    if isinstance(plugin, str | os.PathLike):
        return Path(plugin).absolute()
    module = inspect.getmodule(type(plugin) if isinstance(plugin, Pass) else getattr(plugin, "function", plugin))
    file = getattr(module, "__file__", None)
    return Path(file).absolute() if file else None
