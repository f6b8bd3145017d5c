"""Gives a library call the fields of a dataclass as its parameters."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar, get_type_hints

from untranspose.errors import DISK_FULL, FREE_SPACE, BadInputError
from untranspose.passes import Pass, Plugin

Parameters = ParamSpec("Parameters")
Call = TypeVar("Call")
Returned = TypeVar("Returned")


def called_with(
    kind: Callable[Parameters, Call],
) -> Callable[[Callable[[Call], Returned]], Callable[Parameters, Returned]]:
    """Callers, type checkers and `inspect` see the parameters of `kind`. The function gets one `kind` made of them."""

    def decorate(function: Callable[[Call], Returned]) -> Callable[Parameters, Returned]:
        @functools.wraps(function)
        def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned:
            try:
                return function(kind(*arguments, **keywords))
            except OSError as error:  # errors in the user's files were already turned into messages
                if error.errno not in DISK_FULL:
                    raise
                raise BadInputError(f"cannot write a temporary file ({error.strerror}); {FREE_SPACE}") from error

        types = get_type_hints(kind, localns={"Pass": Pass, "Plugin": Plugin})
        parameters = [each.replace(annotation=types[each.name]) for each in inspect.signature(kind).parameters.values()]
        returned = function.__annotations__["return"]
        call.__signature__ = inspect.Signature(parameters, return_annotation=returned)  # type: ignore[attr-defined]
        call.__annotations__ = {**types, "return": returned}
        return call

    return decorate
