"""The flags that several commands share, declared once. Each is the library's keyword of the same name.

Annotations stay unquoted here, because typer reads them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

Command = Callable[..., None]
Keywords = dict[str, Any]  # only the flags that were given: strings, numbers, booleans and lists of strings


def _flag(name: str, kind: Any, metavar: str | None, help_text: str, *spelling: str) -> inspect.Parameter:
    option = Option(*spelling or ["--" + name.replace("_", "-")], metavar=metavar, help=help_text, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


TARGET = _flag(
    "target", str, "NAME|FILE.toml", "What to optimize for: portable (the default), ort-cpu, npu, or a target file."
)
PLUGIN = _flag("plugin", list[str], "FILE.py", "Load passes and axis rules of your own. Repeatable.")
TEST_INPUT_SHAPE = _flag(
    "test_input_shape", list[str], "NAME:1,3,224,224", "Test and count bytes at this shape. Pins nothing. Repeatable."
)

REWRITE = (
    TARGET,
    _flag("max_rank", int, "N", "Split Transposes above this rank into smaller ones."),
    _flag(
        "input_layout",
        list[str],
        "[NAME:]LAYOUT",
        "Change the layout that the model takes: NHWC-to-NCHW, NCHW-to-NCHW8c, order=0,2,3,1, strides=60,1,15,3 or "
        "auto. Repeatable.",
    ),
    _flag("output_layout", list[str], "[NAME:]LAYOUT", "The same for the layout that the model gives."),
    _flag("input_shape", list[str], "NAME:1,3,224,224", "Pin the shape of an input. Repeatable."),
    _flag("dim", list[str], "NAME=SIZE", "Pin a named size, such as batch=1. Repeatable."),
    _flag("freeze_initializers", bool, None, "Make constants of the weights that the model also lists as inputs."),
    _flag("passes", list[str], "A,B{OPTION=VALUE}", "Run these passes in place of the default ones."),
    _flag("skip", list[str], "PASS", "Leave this pass out. Repeatable."),
    PLUGIN,
)
COMPARE = (
    TEST_INPUT_SHAPE,
    _flag("test_data", list[str], "FILE.npz|NAME:FILE.npy", "Test on these inputs, not on random ones. Repeatable."),
    _flag("rtol", float, "X", "Relative tolerance. The default fits each output's type."),
    _flag("atol", float, "X", "Absolute tolerance. The default fits each output's type and scale."),
    _flag("seed", int, "N", "Seed of the test inputs and of random operators. The default is 0."),
    _flag("custom_ops", list[str], "LIBRARY", "Load this onnxruntime custom operator library. Repeatable."),
    _flag("verify_budget", float, "SECONDS", "Spend about this long on test runs at most. The default is 40."),
)
CHECK = (
    _flag("verify", bool, None, "Compare results in onnxruntime, which is the default.", "--verify/--no-verify"),
    _flag("verify_each", bool, None, "Check the graph and its results after every pass."),
)
INSPECT = (
    _flag("dump_dir", str, "DIR", "Write the model, its text and a diff after each pass that changes it."),
    _flag("print_after", list[str], "PASS", "Print the model after this pass. Repeatable."),
)
OPTIMIZE = (*REWRITE, *CHECK, *COMPARE, *INSPECT)


def takes(*flags: inspect.Parameter) -> Callable[[Command], Command]:
    """Add `flags` to a command, whose parameter `keywords` then gets those that the user gave.

    @takes(*OPTIMIZE)
    def command(path: Path, keywords: Keywords) -> None:
        untranspose.optimize(path, **keywords)
    """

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
