"""Makes the flags of a command from the options that `untranspose.options` declares."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

from typer import Option

from untranspose.options import Flag, flags_of

Command = Callable[..., None]
Keywords = dict[str, Any]  # only the flags that were given: strings, numbers, booleans and lists of strings


def takes(*groups: type, only: Collection[str] = ()) -> Callable[[Command], Command]:
    """Add the options of `groups` to a command, whose parameter `keywords` then gets those that the user gave.

    @takes(OptimizeOptions)
    def command(path: Path, keywords: Keywords) -> None:
        untranspose.optimize(path, **keywords)
    """
    flags = [
        _parameter(name, flag, is_on=flag.kind is bool and getattr(group, name) is not False)
        for group in groups
        for name, flag in flags_of(group).items()
        if name in only or not only
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            shared = {flag.name: arguments.pop(flag.name) for flag in flags}
            command(**arguments, keywords={name: given for name, given in shared.items() if given is not None})

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [*(parameter for parameter in own if parameter.name != "keywords"), *flags]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate


def _parameter(name: str, flag: Flag, is_on: bool) -> inspect.Parameter:
    """A switch that may be on by default also gets a `--no-` spelling."""
    word = name.replace("_", "-")
    spellings = filter(None, [f"--{word}" + f"/--no-{word}" * is_on, flag.short])
    option = Option(*spellings, metavar=flag.metavar, help=flag.help, show_default=False)
    kind: Any = list[str] if flag.repeats else flag.kind
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )
