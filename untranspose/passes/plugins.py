"""Finds the passes of plugins. Their axis rules register themselves when the plugin is imported."""

from __future__ import annotations

import hashlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from untranspose.errors import BadInputError, described
from untranspose.passes.base import Pass, RulePass
from untranspose.rewrite import Rule, rules_in

ENTRY_POINT_GROUP = "untranspose.plugins"

Plugin = str | os.PathLike[str] | ModuleType | Rule | Pass | type[Pass]


def load_plugins(plugins: Iterable[Plugin] = ()) -> list[Pass | type[Pass]]:
    """The passes of installed plugins and of `plugins`, for one pipeline. A file is run once, however often named."""
    return [each for plugin in (*_installed(), *plugins) for each in _passes_of(plugin)]


@cache
def _installed() -> tuple[object, ...]:
    loaded = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: (entry.name, entry.value)):
        try:
            loaded.append(entry.load())
        except (Exception, SystemExit) as error:
            raise BadInputError(
                f"the installed plugin {entry.name} ({entry.value}) failed to load with "
                f"{described(error)}; repair or uninstall it"
            ) from error
    return tuple(loaded)


def _passes_of(plugin: object) -> list[Pass | type[Pass]]:
    if isinstance(plugin, str | os.PathLike):
        plugin = _import_file(Path(plugin))
    if isinstance(plugin, ModuleType):
        kinds = _classes_defined_in(plugin)
        loose = [rule for rule in rules_in(plugin) if all(rule not in kind.rules for kind in kinds)]
        return [each for part in (*kinds, *loose) for each in _passes_of(part)]
    if isinstance(plugin, Rule):
        return [_pass_for(plugin)]
    if not (isinstance(plugin, Pass) or (isinstance(plugin, type) and issubclass(plugin, Pass))):
        raise BadInputError(f"the plugin {plugin!r} is not a Python file, a module, a rule or a Pass")
    if not isinstance(getattr(plugin, "name", None), str):
        raise BadInputError(f'the pass {plugin!r} has no name; give its class a line such as name = "my-pass"')
    return [plugin]


def _pass_for(rule: Rule) -> type[Pass]:
    """A rule by itself is a pass of its name. It runs before the layout phase can change what it looks for."""
    members = {"name": rule.name, "phase": "fuse", "rules": (rule,), "__doc__": rule.summary or "A plugin's rule."}
    return type(rule.function.__name__, (RulePass,), {**members, "__module__": rule.function.__module__})


def _classes_defined_in(module: ModuleType) -> list[type[Pass]]:
    """Its own passes and its submodules', without the abstract bases that have no name."""
    return [
        kind
        for kind in vars(module).values()
        if isinstance(kind, type)
        and issubclass(kind, Pass)
        and f"{kind.__module__}.".startswith(f"{module.__name__}.")
        and (hasattr(kind, "name") or not inspect.isabstract(kind))
    ]


def _import_file(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise BadInputError(f"cannot read the plugin {path}: {error.strerror}; give the path of a .py file") from error
    # Named after its text, so that an edited file is run anew and no other module is shadowed.
    name = f"untranspose_plugin_{hashlib.sha256(source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path.resolve())
        try:
            exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            frames = traceback.extract_tb(error.__traceback__)
            place = next((f" at line {at.lineno}" for at in reversed(frames) if at.filename == module.__file__), "")
            raise BadInputError(f"the plugin {path} failed{place} with {described(error)}") from error
    return sys.modules[name]
